"""Speeds up fake-tensor propagation for symbolic sizes. The torch names here are private."""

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


def propagate_shapes(cached: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Finds the fake results that torch would, with less arithmetic on symbolic sizes.

    To cache a result, torch builds it a second time. With symbolic sizes that costs more than a
    view does, and does not pay for the inner steps of a decomposition, which seldom recur.
    """
    tensors = nodes.tensors_in(args)
    if not (isinstance(op, OpOverload) and any(x._has_symbolic_sizes_strides for x in tensors)):
        return cached(mode, op, types, args, kwargs)
    if op.name() in _BATCH_NORM_OPERATORS and _has_unambiguous_strides(args[0]):
        return _batch_norm_results(
            mode, lambda *small: cached(mode, op, types, small, kwargs), *args
        )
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
