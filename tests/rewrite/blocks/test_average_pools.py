"""Which average pools run on the project's plans, and what becomes of global ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnnfuse._ops.norm.passes import NormOp

from ..twins import Net, Twins, assert_ran_on, patterns, sample


def after_a_norm(n, x):
    return n.pool(n.conv(F.silu(n.a(x))))


@pytest.mark.parametrize(
    ("pool", "is_taken"),
    [
        (nn.AvgPool2d(2), True),
        (nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False), True),
        (nn.AvgPool2d((3, 2), (1, 2), (1, 0)), True),
        (nn.AvgPool2d(4), True),
        (nn.AvgPool2d(5, 1), False),
        (nn.AvgPool2d(2, divisor_override=3), False),
    ],
    ids=str,
)
def test_what_is_taken(device, pool, is_taken):
    twins, input = Twins(Net(after_a_norm, pool=pool).to(device)), sample(device=device)
    plans = twins.check(input)
    assert_ran_on(device, plans)
    assert patterns(plans, "backward") == {"bn+silu": 1} | ({"avgpool": 1} if is_taken else {})
    assert twins.call(input).stride() == twins.stock.float()(input).stride()


@pytest.mark.parametrize(
    "pool",
    [
        lambda h: F.adaptive_avg_pool2d(h, 1),
        lambda h: h.mean((2, 3)),
        lambda h: h.mean((-1, -2), keepdim=True),
        lambda h: h.flatten(2).mean(2),
        lambda h: F.avg_pool2d(h, (6, 5)),
    ],
)
def test_a_global_pool_sends_back_a_channels_last_gradient(device, pool, monkeypatch):
    grads, backward = [], NormOp.backward
    monkeypatch.setattr(
        NormOp, "backward", lambda op, *rest: grads.extend(rest[0]) or backward(op, *rest)
    )
    twins = Twins(Net(lambda n, x: pool(torch.relu(n.a(x) + x))).to(device))
    input = sample(device=device)
    assert patterns(twins.check(input), "backward") == {"bn+add+relu": 1}
    assert [grad.stride() for grad in grads] == [input.stride()]
    assert twins.call(input).stride() == twins.stock(input.double()).stride()


def test_maps_that_change_in_the_middle_of_a_mean():
    def body(n, x):
        maps = n.conv(n.a(x))
        merged = maps.flatten(2)
        maps.mul_(2)
        return merged.mean(2)

    Twins(Net(body)).check(sample())


def test_a_pool_makes_no_norm_copy_what_it_saves():
    twins = Twins(Net(lambda n, x: F.avg_pool2d(F.leaky_relu(n.a(x) + x.sin()), 2)))
    twins.check(input := sample().requires_grad_())
    with torch.profiler.profile(acc_events=True) as profile:
        twins.call(input)
    copies = [event for event in profile.events() if event.name == "aten::clone"]
    assert not [event for event in copies if event.cpu_parent.name == "FusedOp"]


def test_channels_first_is_left_alone():
    twins = Twins(Net(after_a_norm, pool=nn.AvgPool2d(2)))
    assert patterns(twins.check(sample(channels_last=False))) == {"bn+silu": 1}
