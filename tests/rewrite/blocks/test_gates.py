"""Which means and gates join a norm, and that each gives stock's results."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import drop_path
from torchvision.ops import stochastic_depth

from cudnnfuse._ops.squeeze_excite import ExciteOp

from ..twins import Twins, patterns, sample
from .networks import check, gate_of, gated_block, network, residual_gated_block

MEAN = {"bn+silu+mean": 1}
GATE = MEAN | {"bn+silu+gate": 1}
PLAIN = {"bn+silu": 1}


def ramp(maps):
    """A scale for each sample, the first of them 0."""
    return maps.new_ones((maps.shape[0], 1, 1, 1)).cumsum(0) - 1


def body_of(source):
    """`h` is a norm's activation."""
    scope = {"torch": torch, "F": F, "gate_of": gate_of, "ramp": ramp}
    exec(f"def body(n, x): h = F.silu(n.a(x)); {source}", scope)
    return scope["body"]


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        ("F.adaptive_avg_pool2d(h, (1, 1))", MEAN),
        ("h.mean((2, 3))", MEAN),
        ("torch.mean(h, dim=[-1, -2], keepdim=True)", MEAN),
        ("F.avg_pool2d(h, h.shape[2:])", MEAN),
        ("h.mean(3).mean(2)", MEAN),
        ("h.mean(2, keepdim=True).mean(3, keepdim=True)", MEAN),
        ("h.flatten(2).mean(-1)", MEAN),
        ("h.mean((2, 3)).mul_(2)", MEAN),
        ("h.mean((1, 2))", PLAIN),
        ("h.mean(3).mean(1)", PLAIN),
        ("h.mean(2, keepdim=True).mean(2)", PLAIN),
        ("F.adaptive_avg_pool2d(h, (1, 2))", PLAIN),
        ("h.mean((2, 3)) + h.mean((2, 3))", PLAIN),
        ("h.mean((2, 3)) + h.amax((2, 3))", PLAIN),
    ],
    ids=str,
)
def test_means(mean, expected):
    twins = Twins(network(body_of(f"return {mean}")))
    assert patterns(twins.check(sample()), "backward") == expected
    own, stock = twins.call(sample()), twins.stock(sample().double())
    assert (own.shape, own.stride()) == (stock.shape, stock.stride())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("return h * g", GATE),
        ("return torch.mul(g.expand_as(h), h)", GATE),
        ("return h.mul(g.detach())", GATE),
        ("return h * g, g", GATE),
        ("return (h * g).mul_(2)", GATE),
        ("return x + h * g", MEAN | {"bn+silu+gate+add": 1}),
        ("return F.hardswish(h * g)", MEAN | {"bn+silu+gate+hardswish": 1}),
        ("y = h * g; y += x.sin(); return y.relu_()", MEAN | {"bn+silu+gate+add+relu": 1}),
        ("return x.sin().add_(h * g)", MEAN | {"bn+silu+gate+add": 1}),
        # Backward would need the residual, which may yet change.
        ("return (h * g + x).relu()", MEAN | {"bn+silu+gate+add": 1}),
        (
            "r = x.sin(); y = (h * g + r).relu(); return y, r.mul_(2)",
            MEAN | {"bn+silu+gate+add": 1},
        ),
        ("r = x.sin(); y = h * g + r; r.zero_(); return y.relu()", MEAN | {"bn+silu+gate+add": 1}),
        ("r = x.sin(); s = r[:]; return r.add_(h * g), s", GATE),
        ("y = h * g; return y + x, y", GATE),
        ("y = h * g; return y + y", GATE),
        ("return h * g + g", GATE),
        ("y = h * g; return y * ramp(y) + x", MEAN | {"bn+silu+gate+add": 1}),
        ("y = h * g; return (y / 0.8).mul_(ramp(x) > 1).relu()", MEAN | {"bn+silu+gate+relu": 1}),
        ("y = h * g * ramp(x); return y + x, y", GATE),
        ("y = h * g; return y * ramp(x) + x, y", GATE),
        ("m = ramp(x); y = h * g * m; m.data.zero_(); return (y / 2 + x).detach()", GATE),
        ("return h * g, h", PLAIN),
        ("return h * g + h", PLAIN),
        ("return h * g + h * g", PLAIN),
        ("return h * g[:1]", PLAIN),
        ("return h * g.sum(1, keepdim=True).sin().expand(-1, -1, 6, 5)", PLAIN),
        ("return (h * g.double()).to(x.dtype)", PLAIN),
    ],
    ids=str,
)
def test_gates(device, source, expected):
    check(body_of(f"g = gate_of(n, h); {source}"), device, expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("return h * m", GATE),
        ("return m.expand_as(h) * h, m", GATE),
        ("return h * m + x", MEAN | {"bn+silu+gate+add": 1}),
        ("y = h * m; return y * ramp(y)", GATE),
        ("return h * m.mul_(2)", GATE),
    ],
    ids=str,
)
def test_a_gate_with_no_network(device, source, expected):
    check(body_of(f"m = h.mean((2, 3), keepdim=True); {source}"), device, expected)


