"""Long waits show a line to a person, and leave logs and other ranks silent."""

import io
import sys

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._runtime import progress
from cudnnfuse._runtime.cuda import compiler


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def as_stderr(monkeypatch):
    """pytest replaces stderr after the fixtures have run, so the test itself must call this."""
    for name in (*progress._RANK_VARIABLES, "CUDNNFUSE_PROGRESS", "TERM", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)

    def install(stream, is_original=True):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(sys, "__stderr__", stream if is_original else Terminal())
        return stream

    return install


def test_only_the_first_call_shows_the_trace(as_stderr):
    model, x = cudnnfuse.fuse(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())), torch.randn(4, 3)
    terminal = as_stderr(Terminal())
    model(x)
    text = terminal.getvalue()
    assert "cudnnfuse: tracing Sequential.forward ..." in text
    assert text.endswith(progress._CLEAR_BELOW)
    model(x)
    assert terminal.getvalue() == text


def test_only_a_kernel_that_is_not_stored_is_announced(as_stderr, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "fingerprint", dict)
    monkeypatch.setattr(compiler, "compile_variant", lambda *_: compiler.Cubin("name", b"code"))
    terminal = as_stderr(Terminal())
    for purpose in ("the first", "the second"):
        compiler.cubin_for(compiler.Variant("a.cuh", "kernel"), "sm_90", purpose)
    assert ", for the first ..." in terminal.getvalue()
    assert "the second" not in terminal.getvalue()


def test_a_notebook_s_line_follows_the_innermost_wait_and_is_erased_after_an_error(as_stderr):
    notebook = as_stderr(Notebook(), is_original=False)

    def visible():
        line = ""
        for part in notebook.getvalue().split("\r"):
            line = part + line[len(part) :]
        return line.rstrip()

    with pytest.raises(KeyError), progress.waiting("outer"):
        with progress.waiting("the inner one"):
            assert visible() == "cudnnfuse: the inner one ..."
        assert visible() == "cudnnfuse: outer ..."
        raise KeyError
    assert visible() == ""


def test_the_line_fits_the_terminal(as_stderr, monkeypatch):
    terminal = as_stderr(Terminal())
    monkeypatch.setenv("COLUMNS", "16")
    with progress.waiting("a long purpose"):
        assert terminal.getvalue().endswith("\ncudnnfuse: a lo" + progress._RESTORE_CURSOR)


@pytest.mark.parametrize(
    ("stream", "is_original", "variables"),
    [
        (io.StringIO, True, {}),
        (Terminal, False, {}),
        (Terminal, True, {"RANK": "1"}),
        (Terminal, True, {"SLURM_PROCID": "3"}),
        (Terminal, True, {"TERM": "dumb"}),
        (Notebook, False, {"CUDNNFUSE_PROGRESS": "0"}),
    ],
)
def test_silence(as_stderr, monkeypatch, stream, is_original, variables):
    stream = as_stderr(stream(), is_original)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with progress.waiting("anything"):
        pass
    assert stream.getvalue() == ""


def test_the_process_group_knows_the_rank_where_no_variable_does(as_stderr, monkeypatch):
    terminal = as_stderr(Terminal())
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    with progress.waiting("anything"):
        assert terminal.getvalue() == ""
