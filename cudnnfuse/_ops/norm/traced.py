"""The norm as a tracer needs it: pure, with the batch's statistics among its results."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, new_tensor, new_vector
from ..._planning import Settings
from ..._torch_private import group_named
from .. import running
from ..epilogue import Activation, Epilogue, Window
from ..op import Tensors
from ..operands import Norm
from .joined import NO_OUTLETS, JoinedOp, joined_problem
from .passes import NormOp, describe, traced_problem
from .problem import NormBackward, NormForward


class PureNorm(NamedTuple):
    """Tensors: the input, the residual, then each norm's weight, bias, mean and variance.

    With `steps` it stands for a `JoinedOp` that has no outlets, and that op's vectors come last.
    """

    dtype: str
    channels_last: bool
    has_residual: bool
    activation: Sequence[Any]
    pool: Sequence[Any] | None
    norms: Sequence[Any]  # the source, eps and group's name of each
    needs_gradient: Sequence[bool] = ()  # as in `NormOp`
    steps: Sequence[bool] = ()  # the last three fields of the `Epilogue`

    @classmethod
    def of(cls, op: NormOp, input: Tensor, residual: Tensor | None) -> tuple["PureNorm", Tensors]:
        tensors, problem = [input, residual], op.problem
        for norm in op.norms:
            tensors += (running.without_buffers(norm) if norm.source == "batch" else norm)[1:5]
        norms = [(n.source, float(n.eps), n.group and n.group.group_name) for n in op.norms]
        dtype, (activation, pool) = str(problem.dtype).removeprefix("torch."), problem.epilogue[1:3]
        pure = cls(dtype, problem.channels_last, residual is not None, activation, pool, norms)
        if op.is_synchronised:
            needs = [tensor is not None and tensor.requires_grad for tensor in tensors[:2]]
            pure = pure._replace(needs_gradient=needs)
        if isinstance(op, JoinedOp):
            pure = pure._replace(steps=problem.epilogue[3:])
        return pure, tensors

    def _norms(self, vectors: Tensors = (None,) * 8) -> tuple[Norm, ...]:
        norms: Any = zip(self.norms, (vectors[:4], vectors[4:8]), strict=False)
        return tuple(
            Norm(
                source, weight, bias, mean, var, None, 1.0, eps, None, group and group_named(group)
            )
            for (source, eps, group), (weight, bias, mean, var) in norms
        )

    def _fusion(self) -> tuple[Activation, Window | None, bool]:
        pool = None if self.pool is None else Window(*self.pool)
        return Activation(*self.activation), pool, self.channels_last

    def _problem(self, input: Tensor) -> NormForward:
        return self._joined(
            traced_problem(input, self.has_residual, self._norms(), *self._fusion())
        )

    def _joined(self, plain: NormForward) -> NormForward:
        if not self.steps:
            return plain
        residual, activation, pool = plain.epilogue[:3]
        epilogue = Epilogue(None if self.steps[1] else residual, activation, pool, *self.steps)
        return joined_problem(plain, epilogue, NO_OUTLETS, 0)

    def _backward_problem(self, input: Tensor, grads: Tensors) -> NormBackward:
        problem = self._problem(input)
        return problem.backward(len(grads) == 2 and not problem.skips_pool)

    def forward(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        """`NormOp`'s results. Third among them is (norms, 2, C): means and unbiased variances."""
        input, norms = tensors[0].to(getattr(torch, self.dtype)), self._norms(tensors[2:])
        dtype = torch.promote_types(input.dtype, torch.float32)
        statistics = input.new_full((len(norms), 2, input.shape[1]), running.NO_BATCH, dtype=dtype)
        norms = tuple(
            running.with_stand_in(norm, statistics[index]) if norm.source == "batch" else norm
            for index, norm in enumerate(norms)
        )
        problem, is_plain, *operands = describe(input, tensors[1], norms, *self._fusion())
        kind, rest = (JoinedOp, (*tensors[-2:], None)) if self.steps else (NormOp, ())
        op = kind(self._joined(problem), settings, norms, is_plain=is_plain)
        results = op.forward((*operands, *rest))
        return [*results[:2], statistics, *results[2:]]

    def empty_forward(self, tensors: Tensors) -> list[Tensor]:
        problem = self._problem(tensors[0])
        output = new_tensor(problem, problem.output_shape)
        statistics = new_vector(problem, len(self.norms), 2)
        counts = [statistics.new_empty(()) for _, _, group in self.norms if group]
        skips = [new_tensor(problem, problem.shape) for _ in range(problem.pieces)]
        return [output, problem.reserve.allocate(), statistics, *counts, *skips]

    def backward(self, grads: Tensors, saved: Tensors, settings: Settings) -> list[Tensor]:
        problem = _forward_problem(self, saved[1].shape, saved[1].device)
        op = (JoinedOp if self.steps else NormOp)(problem, settings, self._norms())
        op.needs_gradient = self.needs_gradient
        return op.backward(grads, saved)

    def empty_backward(self, grads: Tensors, saved: Tensors) -> list[Tensor]:
        problem = self._backward_problem(saved[1], grads)
        tensors = [new_tensor(problem, problem.shape) for _ in range(problem.tensor_gradients)]
        return tensors + [new_vector(problem) for _ in range(problem.vector_gradients)]


@lru_cache(MAX_REMEMBERED)
def _forward_problem(pure: PureNorm, shape: torch.Size, device: torch.device) -> NormForward:
    input = torch.empty(shape, dtype=getattr(torch, pure.dtype), device="meta")
    return pure._problem(input).replace(device=device)
