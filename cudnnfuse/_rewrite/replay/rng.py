"""Keeps random draws out of CUDA graphs, so that they use torch's generator as eager code does.

A capture ends before each draw and resumes after it. A replay makes the draw eagerly, between the
two graphs, at the addresses that the graphs use. A small draw that depends on no data, such as
drop-path's, is made ahead of the graph instead, which keeps the graph whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import tree_leaves, tree_map_only
from .. import dynamo
from . import graphs
from .allocator import non_owning
from .inputs import uninitialised
from .operators import DRAWS, base_name

MAX_AHEAD_BYTES = 256 << 10


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the draws that it makes during a capture left to each replay."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        if graphs.current.capture is None:
            return function(*args, **kwargs)
        with _DeferDraws():
            return function(*args, **kwargs)

    return draw


class _DeferDraws(dynamo.DispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        capture, kwargs = graphs.current.capture, kwargs or {}
        if capture is None or base_name(op.overloadpacket.__name__) not in DRAWS:
            return op(*args, **kwargs)
        is_in_place = dynamo.may_hide_writes(op)
        result = kwargs.get("out", args[0]) if is_in_place else _empty_result(op, args, kwargs)
        if _can_draw_ahead(op, args, kwargs, result):
            with torch.cuda.stream(capture.pool.users_stream):  # the graph reuses its own memory
                buffer = uninitialised(result, result.stride())
            own_args, targets = ((buffer, *args[1:]), []) if is_in_place else (args, [buffer])
            capture.prepend(_step(op, own_args, kwargs, targets))
            return result.copy_(buffer)
        fresh = [] if is_in_place else tree_leaves(result)
        targets, own_args, own_kwargs = tree_map_only(Tensor, non_owning, (fresh, args, kwargs))
        capture.insert(_step(op, own_args, own_kwargs, targets))
        return result


def _can_draw_ahead(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    is_fill = op.overloadpacket.__name__ in ("bernoulli_", "normal_", "uniform_")
    reads_no_data = len(operands) == (1 if is_fill else 0)  # a fill's one operand is its target
    return reads_no_data and result.is_contiguous() and result.nbytes <= MAX_AHEAD_BYTES


def _step(op: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Callable[[], None]:
    def step() -> None:
        drawn = op(*args, **kwargs)
        sources = drawn if isinstance(drawn, tuple) else (drawn,)
        for target, source in zip(targets, sources, strict=False):
            target.copy_(source)

    return step


def _empty_result(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the operator would return, without its values. Running it would move the generator."""
    if op is torch.ops.aten.native_dropout.default:  # its meta kernel may choose other strides
        return torch.empty_like(args[0]), torch.empty_like(args[0], dtype=torch.bool)
    device = kwargs.get("device") or next(x.device for x in args if isinstance(x, Tensor))
    args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
    result = op(*args, **({**kwargs, "device": "meta"} if "device" in kwargs else kwargs))
    return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
