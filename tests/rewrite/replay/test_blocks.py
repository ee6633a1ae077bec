"""Dense blocks, gates and pools are replayed."""

import torch
import torch.nn.functional as F

import cudnnfuse

from ..blocks.networks import EVERY_PATTERN, every_pattern, fused_patterns, gate_of, layer, network
from .loops import WARM, compare_loop, plain_step


def test_a_steady_loop(device, launches):
    net = network(lambda n, x: every_pattern(n, x) / 8).to(device)
    assert compare_loop(net, plain_step, launches)[WARM:] == [2] * 3
    with cudnnfuse.record() as plans:
        plain_step(net)
    assert all(plan.replayed for plan in plans)
    assert fused_patterns(plans) == fused_patterns(plans, "backward") == EVERY_PATTERN


def test_a_gate_with_a_drop_path_and_two_readers(device, launches):
    def body(n, x):
        mask = x.detach()[:, :1, :1, :1] > 0
        maps = n.a(x)
        y = F.silu(maps * gate_of(n, maps) * mask / 0.5 + x.sin())
        return (n.grow[0](y) + y.mean((2, 3), keepdim=True)) / 8

    net = network(body).to(device)
    assert compare_loop(net, plain_step, launches)[WARM:] == [2] * 3
    with cudnnfuse.record() as plans:
        plain_step(net)
    assert fused_patterns(plans, "backward") == {"bn+mean": 1, "bn+gate+add+silu": 1}


def test_a_block_starts_anew_in_each_segment(device, launches):
    def returns_a_feature(n, x):
        features = [x]
        for at in range(4):
            features.append(layer(n, at, torch.cat(features, 1)) / 8)
        return features[2], features[4] / 8

    net = network(returns_a_feature).to(device)
    assert compare_loop(net, plain_step, launches)[-1] == 4
    with cudnnfuse.record() as plans:
        plain_step(net)
    assert [plan._problem.added for plan in plans if plan.op == "dense_layer"][:4] == [8, 8, 24, 8]
