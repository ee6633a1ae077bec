"""Fusions combine with each other, and the order of independent statements changes none."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from ..twins import patterns
from .mixed import check, images, randomised


class Wired(nn.ModuleDict):
    def __init__(self, body, **children):
        super().__init__(children)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def widening(norm=nn.BatchNorm2d):
    """A 1x1 convolution that takes the Gram route, and its norm."""
    return randomised(nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), norm(16)))


def in_eval(channels):
    return nn.BatchNorm2d(channels).eval().requires_grad_(False)


def run(device, body, **children):
    plans = check(Wired(body, **children), images(device))
    return {plan.pattern for plan in plans if plan.direction == "forward"} - {"gram", "stats"}


def other():
    return nn.Conv2d(8, 16, 3, padding=1, bias=False)


NORMS = pytest.mark.parametrize("norm", [nn.BatchNorm2d, in_eval], ids=["training", "frozen"])


@NORMS
def test_a_convolution_and_norm_with_a_prelu(device, norm):
    found = run(device, lambda n, x: n.prelu(n.a(x)), a=widening(norm), prelu=nn.PReLU(16))
    assert found == {"conv+bn+prelu"}


@NORMS
def test_a_convolution_and_norm_with_an_add_after_the_activation(device, norm):
    found = run(device, lambda n, x: n.b(x) + n.a(x).relu(), a=widening(norm), b=other())
    assert found == {"conv+bn+relu+add"}


def only_concatenated(n, x):
    return torch.cat([n.b(x), n.a(x).relu()], 1).mul_(2)


def also_read(n, x):
    y = n.a(x).relu()
    return torch.cat([y, n.b(x)], 1).mul_(2), y.sin()


def concatenated_twice(n, x):
    y = n.a(x).relu()
    return torch.cat([y, n.b(x), y], 1).mul_(2)


def concatenated_in_parts(n, x):
    left, right = n.a(x).relu().chunk(2, 1)
    return torch.cat([left, right, right.sin()], 1).mul_(2)


@pytest.mark.parametrize(
    "body", [only_concatenated, also_read, concatenated_twice, concatenated_in_parts]
)
def test_a_convolution_and_norm_write_into_a_concatenation(device, body):
    assert run(device, body, a=widening(), b=other()) - {"cat"} == {"conv+bn+relu+cat"}


def test_a_frozen_one_does_too(device):
    found = run(device, also_read, a=widening(in_eval), b=other())
    assert found == {"conv+bn+relu+cat", "cat"}


def test_a_written_out_norm_keeps_its_fp32_result_out_of_the_concatenation(device):
    def body(n, x):
        return torch.cat([n.a(x).relu(), n.b(x).relu()], 1)

    a, b = (widening(FrozenBatchNorm2d) for _ in range(2))
    assert run(device, body, a=a, b=b) == {"conv+bn+relu"}


def excited(n, x):
    maps = n.norm(n.c(x)).relu()
    return maps * n.scale(maps.mean((2, 3), keepdim=True)).sigmoid()


def excitation():
    return {"c": other(), "norm": nn.BatchNorm2d(16), "scale": nn.Conv2d(16, 16, 1)}


def test_an_excitation_writes_into_a_concatenation(device):
    def body(n, x):
        return torch.cat([n.a(x).relu(), excited(n, x)], 1).mul_(2)

    found = run(device, body, a=widening(), **excitation())
    assert found == {"conv+bn+relu+cat", "bn+relu+mean", "bn+relu+gate+cat"}


def test_an_excitation_with_another_reader_is_copied(device):
    def body(n, x):
        y = excited(n, x)
        return torch.cat([n.a(x).relu(), y], 1).mul_(2), y.sin()

    found = run(device, body, a=widening(), **excitation())
    assert found == {"conv+bn+relu+cat", "bn+relu+mean", "bn+relu+gate", "cat"}


@pytest.mark.parametrize(
    ("activation", "words"),
    [(nn.ReLU(inplace=True), "relu"), (F.silu, "silu"), (lambda y: y * y.sigmoid(), "silu")],
)
def test_a_bias_and_an_activation_with_no_norm(device, activation, words):
    def body(n, x):
        y = n.a(x).relu()
        return activation(n.head(y)), activation(y.sin() + n.head.bias.view(-1, 1, 1).bfloat16())

    plans = check(Wired(body, a=widening(), head=nn.Conv2d(16, 16, 3)), images(device))
    assert patterns(plans)[f"bias+{words}"] == 2


def test_a_bias_that_changes_before_the_activation_is_read_in_time(device):
    def body(n, x):
        y = n.head(n.a(x).relu())
        n.head.bias.data.mul_(2)
        return y.relu()

    assert "bias+relu" not in run(device, body, a=widening(), head=nn.Conv2d(16, 16, 3))


STATEMENTS = {  # each value's operands, and how it is computed
    "wide": ("x", lambda n, x: n.a[0](x)),
    "normalised": ("wide", lambda n, y: n.a[1](y)),
    "first": ("normalised", lambda n, y: y.relu_()),
    "convolved": ("x", lambda n, x: n.c(x)),
    "maps": ("convolved", lambda n, y: F.silu(n.norm(y))),
    "means": ("maps", lambda n, y: y.mean((2, 3), keepdim=True)),
    "scale": ("means", lambda n, y: n.scale(y).sigmoid()),
    "excited": ("maps scale", lambda n, y, scale: y * scale),
    "biased": ("x", lambda n, x: n.biased(x)),
    "left": ("biased", lambda n, y: n.left(y)),
    "rows": ("shortcut", lambda n, y: y[:, :, 1:]),
    "shortcut": ("x", lambda n, x: n.b(x)),
    "right": ("shortcut", lambda n, y: n.right(y)),
    "both": ("left right", lambda n, a, b: a + b),
    "second": ("both", lambda n, y: y.relu()),
    "joined": ("first excited second", lambda n, *parts: torch.cat(parts, 1)),
    "small": ("x", lambda n, x: n.down(x)),
    "large": ("small", lambda n, y: F.interpolate(y, scale_factor=4)),
    "total": ("joined large", lambda n, a, b: a + b),
    "side": ("total", lambda n, y: y.sin()),
    "sum": ("side total", lambda n, a, b: a + b),
    "skip": ("sum", lambda n, y: y.cos()),
    "last": ("sum", lambda n, y: n.last(y).relu()),
}


def shuffled(seed):
    generator, order = random.Random(seed), []
    while waiting := [name for name in STATEMENTS if name not in order]:
        ready = [name for name in waiting if {"x", *order} >= set(STATEMENTS[name][0].split())]
        order.append(generator.choice(ready))
    return [(name, STATEMENTS[name][0].split(), STATEMENTS[name][1]) for name in order]


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_independent_statements_changes_nothing(device, seed):
    def body(n, x):
        values = {"x": x}
        for name, operands, function in statements:
            values[name] = function(n, *[values[each] for each in operands])
        return values["last"], values["skip"], values["rows"].sin()

    statements = shuffled(seed)
    norms = {name: nn.BatchNorm2d(16) for name in ("left", "right")} | {"last": nn.BatchNorm2d(48)}
    others = {"b": other(), "biased": nn.Conv2d(8, 16, 3, 1, 1), "down": nn.Conv2d(8, 48, 4, 4)}
    assert run(device, body, a=widening(), **excitation(), **norms, **others) == {
        *("conv+bn+relu+cat", "bn+silu+mean", "bn+silu+gate+cat", "bn+bn+add+relu+cat"),
        *("bias", "upsample+add", "add+bn+relu"),
    }
