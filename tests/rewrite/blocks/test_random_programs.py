"""Random dense blocks, gates and pools give stock's values and layouts, call after call."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse

from ..twins import CHANNELS, assert_close, assert_same_state, sample, tolerance
from .networks import network

SEEDS = 300
ACTIVATIONS = ["{0}", "F.silu({0})", "F.silu({0}, True)", "F.gelu({0})", "F.mish({0})"]
KINKED = ["{0}.relu()", "{0}.relu_()", "F.leaky_relu({0}, 0.2)", "F.hardswish({0})"]
MEANS = [
    "F.adaptive_avg_pool2d({0}, 1)",
    "{0}.mean((2, 3), keepdim=True)",
    "{0}.mean((-1, -2))[:, :, None, None]",
    "{0}.flatten(2).mean(2)[:, :, None, None]",
]
PRODUCTS = ["{0} * {1}", "{1} * {0}", "{0}.mul({1}.expand_as({0}))", "{0} * {1}.detach()"]
ADDS = ["{0} + {1}", "{1} + {0}", "{0}.add_({1})", "{1}.add_({0})"]
DROP_PATHS = [
    "{0} * {0}.new_ones((x.shape[0], 1, 1, 1)).cumsum(0).remainder(2)",
    "({0} / 0.75).mul_(x.detach()[:, :1, :1, :1] > 0)",
]
POOLS = [
    "F.avg_pool2d({0}, 3, 1, 1)",
    "F.avg_pool2d({0}, (1, 3), 1, (0, 1), True, False)",
    "F.interpolate(F.avg_pool2d({0}, (2, 1)), scale_factor=(2, 1))",
    *(f"{{0}} + {mean}" for mean in MEANS),
]
# What unusual programs draw as well. A gate is made from the mean, `{0}`, or the maps, `{1}`.
GATES = [
    *("{0}", "{0}", "{0}.tanh_()", "{0}.detach()", "{0}[:]", "{0} * {0}", "{0}.flip(0)"),
    *("{0}[:1]", "{0}[0]", "{0}[:, :1]", "{0}.sum()", "{0}.expand_as({1})", "({0} > 0)"),
    *("{0}.transpose(2, 3)", "{0}[:1].expand(x.shape[0], -1, 1, 1)", "{0} + {1}[:, :, :1, :1]"),
    "n.fc({0}.flatten(1)).sigmoid()[..., None, None]",
    "n.fc.bias[:, None, None].expand({0}.shape)",
    "n.conv({0}[0]).sigmoid()",
    "n.c({0}).sigmoid()",
    "{1}.mean(1, keepdim=True).sigmoid()",
]
UNBATCHED = [
    "{0} + F.avg_pool2d({0}[0], 3, 1, 1)",
    "{0} * F.adaptive_avg_pool2d({0}[0], 1).tanh()",
    "{0} * F.adaptive_avg_pool3d({0}, 1).tanh()",
    "n.b(F.conv3d({0}, n.conv.weight[: len(x), : len(x), None], n.conv.bias[: len(x)]))",
]
# Each may come between any two steps, and concerns any earlier value.
INTRUSIONS = [
    *("{0}.mul_(0.5)", "{0}[0].neg_()", "{0}[:, :2] = 0.5", "F.dropout({0}, 0.0).add_(1)"),
    *("kept.append({0})", "kept.append({0}.sin())", "kept.append({0}[:1])"),
    *("kept.append({0}.detach())", "print(end='')"),
]
CHANGES = [
    lambda net: None,
    lambda net: net.train(not net.training),
    lambda net: net.norms[1].eval(),
    lambda net: net.a.requires_grad_(False),
    lambda net: net.norms[0].requires_grad_(False),
    lambda net: setattr(net.norms[1], "momentum", None),
]


class Program:
    """An unusual one also has any gate, unbatched operands, and one tensor in several roles."""

    def __init__(self, rng, activations, is_unusual):
        self.rng, self.activations, self.is_unusual = rng, activations, is_unusual
        self.lines, self.values, self.features = [], ["x"], ["x"]
        for _ in range(rng.randint(1, 2)):
            last = rng.choice([self.dense_block, self.gate])(self.features[-1])
            if rng.random() < 0.3:
                last = self.pooled(last)
            self.features.append(last)

    def __str__(self):
        ending = f"return [{self.features[-1]}, *kept]"
        return "\n    ".join(["def body(n, x):", "kept = []", *self.lines, ending])

    def emit(self, template, *operands):
        if self.rng.random() < 0.08:
            self.lines.append(self.rng.choice(INTRUSIONS).format(self.rng.choice(self.values[-5:])))
        self.values.append(f"v{len(self.values)}")
        self.lines.append(f"{self.values[-1]} = {template.format(*operands)}")
        return self.values[-1]

    def departs(self, chance):
        return self.is_unusual and self.rng.random() < chance

    def activated(self, value):
        return self.emit(self.rng.choice(self.activations), value)

    def normalised(self, value):
        return self.activated(self.emit(f"n.{self.rng.choice('abc')}({{0}})", value))

    def pooled(self, value):
        return self.emit(self.rng.choice(UNBATCHED if self.departs(0.5) else POOLS), value)

    def dense_block(self, first):
        rng, features, joined = self.rng, [first], first
        step, is_nested = rng.choice([1, 1, -1]), rng.random() < 0.4
        for at in range(rng.randint(2, 4)):
            if at or rng.random() < 0.5:
                pieces = [joined, features[-1]] if is_nested and at else features
                joined = self.emit("torch.cat([{0}], 1)", ", ".join(pieces[::step]))
            value = self.activated(self.emit(f"n.norms[{at}]({{0}})", joined))
            feature = self.emit(f"n.grow[{at}]({{0}})", value)
            if rng.random() < 0.3:
                feature = rng.choice([self.gate, self.normalised, self.pooled])(feature)
            if self.departs(0.2):
                again = self.emit(rng.choice(["{0}", "{0}[:]"]), rng.choice(features))
                self.lines.append(f"kept.append({feature})")
                feature = again
            features.append(feature)
        self.features += features
        return features[-1]

    def gate(self, input):
        rng, maps = self.rng, self.normalised(input)
        form = rng.choice(GATES) if self.departs(0.9) else "n.conv({0}).sigmoid()"
        gate = self.emit(form, self.emit(rng.choice(MEANS), maps), maps)
        if rng.random() < 0.15:
            return self.emit("{0}.sin() * {1}", input, gate)
        value = self.emit(rng.choice(PRODUCTS), maps, gate)
        if rng.random() < 0.3:
            value = self.emit(rng.choice(DROP_PATHS), value)
        if rng.random() < 0.6:
            sources = [input, maps, value] if self.departs(0.3) else self.features
            residual = self.emit(rng.choice(["{0}", "{0}.sin()"]), rng.choice(sources))
            value = self.emit(rng.choice(ADDS), value, residual)
        return self.activated(value)


def step(net, values, needs_gradient, overwrites, penalises):
    leaf = values.clone().requires_grad_(needs_gradient)
    input = leaf.clone()
    outputs = net(input)
    results = [tensor.detach().clone() for tensor in (*outputs, input)]
    live = [output for output in outputs if output.requires_grad]
    loss = sum((output * (at + 1)).sin().sum() for at, output in enumerate(live))
    if overwrites:
        input.detach().zero_()
    if live and penalises and needs_gradient:
        (grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
        loss = loss + grad.square().mean()
    if live:
        loss.backward()
    layouts = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in outputs]
    return [*results, leaf.grad], (layouts, [output.requires_grad for output in outputs])


def program_for(seed, device, is_unusual):
    """The kernels run in fp32, where rounding could flip a kink."""
    return Program(random.Random(seed), ACTIVATIONS + KINKED * (device == "cpu"), is_unusual)


def is_ill_conditioned(unfused, exact):
    """True if the unfused model's own gradients are off by over a quarter of the tolerance."""
    pairs = zip(unfused.parameters(), exact.parameters(), strict=True)
    return any(
        (own.grad - true.grad).abs().max() > tolerance(own.grad, true.grad, floor=10.0) / 4
        for own, true in pairs
        if own.grad is not None
    )


