"""Autocast's casts of several weights, as one launch on a CUDA graph's side stream."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._runtime.batches import copy_all
from .._runtime.side_stream import SideStream
from .._torch_private import direct_apply
from . import history


def cast_together(*weights: Tensor) -> Sequence[Tensor]:
    """In a capture, cast the fp32 weights as autocast would. Otherwise return them unchanged.

    Nothing else in the region uses these weights, so a CUDA graph may cast them at any time.
    """
    kind = weights[0].device.type
    if not (side := SideStream.of(weights[0])) or not torch.is_autocast_enabled(kind):
        return weights
    with torch.no_grad():
        casts = side.early(partial(_converted, weights, torch.get_autocast_dtype(kind)))
    return [_apply(weight, [cast]) for weight, cast in zip(weights, casts, strict=True)]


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


def _converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_all(results, tensors)
    return results


class Cast(torch.autograd.Function):
    """Connects a weight to its cast, which has already been computed, in the autograd graph.

    Each weight has a node of its own. With a shared node, asking for one weight's gradient would
    run the backward of every convolution in the group. A captured backward ends at `narrow_edges`,
    and the gradients are widened as they are copied out.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.ends_graph = True
        return cast[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.float(), None


_apply = direct_apply(Cast)
