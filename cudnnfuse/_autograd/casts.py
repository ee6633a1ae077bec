"""The casts and layout conversions of several weights, as one launch."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._kernels.copies import copy_all
from .._kernels.layout import fits_both_formats
from .._ops.convert import channels_last, converted, converted_in_torch, known_strides
from .._runtime.recording import current_recorder
from .._runtime.side_stream import SideStream
from .._torch_private import direct_apply, is_plain_tensor

MIN_TRANSPOSED = (
    1 << 20
)  # elements; for fewer, our kernel costs the host more than it saves the GPU


def cast_together(weights: Sequence[Tensor], are_converted: Sequence[bool]) -> Sequence[Tensor]:
    """For a CUDA graph or a launch list, cast the weights as autocast would, and make those that
    are converted channels-last. Otherwise do so for the converted ones alone, since autocast's
    casts are cheap.

    Nothing else in a CUDA graph uses these weights, so it may cast them at any time.
    """
    if not ((side := SideStream.of(weights[0])) or current_recorder()):
        return _converted_now(weights, are_converted) if any(are_converted) else weights
    with torch.no_grad():
        cast = partial(_casts, weights, are_converted)
        casts = side.early(cast) if side else cast()
    return [_apply(*each) for each in zip(weights, zip(casts), are_converted, strict=True)]


def _converted_now(weights: Sequence[Tensor], are_converted: Sequence[bool]) -> Sequence[Tensor]:
    dtype, results, copies = _autocast_dtype(weights[0]), list(weights), {}
    for at in compress(range(len(weights)), are_converted):
        weight = weights[at]
        is_kept = dtype in (None, weight.dtype)
        # A 1x1 weight that needs no cast needs no copy either, and `convert` makes none.
        if is_plain_tensor(weight) and not (is_kept and fits_both_formats(weight.shape)):
            copies[at] = _empty_channels_last(weight, dtype)
    with torch.no_grad():
        copy_all(list(copies.values()), [weights[at] for at in copies])
    for at, copy in copies.items():
        results[at] = _apply(weights[at], (copy,), True)
    return results


def narrow_edges(nodes: Collection[Any]) -> dict[int, GradientEdge]:
    """For the `id` of each leaf that a captured node casts, where its 16-bit gradient arrives.

    That must be the leaf's whole gradient. A checkpointed block also casts weights that are
    computed, or that others read too, because it cannot see where its inputs come from.
    """
    readers = Counter(parent for node in nodes for parent, _ in node.next_functions)
    edges = {}
    for cast in (node for node in nodes if getattr(node, "ends_graph", False)):
        parent = cast.next_functions[0][0]
        if readers[parent] == 1 and parent.name() == "AliasBackward0":  # See `StaticInputs`.
            parent = parent.next_functions[0][0]
        if readers[parent] == 1 and hasattr(parent, "variable"):
            edges[id(parent.variable)] = GradientEdge(cast, 0)
    return edges


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _autocast_dtype(weight: Tensor) -> torch.dtype | None:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _empty_channels_last(like: Tensor, dtype: torch.dtype | None) -> Tensor:
    shape = like.shape
    return like.new_empty_strided(
        shape, known_strides(channels_last(len(shape)), shape), dtype=dtype
    )


def _casts(weights: Sequence[Tensor], are_converted: Sequence[bool]) -> list[Tensor]:
    dtype = _autocast_dtype(weights[0])
    results = [
        _empty_channels_last(x, dtype) if is_converted else torch.empty_like(x, dtype=dtype)
        for x, is_converted in zip(weights, are_converted, strict=True)
    ]
    copy_all(results, weights)
    return results


class Cast(torch.autograd.Function):
    """Connects a weight to its cast, which has already been computed, in the autograd graph.

    Each weight has a node of its own. With a shared node, asking for one weight's gradient would
    run the backward of every convolution in the group. A captured backward ends at `narrow_edges`,
    and the gradients get the weights' dtype and layout as they are copied out.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: tuple[Tensor], is_converted: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.ends_graph, ctx.dtype = True, weight.dtype
        ctx.strides = weight.stride() if is_converted else None
        return cast[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, None, None]:
        if grad is None or not ctx.strides:
            return None if grad is None else grad.to(ctx.dtype), None, None
        if torch.is_grad_enabled() or not is_plain_tensor(grad):
            return converted_in_torch(grad, ctx.strides, ctx.dtype), None, None
        if grad.numel() >= MIN_TRANSPOSED:
            return converted(grad, ctx.strides, ctx.dtype, copy=False), None, None
        result = grad.new_empty_strided(grad.shape, ctx.strides, dtype=ctx.dtype)
        return result.copy_(grad), None, None


_apply = direct_apply(Cast)
