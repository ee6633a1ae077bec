"""A parameter may be stepped before a backward that, in stock, would not have read it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules

from .twins import patterns, sample

WIDTH = 64


class Branches(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.scale = body, nn.Parameter(torch.rand(WIDTH, 1, 1))
        self.branch = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
        self.widen = nn.Conv2d(WIDTH // 2, WIDTH, 1, bias=False)
        self.narrow = nn.Conv2d(WIDTH, WIDTH // 2, 3, padding=1, bias=False)
        self.bn, self.prelu = nn.BatchNorm2d(WIDTH), nn.PReLU(WIDTH)
        self.frozen = nn.BatchNorm2d(WIDTH).eval().requires_grad_(False)

    def forward(self, x):
        return self.body(self, x, self.branch(x).sin())


def widened(n, x):
    return n.widen(n.narrow(x).sin())


def sum_alone(n, x, branch):
    total = x + branch
    return total.sin() + n.narrow(n.bn(total).relu()).detach().mean()


# The pattern, the program, the parameter that is stepped, and the one whose gradient follows.
NORM, BRANCH = "bn.weight", "branch.weight"
CASES = [
    ("bn+add+relu", lambda n, x, r: (n.bn(x) + r).relu(), NORM, BRANCH),
    ("bn+add+silu", lambda n, x, r: F.silu(n.bn(x) + r), NORM, BRANCH),
    ("bn+silu+add", lambda n, x, r: F.silu(n.bn(x)) + r, NORM, BRANCH),
    ("bn+prelu", lambda n, x, r: n.prelu(n.bn(x)), NORM, "prelu.weight"),
    ("bn+prelu+add", lambda n, x, r: n.prelu(n.bn(x)) + r, "prelu.weight", BRANCH),
    ("add+bn+relu", sum_alone, NORM, BRANCH),
    ("bn+mul+add", lambda n, x, r: n.bn(x) * n.scale + r, "scale", BRANCH),
    ("conv+bn+add+relu", lambda n, x, r: (n.bn(widened(n, x)) + r).relu(), NORM, BRANCH),
    (
        "conv+bn+add+relu",
        lambda n, x, r: (n.frozen(widened(n, x)) + r).relu(),
        "widen.weight",
        BRANCH,
    ),
]


@pytest.mark.parametrize(("pattern", "body", "stepped", "wanted"), CASES, ids=[x[0] for x in CASES])
def test_the_gradient_is_that_of_the_old_value(device, monkeypatch, pattern, body, stepped, wanted):
    def gradient(net, steps):
        parameters, old = dict(net.named_parameters()), net.get_parameter(stepped).detach().clone()
        loss = net(x).float().sin().sum()
        if steps:
            parameters[stepped].detach().neg_()
        (grad,) = torch.autograd.grad(loss, parameters[wanted])
        parameters[stepped].detach().copy_(old)
        return grad

    if device == "cpu":
        monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    for name in ("MIN_OUTPUT_BYTES", "MIN_BYTES_PER_CHANNEL"):
        monkeypatch.setattr(rules, name, 0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    stock = Branches(body).to(device, torch.bfloat16, memory_format=torch.channels_last)
    stock.scale.data = stock.scale.data.float()
    x = sample((2, WIDTH, 4, 4), device, torch.bfloat16)
    net = cudnnfuse.fuse(copy.deepcopy(stock))
    assert torch.equal(gradient(stock, steps=True), gradient(stock, steps=False))
    with cudnnfuse.record() as plans:
        assert torch.equal(gradient(net, steps=True), gradient(net, steps=False))
    assert pattern in patterns(plans)


@pytest.mark.parametrize("channels_last", [True, False])
def test_what_the_gradient_does_need_must_not_have_changed(device, channels_last):
    stock = Branches(lambda n, x, r: (n.bn(x) + r).relu()).to(device)
    x = sample((2, WIDTH, 4, 4), device, channels_last=channels_last)
    for net in stock, cudnnfuse.fuse(copy.deepcopy(stock)):
        output = net(x)
        loss = output.sum()
        net.bn.weight.detach().neg_()
        torch.autograd.grad(loss, net.branch.weight, retain_graph=True)
        for wanted in [net.bn.bias], [net.bn.bias, net.branch.weight], None:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward(inputs=wanted, retain_graph=True)
        if not channels_last:  # There is no mask, so backward reads the output.
            output.detach().zero_()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                torch.autograd.grad(loss, net.branch.weight, retain_graph=True)


def test_a_freed_graph_raises_torch_s_error(device):
    net = cudnnfuse.fuse(Branches(lambda n, x, r: (n.bn(x) + r).relu()).to(device))
    loss = net(sample((2, WIDTH, 4, 4), device)).sum()
    loss.backward(inputs=[net.bn.weight])
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward(inputs=[net.branch.weight])
