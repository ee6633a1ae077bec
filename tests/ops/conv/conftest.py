import pytest

from cudnnfuse._ops.conv import bare, choice
from cudnnfuse._planning import backends
from cudnnfuse._rewrite.rules import convolutions
from tests.support.fixtures import cache  # noqa: F401


@pytest.fixture
def engines(monkeypatch):
    """Stands in for cuDNN on the CPU. It lists the problems that plans were built for."""

    class Engine:
        workspace_bytes, from_disk = 0, False

        def __init__(self, graph, options):
            built.append(graph.problem)
            self.problem = graph.problem

        def __call__(self, named):
            problem = self.problem
            for name, tensor in named.items():  # cuDNN would trust the graph
                shape, strides = problem.layouts[name]
                assert tensor.shape == shape and tensor.data_ptr() % 16 == 0
                axes = [axis for axis, size in enumerate(shape) if size > 1]
                assert all(tensor.stride(axis) == strides[axis] for axis in axes)
            exact = problem.reference_plan().run(*map(named.get, problem.operands))
            named[problem.result].copy_(exact)

    built = []
    monkeypatch.setattr(bare, "Engine", Engine)
    for module in (choice, convolutions):
        monkeypatch.setattr(module, "is_nvidia", lambda device: True)
    monkeypatch.setattr(bare.BareConvolution, "torch_only", lambda problem: None)
    monkeypatch.setattr(backends, "fingerprint", lambda name, device: {})
    return built
