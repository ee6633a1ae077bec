"""The operands of group and instance norms, as plans take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..._kernels.layout import check_operand, new_vector
from ..common import running
from ..common.operands import Norm
from .problem import NormProblem, VectorKind


def fitted(name: str, vector: Any, problem: NormProblem[Any], kind: VectorKind) -> Any:
    """The vector, if there is one, dense and of that kind. Differentiable."""
    if vector is None:
        return None
    check_operand(name, vector, kind.shape[-1 if vector.dim() < 2 else 0 :], problem.device)
    if vector.dim() < len(kind.shape):
        vector = vector.expand(kind.shape)
    return vector.to(kind.dtype).contiguous()


def _fitted_norm(norm: Norm, problem: NormProblem[Any]) -> Norm:
    shifts = zip(norm.shifts, problem.shift_kinds, strict=False)  # only the first norm has any
    return running.without_buffers(norm)._replace(
        weight=fitted("weight", norm.weight, problem, problem.affine_kind),
        bias=fitted("bias", norm.bias, problem, problem.affine_kind),
        shifts=tuple(fitted("the shift", shift, problem, kind) for shift, kind in shifts),
    )


def are_plain(norms: tuple[Norm, ...], problem: NormProblem[Any]) -> bool:
    """True if a plan can take the norms' tensors as they are."""
    kinds = problem.affine_kind, problem.affine_kind, None, None, None, *problem.shift_kinds
    return all(
        tensor is None
        or (
            (tensor.shape, tensor.dtype) == kind
            and tensor.device == problem.device
            and tensor.is_contiguous()
        )
        for norm in norms
        for tensor, kind in zip(norm.tensors, kinds, strict=False)
    )


@contextmanager
def prepared(
    norms: tuple[Norm, ...], problem: NormProblem[Any], may_be_empty: bool = False
) -> Iterator[tuple[Norm, ...]]:
    """Like `running.prepared`. The buffers move towards the mean of the samples' statistics."""
    ready: list[Norm] = []
    deferred: list[tuple[Norm, Tensor]] = []
    for norm in map(running.counted_once, norms):
        own = _fitted_norm(norm, problem)
        if norm.mean is not None and not may_be_empty:
            running.check_buffers(norm, problem.channels, problem.device)
            stand_in = new_vector(problem, 2, problem.shape[0]).zero_()
            own = running.with_stand_in(own, stand_in)
            deferred.append((norm, stand_in))
        ready.append(own)
    yield tuple(ready)
    for norm, stand_in in deferred:
        mean, var = stand_in.mean(1)
        running.commit(norm, mean, var, may_be_empty=False)
