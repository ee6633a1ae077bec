"""A capture with symbolic sizes fuses what the first capture did, and serves all later sizes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules

from .conv_norm import mixed
from .twins import CHANNELS as C
from .twins import Net, Twins, assert_ran_on, patterns, sample


@pytest.fixture(autouse=True)
def any_pass_pays(monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: True)


def twins_of(body, device="cpu"):
    return Twins(Net(body, down=nn.Conv2d(C, C, 3, 2, 1)).to(device))


def reads_sizes_inside_a_pattern(n, x):
    y = n.a(n.down(x))
    shape, count = y.shape, y.size(0) * y.size(3)
    return y.relu().reshape(shape).reshape(shape[0], -1) / count


def test_reading_a_size_ends_no_pattern(device, traces):
    twins = twins_of(reads_sizes_inside_a_pattern, device)
    for shape in ((4, C, 6, 10), (3, C, 9, 12), (5, C, 14, 7)):
        plans = twins.check(sample(shape, device))
        assert_ran_on(device, plans)
        assert patterns(plans) == {"bn+relu": 1}
    assert len(traces) == 2


def test_a_shape_that_is_returned_keeps_its_type():
    def body(n, x):
        y = n.a(n.down(x)).relu()
        return y, y.shape[2:], y.numel()

    twins = twins_of(body)
    for side in (6, 9, 12):
        y, sides, count = twins.call(sample((4, C, side, side + 2)))
        assert (type(sides), sides, count) == (torch.Size, y.shape[2:], y.numel())


def test_a_pool_as_large_as_its_input_stays_a_mean():
    def body(n, x):
        y = n.a(x).relu()
        return F.avg_pool2d(y, y.shape[2:]).flatten(1)

    twins = twins_of(body)
    for side in (6, 9):
        assert patterns(twins.check(sample((4, C, side, side))))["bn+relu+mean"] == 1


def levels(n, x):
    y = n.a(x).sin()
    return y, n.down(y)


def upsampled_and_added(n, x):
    fine, coarse = levels(n, x)
    return fine + F.interpolate(coarse, fine.shape[-2:])


def upsampled_and_concatenated(n, x):
    fine, coarse = levels(n, x)
    return torch.cat([fine, F.interpolate(coarse, (fine.size(2), fine.size(3)))], 1)


def doubled_and_added(n, x):
    fine, coarse = levels(n, x)
    return fine + F.interpolate(coarse, scale_factor=2)


def upsampled_alone(n, x):
    return F.interpolate(levels(n, x)[1], x.shape[2:])


def upsamplings_in(plans):
    return sum(count for pattern, count in patterns(plans).items() if "upsample" in pattern)


@pytest.mark.parametrize(
    "body", [upsampled_and_added, upsampled_and_concatenated, upsampled_alone, doubled_and_added]
)
def test_each_size_decides_whether_an_upsampling_doubles(body, device, traces):
    twins, odd = twins_of(body, device), [(9, 12), (6, 7)] * (body is not doubled_and_added)
    for height, width in ((8, 12), *odd, (10, 6), (12, 16)):
        plans = twins.check(sample((4, C, height, width), device))
        assert_ran_on(device, plans)
        assert upsamplings_in(plans) == (height % 2 == width % 2 == 0)
    assert len(traces) == 2


def test_a_pyramid_keeps_its_lateral(device, monkeypatch, traces):
    def body(n, x):
        fine, coarse = levels(n, x)
        lateral = n.conv(fine)
        return lateral + F.interpolate(coarse, lateral.shape[-2:])

    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    stock = Net(body, down=nn.Conv2d(C, C, 3, 2, 1)).to(device, memory_format=torch.channels_last)
    model, exact = cudnnfuse.fuse(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    for height, width in ((8, 12), (9, 10), (10, 6), (6, 7), (12, 16)):
        x = mixed.images(device, (4, C, height, width))
        with cudnnfuse.record() as plans:
            actual = mixed.step(model, x)
        mixed.assert_as_exact(actual, mixed.step(stock, x), mixed.step(exact, x.double()))
        assert sum(mixed.units(plans).values()) == (height % 2 == width % 2 == 0)
    assert len(traces) == 2
