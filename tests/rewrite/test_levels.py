"""Sums of upsampled maps, as in HRNet and feature pyramids: what is fused, and what not."""

import pytest
import torch
import torch.nn.functional as F

from .test_joins import check, halved
from .test_patterns import ADDS
from .twins import CHANNELS, Net, Twins, patterns, sample


def up(x):
    return F.interpolate(halved(x), scale_factor=2)


def test_every_spelling_of_the_add():
    def body(n, x):
        return n.a(x), [add(x.cos(), up(x)) for add in ADDS], [add(up(x), x) for add in ADDS]

    check(body, {"bn": 1, "upsample+add": 2 * len(ADDS)})


def exchange(n, x):
    small = halved(x)
    y = x + F.interpolate(n.a(small), scale_factor=2)
    y = y + F.interpolate(n.b(halved(small)), x.shape[2:])
    y += x.sin()
    return F.relu(y, inplace=True)


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
def test_on_each_backend(target, training):
    twins = Twins(Net(exchange).train(training).to(target.device))
    for batch in (4, 3):
        plans = twins.check(sample((batch, CHANNELS, 8, 12), target.device))
        target.assert_ran(plans)
        assert patterns(plans) == {"bn": 2, "upsample+add+relu": 1}


def term_is_changed_between(n, x):
    y = n.a(x).sin()
    total = y + up(x)
    y.mul_(2)
    return (total + x).relu(), y


def added_into_what_is_returned(n, x):
    alias = (y := n.a(x) * 2)[:, :2]
    y += up(x)
    return y.relu(), alias


def upsampled_without_gradients(n, x):
    y = halved(x)
    with torch.no_grad():
        y = F.interpolate(y, scale_factor=2)
    return n.a(x).sin() + y


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (term_is_changed_between, 1),
        (added_into_what_is_returned, 0),
        (upsampled_without_gradients, 0),
        (lambda n, x: (y := n.a(x).sin() + up(x), y.relu()), 1),
        (lambda n, x: (y := up(x), n.a(x).sin() + y), 0),
        (lambda n, x: n.a(x).sin()[:1] + up(x), 0),
        (lambda n, x: n.a(x).contiguous() + up(x), 0),
        (lambda n, x: n.a(x).sin() + up(x) + x + x + up(x) + x, 2),
    ],
    ids=["changed", "seen", "no_grad", "sum", "upsampling", "broadcast", "formats", "six terms"],
)
def test_a_sum_takes_only_what_nobody_else_sees(body, fused):
    check(body, {"bn": 1} | ({"upsample+add": fused} if fused else {}))
