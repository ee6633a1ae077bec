"""Speeds up fake-tensor propagation for symbolic sizes. The torch names here are private."""

from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..._kernels.layout import is_dense_channels_last
from .. import dynamo
from ..ir import nodes

NEEDS = (  # see `dynamo.NEEDS`
    "_subclasses.fake_tensor.FakeTensorMode._cached_dispatch_impl",
    "_subclasses.fake_tensor.FakeTensorMode._dispatch_impl",
    "Tensor._has_symbolic_sizes_strides",
)
_BATCH_NORM_OPERATORS = (
    "aten::_native_batch_norm_legit",
    "aten::_native_batch_norm_legit.no_stats",
    "aten::_native_batch_norm_legit_no_training",
)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


def propagate_shapes(cached: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Finds the fake results that torch would, with less arithmetic on symbolic sizes.

    To cache a result, torch builds it a second time. With symbolic sizes that costs more than a
    view does, and does not pay for the inner steps of a decomposition, which seldom recur.
    """
    tensors = nodes.tensors_in(args)
    if not (isinstance(op, OpOverload) and any(x._has_symbolic_sizes_strides for x in tensors)):
        return cached(mode, op, types, args, kwargs)

    def for_fixed_sizes(*operands: Any) -> Any:
        return cached(mode, op, types, operands, kwargs)

    if op.name() in _BATCH_NORM_OPERATORS and _has_unambiguous_strides(args[0]):
        return _batch_norm_results(mode, for_fixed_sizes, *args)
    is_convolution = op.name() == "aten::convolution" and _is_plain_convolution(*args)
    if is_convolution and (result := _convolution_result(mode, for_fixed_sizes, *args)) is not None:
        return result
    with patch.object(mode, "cache_enabled", False):
        if op.is_view:
            return mode._dispatch_impl(op, types, args, kwargs)
        return cached(mode, op, types, args, kwargs)


def _has_unambiguous_strides(tensor: Tensor) -> bool:
    """True if it is dense and no axis has size 1, so that an elementwise result has its strides."""
    if not dynamo.stands_for_plain_tensor(tensor) or not all(size > 1 for size in tensor.shape):
        return False
    return is_dense_channels_last(tensor) or tensor.is_contiguous()


def _batch_norm_results(mode: Any, norm: Any, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Torch would decompose it into twenty operators, each of which reasons about the sizes.

    Only the number of channels bears on its errors, its dtypes and its statistics. So torch finds
    those for a small batch of fixed size, which its cache serves for all layers of that width.
    """
    with mode:
        shape = 2, input.shape[1], *[2] * (input.dim() - 2)
        small = torch.empty(shape, dtype=input.dtype, device=input.device)
    result, *statistics = norm(small, *args)
    with mode, patch.object(mode, "cache_enabled", False):
        output = result.new_empty_strided(input.shape, input.stride())
    return output, *statistics


def _is_plain_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> bool:
    """True for images or volumes on a GPU, where only the input's batch and sides are symbolic."""
    *window, is_transposed, _, groups = rest
    numbers = input.shape[1], *weight.shape, *weight.stride(), *chain(*window), groups
    return (
        input.is_cuda
        and input.dim() > 3
        and not is_transposed
        and all(len(each) == input.dim() - 2 for each in window)
        and all(type(each) is int for each in numbers)
        and _has_unambiguous_strides(input)
    )


def _convolution_result(mode: Any, convolve: Any, input: Tensor, *args: Any) -> Tensor | None:
    """The fake result. None if it has an axis of size 1, whose stride is ambiguous.

    To choose a kernel, torch compares the symbolic sizes with thresholds. Each comparison adds a
    guard, which may later force a new trace. On a GPU the result's memory format does not depend
    on the sizes. So we ask torch only about the traced call's sizes, which also raises its errors.
    """
    weight, _, strides, paddings, dilations, *_ = args
    with mode:
        layout = (list(map(dynamo.usual, each)) for each in (input.shape, input.stride()))
        traced = torch.empty_strided(*layout, dtype=input.dtype, device=input.device)
    result = convolve(traced, *args)
    axes = zip(input.shape[2:], weight.shape[2:], strides, paddings, dilations, strict=True)
    sides = [
        (side + (2 * padding - dilation * (window - 1) - 1)) // stride + 1
        for side, window, stride, padding, dilation in axes
    ]
    shape = input.shape[0], result.shape[1], *sides
    if not all(size > 1 for size in shape):
        return None
    memory_format = (
        torch.contiguous_format if result.is_contiguous() else _CHANNELS_LAST[len(shape)]
    )
    with mode, patch.object(mode, "cache_enabled", False):
        return torch.empty(
            shape, dtype=result.dtype, device=result.device, memory_format=memory_format
        )
