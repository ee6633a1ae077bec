"""Bare convolutions of every kind, as modules and their inputs."""

import copy

import torch
from torch import nn

from cudnnfuse._api.conv_norm import convolve_if_planned
from cudnnfuse._ops import Window, as_dense
from cudnnfuse._warmup.recording import listing_convolutions

# For each: the layer, and its input's shape.
LAYERS = {
    "3x3": (lambda: nn.Conv2d(16, 24, 3, padding=1), (3, 16, 9, 11)),
    "1x1": (lambda: nn.Conv2d(16, 32, 1, bias=False), (1, 16, 7, 6)),
    "strided": (lambda: nn.Conv2d(5, 7, (3, 2), (2, 3), (2, 0), (2, 1)), (2, 5, 12, 13)),
    "grouped": (lambda: nn.Conv2d(32, 16, 3, 2, 1, groups=2, bias=False), (2, 32, 10, 10)),
    "3-D": (lambda: nn.Conv3d(8, 16, (3, 1, 2), (1, 2, 1), (1, 0, 1)), (2, 8, 4, 6, 5)),
}
PASSES = ["fprop", "dgrad", "wgrad"]


def window_of(conv):
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation
    return Window(*geometry, conv.out_channels, conv.groups)


def planned(conv, input):
    return convolve_if_planned(input, conv.weight, conv.bias, window_of(conv))


def drawn(shape, layout, **options):
    """The layout "sliced" is the middle channels of a channels-last tensor whose others are NaN."""
    values = as_dense(torch.randn(shape).to(**options), layout != "channels_first")
    if layout != "sliced":
        return values
    margin = torch.full_like(values[:, :1], torch.nan).repeat_interleave(8, 1)
    return as_dense(torch.cat([margin, values, margin], 1), True)[:, 8:-8]


def operands(name, layout, device, dtype):
    make, shape = LAYERS[name]
    conv, options = make().to(device, dtype), {"device": device, "dtype": dtype}
    grad = drawn(window_of(conv).output_shape(shape), layout, **options)
    return conv, drawn(shape, layout, **options), grad


def results(call, conv, input, grad):
    input = input.detach().requires_grad_()
    output = call(conv, input)
    return output.detach(), *torch.autograd.grad(output, [input, *conv.parameters()], grad)


def assert_right(actual, conv, input, grad, rounding=None):
    """Each element is within its roundings of fp64's, and each tensor lies as stock's does.

    `rounding` is that of the operands, for TF32.
    """
    stock, exact = results(nn.Module.__call__, conv, input, grad), copy.deepcopy(conv).double()
    expected = results(nn.Module.__call__, exact, input.double(), grad.double())
    for own, theirs, wanted in zip(actual, stock, expected, strict=True):
        assert own.dtype == theirs.dtype
        assert own.is_cpu or own.stride() == theirs.stride()  # The CPU's kernels have other rules.
        eps, largest = torch.finfo(own.dtype).eps, float(wanted.abs().max())
        # The output is rounded before its bias is added, and again after.
        bias = 0 if conv.bias is None else float(conv.bias.detach().abs().max())
        noise = eps * bias + (rounding or 1e-5) * largest
        torch.testing.assert_close(own.double(), wanted, rtol=eps, atol=noise)


def problems_of(*case):
    """Those that tuning would time."""
    with listing_convolutions(True) as problems:
        results(planned, *case)
    return list(dict.fromkeys(problems))


def convolutions(plans):
    return [plan for plan in plans if plan.op == "convolution"]
