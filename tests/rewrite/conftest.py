import pytest
import torch

from cudnnfuse._rewrite.capture.fusion import Fusion
from cudnnfuse._rewrite.capture.tracer import Trace


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Graphs, and the sizes that Dynamo has seen change, would otherwise outlive a test."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def cuda_started():
    """Or what a checkpoint on the CPU does would depend on the tests before it."""
    if torch.cuda.is_available():
        torch.cuda.init()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For tests that leave the backend to "auto"."""
    return request.param


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """TF32 would put more error into a convolution than any test here allows."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def traces(monkeypatch):
    """The name of each function that Dynamo is set to trace, kept or not."""
    names, run = [], Trace.run

    def counting(self, frame, *rest):
        names.append(frame.f_code.co_name)
        return run(self, frame, *rest)

    monkeypatch.setattr(Trace, "run", counting)
    return names


@pytest.fixture
def captures(monkeypatch):
    """Each function that is captured or given up, and why it ends before its return, if it does."""
    found, report = [], Fusion.report

    def noting(self, outcome):
        found.append((f"{type(outcome.module).__name__}.{outcome.function}", outcome.ending))
        report(self, outcome)

    monkeypatch.setattr(Fusion, "report", noting)
    return found
