"""The samples that show `fuse`."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

SAMPLES = Path(__file__).parents[2] / "samples"


def run_sample(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(SAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def losses(text):
    return map(float, re.search(r"loss: ([\d.]+) \D+ ([\d.]+) ", text).groups())


def test_fusing_a_torchvision_model(monkeypatch, capsys):
    text = run_sample("fuse_torchvision.py", monkeypatch, capsys)
    assert "20 of 20 norms" in text
    fused, stock = losses(text)
    assert fused == pytest.approx(stock, rel=1e-2)


def test_the_replay_sample_says_that_it_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "need a GPU" in run_sample("small_batches.py", monkeypatch, capsys)


@pytest.mark.gpu
def test_an_ordinary_loop_is_replayed(monkeypatch, capsys):
    text = run_sample("small_batches.py", monkeypatch, capsys)
    first, last = losses(text)
    assert last < first
    assert "first batch norm: 61" in text
    assert re.search(r"^([1-9]\d+) of \1 fused calls were replayed", text, re.MULTILINE)
