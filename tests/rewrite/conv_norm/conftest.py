import pytest

from cudnnfuse._ops.conv import rules


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Units pay at any size. On the CPU they run on the reference."""
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    monkeypatch.setattr(rules, "MIN_OUTPUT_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_BYTES_PER_CHANNEL", 0)
    monkeypatch.setattr(rules, "MIN_STEM_PIXELS", 0)
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 0)
    return request.param
