"""A copy into another layout, and perhaps another dtype. The gradient is converted back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._kernels.copies import copy_one, has_order, strides_of_clone
from .._kernels.layout import MAX_REMEMBERED
from .common.op import Op, Tensors

Order = tuple[int, ...]
"""A dense layout: the axes, from the one with the longest stride to the one with stride 1."""


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def strides_in(order: Order, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The sizes may be symbolic."""
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


known_strides = lru_cache(MAX_REMEMBERED)(strides_in)


def converted(tensor: Tensor, strides: Sequence[int], dtype: torch.dtype, copy: bool) -> Tensor:
    """Without `copy`, the result is an alias if the data already lies as it should."""
    if not copy and tensor.dtype == dtype and has_order(tensor, strides):
        return tensor.detach().as_strided(tensor.shape, strides)
    result = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype)
    copy_one(result, tensor)
    return result


def converted_in_torch(tensor: Tensor, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Differentiable, and for tensors of any kind."""
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    dense = tensor.permute(order).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return dense.permute(sorted(range(tensor.dim()), key=order.__getitem__))


class ConvertOp(Op):
    def __init__(self, input: Tensor, strides: Sequence[int], dtype: torch.dtype, copy: bool):
        self._forward = strides, dtype, copy
        is_plain = input.is_contiguous()
        self._backward = input.stride() if is_plain else strides_of_clone(input), input.dtype

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return [converted(operands[0], *self._forward)]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [converted(grads[0], *self._backward, copy=False)]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [converted_in_torch(grads[0], *self._backward)]
