"""Random small programs give stock's values, layouts and errors, call after call."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse

from .twins import CHANNELS, Net, assert_close, assert_same_state, patterns, sample

# Each reads `{0}` and `{1}`, and yields a tensor of the same shape.
FUSABLE = [
    *("{0} + {1}", "{1} + {0}", "{0}.add_({1})", "{1}.add_({0})", "{0}.relu()", "{0}.relu_()"),
    *("F.silu({0})", "F.silu({0}, True)", "F.leaky_relu({0}, 0.2)", "F.leaky_relu_({0})"),
    *("F.relu6({0})", "F.hardswish({0})", "F.max_pool2d({0}, 3, 1, 1)"),
]
# Several lines each, of which the earlier ones make values for others to read, change and return.
JOINS = [
    ["{0} * n.kept[: len(x)]"],
    ["{0}.div_(0.75)", "{0}.mul_(n.kept[: len(x)])"],
    ["F.prelu({0}, n.slopes)"],
    ["F.silu({0})", "{1} + {0}"],
    ["n.narrow(torch.cat([{0}, {1}], 1))"],
    ["torch.cat([{1}, {0}], 1).mul_(0.5)[:, 4:12]"],
    ["n.narrow(torch.cat([*(half := {0}.chunk(2, 1)), half[1].sin(), half[0] * 2], 1))"],
    ["n.narrow(torch.cat([{0}, F.interpolate(F.max_pool2d({0}, 2), scale_factor=2)], 1))"],
    ["{0}.sin() + {0}.cos() * {0}"],
    ["n.narrow(torch.cat([n.conv({1}), {0}], 1))"],
    ["F.interpolate(F.max_pool2d({1}, 2), scale_factor=2)", "{1} + {0}"],
    ["{0}.add_(F.interpolate(F.max_pool2d({1}, 2), (4, 4)))", "{0} + {1}", "{0}.relu_()"],
    ["torch.cat([part.sin() for part in {0}.split([2, 6], 1)], 1)"],
    ["0 + {0}", "{0}.add_({1})", "{0}.add_(0)"],
    ["{0}.sin() + {1}", "n.c({0}).sin() + {0}"],
    ["{0}.cos().add_({1})", "F.silu(n.b({0}))"],
]
OTHERS = [
    *("n.conv({0})", "{0}.sin()", "{0} * {1}", "{0}.mul_(0.5)", "{0}.detach()"),
    *(
        "{0}.view_as({0})",
        "{0}[:]",
        "{0}.transpose(-2, -1)",
        "{0}.contiguous()",
        "F.dropout({0}, 0.0)",
    ),
    "torch.cat({0}.chunk(2, 1)[::-1], 1)",
    "{0} * n.a.running_mean.view(-1, *[1] * (x.dim() - 2)).clone()",
]
# One tensor, or one storage, in two roles. `means` is a view of a norm's running mean.
ALIASES = [
    *(["{0} + {0}"], ["{0}.add_({0})"], ["{0}[:] + {0}"], ["{0} + means"], ["means + {0}"]),
    ["n.conv({0})", "F.silu(n.a({0})) + {0}"],
    ["n.conv({0})", "(n.b({0}) + {0}).relu()"],
    ["n.conv({0})", "n.c({0}) + n.b({0})"],
    ["n.b({0}) + n.b({1})"],
    ["n.a({0}) + means", "F.silu({0})"],
    ["F.silu(n.a({0})) + means"],
    ["F.conv2d({0}, n.conv.weight, n.a.running_mean)", "n.a({0})"],
    ["F.conv2d({0}, n.conv.weight, n.b.bias)", "n.b({0})"],
    ["F.prelu(n.c({0}), n.c.weight)"],
    ["n.narrow(torch.cat([{0}, {0}], 1))"],
    ["n.conv({0})", "n.narrow(torch.cat([{0}, {0}], 1)) + n.b({0})"],
    ["n.narrow(torch.cat([large := F.interpolate({0}[:, :, :2, :2], (4, 4)), large], 1))"],
    ["(large := F.interpolate(F.max_pool2d({0}, 2), scale_factor=2)) + large + {0}"],
    ["{0} * {0}.mean((2, 3), keepdim=True).tanh_()"],
    ["{0} * {0}.mean((2, 3), keepdim=True)", "{0}.tanh()"],
    ["{0} * {0}.detach()[:, :1, :1, :1].sign()"],
]
# For an input of any rank, which these convolutions and pools read as one sample.
UNBATCHED = [
    *(["{0} + {1}"], ["{0}.add_({1})"], ["{0}.relu()"], ["F.silu({0}, True)"], ["n.conv({0})"]),
    *([f"n.{name}({{0}})", "n.b({0})"] for name in ("conv", "transposed")),
    ["F.silu(n.c(n.conv({0}))) + {1}"],
    ["F.prelu({0}, n.slopes)"],
    ["n.max_pool({0}.contiguous())"],
    ["n.avg_pool({0})"],
    ["{0} * n.global_pool({0}).sigmoid()"],
    ["{0} + F.interpolate({1}[None, ..., ::2], x.shape[1:])[0]"],
    ["n.narrow(torch.cat([{0}, n.conv({1})], 0))"],
    ["torch.cat([{0}, n.conv({1})], 1)[:, 4:12].contiguous()"],
    ["torch.cat([part.sin() for part in {0}.chunk(2, 0)], 0)"],
]
FAMILIES = {"plain": [], "joins": JOINS, "aliases": ALIASES + JOINS[::2], "unbatched": UNBATCHED}
NUDGE = 2**-22
STATEMENTS = ["{0}[0].neg_()", "{0}[:, :2] = 0.5", "print(end='')", "n.calls += 1"]
CHANGES = [
    lambda net: None,
    lambda net: net.train(not net.training),
    lambda net: net.a.eval(),
    lambda net: net.b.requires_grad_(False),
    lambda net: setattr(net.a, "momentum", None),
    lambda net: setattr(net.c, "momentum", 0.3),
    lambda net: setattr(net.b.weight, "data", (net.b.weight.data * 2).repeat(2)[1:9]),
]


def random_program(rng, family):
    values, lines, steps = ["x", "z"], [], FAMILIES[family]
    if family == "aliases":
        lines.append("means = n.a.running_mean[:, None, None].expand(x.shape)")

    def emit(template, operand):
        lines.append(f"v{len(values)} = " + template.format(operand, rng.choice(values)))
        values.append(f"v{len(values)}")
        return values[-1]

    for _ in range(rng.randint(2, 3)):
        value = emit(f"n.{rng.choice('abc')}({{0}})", rng.choice(values[-3:]))
        for _ in range(rng.randint(1, 3)):
            if (luck := rng.random()) < 0.3:
                emit(rng.choice(OTHERS), rng.choice(values))
            elif luck < 0.4:
                lines.append(rng.choice(STATEMENTS).format(rng.choice(values)))
            is_own = family == "unbatched" or (steps and rng.random() < 0.6)
            for template in rng.choice(steps) if is_own else [rng.choice(FUSABLE)]:
                value = emit(template, value)
    results = ", ".join({values[-1]: 0, **dict.fromkeys(rng.sample(values, 2))})
    return "\n    ".join(["def body(n, x, z):", *lines, f"return [{results}]"])


def step(net, tensors, shares_memory, overwrites):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    x, z = (leaf.clone() for leaf in leaves)
    outputs = net(x, x.view_as(x) if shares_memory else z)
    kept = [output.detach().clone() for output in (*outputs, x, z)]
    loss = sum((output * (at + 1)).sin().sum() for at, output in enumerate(outputs))
    if overwrites:
        z.detach().zero_(), outputs[0].detach().zero_()
    (loss + 0 * leaves[0].sum()).backward()
    return kept, [leaf.grad for leaf in leaves], [output.stride() for output in outputs]


def unbatched_net(body, rank):
    def layer(kind, *settings):
        return getattr(nn, f"{kind}{rank - 1}d")(*settings)

    return Net(
        body,
        rank,
        conv=layer("Conv", CHANNELS, CHANNELS, 1),
        narrow=layer("Conv", 2 * CHANNELS, CHANNELS, 1),
        transposed=layer("ConvTranspose", CHANNELS, CHANNELS, 1),
        max_pool=layer("MaxPool", 3, 1, 1),
        avg_pool=layer("AvgPool", 3, 1, 1),
        global_pool=layer("AdaptiveAvgPool", 1),
    )


def random_job(seed, family):
    """A model, and for each call its inputs, the options of `step` and a change to follow it."""
    rng, scope, calls = random.Random(seed), {"torch": torch, "F": F}, []
    torch.manual_seed(seed)
    exec(random_program(rng, family), scope)
    unbatched_shape = ((8, 8), (8, 8, 8), (8, 8, 4, 4))[seed % 3] if family == "unbatched" else ()
    model = (
        unbatched_net(scope["body"], len(unbatched_shape))
        if unbatched_shape
        else Net(scope["body"])
    )
    if family in ("joins", "aliases"):
        model.narrow = nn.Conv2d(2 * CHANNELS, CHANNELS, 1)
        model.register_buffer("kept", torch.tensor([1.0, 0.0, 1.5, 1.0]).view(4, 1, 1, 1))
    if family != "plain":
        model.slopes = nn.Parameter(torch.randn(CHANNELS))
    model.calls = 0
    for call in range(3):
        shape = unbatched_shape or (rng.choice([4, 4, 3]), CHANNELS, 4, 4)
        is_last = rng.random() < 0.8 and len(shape) == 4
        tensors = [sample(shape, channels_last=is_last) for _ in range(2)]
        options = call and rng.random() < 0.4, rng.random() < 0.3
        calls.append((tensors, options, rng.choice(CHANGES)))
    return model, calls


def assert_same_values(model, actual, stock, expected):
    for ours, theirs in zip(actual[0] + actual[1], expected[0] + expected[1], strict=True):
        assert_close(ours, theirs, floor=10.0)
    assert_same_state(model, stock)


def calls_that_suit_fp32(model, calls):
    """Up to the first in which stock's own fp32 misses the bound, on inputs a few bits off.

    A norm of a nearly constant channel, or a sine of a large value, magnifies any rounding.
    """
    exact, *rounded = copy.deepcopy(model).double(), *(copy.deepcopy(model) for _ in range(4))
    for at, (tensors, options, change) in enumerate(calls):
        try:
            expected = step(exact, [tensor.double() for tensor in tensors], *options)
            for twin in rounded:
                nudged = [tensor * (1 + NUDGE * torch.randn_like(tensor)) for tensor in tensors]
                assert_same_values(twin, step(twin, nudged, *options), exact, expected)
        except RuntimeError:  # as in `compare_program`, but a GPU may get further
            break
        except AssertionError:
            return calls[:at]
        for net in (exact, *rounded):
            change(net)
    return calls


def compare_program(seed, device, family):
    """The patterns that ran. fp64 keeps rounding from flipping a ReLU, but runs no kernel."""
    (model, calls), dtype = random_job(seed, family), torch.float64
    if device == "cuda":
        calls, dtype = calls_that_suit_fp32(model, calls), torch.float32
    stock, found = copy.deepcopy(model.to(device, dtype)).double(), set()
    cudnnfuse.fuse(model)
    for inputs, options, change in calls:
        tensors = [tensor.to(device, dtype) for tensor in inputs]
        # On a GPU, torch's fp64 convolutions are never channels-last.
        for_strides = copy.deepcopy(stock).float() if device == "cuda" else None
        try:
            expected = step(stock, [tensor.double() for tensor in tensors], *options)
        except RuntimeError:  # it overwrote what its own backward needs
            break
        with cudnnfuse.record() as plans:
            actual = step(model, tensors, *options)
        assert_same_values(model, actual, stock, expected)
        assert actual[2] == (step(for_strides, tensors, *options) if for_strides else expected)[2]
        assert model.calls == stock.calls
        assert all((plan.backend == "torch") == (device == "cpu") for plan in plans)
        found.update(patterns(plans))
        change(model), change(stock)
    return found


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    ("family", "first"),
    [
        pytest.param(family, first, marks=[pytest.mark.slow] * (first >= quick))
        for family, quick in {"plain": 24, "joins": 12, "aliases": 12, "unbatched": 12}.items()
        for first in range(0, 360, 12)
    ],
)
def test_fused_equals_stock(device, first, family):
    found = set()
    for seed in range(first, first + 12):
        try:
            found |= compare_program(seed, device, family)
        except Exception as error:
            source = random_program(random.Random(seed), family)
            raise AssertionError(f"seed {seed}:\n{source}") from error
    assert found - {"bn"}
    assert family != "joins" or any(
        word in pattern for pattern in found for word in ("mul", "prelu", "cat")
    )
