"""Widening 1x1 convolutions before a norm in training."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_norm import passes
from cudnnfuse._runtime.store import CacheMiss
from tests.rewrite.conv_norm.mixed import bottlenecks, check, images, randomised, stage, step, units
from tests.rewrite.replay import emulator

FORWARD = {"conv+bn+conv+bn+add+relu": 2, "conv+bn+add+relu": 2}


class Widening(nn.Module):
    def __init__(self, body, **norm_settings):
        super().__init__()
        self.body, self.bn = body, nn.BatchNorm2d(32, **norm_settings)
        self.conv, self.next_conv = nn.Conv2d(8, 32, 1, bias=False), nn.Conv2d(32, 8, 1)
        randomised(self)

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_bottlenecks(device, dtype):
    plans = check(bottlenecks(), images(device), steps=2, dtype=dtype)
    assert units(plans) == FORWARD
    assert units(plans, "backward") == {"conv+add+relu": 3, "relu": 1}
    assert [p._problem.factor for p in plans if p.pattern == "conv+add+relu"] == [1, 2, 1]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_region_that_may_be_replayed_is_fused(device, monkeypatch):
    emulator.install(monkeypatch)
    model = randomised(nn.Sequential(*stage(8, 8, blocks=1)))
    assert units(check(model, images(device), replay=True))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_replayed(device):
    plans = check(bottlenecks(), images(device), steps=6, replay=True)
    assert units(plans) == FORWARD
    assert all(plan.replayed for plan in plans)


def test_small_layers_stay_apart(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_OUTPUT_BYTES", 2 * 8 * 32 * 12 * 12)
    plans = check(bottlenecks(), images(device))
    assert units(plans) == {"conv+bn+conv+bn+add+relu": 1, "conv+bn+add+relu": 1}


def test_many_channels_stay_apart(device):
    """There a second pass over collinear channels would make the route slower than stock."""
    taken = [
        rules.gram_pays(torch.device(device), 2**20, [channels], 2048) for channels in (256, 264)
    ]
    assert taken == [True, False]


def test_sizes_may_change(device):
    model = bottlenecks()
    for shape in ((8, 8, 12, 12), (5, 8, 11, 13), (3, 8, 15, 9)):
        assert units(check(copy.deepcopy(model), images(device, shape))) == FORWARD
    fused = cudnnfuse.fuse(model.to(device, memory_format=torch.channels_last))
    for shape in ((8, 8, 12, 12), (5, 8, 11, 13), (3, 8, 15, 9)):
        with cudnnfuse.record() as plans:
            step(fused, images(device, shape))
        assert units(plans) == FORWARD


def with_drop_path(net, x):
    kept = torch.rand(len(x), 1, 1, 1, device=x.device).gt(0.3)
    skip = net.conv(x * 2)
    return F.relu(net.bn(net.conv(x)) * kept.to(skip.dtype) / 0.7 + skip)


def with_the_weight_changed(net, x):
    y = net.conv(x)
    net.conv.weight.data.mul_(0.5)
    return net.bn(y).detach()


def with_the_input_changed(net, x):
    x = x.detach() * 1
    y = F.conv2d(x, net.conv.weight.detach())
    x.mul_(0)
    return net.bn(y), x


def with_the_result_changed(net, x):
    y = net.bn(net.conv(x))
    y[:, :4] *= 2
    return net.next_conv(y)


BODIES = {
    "silu": (
        lambda net, x: net.next_conv(F.silu(net.bn(net.conv(x)))),
        "conv+bn+silu",
        "conv+silu",
    ),
    "follower": (
        lambda net, x: net.next_conv(F.relu(net.bn(net.conv(x)))),
        "conv+bn+relu",
        "conv+relu",
    ),
    "returned": (
        lambda net, x: (y := net.bn(net.conv(x)).relu(), net.next_conv(y)),
        "conv+bn+relu",
        "relu",
    ),
    "drop-path": (with_drop_path, "conv+bn+mul+add+relu", "relu+scale"),
    "result changed": (with_the_result_changed, "conv+bn", None),
    "convolution read twice": (lambda net, x: (y := net.conv(x), net.bn(y)), None, None),
    "weight changed": (with_the_weight_changed, None, None),
    "input changed": (with_the_input_changed, None, None),
}


@pytest.mark.parametrize("name", BODIES)
def test_what_lies_round_a_unit(device, name):
    body, forward, backward = BODIES[name]
    plans = check(Widening(body), images(device))
    assert (list(units(plans)), list(units(plans, "backward"))) == (
        [forward] * bool(forward),
        [backward] * bool(backward),
    )


@pytest.mark.parametrize(
    "settings", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_a_norms_settings(device, settings):
    model = Widening(lambda net, x: net.bn(net.conv(x)).relu(), **settings)
    assert units(check(model, images(device), steps=2)) == {"conv+bn+relu": 1}


def test_channels_first_and_fp32_stay_apart(device):
    model, input = cudnnfuse.fuse(bottlenecks().to(device)), images(device)
    with cudnnfuse.record() as plans:
        step(model, input.contiguous())
        model.to(memory_format=torch.channels_last)(input)
    assert plans
    assert not units(plans)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_counts_the_batch_once(device, reentrant):
    def call(twin):  # a stock model would count it twice
        return partial(checkpoint, twin, use_reentrant=reentrant) if twin is model else twin

    model = randomised(nn.Sequential(*stage(8, 8)))
    assert set(units(check(model, images(device), call))) == set(FORWARD)


def test_a_selective_checkpoints_policy_sees_the_convolution(device):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])

    def body(net, x):
        return checkpoint(
            lambda x: net.bn(net.conv(x)), x, use_reentrant=False, context_fn=contexts
        )

    plans = check(Widening(body, track_running_stats=False), images(device))
    assert {plan.pattern for plan in plans} == {"bn"}


def test_a_warm_up_without_units_still_serves(device, monkeypatch):
    def miss(op):
        raise CacheMiss("gram was not warmed up")

    with monkeypatch.context() as patch:
        patch.setattr(rules, "MIN_OUTPUT_BYTES", 2**40)
        expected = {plan._problem for plan in check(bottlenecks(), images(device))}
    monkeypatch.setattr(passes.ConvNormOp, "prepare", miss)
    with pytest.warns(UserWarning, match="run apart: gram was not warmed up"):
        assert {plan._problem for plan in check(bottlenecks(), images(device))} == expected


def test_explain(device):
    model = bottlenecks().to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        report = cudnnfuse.explain(model, images(device))
    assert (report.total, report.fused) == (14, 14)
    assert Counter(row.pattern for row in report.rows) == {
        "bn+relu": 8,
        "conv+bn+conv+bn+add+relu": 4,
        "conv+bn+add+relu": 2,
    }
