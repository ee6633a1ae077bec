"""The streaming ops serve channels-first models of every rank, once the layout pass has run."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnnfuse._ops.conv import rules

from ..test_feature_maps import pool, spatial
from ..twins import CHANNELS as C
from ..twins import assert_ran_on, patterns
from .channels_first import check, net_of


@pytest.fixture(autouse=True)
def any_pass_pays(monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: True)


def fused(body, rank, device):
    conv, up = (getattr(nn, f"{name}{rank - 2}d") for name in ("Conv", "ConvTranspose"))
    children = {
        "first": conv(C, C, 3, padding=1, bias=False),
        "last": conv(2 * C, C, 3, padding=1, bias=False),
        "up": up(C, C, 2, 2),
        "reflected": conv(C, C, 3, padding=1, padding_mode="reflect", bias=False),
        "both": getattr(nn, f"BatchNorm{rank - 2}d")(2 * C),
    }
    model = net_of(lambda n, x: body(n, n.first(x)), rank, **children)
    plans = check(model, device, rank=rank)
    assert_ran_on(device, plans)
    return set(patterns(plans)) - {"bn", "stats"}


def u_net(n, x):
    skip = n.a(x).relu()
    return n.last(torch.cat([n.up(pool("max", skip, 2)), skip], 1))


def gate(n, x):
    y = n.a(n.conv(x).relu())
    return y.mean(spatial(y), keepdim=True).sigmoid() * y + x


def res2net(n, x):
    left, right = n.a(x).relu().chunk(2, 1)
    return n.last(torch.cat([left, n.b(n.reflected(x)), right.sin()], 1))


def pyramid_pooling(n, x):
    mode = ("linear", "bilinear", "trilinear")[x.dim() - 3]
    pooled = F.interpolate(pool("adaptive_avg", x, 1).sin(), x.shape[2:], mode=mode)
    scores = n.last(torch.cat([n.a(x).relu(), pooled], 1))
    return F.interpolate(scores, scale_factor=3, mode=mode)


def context(n, x):
    y = n.a(x).sin()
    return n.last(torch.cat([y, y.sum(spatial(y), keepdim=True).expand_as(y)], 1))


def dense(n, x):
    return n.last(n.both(torch.cat([x, n.a(x).relu().sin()], 1)).relu())


def resampled(n, x):
    return n.reflected(F.interpolate(pool("avg", n.a(x), 2), scale_factor=2.0))


@pytest.mark.parametrize("rank", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 5))])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (gate, "bias+relu bn+mean bn+gate+add"),
        (res2net, "bn+relu+split reflect_pad bn+cat cat"),
        (pyramid_pooling, "bn+relu+cat broadcast+cat interpolate"),
        (context, "cat broadcast+cat"),
        (dense, "cat+bn+relu"),
        (resampled, "avgpool upsample reflect_pad"),
        (lambda n, x: n.conv(n.a(x)).sin(), "bias"),
        (lambda n, x: (x + n.conv(n.a(x))) / 1.0, "add+bias"),
        (lambda n, x: pool("adaptive_max", n.a(x).relu(), 1), "bn+relu+max"),
        (lambda n, x: torch.max(n.a(x).flatten(2), 2, keepdim=x.dim() == 3)[0], "bn+max"),
    ],
)
def test_it_is_fused(device, rank, body, expected):
    assert fused(body, rank, device) == set(expected.split())


@pytest.mark.parametrize("rank", [3, 5])
def test_a_transposed_convolutions_bias_goes_into_the_concatenation(device, rank):
    assert fused(u_net, rank, device) == {"bn+relu+cat", "maxpool", "bias+cat"}


def test_a_concatenation_that_torch_makes_stays_channels_last(device):
    def body(n, x):
        return n.last(n.both(torch.cat([x.sin(), x.cos()], 1)).relu() * 2)

    model = net_of(
        lambda n, x: body(n, n.first(x)), 3, both=nn.BatchNorm1d(2 * C), last=nn.Conv1d(2 * C, C, 1)
    )
    norms = [plan._problem for plan in check(model, device, rank=3) if "bn" in plan.pattern]
    assert norms and all(problem.channels_last for problem in norms)
