"""Random channels-first programs with views and writes give stock's values and strides."""

import random

import pytest
import torch
import torch.nn.functional as F

from ..twins import forward_and_backward, sample
from .channels_first import check, net_of

SHAPES = {3: (4, 8, 8), 4: (4, 8, 4, 4), 5: (3, 8, 4, 4, 4)}
# Each reads `{0}` and perhaps `{1}`, and yields a tensor of the same shape.
LAYERS = ["n.conv({0})", "n.a(n.first({0}))", "n.b(n.conv({0})).tanh()", "n.c({0})"]
STEPS = [
    *("{0} + {1}", "{0} * {1}.sin()", "{0}.add_({1})", "{0}.mul_(0.5)", "{0}.tanh()"),
    *("F.silu({0}, True)", "{0}.clone()", "{0}.float() if x.itemsize == 4 else {0}.double()"),
    *("{0}.contiguous()", "{0}.contiguous().view(len(x), -1).view(x.shape)", "{0}[:]"),
    *("{0}.reshape(-1).reshape(x.shape)", "{0}.flatten(2).sin().view(x.shape)", "{0}.detach()"),
    *("{0}.transpose(-1, -2)", "{0}.transpose(-1, -2).contiguous()", "{0}.view_as({1})"),
    "{0}.movedim(1, -1).contiguous().movedim(-1, 1)",
    *("torch.cat({0}.chunk(2, 1)[::-1], 1)", "torch.cat([{0}, {1}], 1)[:, 4:12]"),
    *("{0}[:, :1].expand(x.shape) + {1}", "{0} * {1}.mean(2, keepdim=True)", "{0}.flip(2)"),
    *("F.dropout({0}, 0.0)", "{0}.softmax(1)", "{0} * ({1}.stride(1) % 3 + {1}.is_contiguous())"),
    "F.pad({0}, (1, 0))[..., :-1]",
]
STATEMENTS = ["{0}[0].neg_()", "{0}[:, :2] = 0.5", "{0}.flatten(2)[..., 1] = 2", "print(end='')"]


def random_program(rng):
    values, lines = ["x"], []

    def emit(template):
        operands = rng.choice(values[-2:]), rng.choice(values)
        values.append(f"v{len(values)}")
        lines.append(f"{values[-1]} = {template.format(*operands)}")

    for layer in (LAYERS[1], *rng.choices(LAYERS, k=2)):
        emit(layer)
        for _ in range(rng.randint(1, 3)):
            emit(rng.choice(STEPS))
            if rng.random() < 0.15:
                lines.append(rng.choice(STATEMENTS).format(rng.choice(values)))
    results = ", ".join({values[-1]: 0, rng.choice(values): 0})
    return "\n    ".join(["def body(n, x):", *lines, f"return [{results}]"])


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    "first", [pytest.param(at, marks=[pytest.mark.slow] * (at >= 40)) for at in range(0, 400, 20)]
)
def test_fused_equals_stock(device, first, conversions):
    compared = 0
    for seed in range(first, first + 20):
        torch.manual_seed(seed)
        source, scope, rank = (
            random_program(random.Random(seed)),
            {"torch": torch, "F": F},
            3 + seed % 3,
        )
        exec(source, scope)
        x = sample(SHAPES[rank], device, channels_last=False)
        try:
            forward_and_backward(net_of(scope["body"], rank).to(device), [x])
        except RuntimeError:  # Stock refuses a view, or overwrites what its backward needs.
            continue
        try:
            check(net_of(scope["body"], rank), device, x)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error
        compared += 1
    assert compared >= 5 and conversions
