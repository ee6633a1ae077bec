from types import SimpleNamespace

import pytest

from cudnnfuse._cli import main
from cudnnfuse._cli import warmup as warmup_command
from cudnnfuse._planning import backends, clear_plans, rules, tuned
from cudnnfuse._planning.tuning import search
from tests.warmup.fakes import CPU, FakeBackend, FakeStopwatch


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of an empty store, with no plan in memory either."""
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDNNFUSE_CACHE_MAX_MB", raising=False)
    clear_plans()
    yield tmp_path / "cache"
    clear_plans()


@pytest.fixture
def fake(monkeypatch):
    """Makes the CPU pass for a GPU. "auto" picks the backend that `.rule` names."""
    machine = SimpleNamespace(cuda=FakeBackend("cubin"), cudnn=FakeBackend("cudnn_plan"))
    machine.rule = "cuda"
    real = backends.backend_named
    monkeypatch.setattr(
        backends, "backend_named", lambda name: vars(machine).get(name) or real(name)
    )
    monkeypatch.setattr(rules, "torch_only", lambda problem: None)
    monkeypatch.setattr(rules, "by_rule", lambda problem: rules.Choice(machine.rule, "by rule"))
    monkeypatch.setattr(search, "Stopwatch", FakeStopwatch)
    monkeypatch.setattr(tuned, "cudnn_version", lambda: machine.cudnn.version)
    monkeypatch.setattr(warmup_command, "_device", lambda: CPU)
    return machine


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
