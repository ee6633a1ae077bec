"""Operands for the ops over maps, and checks of a norm's state against its stock twin in fp64."""

import copy

import torch

from tests.support.oracle import assert_rounded_once, laid_out, random_norm


def maps(shape, dtype, device, mean=0.5, deviation=2.0, **placement):
    values = torch.randn(shape) * deviation + mean
    return laid_out(values.to(device, dtype), True, **placement)


def widened(tensor):
    return tensor.detach().double().cpu().contiguous().requires_grad_()


def twin_norms(channels, device, training=True, rank=4, **settings):
    norm = random_norm(rank, channels, "cpu", training, **settings)
    return copy.deepcopy(norm).to(device), norm.double()


def _all_but_channels(tensor):
    return 0, *range(2, tensor.dim())


def gain_of(stock, input):
    """The most by which the norm multiplies a gradient."""
    axes = _all_but_channels(input)
    var = input.detach().var(axes, correction=0) if stock.training else stock.running_var
    return float(
        ((stock.weight.detach() if stock.affine else 1) / (var + stock.eps).sqrt()).abs().max()
    )


def assert_within(actual, expected, name, roundings, scale):
    """Rounded once, after so many more roundings of terms no larger than `scale`."""
    noise = 1e-5 + roundings * torch.finfo(actual.dtype).eps / 2
    assert_rounded_once(actual, expected, name, scale=scale, noise=noise)


def assert_same_norm(norm, stock, grad):
    """`grad` is that of the norm's result, or as large."""
    axes = _all_but_channels(grad)
    terms = float(grad.square().sum(axes).sqrt().max() + grad.sum(axes).abs().max())
    for (name, own), other in zip(norm.named_parameters(), stock.parameters(), strict=True):
        assert_rounded_once(own.grad, other.grad, name, scale=terms + float(other.grad.abs().max()))
    if stock.track_running_stats:
        assert_rounded_once(norm.running_mean, stock.running_mean, "running_mean")
        assert_rounded_once(norm.running_var, stock.running_var, "running_var")
        assert norm.num_batches_tracked == stock.num_batches_tracked


def assert_channels_last(tensor):
    assert tensor.movedim(1, -1).is_contiguous()
