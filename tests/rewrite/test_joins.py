"""Concatenations that are filled in place, pools with a skip, and gradients from many readers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse
from benchmarks import networks
from cudnnfuse._api import concat, routing, streaming
from cudnnfuse._warmup import manifest

from .test_checkpoints import MODES, checkpointed, twins_of
from .twins import (
    CHANNELS,
    Net,
    Twins,
    assert_close,
    assert_ran_on,
    assert_same_state,
    patterns,
    sample,
)

SHAPE = (4, CHANNELS, 6, 4)


def check(body, expected, x=None, **children):
    x = sample(SHAPE) if x is None else x
    twins = Twins(Net(body, **children))
    plans = twins.check(x)
    assert patterns(plans) == expected
    ours, theirs = twins.model(x), twins.stock(x.double())
    for own, other in zip(*map(torch.utils._pytree.tree_leaves, (ours, theirs)), strict=True):
        assert own.stride() == other.stride()
    return plans


def halved(x):
    return x[..., ::2, ::2].sin()


def gradients_met(plans):
    """How many gradients each norm's backward added up, last norm first."""
    problems = [plan._problem for plan in plans if plan.direction == "backward"]
    return [1 + each.two_gradients + each.extra_outputs for each in problems if each.op != "cat"]


CATS = [
    lambda pieces: torch.cat(pieces, 1),
    lambda pieces: torch.concat(tuple(pieces), dim=-3),
    lambda pieces: torch.concatenate(tensors=pieces, axis=1),
]


def test_every_spelling_of_a_concatenation():
    def body(n, x):
        return [cat([n.a(x).relu(), x, n.b(x)]) for cat in CATS]

    check(body, {"bn+relu+cat": 3, "bn+cat": 3, "cat": 3})


SPLITS = [
    lambda y: y.chunk(2, 1),
    lambda y: torch.split(y, [3, 5], dim=1),
    lambda y: y.tensor_split([2], 1),
    lambda y: (y[:, :4], y[:, 4:, ...]),
]


def test_every_spelling_of_a_split():
    def block(n, x, split):
        left, right = split(F.silu(n.a(x)))
        return torch.cat([left, right, right.sin() + right], 1)

    plans = check(lambda n, x: [block(n, x, each) for each in SPLITS], {"bn+silu+cat": 4, "cat": 4})
    assert gradients_met(plans) == [3] * 4


def parted(n, x):
    left, right = n.a(x).relu().split([2, 6], 1)
    return torch.cat([right.sin() * right, left], 1)


def test_a_result_that_is_only_read_in_parts(target):
    twins = Twins(Net(parted).to(target.device))
    for batch in (4, 3):
        plans = twins.check(sample((batch, *SHAPE[1:]), target.device))
        target.assert_ran(plans)
        assert patterns(plans) == patterns(plans, "backward") == {"bn+relu+split": 1}


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda n, x: [(y := n.a(x))[:, :6].sin(), y[:, 4:].sin()], id="overlapping"),
        pytest.param(lambda n, x: [(y := n.a(x))[:, :2].sin(), y[:, 4:].sin()], id="a gap"),
        pytest.param(lambda n, x: [(y := n.a(x))[:, :4].sin(), y[:, 4:]], id="returned"),
    ],
)
def test_other_slices_are_torchs(body):
    check(body, {"bn": 1})


UPSAMPLINGS = [
    nn.Upsample(scale_factor=2),
    nn.UpsamplingNearest2d((6, 4)),
    partial(F.interpolate, scale_factor=(2.0, 2.0), mode="nearest-exact"),
]


def test_every_spelling_of_an_upsampling():
    def body(n, x):
        return [torch.cat([up(halved(x)), n.a(x)], 1) for up in UPSAMPLINGS]

    check(body, {"bn+cat": 3, "upsample+cat": 3})


def source_is_changed_between(n, x):
    small = halved(x)
    large = F.interpolate(small, scale_factor=2)
    small.mul_(2)
    return torch.cat([large, n.a(x)], 1)


def upsampled(**options):
    return lambda n, x: torch.cat([F.interpolate(halved(x), **options), n.a(x)], 1)


@pytest.mark.parametrize(
    "body",
    [
        source_is_changed_between,
        pytest.param(upsampled(scale_factor=2, mode="bicubic"), id="bicubic"),
        pytest.param(upsampled(scale_factor=2.3), id="another scale"),
        pytest.param(
            lambda n, x: (y := F.interpolate(x[..., ::2], (6, 4)), torch.cat([y, n.a(x)], 1)),
            id="returned",
        ),
    ],
)
def test_other_upsamplings_stay_apart(body):
    check(body, {"bn+cat": 1, "cat": 1})


def piece_is_changed_later(n, x):
    y = n.a(x)
    return torch.cat([y, x], 1), y.mul_(2).sin()


