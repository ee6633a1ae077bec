"""A captured backward applies the earliest norms again, and gets the bits that forward stored."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._api import padding
from cudnnfuse._ops.conv import rules
from cudnnfuse._rewrite.replay import recomputation
from cudnnfuse._rewrite.rules import padding as padding_rules

from ..twins import CHANNELS
from .loops import STEPS, WARM, always, batch, compare_loop, gradients, loss_of, network, plain_step
from .test_donation import for_chosen_inputs, keeping_the_graph, once, with_a_penalty


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(recomputation, "MIN_BYTES", 1000)


def two_readers(n, x):
    y = F.silu(n.a(x))
    return n.head(F.silu(n.b(n.conv(y))).mean((2, 3))) + y.sin().mean()


def grouped(n, x):
    y = n.group(x + n.conv.bias[:, None, None])
    return n.head(F.silu(n.b(n.conv(F.silu(y)))).mean((2, 3)))


def projected(n, x):
    y = F.silu(n.a(x) + n.c(x.sin()))
    return n.head(F.silu(n.b(n.conv(y))).mean((2, 3)))


PATTERNS = {two_readers: ["bn+silu"] * 2, grouped: ["gn+silu"], projected: ["bn+bn+add+silu"]}


def forwards_in_backward(net, x):
    loss = loss_of(net(x))
    with cudnnfuse.record() as plans:
        loss.backward()
    return [plan.pattern for plan in plans if plan.direction == "forward" and plan.replayed]


@pytest.mark.parametrize("backward", [once, keeping_the_graph, for_chosen_inputs, with_a_penalty])
@pytest.mark.parametrize("body", PATTERNS)
def test_every_backward_gets_the_dropped_tensors(device, body, backward, launches, at_any_size):
    def step(net, index):
        x = batch(net).contiguous().requires_grad_()
        net.zero_grad()
        (backward if index >= WARM else once)(loss_of(net(x)), x)
        return x.grad, gradients(net)

    net = network(device, body, group=nn.GroupNorm(2, CHANNELS))
    assert compare_loop(net, step, launches)[WARM - 1] == 2
    assert forwards_in_backward(net, batch(net).contiguous().requires_grad_()) == PATTERNS[body]


def test_the_norm_may_be_stepped_before_a_later_layers_backward(device, launches, at_any_size):
    def step(net, index):
        loss = loss_of(net(batch(net)))
        if index < WARM:
            return loss.backward()
        with torch.no_grad():
            net.a.weight.mul_(2), net.a.bias.add_(1)
        return torch.autograd.grad(loss, net.conv.weight)

    net = network(device, two_readers)
    compare_loop(net, step, launches)
    assert forwards_in_backward(net, batch(net))


def test_an_output_that_is_changed_later_is_kept(device, launches, at_any_size):
    def changed(n, x):
        y = F.silu(n.a(x))
        y.detach().mul_(2)
        return n.head(F.silu(n.b(n.conv(y))).mean((2, 3)))

    net = network(device, changed)
    assert compare_loop(net, plain_step, launches)[-1] == 2
    assert not forwards_in_backward(net, batch(net))


def test_a_changed_output_of_a_fallback_is_kept(device, launches, at_any_size, monkeypatch):
    def changed(n, x):
        y = F.silu(n.wide(n.grouped(n.up(x))))
        y.detach().mul_(2)
        return two_readers(n, n.down(y))

    monkeypatch.setattr(rules, "padding_pays", lambda like, shape: True)
    monkeypatch.setattr(padding_rules, "ELEMENTS", {torch.float32})
    monkeypatch.setattr(padding, "is_supported", lambda *tensors: False)
    up, down = nn.Conv2d(CHANNELS, 12, 1), nn.Conv2d(12, CHANNELS, 1)
    grouped, wide = nn.Conv2d(12, 12, 3, groups=2), nn.BatchNorm2d(12)
    net = network(device, changed, up=up, grouped=grouped, wide=wide, down=down)
    assert compare_loop(net, plain_step, launches)[-1] == 2
    assert not forwards_in_backward(net, batch(net))


def test_a_norm_of_a_dropped_tensor_is_kept(device, launches, at_any_size):
    def chained(n, x):
        return two_readers(n, F.silu(n.c(x)))

    net = network(device, chained)
    assert compare_loop(net, plain_step, launches)[-1] == 2
    assert forwards_in_backward(net, batch(net)) == ["bn+silu"]  # for the second norm's backward


def test_sizes_that_change_are_not_recomputed(device, launches, at_any_size):
    def step(net, index):
        loss_of(net(batch(net, 5 if index else 4))).backward()

    net = network(device, two_readers)
    assert compare_loop(net, step, launches)[-1] == 2
    assert not forwards_in_backward(net, batch(net, 5))


def test_small_tensors_are_kept(device, launches):
    net = network(device, two_readers)
    assert compare_loop(net, plain_step, launches)[-1] == 2
    assert not forwards_in_backward(net, batch(net))


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda width: nn.GroupNorm(8, width)])
def test_replay_needs_no_more_memory_and_gives_the_same_bits(norm):
    def trained(net):
        for _ in range(STEPS):
            net.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", torch.bfloat16):
                net(x).mean().backward()
        return torch.cuda.max_memory_allocated() - before, [*gradients(net), *net.buffers()]

    layers = [
        nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), norm(64), nn.SiLU()) for _ in range(12)
    ]
    net = nn.Sequential(*layers, nn.Conv2d(64, 8, 1), nn.AvgPool2d(8)).cuda()
    x = torch.randn(32, 64, 128, 128, device="cuda", dtype=torch.bfloat16)
    eager_bytes, expected = trained(cudnnfuse.fuse(copy.deepcopy(net), replay=False))
    replayed_bytes, results = trained(always(net))
    assert all(map(torch.equal, results, expected))
    assert replayed_bytes <= 1.03 * eager_bytes
    with torch.autocast("cuda", torch.bfloat16):
        assert forwards_in_backward(net, x)
