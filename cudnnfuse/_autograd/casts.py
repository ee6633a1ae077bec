"""Autocast's casts of several weights, as one autograd node and one launch each way."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.autograd.graph import GradientEdge

from .._runtime.aside import Aside
from .._runtime.batches import copy_all
from .._torch_private import direct_apply, is_ordinary_call, is_plain_tensor

# A model that is called again and again before backward must not keep a copy for each call.
_awaiting_backward: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()


def cast_together(*weights: Tensor, only_aside: bool = False) -> tuple[Tensor, ...]:
    """The fp32 weights as autocast would cast them, or as they are, which leaves that to it."""
    if only_aside and not Aside.of(weights[0]):
        return weights
    kind, key = weights[0].device.type, id(weights[0])
    if not torch.is_autocast_enabled(kind) or not is_ordinary_call():
        return weights
    if key in _awaiting_backward or has_other_ranks():
        return weights
    cast: tuple[Tensor, ...] = _apply(torch.get_autocast_dtype(kind), *weights)
    _awaiting_backward[key] = cast[0].untyped_storage()
    return cast


def narrow_edges(nodes: Iterable[Any]) -> dict[int, GradientEdge]:
    """For the `id` of each leaf that a captured node casts, where its 16-bit gradient arrives."""
    return {
        id(parent.variable): GradientEdge(node, at)
        for node in nodes
        if getattr(node, "ends_graph", False)
        for at, (parent, _) in enumerate(node.next_functions)
        if parent is not None
    }


def has_other_ranks() -> bool:
    """Collectives overlap with backward only if gradients reach them one by one."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_all(results, tensors)
    return results


def _widened(grads: Sequence[Any]) -> Sequence[Tensor | None]:
    if torch.is_grad_enabled() or not all(map(is_plain_tensor, grads)):
        return [None if grad is None else grad.float() for grad in grads]
    return _converted(grads, torch.float32)


class Casts(torch.autograd.Function):
    """Nothing else in the region uses these weights, so a CUDA graph may cast at any time.

    Its backward graph ends at `narrow_edges`, and the gradients are widened as they are copied out.
    """

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        cast, aside = partial(_converted, weights, dtype), Aside.of(weights[0])
        ctx.ends_graph = bool(aside)
        return tuple(aside.early(cast) if aside else cast())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return None, *_widened(grads)


_apply = direct_apply(Casts)
