"""A product of activated feature maps is one streaming pass in each direction."""

import pytest
import torch
import torch.nn.functional as F

from cudnnfuse._ops.conv import rules

from .twins import Net, Twins, assert_ran_on, patterns, sample


@pytest.fixture(autouse=True)
def any_pass_pays(monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: True)


def halves(n, x):
    value, gate = torch.cat([n.a(x).sin(), x.cos()], 1).sin().chunk(2, 1)
    return F.gelu(value) * gate


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (lambda n, x: n.a(x).sin() * n.conv(x).sin().sigmoid(), "sigmoid+mul"),
        (lambda n, x: n.a(x).sin().tanh_().mul(x.cos().sigmoid_()), "tanh+sigmoid+mul"),
        (halves, "gelu+mul"),
    ],
)
def test_it_is_fused(device, body, pattern):
    plans = Twins(Net(body).to(device)).check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans)[pattern] == patterns(plans, "backward")[pattern] == 1


def test_its_kernels(kernels):
    plans = Twins(Net(halves).to(kernels.device)).check(sample(device=kernels.device))
    kernels.assert_ran(plans)
    assert patterns(plans)["gelu+mul"] == patterns(plans, "backward")["gelu+mul"] == 1


def changed_between(n, x):
    before = x.cos() * 1
    gate = before.sigmoid()
    before.mul_(2)
    return n.a(x).sin() * gate + before


def changed_afterwards(n, x):
    before = x.cos() * 1
    return n.a(x).sin() * before.sigmoid(), before.mul_(2)


def activated_in_sight(n, x):
    before = x.cos() * 1
    alias = before[:]
    return n.a(x).sin() * before.sigmoid_(), alias


def gate_is_returned(n, x):
    gate = x.cos().sigmoid()
    return n.a(x).sin() * gate, gate


@pytest.mark.parametrize(
    "body",
    [
        changed_between,
        changed_afterwards,
        activated_in_sight,
        gate_is_returned,
        pytest.param(lambda n, x: n.a(x).sin() * x[:, :1].cos().sigmoid(), id="broadcast"),
    ],
)
def test_it_is_left_to_torch(body):
    assert patterns(Twins(Net(body)).check(sample())) == {"bn": 1}
