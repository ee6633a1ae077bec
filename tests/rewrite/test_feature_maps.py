"""Patterns on volumes, biases, interpolation, padding and maxima, through `fuse`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules

from .twins import CHANNELS as C
from .twins import Net, Twins, assert_ran_on, patterns, sample

SHAPES = {4: (4, C, 6, 4), 5: (3, C, 4, 6, 4)}


@pytest.fixture(autouse=True)
def any_pass_pays(monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: True)


def net(body, rank):
    conv, up = (getattr(nn, f"{name}{rank - 2}d") for name in ("Conv", "ConvTranspose"))
    children = {"conv": conv(C, C, 1), "other": conv(C, C, 3, padding=1), "up": up(C, C, 2, 2)}
    both = getattr(nn, f"BatchNorm{rank - 2}d")(2 * C)
    return Net(body, rank, both=both, **children)


def fused(body, rank, device="cpu"):
    """The patterns without the norms that took nothing in. Results must have stock's strides."""
    twins, input = Twins(net(body, rank).to(device)), sample(SHAPES[rank], device)
    stock, plans = copy.deepcopy(twins.stock).float(), twins.check(input)
    assert_ran_on(device, plans)
    assert twins.call(input).stride() == stock(input).stride()
    return {name: n for name, n in patterns(plans).items() if name not in ("bn", "stats")}


def pool(kind, x, *args):
    return getattr(F, f"{kind}_pool{x.dim() - 2}d")(x, *args)


def spatial(x):
    return tuple(range(2, x.dim()))


def u_net(n, x):
    skip = n.a(x).relu()
    return torch.cat([n.up(pool("max", skip, 2)), skip], 1)


def gate(n, x):
    y = n.a(x).relu()
    return y.mean(spatial(y), keepdim=True).sigmoid() * y + x


def dense(n, x):
    return n.both(torch.cat([x, n.a(x).relu().sin()], 1)).relu()


def halves(n, x):
    left, right = n.a(x).relu().chunk(2, 1)
    return torch.cat(
        [right.sin(), F.interpolate(pool("max", left, 2), scale_factor=2)], -x.dim() + 1
    )


VOLUMES = [
    (u_net, {"bn+relu+cat": 1, "maxpool": 1, "bias+cat": 1}),
    (gate, {"bn+relu+mean": 1, "bn+relu+gate+add": 1}),
    (dense, {"cat+bn+relu": 2}),
    (halves, {"bn+relu+split": 1, "maxpool": 1, "cat": 1, "upsample+cat": 1}),
    (lambda n, x: n.up(n.a(x)).sin(), {"bias": 1}),
    (lambda n, x: n.up(n.a(x)).relu(), {"bias+relu": 1}),
    (lambda n, x: (n.up(x) + n.up(n.a(x))) / 1.0, {"add+bias": 1}),
    (
        lambda n, x: n.a(x).sin() + F.interpolate(pool("max", x, 2), scale_factor=2),
        {"maxpool": 1, "upsample+add": 1},
    ),
    (lambda n, x: n.a(x).relu().flatten(2).max(2)[0], {"bn+relu+max": 1}),
    (lambda n, x: n.a(x).amax(spatial(x)), {"max": 1}),
]


@pytest.mark.parametrize(("body", "expected"), VOLUMES)
def test_volumes(device, body, expected):
    assert fused(body, 5, device) == expected


def resized(x, size=None, **settings):
    return F.interpolate(x, size, mode="bilinear", **settings)


