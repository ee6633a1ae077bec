"""A channels-first model is replayed channels-last, and replay's copies do the conversions."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from cudnnfuse._api import convert
from cudnnfuse._ops.conv import rules

from ..layout.channels_first import SHAPES, net_of
from ..twins import sample
from .loops import WARM, compare_loop, descend, gradients, loss_of
from .test_repeatability import run_twins


@pytest.fixture(autouse=True)
def always_channels_last(monkeypatch):
    monkeypatch.setattr(rules, "chooses_layouts", lambda device: True)
    monkeypatch.setattr(rules, "channels_last_pays", lambda output, window: True)
    monkeypatch.setattr(rules, "layout_pays", lambda saved, converted: True)


def block(n, x):
    y = F.silu(n.a(n.first(x)))
    return F.silu(n.b(n.conv(y)) + y)


def two_results(n, x):
    y = F.silu(n.a(n.first(x)))
    return y, n.b(n.conv(y)).mean(2, keepdim=True)


def images(net, rank):
    weight = net.conv.weight
    return sample(SHAPES[rank], weight.device, channels_last=False).to(weight.dtype)


@pytest.mark.parametrize("body", [block, two_results])
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_values_and_strides_are_stock_s(device, launches, groups, rank, body, monkeypatch):
    def step(net, index):
        x = images(net, rank).requires_grad_()
        outputs = net(x)
        wanted = x, *net.first.parameters(), *net.conv.parameters()
        grads = torch.autograd.grad(loss_of(outputs), wanted, retain_graph=index == WARM + 1)
        if index == WARM + 1:  # A backward of a new kind runs through the captured autograd graph.
            grads += torch.autograd.grad(loss_of(outputs), wanted[1:2])
        for each in tree_leaves((outputs, grads)):
            assert each.stride() == torch.empty(each.shape).stride()
        descend(net)
        return [each.detach() for each in tree_leaves(outputs)], grads

    copies, real = [], convert.set_strides_of_copy
    monkeypatch.setattr(convert, "set_strides_of_copy", lambda *x: copies.append(real(*x)))
    counts = compare_loop(net_of(body, rank).to(device), step, launches, steps=WARM + 5)
    assert counts[-1] == (2 if body is block else 4)
    assert copies and groups


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_replay_changes_no_bit_under_autocast(device, launches, groups, dtype):
    def step(net, context):
        with torch.autocast(device, dtype):
            output = net(images(net, 4))
        output.float().sin().sum().backward()
        assert all(x.grad is None or x.grad.stride() == x.stride() for x in net.parameters())
        grads = gradients(net)
        descend(net)
        return output.detach(), grads

    net = net_of(block, first=torch.nn.Conv2d(8, 8, 1)).to(device)
    run_twins(lambda: net, step, WARM + 3, launches)
    assert groups == [2]  # The norms have taken in the biases.