def slice_is_changed_before(n, x):
    left, right = (y := n.a(x))[:, :4], y[:, 4:]
    right.mul_(2)
    return torch.cat([left, right], 1)


def joined_without_gradients(n, x):
    y = n.a(x)
    with torch.no_grad():
        both = torch.cat([y, x], 1)
    return both, y.sin()


@pytest.mark.parametrize(
    "body",
    [
        piece_is_changed_later,
        slice_is_changed_before,
        joined_without_gradients,
        pytest.param(lambda n, x: (y := n.a(x), torch.cat([y, x], 1)), id="returned"),
        pytest.param(lambda n, x: torch.cat(n.a(x).chunk(8, 1)[::-1], 1), id="shuffled"),
        pytest.param(lambda n, x: torch.cat([n.a(x)[:, :4], x], 1), id="a part"),
        pytest.param(lambda n, x: torch.cat([n.a(x), x], 0), id="the batch"),
        pytest.param(lambda n, x: torch.cat([n.a(x), x.contiguous()], 1), id="mixed formats"),
        pytest.param(lambda n, x: torch.cat([n.a(x), x.double()], 1).to(x), id="mixed dtypes"),
    ],
)
def test_other_concatenations_are_torchs(body):
    check(body, {"bn": 1})


def test_a_concatenation_may_be_changed_while_its_piece_is_read():
    def body(n, x):
        y = n.a(x).relu()
        return torch.cat([x, y], 1).mul_(3), y.sin()

    assert gradients_met(check(body, {"bn+relu+cat": 1, "cat": 1})) == [2]


def test_a_piece_that_comes_twice_is_in_place_once():
    def body(n, x):
        y = n.a(x)
        return torch.cat([y, y], 1), torch.cat([x, y], 1)

    assert gradients_met(check(body, {"bn+cat": 1, "cat": 1})) == [3]


def test_nested_concatenations():
    def body(n, x):
        return torch.cat([n.a(x), torch.cat([n.b(x), n.c(x)], 1)], 1)

    check(body, {"bn+cat": 3, "cat": 1})


def skipping(pool):
    def body(n, x):
        y = n.a(x).relu()
        return pool(y), torch.cat([y, x], 1)

    return body


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (skipping(nn.MaxPool2d(2)), {"bn+relu+skip+maxpool+cat": 1, "cat": 1}),
        (skipping(nn.MaxPool2d(3, 2, 1)), {"bn+relu+cat": 1, "cat": 1, "maxpool": 1}),
        (skipping(nn.MaxPool2d(4)), {"bn+relu": 1, "cat": 2}),
        (lambda n, x: (F.max_pool2d(y := n.a(x), 2).mul_(2), y.sin()), {"bn+skip+maxpool": 1}),
        (lambda n, x: (F.max_pool2d(y := n.a(x), 2), y), {"bn": 1, "maxpool": 1}),
    ],
    ids=["a U-Net's", "overlapping", "uneven", "no concatenation", "returned"],
)
def test_a_pool_whose_input_has_another_reader(body, expected):
    check(body, expected)


def test_every_spelling_of_a_max_pool():
    pools = [
        nn.MaxPool2d(3, 1, 1),
        nn.MaxPool2d((3, 2), 2, ceil_mode=True),
        lambda x: F.max_pool2d(input=x, kernel_size=x.shape[2:]),
        lambda x: torch.max_pool2d(x, [2], [], [1]).mul_(2),
        # Torch's:
        nn.MaxPool2d(2, dilation=2),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
        lambda x: F.max_pool2d(x.contiguous(), 2),
    ]
    check(lambda n, x: [*(pool(x) for pool in pools), n.a(x)], {"bn": 1, "maxpool": 4})


def bias_is_changed_between(n, x):
    bias = n.conv.bias * 2
    y = F.conv2d(x, n.conv.weight, bias)
    bias.add_(1)
    return torch.cat([y, n.a(x)], 1)


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (lambda n, x: torch.cat([n.conv(x), n.a(x)], 1), "bias+cat"),
        (
            lambda n, x: torch.cat(
                [F.conv2d(x.detach(), n.conv.weight.detach(), bias=n.b.bias), n.a(x)], 1
            ),
            "bias+cat",
        ),
        (lambda n, x: (torch.cat([y := n.conv(x), n.a(x)], 1), y.sin()), "cat"),
        (bias_is_changed_between, "cat"),
    ],
    ids=["a module's", "all that learns", "read twice", "changed"],
)
def test_a_piece_takes_its_convolutions_bias(body, pattern):
    check(body, {"bn+cat": 1, pattern: 1})


