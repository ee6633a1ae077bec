"""Autocast upsamples in fp32 on a GPU, which a trace does not show. Results keep stock's dtype."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse

from .test_joins import SHAPE, halved
from .twins import CHANNELS, Net, assert_ran_on, patterns, sample


@pytest.fixture(autouse=True)
def cpu_upsamples_as_a_gpu_does():
    def in_fp32(input, *settings):
        with torch.autocast("cpu", enabled=False):
            return torch.ops.aten.upsample_nearest2d.default(input.float(), *settings)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("upsample_nearest2d", in_fp32, "AutocastCPU")
        yield


def up(x):
    return F.interpolate(halved(x), scale_factor=2)


def without_autocast(n, y):
    with torch.autocast(y.device.type, enabled=False):
        large = up(y)
    return n.a(y) + large, up(y).sin() + n.b(y)


def added_in_place(n, y):
    total = n.a(y).sin() * 2
    total += up(y)
    return total


def around_checkpoints(n, y):
    inside = checkpoint(lambda large: n.a(y) + large, up(y), use_reentrant=False)
    return inside, checkpoint(up, y, use_reentrant=False) + n.b(y)


CASES = {
    "cat": (lambda n, y: torch.cat([up(y), n.a(y)], 1), {"bn": 1}),
    "cat, convolved": (
        lambda n, y: n.wide(torch.cat([up(y), n.a(y)], 1)),
        {"bn+cat": 1, "upsample+cat": 1},
    ),
    "sum": (lambda n, y: n.a(y) + up(y), {"bn": 1, "upsample+add": 1}),
    "sum, convolved": (lambda n, y: n.second(n.a(y) + up(y)), {"bn": 1, "upsample+add": 1}),
    "sum in place": (added_in_place, {"bn": 1, "upsample+add": 1}),
    "a residual": (lambda n, y: up(y).chunk(1)[0].sin() + n.a(y), {"bn": 1}),
    "narrow again": (lambda n, y: n.second(up(y)) + n.a(y), {"bn+add": 1}),
    "without autocast": (without_autocast, {"bn+add": 1, "bn": 1}),
    "its dtype is read": (lambda n, y: n.a(y).sin().to(up(y).dtype), {"bn": 1}),
    "checkpoints": (around_checkpoints, {"bn": 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_value_is_narrow_only_where_that_does_not_show(device, name):
    body, expected = CASES[name]
    children = {"wide": nn.Conv2d(2 * CHANNELS, 4, 1), "second": nn.Conv2d(CHANNELS, CHANNELS, 1)}
    stock = Net(lambda n, x: [body(n, n.conv(x).tanh())], **children).to(device)
    model = cudnnfuse.fuse(copy.deepcopy(stock))
    for batch in (4, 3):
        x = sample((batch, *SHAPE[1:]), device)
        with torch.autocast(device, torch.bfloat16), cudnnfuse.record() as plans:
            outputs = [torch.utils._pytree.tree_leaves(net(x)) for net in (model, stock)]
        assert_ran_on(device, plans)
        assert patterns(plans) == expected
        for ours, theirs in zip(*outputs, strict=True):
            assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
            # Stock rounds each step to bf16.
            allowed = 2 * torch.finfo(torch.bfloat16).eps * float(theirs.detach().abs().max())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed)
        if name.endswith("convolved"):
            assert not any(getattr(plan._problem, "wide", False) for plan in plans)
            assert {plan._problem.dtype for plan in plans} == {torch.bfloat16}
