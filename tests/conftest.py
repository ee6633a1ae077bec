import gc
import os
import tempfile

import pytest
import torch

import cudnnfuse
from tests.support.backends import TARGETS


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
