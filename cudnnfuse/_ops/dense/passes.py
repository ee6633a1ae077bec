"""The dense layer's two passes over plans, with no autograd in them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from ..._kernels.layout import MAX_REMEMBERED, fitted, new_tensor
from ..._planning import Settings, prepare
from ..epilogue import Activation
from ..maps.affine import TABLE_ROWS, Affine
from ..maps.operands import LinkedOp, as_rows, as_table, parameter_gradients, ready
from ..op import Tensors
from ..operands import Norm, Source
from ..stats.passes import run_moments
from . import reference
from .problem import DenseForward

# Only these may be overwritten. In a second derivative, torch's own gradients reach a layer too.
_accumulators: WeakSet[UntypedStorage] = WeakSet()


@lru_cache(MAX_REMEMBERED)
def problem_of(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    alignment: int,
    source: Source,
    activation: Activation,
    added: int,
    prepends: bool,
) -> DenseForward:
    layout = shape, dtype, device, True, alignment
    return DenseForward(
        *layout, source=source, activation=activation, added=added, prepends=prepends
    )


class DenseOp(LinkedOp):
    """Operands: the earlier joined and moments, the feature, the weight and the bias.

    Outputs: the activation, and for the next layer alone joined and any moments. `room` is the
    slice of the buffer that joined will be, with the earlier channels in place.
    """

    def __init__(self, problem: DenseForward, settings: Settings, norm: Norm, room: Tensor) -> None:
        self.problem, self.settings, self.norm = problem, settings, norm
        self._room = [room]  # forward takes it, so that a finished backward frees the buffer

    def forward(self, operands: Tensors) -> Sequence[Any]:
        problem, joined = self.problem, self._room.pop()
        feature = as_rows("a feature", operands[2], problem, problem.feature_shape)
        run = prepare(problem, self.settings).run
        with ready(self.norm, problem) as (norm,):
            own = run_moments(feature, True, self.settings) if norm.source == "batch" else None
            return joined, *run(joined, feature, operands[1], own, norm)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        joined, output, moments, _ = results
        return (output, joined) if self.problem.source == "running" else (output, joined, moments)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return results[0], results[3]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem = self.problem
        grad, joined_grad, moments_grad, *_ = *self.unmarked(grads), None
        if grad is None:
            return self.reference_backward(grads, saved)
        joined_grad = total = as_rows("the features' gradient", joined_grad, problem)
        if total is None or total.untyped_storage() not in _accumulators:
            total = new_tensor(problem, problem.shape)
            _accumulators.add(total.untyped_storage())
        rest = prepare(problem.backward, self.settings).run(
            as_rows("the gradient", grad, problem),
            joined_grad,
            as_table("the moments' gradient", moments_grad, problem, 2, problem.channels),
            as_rows("the features", saved[0], problem),
            self._table(saved),
            total,
        )
        return problem.earlier_of(total), *rest

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, joined = self.problem, fitted("the features", saved[0], self.problem)
        grad, joined_grad, moments_grad, *_ = *self.unmarked(grads), None
        affine = Affine.restored(self._table(saved), joined, self.norm)
        whole, *vectors = reference.gradients(
            problem.backward, grad, joined_grad, moments_grad, joined, affine
        )
        return problem.earlier_of(whole), None, problem.feature_of(whole), *vectors

    def _table(self, saved: Tensors) -> Any:
        return as_table("the statistics", saved[1], self.problem, TABLE_ROWS, self.problem.channels)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        earlier = results[0] if self.problem.earlier else None
        return earlier, *results[1:3], *parameter_gradients(self.norm, *results[3:])
