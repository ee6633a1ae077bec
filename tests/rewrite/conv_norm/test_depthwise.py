"""Depthwise convolutions take in the norm before them, and the sums of the norm after them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual

import cudnnfuse
from cudnnfuse._ops.conv import rules
from tests.rewrite.twins import CHANNELS, Net, Twins, assert_close, assert_ran_on, patterns, sample

from .mixed import check, images, randomised


def filters(size=3, stride=1, **settings):
    settings = {"padding": size // 2, "bias": False} | settings
    return nn.Conv2d(CHANNELS, CHANNELS, size, stride, groups=CHANNELS, **settings)


def block(n, x):
    return F.silu(n.b(n.dw(F.silu(n.a(x)))))


WHOLE = {"stats": 1, "bn+silu+depthwise+stats": 1, "bn+silu": 1}


@pytest.mark.parametrize(
    "settings", [{}, {"size": 5, "stride": 2}, {"size": 7}, {"bias": True}], ids=str
)
def test_both_norms_are_fused(device, settings):
    twins = Twins(Net(block, dw=filters(**settings)).to(device))
    for _ in range(2):
        plans = twins.check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans) == WHOLE
    assert patterns(plans, "backward") == {"bn+silu": 1, "bn+silu+depthwise": 1}


@pytest.mark.parametrize(
    "settings", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_any_kind_of_norm(device, settings):
    twins = Twins(Net(block, settings=settings, dw=filters()).to(device))
    assert patterns(twins.check(sample(device=device))) == WHOLE


def test_frozen_norms(device):
    plans = Twins(Net(block, dw=filters()).to(device).eval()).check(sample(device=device))
    assert patterns(plans) == {"bn+silu+depthwise": 1, "bn+silu": 1}


def test_sizes_may_change(device):
    twins = Twins(Net(block, dw=filters(3, 2)).to(device))
    for shape in (4, CHANNELS, 6, 5), (3, CHANNELS, 9, 16), (2, CHANNELS, 11, 3):
        assert patterns(twins.check(sample(shape, device))) == WHOLE
    # With one pixel left the result has no format, and the steps run one by one.
    assert patterns(twins.check(sample((5, CHANNELS, 2, 2), device))) == {"bn+silu": 2}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_gives_the_gradients_of_a_plain_call(device, use_reentrant):
    def body(n, x):
        return checkpoint(block, n, x, use_reentrant=use_reentrant)

    net = Net(body, dw=filters()).to(device)
    plain = copy.deepcopy(net)
    plain.body = block
    assert "bn+silu+depthwise+stats" in patterns(
        Twins(net, reference=plain).check(sample(device=device))
    )


def test_a_second_derivative(device):
    def penalty(net, x):
        (grad,) = torch.autograd.grad(net(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [net.dw.weight, net.a.weight, net.a.bias])

    twins, x = Twins(Net(block, dw=filters()).to(device)), sample(device=device)
    with cudnnfuse.record() as plans:
        actual = penalty(twins.model, x.clone())
    assert patterns(plans) == WHOLE
    for own, other in zip(actual, penalty(twins.stock, x.double()), strict=True):
        assert_close(own, other)


def test_a_batch_of_gradients(device):
    def rows(net, x):
        wanted = x.requires_grad_(), net.dw.weight, net.a.weight, net.a.bias
        return torch.autograd.grad(net(x), wanted, seeds.to(x), is_grads_batched=True)

    twins, x = Twins(Net(block, dw=filters()).to(device)), sample(device=device)
    seeds = torch.randn(3, *x.shape)
    with cudnnfuse.record() as plans:
        actual = rows(twins.model, x.clone())
    assert patterns(plans) == WHOLE
    # On a GPU, torch's own fp64 depthwise convolution takes no batch of gradients.
    for own, other in zip(actual, rows(twins.stock.cpu(), x.double().cpu()), strict=True):
        assert_close(own, other)


def read_twice(n, x):
    y = F.silu(n.a(x))
    return n.dw(y) * y


def changed_between(n, x):
    x = x * 1
    y = F.silu(n.a(x).detach())
    x.mul_(2)
    return n.dw(y) + x


def changed_output(n, x):
    return n.b(n.dw(n.a(x)).mul_(2))


@pytest.mark.parametrize(
    ("body", "pattern"),
    [(read_twice, "depthwise"), (changed_between, "depthwise"), (changed_output, "bn+depthwise")],
)
def test_a_neighbour_that_others_can_see_stays_apart(device, body, pattern):
    assert pattern in patterns(
        Twins(Net(body, dw=filters()).to(device)).check(sample(device=device))
    )


@pytest.mark.parametrize("settings", [{"dilation": 2}, {"size": 9}, {"stride": 3}], ids=str)
def test_other_windows_are_left_to_torch(device, settings):
    plans = Twins(Net(block, dw=filters(**settings)).to(device)).check(sample(device=device))
    assert patterns(plans) == {"bn+silu": 2}


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_mobile_block_combines_with_the_gram_route(device, channels_last, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LAYOUT_BYTES", 0)
    input = images(device) if channels_last else images(device).detach().contiguous()
    plans = check(randomised(InvertedResidual(8, 8, 1, 4)), input, channels_last=channels_last)
    assert patterns(plans).items() >= {"conv+bn": 1, "relu6+depthwise+stats": 1}.items()
    assert not any(plan.op == "conv_norm_act" for plan in plans if plan.direction == "backward")


def test_a_squeeze_takes_its_moments(device):
    model = MBConv(MBConvConfig(4, 5, 2, 8, 16, 1), 0.0, nn.BatchNorm2d)
    found = patterns(check(randomised(model), images(device)))
    assert found["silu+depthwise+stats"] == found["bn+silu+mean"] == 1
    assert "stats" not in found


def test_sequences(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LAYOUT_BYTES", 0)
    model = nn.Sequential(
        *(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.SiLU()),
        *(nn.Conv1d(8, 8, 5, 2, 2, groups=8, bias=False), nn.BatchNorm1d(8), nn.SiLU()),
        nn.Conv1d(8, 8, 3),
    )
    plans = check(randomised(model), torch.randn(8, 8, 41, device=device), channels_last=False)
    assert patterns(plans)["bn+silu+depthwise+stats"] == 1


def test_explain_names_the_pattern(device):
    report = cudnnfuse.explain(Net(block, dw=filters()).to(device), sample(device=device))
    assert [row.pattern for row in report.rows[:2]] == ["bn+silu+depthwise+stats", "bn+silu"]
