"""The work of rewriting a graph grows in step with its layers. It is counted, not timed."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._rewrite import backend

from .twins import sample

WIDTH = 4
PACKAGE = str(Path(cudnnfuse.__file__).parent)


class Layers(nn.Module):
    """`body(layers, x)`, where each layer is a norm, a ReLU in place and a convolution."""

    def __init__(self, body, count):
        super().__init__()
        self.body = body
        widths = [WIDTH * (at + 1 if "dense" in body.__name__ else 1) for at in range(count)]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(True), nn.Conv2d(width, WIDTH, 1))
            for width in widths
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(WIDTH) for _ in widths)

    def forward(self, x):
        return self.body(list(zip(self.layers, self.norms, strict=True)), x)


def flat_dense_block(layers, x):
    features = [x]
    for layer, _ in layers:
        features.append(layer(torch.cat(features, 1)))
    return torch.cat(features, 1)


def dense_block_of_norms(layers, x):
    features = [x]
    for layer, norm in layers:
        features.append(norm(layer(torch.cat(features, 1))).relu_())
    return torch.cat(features, 1)


def nested_dense_block(layers, x):
    for layer, _ in layers:
        x = torch.cat([x, F.dropout(layer(x), 0.0)], 1)
    return x


def gated_blocks(layers, x):
    for layer, norm in layers:
        maps = norm(layer(x))
        x = F.silu(maps * maps.mean((2, 3), keepdim=True).sigmoid() + x)
    return x


def a_running_total(layers, x):
    total = x.sin()
    for layer, _ in layers:
        total.add_(x := layer(x))
    return total


def a_sum_of_branches(layers, x):
    return sum([norm(layer(x)) for layer, norm in layers])


def a_wide_concatenation(layers, x):
    return torch.cat([norm(layer(x)).relu() for layer, norm in layers], 1)


def a_concatenation_of_convolutions(layers, x):
    return torch.cat([layer(x) for layer, _ in layers], 1)


def long_skips(layers, x):
    skips = []
    for layer, norm in layers:
        skips.append(norm(x := layer(x)))
    for skip in reversed(skips):
        x = (x + skip).relu_()
    return x


class _CountedError(BaseException):
    """Ends the compilation, as the graph need not run."""


def work_per_layer(body, count):
    """In lines of our code that run, and calls of any Python function."""
    lines = 0

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    def counting(module, inputs):
        earlier = sys.gettrace()
        sys.settrace(count_line)
        try:
            backend.backend(module, inputs)
        finally:
            sys.settrace(earlier)
        raise _CountedError

    torch.compiler.reset()
    model = Layers(body, count).to(memory_format=torch.channels_last)
    with pytest.raises(_CountedError):
        torch.compile(model, backend=counting, fullgraph=True)(sample((2, WIDTH, 3, 3)))
    return lines / count


SLOW_BODIES = [
    flat_dense_block,
    nested_dense_block,
    gated_blocks,
    a_sum_of_branches,
    a_wide_concatenation,
    a_concatenation_of_convolutions,
]


@pytest.mark.parametrize(
    "body",
    [
        dense_block_of_norms,
        a_running_total,
        long_skips,
        *(pytest.param(body, marks=pytest.mark.slow) for body in SLOW_BODIES),
    ],
    ids=lambda body: body.__name__,
)
def test_the_work_for_each_layer_does_not_grow(body):
    assert work_per_layer(body, 32) < 1.25 * work_per_layer(body, 8)
