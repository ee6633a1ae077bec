import pytest

from cudnnfuse._ops.conv import rules
from cudnnfuse._rewrite import backend
from cudnnfuse._rewrite.ir import nodes, ops
from cudnnfuse._rewrite.layout.rewriting import WEIGHT


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The layout pass runs on any device, for any dtype and size."""
    monkeypatch.setattr(rules, "chooses_layouts", lambda device: True)
    monkeypatch.setattr(rules, "channels_last_pays", lambda output, window: True)
    monkeypatch.setattr(rules, "layout_pays", lambda saved, converted: True)
    return request.param


@pytest.fixture
def conversions(monkeypatch):
    """Why each feature map is converted, in the graphs that have been rewritten so far."""

    def noting(graph):
        choose(graph)
        found = filter(None, (nodes.match(node, ops.Convert) for node in graph.nodes))
        reasons.extend(op.reason for op in found if op.reason != WEIGHT)

    reasons, choose = [], backend.choose_layouts
    monkeypatch.setattr(backend, "choose_layouts", noting)
    return reasons