def compare_program(seed, device, is_unusual):
    """The ops that ran."""
    rng, scope = random.Random(seed), {"torch": torch, "F": F}
    torch.manual_seed(seed)
    exec(str(program_for(seed, device, is_unusual)), scope)
    dtype = torch.float64 if device == "cpu" else torch.float32
    model = network(scope["body"]).to(device, dtype, memory_format=torch.channels_last)
    # On a GPU, fp64 convolutions change the layout, and torch 2.11's padded pools go wrong.
    stock, found = copy.deepcopy(model).double().cpu(), set()
    unfused = copy.deepcopy(model).cpu()  # It keeps the dtype, to show the error of rounding alone.
    cudnnfuse.fuse(model)
    for _ in range(2):
        values = sample((rng.choice([4, 4, 3]), CHANNELS, 4, 5), device, dtype)
        options = rng.random() < 0.8, rng.random() < 0.2, rng.random() < 0.25 and device == "cpu"
        try:
            expected = step(stock, values.double().cpu(), *options)
        except RuntimeError:  # it overwrote what its own backward needs
            break
        step(unfused, values.cpu(), *options)
        if is_ill_conditioned(unfused, stock):  # In fp32, about 1% of the programs stop here.
            break
        with cudnnfuse.record() as plans:
            actual = step(model, values, *options)
        for ours, theirs in zip(actual[0], expected[0], strict=True):
            assert_close(ours, theirs, floor=10.0)
        assert actual[1] == expected[1]
        assert_same_state(model, stock)
        assert all((plan.backend == "torch") == (device == "cpu") for plan in plans)
        found.update(plan.op for plan in plans)
        change = rng.choice(CHANGES)
        change(model), change(stock), change(unfused)
    return found


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(at, marks=pytest.mark.slow) for at in range(10, SEEDS, 10))]
)
@pytest.mark.parametrize("is_unusual", [False, True], ids=["usual", "unusual"])
def test_fused_equals_stock(device, first, is_unusual):
    def compared(seed):
        try:
            return compare_program(seed, device, is_unusual)
        except Exception as error:
            program = program_for(seed, device, is_unusual)
            raise AssertionError(f"seed {seed}:\n{program}") from error

    found = set()
    for seed in range(first, first + 10):
        # Stock refuses about two programs in five, and another takes the place of each.
        found |= next(filter(None, map(compared, range(seed, 20 * SEEDS, SEEDS))))
    assert found & {"dense_layer", "excite"}
