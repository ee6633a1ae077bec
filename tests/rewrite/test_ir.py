"""The IR that the logger prints, and the refusals that `explain` reports."""

import logging

import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._ir import symbol
from cudnnfuse._rewrite import backend
from cudnnfuse._rewrite.dynamo import example
from cudnnfuse._rewrite.ir import nodes
from cudnnfuse._rewrite.rules import NEIGHBOUR_STAGES, NORM_STAGES
from cudnnfuse._rewrite.rules.driver import Rule, Stage
from cudnnfuse._rewrite.rules.streaming import expression_call

from .twins import Net, Twins, block, patterns, sample


def printed(caplog, body):
    """The text of the graph, by the name of the stage."""
    with caplog.at_level(logging.DEBUG, "cudnnfuse"):
        cudnnfuse.fuse(Net(body))(sample())
    return dict(record.args for record in caplog.records if "the IR" in record.msg)


def test_the_ir_is_printed_after_each_stage(caplog):
    stages = printed(caplog, block)
    names = [stage.name for stage in NORM_STAGES + NEIGHBOUR_STAGES]
    assert list(stages) == ["lift", "layout", *names]
    assert stages["lift"].count("= TorchNorm(") == stages["lift"].count("= Activate(") == 2
    first, second = (line for line in stages["epilogues"].splitlines() if "= Normalize(" in line)
    assert "float32[4, 8, 6, 5] channels_last" in first
    assert all("relu" in line and "# writes " in line for line in (first, second))
    assert ("residual=" in first, "residual=" in second) == (False, True)
    assert "Activate(" not in stages["epilogues"]


def test_the_ir_shows_aliases_and_refusals(caplog):
    *_, last = printed(caplog, lambda n, x: F.max_pool2d(n.a(x)[1:], 2, dilation=2)).values()
    assert "# aliases batch_norm" in last
    assert "max-pool refused: the pool is dilated" in last


def test_nothing_is_printed_by_default(caplog):
    cudnnfuse.fuse(Net(block))(sample())
    assert not [record for record in caplog.records if record.name == "cudnnfuse"]


def test_explain_counts_the_refusals_of_each_rule():
    def body(n, x):
        y = n.conv(x)
        return n.a(y), n.b(y), F.avg_pool2d(x, 5)

    report = cudnnfuse.explain(Net(body), sample())
    assert report.refusals == (
        ("convolution's bias", "the convolution's result has another reader", 2),
        ("average pool", "the window has more than 16 pixels", 1),
    )
    assert all(words in str(report) for words in ("not fused", "more than 16 pixels"))


def test_a_new_streaming_op_needs_one_rule(monkeypatch):
    def fuse_lerp(node, _):
        (start, end, weight), a, b = node.args, symbol("a"), symbol("b")
        nodes.rewrite(
            node, expression_call(a + (b - a) * weight, (start, end), example(node).dtype)
        )

    stage = Stage("lerp", [Rule("lerp", (torch.lerp, "lerp"), fuse_lerp)])
    monkeypatch.setattr(backend, "NEIGHBOUR_STAGES", (*NEIGHBOUR_STAGES, stage))
    plans = Twins(Net(lambda n, x: n.a(x).lerp(x, 0.25))).check(sample())
    assert patterns(plans) == {"bn": 1, "sub+mul+add": 1}
