"""Odd groups and channel counts are padded for cuDNN, and the program sees none of it."""

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._api import padding
from cudnnfuse._autograd import run
from cudnnfuse._ops import pad_groups
from cudnnfuse._ops.conv import rules
from cudnnfuse._planning import current_settings
from tests.support.oracle import laid_out

from .mixed import check, images, patterns, randomised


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
    assert torch.equal(output, pad_groups.in_torch(input, 3, new))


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
    counts = [patterns(plans, each).get("pad_groups", 0) for each in ("forward", "backward")]
    assert counts == [2 * is_padded] * 2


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
