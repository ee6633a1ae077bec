"""Odd groups and channel counts are padded for cuDNN, and the program sees none of it."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.regnet import ResBottleneckBlock

import cudnnfuse
from cudnnfuse._api import padding
from cudnnfuse._autograd import run
from cudnnfuse._kernels.stream.groups import PaddedGroups, regrouped
from cudnnfuse._ops import RELU, Norm, pad_groups
from cudnnfuse._ops.conv import rules
from cudnnfuse._planning import current_settings
from tests.support.oracle import laid_out

from .mixed import check, check_second_derivative, images, patterns, randomised


@pytest.mark.parametrize(("old", "new"), [(24, 32), (32, 24), (6, 8), (8, 6)])
def test_the_copy_and_its_gradient(kernels, old, new):
    op = pad_groups.PadGroupsOp(3, old, new, current_settings())
    input = laid_out(torch.randn(2, 3 * old, 5, 7).to(kernels.device, torch.bfloat16), True)
    with cudnnfuse.record() as plans:
        (output,) = op.forward([input])
        (back,) = op.backward([output.contiguous()], ())
    kernels.assert_ran(plans)
    kept, groups = min(old, new), input.unflatten(1, (3, old))
    for result in (output, back):
        assert result.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(result.unflatten(1, (3, -1))[:, :, :kept], groups[:, :, :kept])
        assert not result.unflatten(1, (3, -1))[:, :, kept:].any()
    assert torch.equal(output, regrouped(input, old, new))


@pytest.mark.parametrize(
    ("width", "stride", "is_padded"), [(24, 1, True), (6, 2, True), (8, 1, False)]
)
def test_groups(device, width, stride, is_padded):
    channels = 3 * width
    model = nn.Sequential(
        *(nn.Conv2d(8, channels, 3, bias=False), nn.BatchNorm2d(channels), nn.SiLU()),
        *(nn.Conv2d(channels, channels, 3, stride, 1, groups=3), nn.Tanh()),
    )
    plans = check(randomised(model), images(device))
    for direction in ("forward", "backward"):
        found = patterns(plans, direction)
        assert found.get("bn+silu+pad_groups", 0) == found.get("pad_groups", 0) == is_padded


WIDE = (4, 32, 12, 12)  # With fewer channels, the first convolution would take the Gram route.


def regnet_block(se_ratio):
    return randomised(ResBottleneckBlock(32, 48, 2, nn.BatchNorm2d, nn.SiLU, 24, 1.0, se_ratio))


def padding_patterns(plans, direction="forward"):
    own = [plan for plan in plans if plan.op == "pad_groups" or getattr(plan._problem, "padded", 0)]
    return set(patterns(own, direction))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("se_ratio", "later"),
    [(0.25, {"bn+silu+mean", "bn+silu+gate"}), (None, {"pad_groups+bn+silu"})],
)
def test_a_regnet_block_copies_nothing(device, se_ratio, later, is_training):
    plans = check(regnet_block(se_ratio).train(is_training), images(device, WIDE), steps=2)
    for direction in ("forward", "backward"):
        assert padding_patterns(plans, direction) == {"bn+silu+pad_groups", *later}


def test_a_norm_between_two_grouped_convolutions(device):
    first, second = (nn.Conv2d(48, 48, 3, groups=groups) for groups in (2, 8))
    model = randomised(nn.Sequential(first, nn.BatchNorm2d(48), second))
    plans = check(model, images(device, (4, 48, 9, 9)))
    assert padding_patterns(plans) == {"pad_groups", "pad_groups+bn+pad_groups"}


def test_hooks_beside_a_grouped_convolution_see_no_padding(device):
    model, seen = regnet_block(0.25), []
    for module in (model.f.a, model.f.b[0]):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert padding_patterns(check(model, images(device, WIDE))) == {"pad_groups"}
    assert {each.shape[1] for each in seen} == {48}


@pytest.mark.parametrize("se_ratio", [0.25, None])
def test_a_second_derivative_through_padded_groups(device, se_ratio):
    model, input = regnet_block(se_ratio), images(device, WIDE)
    plans = check_second_derivative(model, input, wanted=lambda model, input: input)
    assert "bn+silu+pad_groups" in padding_patterns(plans)


@pytest.mark.parametrize("sides", [((24, 32), (48, 64)), ((6, 8), (12, 16))], ids=str)
def test_the_norms_kernels_write_zeros_and_read_no_padding(kernels, sides):
    (before, after), device = map(PaddedGroups._make, sides), kernels.device
    input, grad = (torch.randn(3, 96, 5, 7, device=device).bfloat16() for _ in range(2))
    module = randomised(nn.BatchNorm2d(96)).to(device)
    stock, exact = copy.deepcopy(module).double(), input.double().requires_grad_()
    (expected := stock(exact).relu()).backward(grad.double())

    def with_nan_for_padding(groups, images):
        is_padding = groups.padded(torch.ones_like(images)) == 0
        return laid_out(groups.padded(images).masked_fill(is_padding, torch.nan), True)

    own = with_nan_for_padding(before, input).requires_grad_()
    norm = Norm("batch", *module.parameters(), *module.buffers(), 0.1, 1e-5)
    with cudnnfuse.record() as plans:
        output = padding.normalize_in_padded_groups(own, norm, RELU, before, after)
        output.backward(with_nan_for_padding(after, grad))
    kernels.assert_ran(plans)
    for actual, wanted in (output, after.padded(expected)), (own.grad, before.padded(exact.grad)):
        torch.testing.assert_close(actual.double(), wanted, rtol=2**-8, atol=1e-5)
    vectors = [[x.weight.grad, x.bias.grad, *x.buffers()] for x in (module, stock)]
    torch.testing.assert_close(*vectors, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_a_batch_of_gradients_through_padded_groups(device):
    input, seeds = images(device, (2, 12, 5, 7)), torch.randn(3, 2, 16, 5, 7, device=device)
    (output,) = run(pad_groups.PadGroupsOp(2, 6, 8, current_settings()), (input,))
    (grads,) = torch.autograd.grad(output, input, seeds, is_grads_batched=True)
    assert torch.equal(grads, seeds.unflatten(2, (2, 8))[:, :, :, :6].flatten(2, 3))


def factorised(rank=3, channels=21, **settings):
    convolution, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
    layers = convolution(8, channels, 3, padding=1), norm(channels, **settings), nn.SiLU()
    return randomised(nn.Sequential(*layers, convolution(channels, 8, 3, padding=1)))


def normalised_channels(plans):
    return {plan._problem.channels for plan in plans if plan.op == "batch_norm_act"}


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channels(device, rank, is_training, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LAYOUT_BYTES", 0)
    input = torch.randn(4, 8, *[6] * rank, device=device, requires_grad=True)
    plans = check(factorised(rank).train(is_training), input, steps=2, channels_last=False)
    assert normalised_channels(plans) == {24}


@pytest.mark.parametrize("settings", [{"affine": False}, {"track_running_stats": False}], ids=str)
def test_a_norm_that_lacks_some_vectors(device, settings):
    assert normalised_channels(check(factorised(2, **settings), images(device))) == {24}


def test_a_hooked_tensor_keeps_its_channels(device):
    model, seen = factorised(2), []
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert normalised_channels(check(model, images(device))) == {y.shape[1] for y in seen} == {21}


def test_padded_filters_hold_the_weights_and_zeros():
    weight = torch.randn(6, 3, 2, 2)
    padded = padding.padded_filters(weight, 1, 5, groups=2).unflatten(0, (2, 4))
    assert torch.equal(padded[:, :3, :3].flatten(0, 1), weight)
    assert padded.count_nonzero() == weight.numel()