def everything(n, x):
    y = F.silu(n.a(x))
    small = n.conv(F.max_pool2d(y, 2))
    left, right = F.silu(n.b(small)).chunk(2, 1)
    grown = F.silu(n.c(small * right.repeat(1, 2, 1, 1))) + small
    joined = torch.cat([left, right, grown, n.conv(F.max_pool2d(small, 3, 1, 1))], 1)
    summed = (parted(n, x) + F.interpolate(small, scale_factor=2)).relu()
    return torch.cat([y, F.interpolate(joined, scale_factor=2)], 1) * summed[:, :1]


EVERYTHING = {
    **dict.fromkeys(("bn+silu+skip+maxpool+cat", "bn+silu+cat", "bn+silu+add+cat"), 1),
    "bn+relu+split": 1,
    **dict.fromkeys(("upsample+cat", "bias+cat", "maxpool", "upsample+add+relu"), 1),
}


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
def test_on_each_backend_as_the_sizes_change(target, training):
    twins = Twins(Net(everything).train(training).to(target.device))
    for shape in (SHAPE, (3, CHANNELS, 8, 10), (5, CHANNELS, 4, 6)):
        plans = twins.check(sample(shape, target.device))
        target.assert_ran(plans)
        assert patterns(plans) == EVERYTHING


def test_a_format_other_than_the_predicted_one(monkeypatch):
    for module in (concat, routing, streaming):
        monkeypatch.setattr(module, "is_channels_last", lambda tensor: False)
    assert patterns(Twins(Net(everything)).check(sample(SHAPE))) == {
        "bn+silu": 2,
        "bn+silu+add": 1,
        "bn+relu": 1,
    }


def test_a_result_that_gets_no_gradient():
    twins = Twins(Net(skipping(nn.MaxPool2d(2))))
    x = sample(SHAPE)
    for index in range(2):
        twins.model(x)[index].sin().sum().backward()
        twins.stock(x.double())[index].sin().sum().backward()
        assert_same_state(*twins)


def test_second_derivatives_and_batched_gradients():
    def body(n, x):
        y = everything(n, x)[:, -2 * CHANNELS :]
        y = y[:, :CHANNELS] + y[:, CHANNELS:]
        return F.prelu(n.a(y) * (x.detach()[:, :1, :1, :1] > 0) + y.sin(), n.c.weight)

    twins, x, found = Twins(Net(body).double()), sample(SHAPE, dtype=torch.float64), []
    seeds = torch.randn(2, *SHAPE, dtype=torch.float64)
    with cudnnfuse.record() as plans:
        for net in twins:
            output = net(leaf := x.clone().requires_grad_())
            batched = torch.autograd.grad(output, leaf, seeds, True, is_grads_batched=True)
            (grad,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
            grad.square().sum().backward()
            found.append((*batched, grad, leaf.grad))
    assert patterns(plans) == EVERYTHING | {"bn+mul+add+prelu": 1}
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)
    assert_same_state(*twins)


@pytest.mark.parametrize("mode", ["non-reentrant", "selective"])
def test_in_a_checkpoint(device, mode):
    twins = twins_of(checkpointed(everything, **MODES[mode]), everything, device)
    plans = twins.check(sample(SHAPE, device))
    assert_ran_on(device, plans)
    assert {"bn+silu+skip+maxpool", "bn+silu+add"} <= set(patterns(plans, "backward"))


def test_a_recomputation_under_a_dispatch_mode_saves_the_same():
    twins, x = Twins(Net(everything)), sample(SHAPE)
    output = checkpoint(twins.model, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        output.sin().sum().backward()
    twins.stock(x.double()).sin().sum().backward()
    assert_same_state(*twins)


def test_explain_and_warmup(tmp_path):
    net, x, path = Net(everything), sample(SHAPE), tmp_path / "manifest.toml"
    first, *others, last = list(EVERYTHING)[:4]
    assert [row.pattern for row in cudnnfuse.explain(net, x).rows] == [f"{first}, {last}", *others]
    plans = cudnnfuse.warmup(net, x)
    assert patterns(plans) == EVERYTHING
    cudnnfuse.save_manifest(plans, path)
    assert set(manifest.read_manifest(path, x.device)) == {plan._problem for plan in plans}


NETWORKS = {
    "U-Net": (
        lambda: networks.UNet(3, (8, 16, 32)),
        {"bn+relu": 8, "bn+relu+skip+maxpool+cat": 2, "bias+cat": 2},
    ),
    "detector": (
        lambda: nn.Sequential(networks.stage(3, 16, 2), networks.PoolPyramid(16)),
        {"bn+silu": 5, "bn+silu+cat": 2, "bn+silu+add+cat": 2, "cat": 3, "maxpool": 3},
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_benchmarks_blocks(device, name):
    build, expected = NETWORKS[name]
    net = build().to(device, memory_format=torch.channels_last)
    plans = Twins(net).check(sample((3, 3, 12, 8), device))
    assert_ran_on(device, plans)
    assert patterns(plans) == expected
