"""A whole residual unit: convolution, batch norm, shortcut and activation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._kernels.gemm.matrices import CHUNK, ELEMENTS
from .._ops import Activation, Norm, Window, is_channels_last
from .._ops.conv import rules
from .._ops.conv.problem import describe
from .._ops.conv_norm.passes import ConvNormConfig, Operands
from .._ops.conv_norm.problem import Branch, is_pointwise
from .._planning import current_settings, prepare
from .._torch_private import check_input_rank
from . import checks, routing
from .activations import ActivationLike, finish, is_customised, split_activation
from .conv_norm import as_autocast, can_convolve, convolve_and_normalize, subsampled
from .functional import check_call
from .modules import PREFIXES, all_stock, apply_bn, checked_modules, read_norm

_STOCK_FORWARDS = frozenset((nn.Conv2d.forward,))


def resnet_unit(
    conv: nn.Module,
    bn: nn.Module,
    input: Tensor,
    *,
    residual: Tensor | None = None,
    residual_conv: nn.Module | None = None,
    residual_bn: nn.Module | None = None,
    activation: ActivationLike = "relu",
) -> Tensor:
    """`activation(bn(conv(input)) + residual_bn(residual_conv(residual)))`.

    A large widening 1x1 convolution on 16-bit channels-last data never stores its output.
    Everywhere else this is torch's convolution followed by `apply_bn`.
    """
    fused, unfused = split_activation(activation)
    modules = checked_modules(bn, residual_bn, residual)
    checks.check_input(input)
    _check_convolution("conv", conv)
    if residual_conv is not None:
        _check_convolution("residual_conv", residual_conv)
        if residual is None:
            raise ValueError("residual_conv needs a residual, got residual=None")
        checks.check_input(residual, "residual")

    if not all_stock(modules):
        output = conv(input)
        shortcut = residual if residual_conv is None else residual_conv(residual)
        return apply_bn(
            bn, output, residual=shortcut, residual_bn=residual_bn, activation=activation
        )

    norms = [read_norm(module) for module in modules]
    _check_ahead(conv, input, residual if residual_conv is None else None, norms)
    if gram := _for_gram_route((conv, residual_conv), (input, residual), norms, fused):
        for module in modules:
            check_input_rank(module, input)
        return finish(convolve_and_normalize(*gram)[0], unfused)
    output = _convolve(conv, input, norms[0].source == "batch")
    if residual_conv is not None and residual is not None:
        has_batch_norm = len(norms) == 2 and norms[1].source == "batch"
        residual = _convolve(residual_conv, residual, has_batch_norm)
    check_call(output, residual, tuple(norms), PREFIXES)
    for module in modules:
        check_input_rank(module, output)
    return finish(routing.normalize(output, residual, tuple(norms), fused), unfused)


def _for_gram_route(
    convs: tuple[Any, Any], inputs: tuple[Tensor, Any], norms: list[Norm], activation: Activation
) -> tuple[ConvNormConfig, Operands] | None:
    """The fused op's arguments, if each convolution is 1x1 with a training norm, and it pays."""
    input, residual = inputs
    if len(norms) != 1 + (convs[1] is not None) or routing.route(*inputs) != "plans":
        return None
    windows, shapes, channels = [], [], []
    for conv, images, norm in zip(convs, inputs, norms, strict=False):
        window = window_of(conv) if images.dim() == 4 else None
        if window is None or not is_pointwise(window) or conv.bias is not None:
            return None
        if norm.source != "batch" or norm.group is not None or not is_channels_last(images):
            return None
        windows.append(window)
        shapes.append(window.output_shape(tuple(images.shape)))
        channels.append(images.shape[1])
    kind, (batch, filters, *sides) = input.device.type, shapes[0]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
    is_taken = (
        dtype in ELEMENTS
        and filters % CHUNK == 0
        and windows[0] == windows[-1]._replace(stride=(1, 1))  # only a shortcut's stride pays
        and shapes[0] == shapes[-1]
        and rules.can_run_gram(activation, residual is not None)
        and rules.gram_pays(input.device, batch * math.prod(sides), channels, filters)
    )
    if not is_taken:
        return None
    branches = tuple(
        Branch(subsampled(window.stride, images), conv.weight, None, norm)
        for window, conv, images, norm in zip(windows, convs, inputs, norms, strict=False)
    )
    operands = Operands(branches, residual if len(branches) == 1 else None)
    return ConvNormConfig(windows[0], dtype, activation, (dtype,)), operands


def _check_convolution(name: str, conv: object) -> None:
    if not isinstance(conv, nn.Module):
        raise TypeError(f"{name} must be a convolution module, got {type(conv).__name__}")


def _check_ahead(
    conv: nn.Module, input: Tensor, residual: Tensor | None, norms: list[Norm]
) -> None:
    """Refuse operands that will not fit the convolution's output, where its shape is known."""
    window = window_of(conv) if input.dim() == 4 else None
    if window is None:
        return
    if residual is not None:
        checks.check_residual(residual, window.output_shape(tuple(input.shape)), input.device)
    for norm, prefix in zip(norms, PREFIXES[: len(norms)], strict=True):
        checks.check_norm(norm, window.filters, input.device, prefix)


def window_of(conv: nn.Module) -> Window | None:
    """The convolution's geometry, if it is a stock Conv2d with explicit zero padding."""
    if (
        not isinstance(conv, nn.Conv2d)
        or is_customised(conv, _STOCK_FORWARDS)
        or type(conv)._conv_forward is not nn.Conv2d._conv_forward
        or conv.padding_mode != "zeros"
        or isinstance(conv.padding, str)
    ):
        return None
    pairs = [(a, b) for a, b in (conv.kernel_size, conv.stride, conv.padding, conv.dilation)]
    return Window(pairs[0], pairs[1], pairs[2], pairs[3], conv.out_channels, conv.groups)


def _convolve(conv: Any, input: Tensor, has_batch_norm: bool) -> Any:
    """`conv(input)`. Before a norm in training it runs as a plan, so that `record` shows it."""
    window = window_of(conv) if has_batch_norm and input.dim() == 4 else None
    if window is not None and routing.route(input, conv.weight, conv.bias) == "plans":
        images, weight, bias = as_autocast(input, conv.weight, conv.bias)
        if can_convolve(images, weight, bias, window):
            problem, images = describe(images, window)
            return prepare(problem, current_settings()).run(images, weight, bias)
    return conv(input)
