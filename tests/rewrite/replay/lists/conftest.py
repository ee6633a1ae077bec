import pytest
import torch

from cudnnfuse._rewrite.replay import signature
from cudnnfuse._rewrite.replay.lists import runner, source
from tests.support.emulator import EmulatedGpu

from .. import emulator


@pytest.fixture
def runs(monkeypatch):
    """Each launch list that runs. A steady loop is recorded at its third call."""
    seen, call = [], source.LaunchList.__call__
    monkeypatch.setattr(source.LaunchList, "__call__", lambda *x: seen.append(x[0]) or call(*x))
    monkeypatch.setattr(runner, "PATIENCE", 2)
    monkeypatch.setattr(signature, "MIN_OPERATIONS", 0)
    return seen


@pytest.fixture
def kernel_device(kernels, monkeypatch):
    """As `device`, with our kernels in place of the torch backend on the CPU."""
    if kernels.device == "cpu":
        emulator.install(monkeypatch)
        limits = EmulatedGpu.limits._replace(shared_bytes=160 << 10)  # for the GEMMs
        monkeypatch.setattr(EmulatedGpu, "limits", limits)
    return torch.device(kernels.device).type