def both_unpacked(n, x):
    values, _ = torch.max(n.a(x).sin().flatten(2), dim=-1)
    return values


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda n, x: ((n.conv(n.a(x)) + x) * 0.5).relu_(), {"add+bias+mul+relu": 1}),
        (lambda n, x: F.silu(n.other(x).add_(n.conv(n.a(x)))), {"add+bias+silu": 1}),
        (lambda n, x: F.interpolate(n.a(x), scale_factor=2.0), {"upsample": 1}),
        (lambda n, x: resized(n.a(x), (13, 9), align_corners=True), {"interpolate": 1}),
        (lambda n, x: resized(n.a(x), scale_factor=1.7), {"interpolate": 1}),
        (
            lambda n, x: resized(n.a(x), scale_factor=1.7, recompute_scale_factor=True),
            {"interpolate": 1},
        ),
        (lambda n, x: x + resized(n.a(x[..., :3, :].sin()), x.shape[2:]), {"interpolate+add": 1}),
        (
            lambda n, x: torch.cat([n.a(x), resized(x[..., :3], (6, 4))], 1).sin(),
            {"bn+cat": 1, "interpolate+cat": 1},
        ),
        (lambda n, x: F.pad(n.a(x), (0, 1, 0, 1)), {"pad": 1}),
        (lambda n, x: F.adaptive_max_pool2d(n.a(x), 1), {"bn+max": 1}),
        (lambda n, x: F.max_pool2d(n.a(x).sin(), (6, 4)), {"max": 1}),
        (both_unpacked, {"max": 1}),
    ],
)
def test_images(device, body, expected):
    assert fused(body, 4, device) == expected


def test_a_channels_first_interpolation(device):
    def body(n, x):
        return resized(n.a(x.contiguous()), scale_factor=2).relu_()

    assert fused(body, 4, device) == {"interpolate": 1}


def added_in_sight(n, x):
    y = n.a(x).sin()
    alias = y[:]
    y += n.conv(x)
    return y * alias


def with_indices(n, x):
    values, indices = n.a(x).flatten(2).max(2)
    return values * indices


@pytest.mark.parametrize(
    "body",
    [
        with_indices,
        lambda n, x: n.a(x).amax(3),
        lambda n, x: torch.max(n.a(x), x),
        lambda n, x: resized(n.a(x), (9, 9), antialias=True),
        lambda n, x: resized(n.a(x), scale_factor=(1.1, 2)),
        lambda n, x: F.pad(n.a(x), (1, 1, 1, 1), mode="circular"),
        lambda n, x: F.pad(n.a(x), (0, 0, 0, 0, 1, 1)),
        lambda n, x: F.pad(n.a(x), (1, 1), value=-torch.inf).exp(),
        lambda n, x: F.avg_pool2d(n.a(x).flatten(2), 2),
    ],
)
def test_it_is_left_to_torch(body):
    assert fused(body, 4) == {}


def test_an_add_that_others_can_see_keeps_its_own_pass():
    assert fused(added_in_sight, 4) == {"bias": 1}


def test_the_two_biases_get_gradients_of_their_own():
    model = net(lambda n, x: n.conv(x) + n.other(n.a(x)), 4)
    Twins(model).check(sample())
    assert model.conv.bias.grad.data_ptr() != model.other.bias.grad.data_ptr()


def test_sizes_that_change():
    def body(n, x):
        padded = F.pad(n.a(x), (0, x.shape[3] % 3 + 1, 1, 0))
        return resized(padded, x.shape[2:]).amax((2, 3))

    twins = Twins(net(body, 4))
    for sides in ((6, 4), (7, 5), (9, 6)):
        plans = twins.check(sample((4, C, *sides)))
        assert patterns(plans) == {"bn": 1, "pad": 1, "interpolate": 1, "max": 1}


@pytest.mark.parametrize(
    "last",
    [
        lambda y: F.adaptive_avg_pool2d(y.relu(), 1),
        lambda y: y.sin().mean((2, 3), keepdim=True),
        lambda y: y.amax((2, 3), keepdim=True),
        lambda y: F.interpolate(y.flip(2).contiguous(), scale_factor=2, mode="bilinear"),
    ],
)
def test_a_result_is_no_view(device, last):
    """Autograd refuses both of these calls on a view."""
    model = cudnnfuse.fuse(net(lambda n, x: last(n.a(x)), 4).to(device))
    input, shift = sample(SHAPES[4], device), torch.ones(1, device=device, requires_grad=True)
    with cudnnfuse.record():
        assert not model(input).detach_().requires_grad
        with torch.no_grad():
            frozen = model(input)
    assert frozen.add_(shift).requires_grad
