"""A capture with symbolic sizes fuses what the first capture did, and serves all later sizes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._rewrite.capture import deferral

from .conv_norm import mixed
from .twins import (
    BLOCK,
    Net,
    Twins,
    assert_close,
    assert_ran_on,
    assert_same_state,
    block,
    forward_and_backward,
    patterns,
    sample,
)
from .twins import CHANNELS as C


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


def test_one_more_trace_serves_every_side_and_batch(traces):
    twins = Twins(Net(block))
    for batch, height, width in ((4, 6, 5), (4, 7, 5), (4, 7, 9), (3, 8, 8)):
        assert patterns(twins.check(sample((batch, C, height, width)))) == BLOCK
    assert len(traces) == 2


def test_a_short_batch_leaves_the_full_one_its_fusions(monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: shape[0] > 2)
    twins = twins_of(lambda n, x: n.down(n.a(x).sin()).relu())
    found = [patterns(twins.check(sample((batch, C, 6, 6)))) for batch in (4, 2, 4)]
    assert ["bias+relu" in each for each in found] == [True, False, True]


@pytest.fixture
def running(monkeypatch, traces):
    """Twins in the middle of a job. Their steps open no `record`, which would ask for a trace."""
    monkeypatch.setattr(deferral, "MIN_OPERATIONS", 1)
    twins = Twins(Net(block))

    def steps(count, batch=4):
        for _ in range(count):
            x = sample((batch, C, 6, 5))
            outputs = [
                forward_and_backward(twins.call, [x]),
                forward_and_backward(twins.stock, [x.double()]),
            ]
            assert_close(outputs[0][0][0], outputs[1][0][0])
            assert_same_state(*twins)
            for model in twins:
                model.zero_grad()

    steps(deferral.STEADY_CALLS + 1)
    traces.clear()
    return twins, steps


@pytest.mark.filterwarnings("error:.*runs unfused")
def test_a_short_last_batch_is_never_traced(running, traces, monkeypatch):
    monkeypatch.setattr(deferral, "WINDOW", 8)
    twins, steps = running
    for _ in range(5):
        steps(1, batch=3)
        steps(3)
    assert not traces
    assert "short last batch" in cudnnfuse.status(twins.model).notes[0]
    assert cudnnfuse.status(twins.model).regions[0].calls == deferral.STEADY_CALLS + 1 + 15


def test_a_new_size_that_stays_is_traced(running, traces):
    _, steps = running
    steps(deferral.MAX_RARE_CALLS, batch=3)
    assert not traces
    steps(1, batch=3)
    assert len(traces) == 1


def test_validation_is_traced_once_it_has_run_long_enough(running, traces, monkeypatch):
    monkeypatch.setattr(deferral, "MAX_VALIDATION_CALLS", 6)
    twins, _ = running
    x = sample()
    for model in twins:
        model.eval()
    with torch.no_grad():
        for count in range(8):
            assert_close(twins.call(x), twins.stock(x.double()))
            assert len(traces) == (count >= 6)


def test_a_rare_call_is_traced_under_record_or_near_the_memory_limit(running, traces, monkeypatch):
    twins, steps = running
    assert patterns(twins.check(sample((3, C, 6, 5)))) == BLOCK
    steps(deferral.STEADY_CALLS)
    monkeypatch.setattr(deferral, "_may_run_out_of_memory", lambda module: True)
    twins.call(sample((4, C, 7, 7)))
    assert len(traces) == 2


def test_odd_and_even_sides_of_a_pool_share_a_trace(traces):
    twins = Twins(Net(lambda n, x: F.max_pool2d(F.max_pool2d(n.a(x).relu(), 3, 2, 1).sin(), 2)))
    for height, width in ((8, 8), (12, 16), (9, 12), (10, 11), (15, 13)):
        assert "bn+relu+maxpool" in patterns(twins.check(sample((4, C, height, width))))
    assert len(traces) == 2


def pools_in_a_row(n, x):
    y = n.a(n.down(x)).sin()
    return F.max_pool2d(F.max_pool2d(y, 5, 1, 2), 5, 1, 2)


def sequences(n, x):
    y = F.conv1d(x[:, :, 0], n.down.weight[:, :, 0], stride=2).contiguous()
    return F.batch_norm(y, None, None, training=True).relu(), n.a(x)


@pytest.mark.parametrize("body", [pools_in_a_row, sequences])
def test_symbolic_strides_are_read_as_fixed_ones_are(body, traces):
    twins = twins_of(body)
    shapes = (4, C, 12, 10), (4, C, 9, 14), (3, C, 15, 17)
    first, *later = (patterns(twins.check(sample(shape))) for shape in shapes)
    assert later == [first] * 2
    assert len(traces) == 2
