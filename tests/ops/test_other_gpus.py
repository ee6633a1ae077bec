"""What the library makes of GPUs other than the H100, from a faked driver and faked properties."""

import re
from types import SimpleNamespace

import pytest
import torch

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._runtime import Refusal
from cudnnfuse._runtime.cuda import compiler, driver
from cudnnfuse._runtime.cuda.compiler import Variant
from tests.api.operands import norm, samples
from tests.api.reference import check_layer
from tests.support.backends import CUDA

bindings = pytest.importorskip("cuda.bindings.driver")

FINALIZE = Variant("finalize.cuh", "finalize")
T4 = {
    "MULTIPROCESSOR_COUNT": 40,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 64 << 10,
    "L2_CACHE_SIZE": 4 << 20,
    "COOPERATIVE_LAUNCH": 1,
    "CLUSTER_LAUNCH": 0,
    "MEMORY_CLOCK_RATE": 5_000_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 256,
}


class FakeDriver:
    """Reports the attributes, keeps what it is given, and lets any other call succeed."""

    def __init__(self):
        self.attributes, self.load_status = dict(T4), bindings.CUresult.CUDA_SUCCESS

    def __getattr__(self, name):
        return getattr(bindings, name) if name.startswith("CU") else lambda *arguments: (0, None)

    def cuDeviceGetAttribute(self, code, device):
        value = self.attributes.get(code.name.removeprefix("CU_DEVICE_ATTRIBUTE_"))
        return (bindings.CUresult.CUDA_ERROR_INVALID_VALUE if value is None else 0), value

    def cuModuleLoadData(self, image):
        self.image = image
        return self.load_status, None

    def cuFuncSetAttribute(self, function, attribute, value):
        self.max_shared_bytes = value
        return (0,)

    def cuFuncGetAttribute(self, attribute, function):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_PTX_VERSION"
        return 0, int(re.search(rb"(?:\.target|-arch) sm_(\d+)", self.image)[1])


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(name="fake", major=7, minor=5, L2_cache_size=4 << 20, api=FakeDriver())
    monkeypatch.setattr(driver, "driver", lambda: card.api)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    return card


def nvrtc_knows(monkeypatch, *architectures):
    api = SimpleNamespace(**vars(compiler.nvrtc()))
    api.nvrtcGetSupportedArchs = lambda: (0, list(architectures))
    monkeypatch.setattr(compiler, "nvrtc", lambda: api)


def test_limits_are_the_devices_own(card):
    gpu = driver.Gpu(0)
    assert gpu.limits == driver.Limits(40, 64 << 10, 4 << 20, True, False, 320_000 / 40)
    gpu.kernel(FINALIZE, "")
    assert card.api.image.startswith(b"\x7fELF")
    assert card.api.max_shared_bytes == 64 << 10


def test_a_driver_need_not_report_the_memory_clock(card):
    del card.api.attributes["MEMORY_CLOCK_RATE"]
    assert driver.Gpu(0).limits.sm_bandwidth == 0


@pytest.mark.parametrize(("capability", "target"), [((8, 8), 86), ((13, 0), 90)])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(card, monkeypatch, tmp_path, capability, target):
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path))
    nvrtc_knows(monkeypatch, 75, 86, 90)
    card.major, card.minor = capability
    for from_disk in (False, True):
        assert driver.Gpu(0).kernel(FINALIZE, "").from_disk == from_disk
        assert f".target sm_{target}\n".encode() in card.api.image
        assert card.api.image.endswith(b"\0")  # the driver reads it as a C string


@pytest.mark.parametrize(("newest_known", "attributes"), [(86, 0), (90, 1)])
def test_only_a_kernel_that_can_wait_starts_early(card, monkeypatch, newest_known, attributes):
    nvrtc_knows(monkeypatch, 75, newest_known)
    card.major, card.minor = 13, 0
    grid, kernel = driver.Grid(1, 32, 0, starts_early=True), driver.Gpu(0).kernel(FINALIZE, "")
    assert driver._launch_config(grid, kernel).numAttrs == attributes


def test_a_gpu_older_than_nvrtc_is_refused(card, monkeypatch):
    nvrtc_knows(monkeypatch, 80, 90)
    with pytest.raises(Refusal, match="no longer compiles for sm_75") as caught:
        driver.Gpu(0).kernel(FINALIZE, "")
    assert caught.value.about_machine


def test_a_driver_that_will_not_run_ptx_is_a_refusal(card):
    card.major, card.api.load_status = 99, bindings.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND
    with pytest.raises(Refusal, match="JIT_COMPILER_NOT_FOUND") as caught:
        driver.Gpu(0).kernel(FINALIZE, "")
    assert caught.value.about_machine


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 16, 5, 3), (16, 64, 28, 28)], ids=str)
def test_the_kernels_run_from_ptx(shape, monkeypatch, fresh_plans):
    gpu = driver.gpu(torch.device("cuda", 0))
    known = compiler.nvrtc().nvrtcGetSupportedArchs()[1]
    nvrtc_knows(monkeypatch, *(x for x in known if x <= 10 * gpu.capability[0] + gpu.capability[1]))
    monkeypatch.setattr(gpu, "capability", (99, 0))
    monkeypatch.setattr(gpu, "_kernels", {})
    with cudnnfuse.use_backend("cuda"):
        plans = check_layer(CUDA, [norm(CUDA, shape)], samples(CUDA, 2, shape))
    assert [plan.backend for plan in plans] == ["cuda", "cuda"]
    assert len(gpu._kernels) == 2


@pytest.mark.parametrize(
    ("capability", "channels", "filters", "pays"),
    [
        ((9, 0), 16, 96, True),
        ((8, 6), 16, 96, False),
        ((8, 6), 64, 256, True),
        ((12, 0), 256, 1024, True),
        ((9, 0), 256, 2048, True),
        ((8, 6), 256, 2048, False),
        ((7, 5), 64, 256, False),
    ],
)
def test_which_gpus_take_the_gram_route(capability, channels, filters, pays, monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: capability)
    assert rules.gram_pays(torch.device("cpu"), 1 << 20, [channels], filters) == pays
