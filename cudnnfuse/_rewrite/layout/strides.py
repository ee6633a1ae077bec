"""Reads the layouts of examples, and makes examples in other layouts. It adds no guard."""

from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import gap_of, has_odd_size_1_stride
from ..._ops.convert import Order, channels_last, strides_in
from ..dynamo import usual


def as_traced(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its sizes and strides in the call that was traced."""
    return tuple(map(usual, tensor.shape)), tuple(map(usual, tensor.stride()))


def order_of(tensor: Tensor) -> Order | None:
    """The order that gives exactly its strides, also on axes of size 1. None if there is none."""
    sizes, strides = as_traced(tensor)
    axes = range(len(sizes))
    by_stride = tuple(sorted(axes, key=lambda axis: (-strides[axis], sizes[axis] == 1)))
    candidates = tuple(axes), *[channels_last(len(sizes))] * (len(sizes) > 2), by_stride
    return next((order for order in candidates if strides_in(order, sizes) == strides), None)


def is_last(value: Any) -> bool:
    """True for feature maps whose channels vary fastest, which may be a slice of wider ones."""
    return isinstance(value, Tensor) and value.dim() > 2 and gap_of(*as_traced(value)) is not None


def is_last_for_torch(tensor: Tensor) -> bool:
    """True if it is channels-last even in the strides of its size-1 axes, as torch demands."""
    return is_last(tensor) and not has_odd_size_1_stride(*as_traced(tensor))


def is_first(tensor: Tensor) -> bool:
    """True for a contiguous tensor, and for a slice of one."""
    strides = [step for size, step in zip(*as_traced(tensor), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def laid_out(like: Any, order: Order, dtype: torch.dtype | None = None) -> Any:
    """A new example, which needs a gradient if the other does."""
    with like.fake_mode:
        strides = strides_in(order, like.shape)
        fresh = torch.empty_strided(
            like.shape, strides, dtype=dtype or like.dtype, device=like.device
        )
    return fresh.requires_grad_(like.requires_grad)
