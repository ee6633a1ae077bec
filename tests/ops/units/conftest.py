import pytest

from cudnnfuse._ops.conv import rules
from tests.ops.norm.test_kernels import guards  # noqa: F401
from tests.support.emulator import EmulatedGpu


@pytest.fixture(autouse=True)
def products_everywhere(monkeypatch):
    """The product runs on any GPU, and the emulator's shared memory holds its stages."""
    monkeypatch.setattr(rules, "product_pays", lambda device, depth, most=0: depth % 8 == 0)
    monkeypatch.setattr(EmulatedGpu, "limits", EmulatedGpu.limits._replace(shared_bytes=160 << 10))
