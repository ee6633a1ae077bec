"""Autocast's casts of several weights, as one launch on a CUDA graph's side stream."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._kernels.copies import copy_all
from .._ops.convert import channels_last, converted_in_torch, known_strides
from .._runtime.side_stream import SideStream
from .._torch_private import direct_apply
from . import history


def cast_together(weights: Sequence[Tensor], are_converted: Sequence[bool]) -> Sequence[Tensor]:
    """In a capture, cast the weights as autocast would, and make those that are converted
    channels-last. Otherwise return them unchanged.

    Nothing else in the region uses these weights, so a CUDA graph may cast them at any time.
    """
    if not (side := SideStream.of(weights[0])):
        return weights
    with torch.no_grad():
        casts = side.early(partial(_casts, weights, are_converted))
    return [_apply(*each) for each in zip(weights, zip(casts), are_converted, strict=True)]


def narrow_edges(nodes: Iterable[Any]) -> dict[int, GradientEdge]:
    """For the `id` of each leaf that a captured node casts, where its 16-bit gradient arrives."""
    return {
        id(leaf): GradientEdge(node, 0)
        for node in nodes
        if getattr(node, "ends_graph", False)
        for leaf in history.leaves_of(history.nodes_from([node]))
    }


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _casts(weights: Sequence[Tensor], are_converted: Sequence[bool]) -> list[Tensor]:
    kind = weights[0].device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    results = [
        x.new_empty_strided(x.shape, known_strides(channels_last(x.dim()), x.shape), dtype=dtype)
        if is_converted
        else torch.empty_like(x, dtype=dtype)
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
        if grad is not None and ctx.strides:
            grad = converted_in_torch(grad, ctx.strides, ctx.dtype)
        return None if grad is None else grad.to(ctx.dtype), None, None


_apply = direct_apply(Cast)
