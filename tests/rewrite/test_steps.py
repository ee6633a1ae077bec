"""A scale for each sample, an add after the activation, and PReLU: what is fused, and what not."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from timm.layers import drop_path
from torch import nn
from torchvision.ops import stochastic_depth

import cudnnfuse

from .test_patterns import ADDS, added_in_backward, check
from .twins import CHANNELS, Net, Twins, assert_ran_on, patterns, sample

KEEP = 0.6


def random_mask(x):
    """The same draws in any dtype."""
    return (KEEP + torch.rand(x.shape[0], 1, 1, 1, device=x.device)).floor_().to(x.dtype)


def mask_like(n):
    return (KEEP + torch.rand(4, 1, 1, 1)).floor_().to(n.a.weight)


def times_equals(y, mask):
    y *= mask
    return y


SCALES = {
    "timm": lambda n, y: drop_path(y, 1 - KEEP, True),
    "torchvision": lambda n, y: stochastic_depth(y, 1 - KEEP, "row"),
    "divided first": lambda n, y: y.div(KEEP) * random_mask(y),
    "divided last": lambda n, y: torch.mul(random_mask(y), y) / KEEP,
    "in place": lambda n, y: times_equals(y.div_(KEEP), mask_like(n)),
    "boolean": lambda n, y: y * (y.new_ones((len(y), 1, 1, 1)).uniform_() < KEEP),
}


@pytest.mark.parametrize("name", SCALES)
def test_every_spelling_of_drop_path_drops_the_same_samples(name):
    net = Net(lambda n, x: F.relu(SCALES[name](n, n.a(x)) + x)).double()
    assert patterns(Twins(net).check(sample(dtype=torch.float64))) == {"bn+mul+add+relu": 1}


def dropping_blocks(n, x):
    y = n.a(n.conv(x))
    y = y * random_mask(y) / KEEP
    y += n.b(x)
    x = F.relu(y)
    return n.conv(x) + (y := n.c(x)) * random_mask(y)


@pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])
@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
def test_drop_path_on_each_backend(target, channels_last, training):
    twins = Twins(Net(dropping_blocks).train(training).to(target.device))
    for batch in (4, 5, 7):
        plans = twins.check(
            sample((batch, CHANNELS, 6, 5), target.device, channels_last=channels_last)
        )
        target.assert_ran(plans)
        expected = {"bn+mul+bn+add+relu": 1, "bn+mul+add": 1}
        assert patterns(plans) == patterns(plans, "backward") == expected
        assert added_in_backward(plans) == 1


def test_the_scaled_norm_may_be_the_second():
    check(lambda n, x: n.a(x) + n.b(n.conv(x)) * mask_like(n), {"bn+mul+bn+add": 1})


def test_of_two_scaled_norms_one_is_a_plain_residual():
    def body(n, x):
        return n.a(x) * mask_like(n) + n.b(x) * mask_like(n)

    check(body, {"bn+mul": 1, "bn+mul+add": 1})


def test_drop_path_under_autocast(device):
    stock = Net(lambda n, x: F.relu(drop_path(n.a(y := n.conv(x)), 0.5, True) + y)).to(device)
    model, x = cudnnfuse.fuse(copy.deepcopy(stock)), sample((16, CHANNELS, 3, 3), device)
    with torch.autocast(device, torch.bfloat16), cudnnfuse.record() as plans:
        shortcut = stock.conv(x).relu()
        outputs = [(torch.manual_seed(0), net(x))[1] for net in (model, stock)]
    assert_ran_on(device, plans)
    assert patterns(plans) == {"bn+mul+add+relu": 1}
    ours, theirs = ((output == shortcut).flatten(1).all(1) for output in outputs)
    assert torch.equal(ours, theirs) and 0 < ours.sum() < len(x)
    assert (outputs[0].dtype, outputs[0].stride()) == (outputs[1].dtype, outputs[1].stride())


def product_is_read_twice(n, x):
    y = n.a(x) / KEEP
    return y * mask_like(n), y


def mask_is_changed_between(n, x):
    mask = mask_like(n)
    y = n.a(x) * mask
    mask.add_(1)
    return y / KEEP


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda n, x: n.a(x) * x.mean((1, 2, 3), keepdim=True), id="learned"),
        pytest.param(lambda n, x: n.a(x) * x.detach()[:, :, :1, :1], id="for each channel"),
        pytest.param(lambda n, x: n.a(x) * x.detach()[:1, :1, :1, :1], id="for the batch"),
        pytest.param(lambda n, x: n.a(x) / (mask_like(n) + 1), id="a divisor"),
        pytest.param(lambda n, x: n.a(x) * KEEP, id="a number"),
        product_is_read_twice,
    ],
)
def test_other_products_stay_apart(body):
    check(body, {"bn": 1})


def test_a_mask_is_read_before_it_changes():
    with torch.no_grad():
        check(mask_is_changed_between, {"bn": 1})


def test_every_spelling_of_an_add_after_the_activation():
    def body(n, x):
        first = [add(F.silu(n.a(x)), x) for add in ADDS]
        return first + [add(n.conv(x), F.leaky_relu(n.b(x))) for add in ADDS]

    check(body, {"bn+silu+add": len(ADDS), "bn+leaky_relu+add": len(ADDS)})


def added_into_the_input(n, x):
    x += F.silu(n.a(x * 2))
    return x


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda n, x: F.silu(n.a(x)) + x[:1], {"bn+silu": 1}),
        (lambda n, x: (y := F.silu(n.a(x)), y + x), {"bn+silu": 1}),
        (added_into_the_input, {"bn+silu": 1}),
        (lambda n, x: (n.a(x) + F.silu(n.b(x))).relu(), {"bn+silu": 1, "bn+add+relu": 1}),
        (lambda n, x: F.silu(n.a(x) + x.sin()) + x, {"bn+add+silu": 1}),
    ],
    ids=["broadcast", "returned", "in place", "a residual", "after a residual"],
)
def test_other_adds_stay_apart(body, expected):
    check(body, expected)


def branches_added_in_place(n, x):
    identity, total = n.c(x), 0
    total += n.a(n.conv(x))
    total += n.b(x.sin())
    total += 0
    total += identity
    return F.relu(total)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda n, x: F.relu(n.a(n.conv(x)) + n.b(x) + n.c(x.sin())), id="plus"),
        pytest.param(lambda n, x: sum(bn(x) for bn in (n.a, n.b, n.c)).relu(), id="sum"),
        branches_added_in_place,
    ],
)
def test_sums_of_several_normalised_branches(body):
    check(body, {"bn+bn+add": 1, "bn+add+relu": 1})


def test_an_added_zero_still_protects_what_backward_needs():
    check(lambda n, x: ((n.a(x) + x).relu() + 0).mul_(2), {"bn+add+relu": 1})


def prelu(count=CHANNELS):
    module = nn.PReLU(count)
    nn.init.normal_(module.weight)
    return module


def with_slopes(n, x):
    y = n.each(n.a(x)) + x
    return n.one(n.b(y) + y.sin()), n.c(y).prelu(n.each.weight)


SLOPED = {"bn+prelu+add": 1, "bn+add+prelu": 1, "bn+prelu": 1}


@pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])
def test_prelu_on_each_backend(target, channels_last):
    twins = Twins(Net(with_slopes, each=prelu(), one=prelu(1)).to(target.device))
    plans = twins.check(sample(device=target.device, channels_last=channels_last))
    target.assert_ran(plans)
    assert patterns(plans) == patterns(plans, "backward") == SLOPED


def test_explain_names_the_steps():
    net = Net(lambda n, x: n.each(n.a(x) * mask_like(n)) + x, each=prelu())
    assert cudnnfuse.explain(net, sample()).rows[0].pattern == "bn+mul+prelu+add"


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_inductor_keeps_the_steps(device):
    def body(n, x):
        mask = x[:, :1, :1, :1] > 0
        return n.each(n.a(x)) + F.relu(n.b(x) * mask + x)

    twins = Twins(Net(body, each=prelu()).to(device), partial(cudnnfuse.fuse, inductor=True))
    plans = twins.check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans) == {"bn+prelu+add": 1, "bn+mul+add+relu": 1}
