import pytest
import torch

from cudnnfuse._rewrite.replay import graphs
from cudnnfuse._runtime import side_stream

from . import emulator


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        emulator.install(monkeypatch)
    return request.param


@pytest.fixture(autouse=True)
def repeatable(monkeypatch, caplog):
    caplog.set_level("INFO", "cudnnfuse")  # so that a failure shows why nothing was replayed
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.delenv("CUDNNFUSE_REPLAY", raising=False)


@pytest.fixture
def launches(monkeypatch):
    """Each graph that is launched."""
    seen, replay = [], graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda self: (seen.append(id(self)), replay(self)))
    return seen


@pytest.fixture
def groups(monkeypatch):
    """The size of each group that a capture casts."""

    def counting(self, work):
        sizes.append(len(results := real(self, work)))
        return results

    sizes, real = [], side_stream.SideStream.early
    monkeypatch.setattr(side_stream.SideStream, "early", counting)
    return sizes
