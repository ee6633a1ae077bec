"""Pointwise neighbours join a norm: written-out activations, layer scales and idle dropouts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse

from .conv_norm import mixed
from .test_patterns import check
from .twins import CHANNELS, Net, Twins, assert_ran_on, patterns, sample


@pytest.mark.parametrize(
    "dropout",
    [
        nn.Dropout(0.0),
        nn.Dropout2d(0.0, inplace=True),
        lambda y: F.dropout(y, 0.5, training=False),
        lambda y: F.alpha_dropout(y, 0.5, training=False),
    ],
)
def test_an_idle_dropout_in_between(dropout):
    def body(n, x):
        return dropout(dropout(n.a(dropout(n.conv(x)))) + x).relu_()

    check(body, {"bn+add+relu": 1})


def test_a_dropout_is_idle_only_in_eval():
    twins = Twins(Net(lambda n, x: n.drop(n.a(x)).relu(), drop=nn.Dropout(0.3)).double())
    for training, expected in ((False, "bn+relu"), (True, "bn")):
        for net in twins:
            net.train(training)
        assert patterns(twins.check(sample(dtype=torch.float64))) == {expected: 1}


def swish_in_place(y):
    return (y * 1.5).sigmoid_().mul(y).div_(2)


WRITTEN_OUT = {
    "sigmoid": torch.sigmoid,
    "tanh": nn.Tanh(),
    "elu": nn.ELU(),
    "silu": lambda y: y.sigmoid() * y,
    "mul+sigmoid": lambda y: y * torch.sigmoid(1.702 * y),
    "mul+sigmoid+div": swish_in_place,
    "add+relu6+mul+div": lambda y: y * F.relu6(y + 3, inplace=True) / 6,
    "add+relu6+div": nn.Hardsigmoid(),
    "mul+div+erf+add": lambda y: y * 0.5 * (1 + torch.erf(y / 2**0.5)),
    "le+ge+where": nn.Hardtanh(-0.5, 2, inplace=True),
    "gt+mul+where": lambda y: torch.where(y > 0.5, y, y * y),
    "mul+gt+where+exp+log1p+div": nn.Softplus(30),
    "mul+add+rsqrt": lambda y: y * (y.pow(2) + 1).rsqrt(),
    "abs+add+div": lambda y: y / (y.abs() + 1),
}


@pytest.mark.parametrize("words", WRITTEN_OUT)
def test_an_activation_that_is_written_out(device, words):
    twins = Twins(Net(lambda n, x: WRITTEN_OUT[words](n.a(x) + x.sin())).to(device))
    plans = twins.check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans) == patterns(plans, "backward") == {f"bn+add+{words}": 1}


def a_step_is_returned(n, x):
    y = n.a(x)
    gate = y.sigmoid()
    return y * gate, gate


def the_input_changes_between_the_steps(n, x):
    with torch.no_grad():
        y = n.a(x)
        gate = y.sigmoid()
        x.mul_(2)
        return y * gate, x


@pytest.mark.parametrize(
    "body",
    [
        a_step_is_returned,
        the_input_changes_between_the_steps,
        pytest.param(lambda n, x: (y := n.a(x)) * (y + x).sigmoid(), id="a second tensor"),
        pytest.param(lambda n, x: (y := n.a(x)) * (y > 0), id="a product with a condition"),
        pytest.param(lambda n, x: 2 ** n.a(x), id="a power of a number"),
        pytest.param(lambda n, x: n.a(x).clamp(1, -1), id="bounds in the wrong order"),
    ],
)
def test_other_arithmetic_stays_apart(body):
    check(body, {"bn": 1})


def scaled(body, shape=(CHANNELS, 1, 1), **options):
    net = Net(body, **options)
    net.gamma = nn.Parameter(torch.randn(shape))
    return net


LAYER_SCALES = {
    "product": lambda n, x: n.a(x) * n.gamma + x,
    "on the left": lambda n, x: x + n.gamma * n.a(x),
    "in place": lambda n, x: n.a(x).mul_(n.gamma.view(1, -1, 1, 1)) + x,
    "one value": lambda n, x: n.a(x) * n.gamma.sum() + x,
    "numbers": lambda n, x: (n.a(x) - 1) / 3 + x,
    "and a shift": lambda n, x: n.a(n.conv(x)) * n.gamma + n.gamma.cos() + x,
}


@pytest.mark.parametrize("name", LAYER_SCALES)
def test_a_layer_scale_is_folded_into_the_parameters(device, name):
    twins = Twins(scaled(lambda n, x: LAYER_SCALES[name](n, x).relu()).to(device))
    plans = twins.check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans) == patterns(plans, "backward") == {"bn+add+relu": 1}


@pytest.mark.parametrize("training", [True, False])
def test_a_layer_scale_after_a_norm_with_no_parameters(training):
    net = scaled(LAYER_SCALES["product"], settings={"affine": False}).train(training)
    assert patterns(Twins(net).check(sample())) == {"bn+add": 1}


def test_a_layer_scale_beside_a_drop_path():
    net = scaled(lambda n, x: n.a(x) * n.gamma * (x[:, :1, :1, :1] > 0) + x)
    assert patterns(Twins(net).check(sample())) == {"bn+mul+add": 1}


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        pytest.param(LAYER_SCALES["product"], (5,), id="along the width"),
        pytest.param(lambda n, x: n.gamma - n.a(x) + x, (), id="subtracted"),
        pytest.param(
            lambda n, x: n.a(x) * n.a.running_var.view(-1, 1, 1).clone() + x, (), id="statistics"
        ),
    ],
)
def test_other_factors_stay_apart(body, shape):
    assert not any("add" in each for each in patterns(Twins(scaled(body, shape)).check(sample())))


def with_drop_path(n, x):
    y = n.a(n.conv(x)) * n.gamma
    return (x + y / 0.8 * (x.detach()[:, :1, :1, :1] > -0.5).float()).relu()


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (lambda n, x: n.a(n.conv(x)) * n.gamma + x, "bn+mul+add"),
        (with_drop_path, "bn+mul+div+add+relu"),
    ],
)
def test_a_layer_scale_that_autocast_promotes(device, body, pattern):
    plans = mixed.check(scaled(body), mixed.images(device))
    assert patterns(plans)[pattern] == patterns(plans, "backward")[pattern] == 1


def test_a_promoted_layer_scale_saves_no_residual_that_may_change():
    net = scaled(lambda n, x: F.silu(n.a(n.conv(x)) * n.gamma + x))
    with torch.autocast("cpu", torch.bfloat16):
        report = cudnnfuse.explain(copy.deepcopy(net), sample())
    assert report.rows[0].pattern == "bn+mul+add"
    assert "backward of `silu`" in report.stops["a"]


@pytest.mark.parametrize(
    ("activation", "words"),
    [(nn.ReLU(inplace=True), "relu"), (F.gelu, "gelu"), (lambda y: y * y.sigmoid(), "silu")],
)
def test_an_activation_before_the_norm(device, activation, words):
    twins = Twins(Net(lambda n, x: (n.a(activation(n.conv(x))) + x).relu()).to(device))
    plans = twins.check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans) == patterns(plans, "backward") == {f"{words}+bn+add+relu": 1}


def input_is_changed_later(n, x):
    y = n.conv(x)
    return n.a(y.relu()), y.mul_(2)


def input_is_changed_between(n, x):
    y = n.conv(x)
    activated = y.relu()
    y.mul_(2)
    return n.a(activated), y.sin()


def activation_is_seen_through_a_view(n, x):
    y = n.conv(x)
    row = y[0]
    return n.a(y.relu_()), row.sin()


@pytest.mark.parametrize(
    "body",
    [
        input_is_changed_later,
        input_is_changed_between,
        activation_is_seen_through_a_view,
        pytest.param(lambda n, x: n.a(x.relu()), id="of an argument"),
        pytest.param(lambda n, x: (n.a(y := n.conv(x).relu()), y.sin()), id="read twice"),
    ],
)
def test_other_activations_before_the_norm_stay_apart(body):
    check(body, {"bn": 1})


@pytest.mark.parametrize("bounds", [(0, None), (None, 1), (0, 1), (0, 6), (-1, 6)], ids=str)
def test_a_clamp_has_torch_s_gradient_at_its_bounds(device, bounds):
    """A norm whose weight starts at zero puts every value of a channel on its bias."""
    net = Net(lambda n, x: n.a(x).clamp(*bounds).sin()).to(device)
    net.a.weight.data[:4] = 0
    net.a.bias.data[:4] = torch.tensor([-1, 0, 1, 6])
    assert "bn" not in patterns(Twins(net).check(sample(device=device)))


@pytest.mark.parametrize("relu", [lambda y: torch.where(y <= 0, 0, y), lambda y: y.clamp(min=0)])
def test_the_result_of_a_written_out_relu_may_be_changed(relu):
    twins = Twins(Net(lambda n, x: relu(n.a(x) + x.sin()).mul_(n.b(x).detach())))
    twins.check(sample(channels_last=False))


@pytest.mark.parametrize("step", [lambda y: y / 0, lambda y: y * float("inf")])
def test_an_infinite_scale_is_not_folded(step):
    with torch.no_grad():
        Twins(Net(lambda n, x: step(n.a(x)).sigmoid().sin() + step(n.b(x)).sign())).check(sample())


def test_a_pooled_sample_is_not_its_own_shift():
    twins = Twins(Net(lambda n, x: (y := n.a(x)) + y).eval())
    assert patterns(twins.check(sample((1, CHANNELS, 1, 1)))) == {"bn": 1}


def test_a_divisor_that_holds_a_zero():
    stock = Net(lambda n, x, divisor: n.a(x) / divisor)
    model, input = cudnnfuse.fuse(copy.deepcopy(stock)), sample()
    divisor = torch.arange(float(CHANNELS))[:, None, None]
    with cudnnfuse.record() as plans:
        actual = model(input, divisor)
    assert patterns(plans) == {"bn": 1}
    torch.testing.assert_close(actual, stock(input, divisor))
