"""Which average pools run on the project's plans."""

import pytest
import torch.nn.functional as F
from torch import nn

from ..twins import Net, Twins, assert_ran_on, patterns, sample


def after_a_norm(n, x):
    return n.pool(n.conv(F.silu(n.a(x))))


@pytest.mark.parametrize(
    ("pool", "is_taken"),
    [
        (nn.AvgPool2d(2), True),
        (nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False), True),
        (nn.AvgPool2d((3, 2), (1, 2), (1, 0)), True),
        (nn.AvgPool2d(4), True),
        (nn.AvgPool2d(5, 1), False),
        (nn.AvgPool2d(2, divisor_override=3), False),
    ],
    ids=str,
)
def test_what_is_taken(device, pool, is_taken):
    twins, input = Twins(Net(after_a_norm, pool=pool).to(device)), sample(device=device)
    plans = twins.check(input)
    assert_ran_on(device, plans)
    assert patterns(plans, "backward") == {"bn+silu": 1} | ({"avgpool": 1} if is_taken else {})
    assert twins.call(input).stride() == twins.stock.float()(input).stride()


def test_channels_first_is_left_alone():
    twins = Twins(Net(after_a_norm, pool=nn.AvgPool2d(2)))
    assert patterns(twins.check(sample(channels_last=False))) == {"bn+silu": 1}
