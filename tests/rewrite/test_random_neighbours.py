"""Random pointwise steps, writes and views around norms give what stock gives."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .twins import CHANNELS, Net, Twins, forward_and_backward, patterns, sample

# `a` is usually the latest value, and `b` is any. None of these has a pole or grows fast.
STEPS = [
    *["n.a(a)", "n.b(a)", "n.c(n.conv(a))", "n.conv(a)"] * 2,
    *("a.relu()", "a.relu_()", "a.sigmoid()", "a.tanh_()", "F.silu(a, inplace=True)"),
    *("a * a.sigmoid()", "a.mul_(a.detach().sigmoid())", "a * F.relu6(a + 3) / 6", "F.softplus(a)"),
    *("a.clamp(-1, 2)", "a.clamp_(min=-0.5)", "torch.where(a > 0.3, a, a * 0.1)", "a.abs()"),
    *("a * 0.5", "a.mul_(1.5)", "a - 1", "1 - a", "a.add_(0.25)", "a / 3"),
    *("a * n.gamma", "n.gamma * a", "a.mul_(n.gamma)", "a + n.gamma", "a - n.gamma"),
    *("a * n.a.running_var.view(-1, 1, 1).clone()", "a + n.b.running_mean.view(-1, 1, 1)"),
    *("a + b", "a + b", "a.add_(b)", "a * b.tanh()", "a[:]", "a.view_as(a)", "a.detach()"),
    *("F.dropout(a, 0.0)", "F.dropout(a, 0.5, False, True)", "F.dropout2d(a, 0.5, False)"),
    *("(n.gamma.data.mul_(0.9), a)[1]", "(b.data.mul_(0.5), a)[1]"),
]


def random_program(generator, writes_data):
    lines, count = ["def body(n, v0):", "    v1 = n.a(v0)"], generator.randint(4, 9)
    for at in range(2, count):
        a = at - 1 if generator.random() < 0.8 else generator.randrange(at)
        step = generator.choice(STEPS if writes_data else STEPS[:-2])
        lines.append(f"    a, b = v{a}, v{generator.randrange(at)}; v{at} = {step}")
    kept = [f"v{at}" for at in range(count - 1) if generator.random() < 0.1]
    return "\n".join([*lines, f"    return v{count - 1}, {', '.join(kept)}"])


def compare(source, has_gradients):
    """The patterns that ran. There are none if stock refuses the program."""
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    net, x = Net(scope["body"]).double(), sample(dtype=torch.float64)
    net.gamma = nn.Parameter(torch.randn(CHANNELS, 1, 1, dtype=torch.float64))
    with torch.set_grad_enabled(has_gradients):
        try:
            forward_and_backward(copy.deepcopy(net), [x])
        except RuntimeError:
            return set()
        return set(patterns(Twins(net).check(x)))


@pytest.mark.parametrize(
    "first", [pytest.param(at, marks=[pytest.mark.slow] * (at > 0)) for at in range(0, 600, 40)]
)
def test_fused_equals_stock(first):
    found = set()
    for seed in range(first, first + 40):
        has_gradients = seed % 4 > 0  # Autograd does not notice a write through `.data`.
        source = random_program(random.Random(seed), writes_data=not has_gradients)
        try:
            found |= compare(source, has_gradients)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error
    assert len(found) > 5
