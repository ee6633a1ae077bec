import gc
import os
import tempfile

import pytest
import torch

import cudnnfuse
from cudnnfuse._planning import Problem, clear_plans
from cudnnfuse._planning.problem import Choice
from cudnnfuse._runtime.cuda import driver
from tests.support import emulator
from tests.support.backends import CUDA, TARGETS, Target


def pytest_configure(config):
    # Never the user's own cache. Workers inherit the folder, and so share what they compile.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="cudnnfuse-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["CUDNNFUSE_CACHE_DIR"] = folder.name
    else:
        torch.set_num_threads(1)
    # The processes that tests start must also fail if a pass raises.
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))
    for name in ("BACKEND", "ON_MISS", "SPARE_SMS", "CACHE_MAX_MB"):
        os.environ.pop(f"CUDNNFUSE_{name}", None)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection walks torch and every test again
    if not torch.cuda.is_available():  # On a GPU, uncollected tensors would crowd other workers.
        gc.set_threshold(20_000)  # Tracing makes many objects, and collecting took a tenth of it.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Many workers share one GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=TARGETS)
def target(request):
    """Each backend in turn, in force for the test, with the device to put tensors on."""
    with cudnnfuse.use_backend(request.param.backend):
        yield request.param


@pytest.fixture
def fresh_plans():
    clear_plans()
    yield
    clear_plans()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch, fresh_plans):
    """The CUDA backend, in force for the test: on the CPU emulator, then on the GPU."""
    target = CUDA
    if request.param == "emulated":
        if not emulator.IS_AVAILABLE:
            pytest.skip("the emulator needs g++")
        monkeypatch.setattr(driver, "gpu", lambda device: emulator.EmulatedGpu())
        wide = {torch.float64: Choice("torch", "fp64 runs on torch")}
        monkeypatch.setattr(Problem, "torch_only", lambda problem: wide.get(problem.dtype))
        target = Target("cuda", "cpu")
    with cudnnfuse.use_backend("cuda"):
        yield target
