"""Makes sure that a step moves the running statistics exactly once.

A plan updates the buffers in its own launch if they are dense, in the compute dtype, and have a
constant momentum. Otherwise it writes the batch's statistics to a temporary, the stand-in, which
torch operations then blend into the buffers.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import check_operand, fitted_vector, new_vector
from ..._planning import Problem
from ..._torch_private import (
    add_to_each,
    has_dispatch_mode,
    is_inside_backward,
    is_jit_tracing,
    is_recomputing,
    is_transforming,
    scale_each,
)
from .operands import VECTOR_NAMES, Norm

NO_BATCH = -1e-30
"""The variance of an empty batch. Plans leave it in a stand-in, and it adds nothing to a sum."""


def without_buffers(norm: Norm) -> Norm:
    return norm._replace(mean=None, var=None, counter=None, momentum=0.0)


def counted_once(norm: Norm) -> Norm:
    """The norm, without its buffers if a checkpoint is recomputing the call."""
    is_repeat = not torch.compiler.is_compiling() and is_recomputing()
    return in_recomputation(norm) if is_repeat else norm


def in_recomputation(norm: Norm) -> Norm:
    """The first forward has already moved the running statistics."""
    return without_buffers(norm) if norm.source == "batch" else norm


def share_memory(norms: tuple[Norm, ...]) -> bool:
    """True if any two of the norms' buffers overlap."""
    if len(norms) == 1:
        mean, var = norms[0].mean, norms[0].var
        return (
            not (mean is None or var is None) and abs(mean.data_ptr() - var.data_ptr()) < var.nbytes
        )
    spans = [(x.data_ptr(), x.nbytes) for norm in norms for x in norm.buffers if x is not None]
    end = 0
    for start, size in sorted(spans):
        if start < end:
            return True
        end = start + size
    return False


def are_plain(norms: tuple[Norm, ...], problem: Problem[Any]) -> bool:
    """True if a plan can take the norms' tensors as they are."""
    vector = problem.shape[1:2], problem.compute_dtype, problem.device, True
    for norm in norms:
        for x in norm.weight, norm.bias, norm.mean, norm.var:
            if x is not None and (x.shape, x.dtype, x.device, x.is_contiguous()) != vector:
                return False
        counter = (), torch.int64, problem.device
        if (x := norm.counter) is not None and (x.shape, x.dtype, x.device) != counter:
            return False
    return True


def can_move_in_a_plan(norms: tuple[Norm, ...]) -> bool:
    """A module that serves both branches must be updated twice in order, so not in one launch."""
    is_cumulative = norms[0].momentum is None or norms[-1].momentum is None
    return not (is_cumulative or is_inside_backward() or share_memory(norms))


def prepared(
    norms: tuple[Norm, ...], problem: Problem[Any], may_be_empty: bool = False
) -> AbstractContextManager[tuple[Norm, ...]]:
    """The norms as plans take them. Buffers with a stand-in move if the block succeeds."""
    in_plan = can_move_in_a_plan(norms)
    if in_plan and are_plain(norms, problem):
        return nullcontext(norms)
    return _fitted(norms, problem, may_be_empty, in_plan)


@contextmanager
def _fitted(
    norms: tuple[Norm, ...], problem: Problem[Any], may_be_empty: bool, in_plan: bool
) -> Iterator[tuple[Norm, ...]]:
    ready, deferred = [], []
    for norm in map(counted_once, norms):
        is_batch = norm.source == "batch"
        fields = {
            field: fitted_vector(name, getattr(norm, field), problem)
            for field, name in list(VECTOR_NAMES.items())[: 2 if is_batch else 4]
        }
        own = norm._replace(**fields)
        if is_batch and not (in_plan and are_plain((own,), problem)):
            check_buffers(norm, problem.channels, problem.device)
            own = without_buffers(own)
            if norm.mean is not None or norm.counter is not None:
                stand_in = new_vector(problem, 2).fill_(NO_BATCH)
                own = with_stand_in(own, stand_in)
                deferred.append((norm, stand_in))
        ready.append(own)
    yield tuple(ready)
    for norm, (mean, var) in deferred:
        commit(norm, mean, var, may_be_empty)


def with_stand_in(norm: Norm, rows: Tensor) -> Norm:
    """At momentum 1, a plan's update is the batch's own mean and unbiased variance."""
    return norm._replace(mean=rows[0], var=rows[1], counter=None, momentum=1.0)


def check_buffers(norm: Norm, channels: int, device: torch.device) -> None:
    for name, buffer in (("running_mean", norm.mean), ("running_var", norm.var)):
        if buffer is not None:
            check_operand(name, buffer, (channels,), device)
    if norm.counter is not None and norm.counter.numel() != 1:
        check_operand("num_batches_tracked", norm.counter, (), norm.counter.device)


def unbiased(var: Tensor, count: Tensor | int) -> Tensor:
    if not isinstance(count, Tensor):
        return var * (count / max(count - 1, 1)) if count else torch.full_like(var, NO_BATCH)
    count = count.detach().to(var.dtype)
    return var * (count / (count - 1).clamp(min=1)) + (count == 0) * NO_BATCH


def update(norm: Norm, mean: Tensor, var: Tensor, count: Tensor | int) -> None:
    """`commit`, from a biased variance."""
    may_be_empty = isinstance(count, Tensor) or count == 0
    commit(norm, mean.detach(), unbiased(var.detach(), count), may_be_empty)


def commit(norm: Norm, mean: Tensor, unbiased_var: Tensor, may_be_empty: bool) -> None:
    """Count a batch, and move the buffers towards its statistics, rounding once to their dtype."""
    if norm.counter is not None:
        norm.counter.add_(1)
    if norm.mean is None or norm.var is None:
        return
    share: Any = norm.momentum
    if share is None:
        assert norm.counter is not None
        share = norm.counter.to(mean.dtype).reciprocal().squeeze()  # 0-d, as it may be on the CPU
    if may_be_empty:
        share = (unbiased_var < 0).logical_not().to(mean.dtype) * share
    buffers, batch = (writable(norm.mean), writable(norm.var)), (mean, unbiased_var)
    is_plain = norm.mean.dtype == norm.var.dtype == mean.dtype and isinstance(share, float)
    if is_plain and not _is_traced() and not share_memory((norm,)):
        scale_each(buffers, 1 - share)  # `lerp_` would turn an infinite buffer into NaN
        add_to_each(buffers, batch, alpha=share)
        return
    for buffer, value in zip(buffers, batch, strict=True):
        buffer.copy_(buffer.to(value.dtype) * (1 - share) + value * share)


def writable(buffer: Tensor) -> Tensor:
    """Writes to it leave the version alone, as torch's kernels do, or a pending backward raises."""
    return buffer if _is_traced() else buffer.data


def _is_traced() -> bool:
    tracers = torch.compiler.is_compiling, is_jit_tracing, is_transforming, has_dispatch_mode
    return any(is_active() for is_active in tracers)
