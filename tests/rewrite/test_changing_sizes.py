"""A capture with symbolic sizes fuses what the first capture did, and serves all later sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnnfuse._ops.conv import rules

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