@pytest.mark.parametrize(
    "drop",
    [lambda y: drop_path(y, 0.5, True), lambda y: stochastic_depth(y, 0.5, "row")],
    ids=["timm", "torchvision"],
)
def test_the_same_seed_drops_the_same_samples(drop):
    twins = Twins(network(lambda n, x: (drop(gated_block(n, x)) + x.sin()).relu()).double())
    plans = twins.check(sample(dtype=torch.float64))
    assert patterns(plans, "backward") == MEAN | {"bn+silu+gate+add+relu": 1}


@pytest.mark.parametrize(
    ("ending", "gradients"),
    [
        ("return n.conv(y) + y", 2),
        ("return F.silu(n.b(n.conv(y)) + y) + F.avg_pool2d(y, (6, 1))", 2),
        ("return n.conv(y) + y.detach()", 1),
        ("return n.conv(y) + y, y", 1),
        ("z = y + 1; return z + y.mul_(2)", 1),
    ],
)
def test_backward_adds_the_gradients_of_two_readers(device, ending, gradients, monkeypatch):
    counts, backward = [], ExciteOp.backward

    def counting(op, grads, saved):
        counts.append(len(grads))
        return backward(op, grads, saved)

    monkeypatch.setattr(ExciteOp, "backward", counting)
    body = body_of(f"y = F.silu(h * gate_of(n, h) + x.sin()); {ending}")
    Twins(network(body).to(device, memory_format=torch.channels_last)).check(sample(device=device))
    assert counts == [gradients]


def through_a_linear_layer(n, x):
    maps = n.a(x)
    batch, channels, _, _ = maps.size()
    gate = n.fc(F.adaptive_avg_pool2d(maps, 1).view(batch, channels)).sigmoid()
    return maps * gate.view(batch, channels, 1, 1).expand_as(maps)


def test_sizes_that_change(device):
    twins = Twins(network(through_a_linear_layer).to(device))
    for shape in [(4, 8, 6, 5), (3, 8, 4, 7), (5, 8, 3, 3)]:
        plans = twins.check(sample(shape, device))
        assert patterns(plans, "backward") == {"bn+mean": 1, "bn+gate": 1}


@pytest.mark.parametrize("body", [gated_block, residual_gated_block])
def test_in_eval(device, body):
    plans = Twins(network(body).eval().to(device)).check(sample(device=device))
    assert [plan.op for plan in plans] == ["squeeze", "excite", "excite", "squeeze"]


def test_only_the_input_is_kept_at_full_size():
    twins, input = Twins(network(gated_block)), sample().requires_grad_()
    twins.call(input)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        twins.call(input)
    assert {x.data_ptr() for x in saved if x.shape == input.shape} == {input.data_ptr()}


def test_the_input_of_a_frozen_norm_may_be_overwritten_before_backward():
    twins = Twins(network(gated_block))
    values = sample()
    for net in twins:
        net.a.requires_grad_(False)
        input = values.to(net.conv.weight.dtype, copy=True)
        output = net(input)
        input.zero_()
        output.sum().backward()
    torch.testing.assert_close(twins.model.conv.weight.grad, twins.stock.conv.weight.grad.float())


def test_an_input_that_changes_before_the_product():
    def body(n, x):
        x = x.sin()
        maps = n.a(x)
        gate = gate_of(n, maps)
        x.zero_()
        return maps * gate

    twins, input = Twins(network(body)), sample()
    with torch.no_grad():
        torch.testing.assert_close(twins.call(input), twins.stock(input.double()).float())


def test_running_statistics_that_are_read_before_the_product():
    def body(n, x):
        maps = n.a(n.grow[0](x))
        return maps * (gate_of(n, maps) + n.a.running_mean[:, None, None])

    Twins(network(body).to(memory_format=torch.channels_last)).check(sample())


def test_channels_first_is_left_alone():
    assert patterns(Twins(network(gated_block)).check(sample(channels_last=False))) == PLAIN
