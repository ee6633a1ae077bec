import pytest

from cudnnfuse._ops.conv import rules
from tests.ops.norm.test_kernels import guards  # noqa: F401
from tests.support.emulator import EmulatedGpu


@pytest.fixture(autouse=True)
def gemms_everywhere(monkeypatch):
    """The GEMM runs on any GPU, and the emulator's shared memory holds its stages."""
    monkeypatch.setattr(rules, "gemm_pays", lambda device, k_size, most=0: k_size % 8 == 0)
    monkeypatch.setattr(EmulatedGpu, "limits", EmulatedGpu.limits._replace(shared_bytes=160 << 10))
