"""Small networks with dense blocks, gates and pools, wired by `body(net, x)`."""

import os
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.oracle import random_norm

from ..twins import CHANNELS, Net, Twins, assert_ran_on, patterns, sample


def network(body):
    """`norms[i]` takes i + 1 features, and `grow[i]` makes another of them."""
    widths = [CHANNELS * count for count in (1, 2, 3, 4)]
    return Net(
        body,
        norms=nn.ModuleList(random_norm(4, width, "cpu") for width in widths),
        grow=nn.ModuleList(nn.Conv2d(width, CHANNELS, 1) for width in widths),
        fc=nn.Linear(CHANNELS, CHANNELS),
    )


def layer(n, at, joined):
    return n.grow[at](F.silu(n.norms[at](joined)))


def dense_block(n, x):
    features = [x]
    for at in range(2):
        features.append(layer(n, at, torch.cat(features, 1)))
    return layer(n, 2, torch.cat(features, 1))


def gate_of(n, maps):
    return n.conv(F.adaptive_avg_pool2d(maps, 1)).sigmoid()


def gated_block(n, x):
    maps = F.silu(n.a(x))
    return gate_of(n, maps) * maps


def residual_gated_block(n, x):
    maps = n.a(x)
    return F.silu(maps * gate_of(n, maps) + x.sin()).sin()


def every_pattern(n, x):
    return F.avg_pool2d(residual_gated_block(n, dense_block(n, x)), 2)


EVERY_PATTERN = {"cat+bn+silu": 3, "bn+mean": 1, "bn+gate+add+silu": 1, "avgpool": 1}


def fused_patterns(plans, direction="forward"):
    """Without the passes that only find statistics."""
    return {name: count for name, count in patterns(plans, direction).items() if name != "stats"}


def check(body, device, expected, prepare=lambda net: net, **data):
    """Compare a step with stock's, and what was fused with `expected`. Returns the plans.

    CUDA graphs and launch lists would cut the graph at each returned value, and only on a GPU.
    """
    net = prepare(network(body)).to(device, memory_format=torch.channels_last)
    with mock.patch.dict(os.environ, CUDNNFUSE_REPLAY="0"):
        twins = Twins(net)
    plans = twins.check(sample(device=device, **data))
    assert_ran_on(device, plans)
    assert fused_patterns(plans) == expected
    return plans
