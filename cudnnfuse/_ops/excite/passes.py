"""The excitation's two passes over plans, with no autograd in them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, fitted
from ..._planning import Settings, prepare
from ..epilogue import Activation
from ..maps.affine import TABLE_ROWS, Affine
from ..maps.operands import as_rows, as_table, parameter_gradients, per_map
from ..op import Op, Tensors
from ..operands import Norm
from ..squeeze.problem import SqueezeForward
from . import reference
from .problem import ExciteForward


@lru_cache(MAX_REMEMBERED)
def problem_of(squeeze: SqueezeForward, adds: bool, outer: Activation) -> ExciteForward:
    """The table hides where the statistics came from, so both kinds of norm share a plan."""
    layout = squeeze.shape, squeeze.dtype, squeeze.device
    return ExciteForward(*layout, activation=squeeze.activation, adds=adds, outer=outer)


class ExciteOp(Op):
    """Operands: gate, residual, the squeeze's table and two links, then its input, weight and bias.

    The plans leave the gradients of the last three to the squeeze, through the links. The
    reference, whose results may be differentiated again, gives its share of them directly.

    `twin` is as for `NormOp`, and needs an outer activation.
    """

    def __init__(self, problem: ExciteForward, settings: Settings, norm: Norm, twin: bool) -> None:
        self.problem, self.settings, self.norm, self.twin = problem, settings, norm, twin

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        gate, residual, table, _, _, input, _, _ = operands
        run = prepare(self.problem, self.settings).run
        return [run(*self._fitted((input, table, gate, residual), as_rows))]

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0], results[0].detach()) if self.twin else (results[0],)

    def completed(self, grads: Tensors, saved: Tensors) -> Sequence[Tensor]:
        return [grad for grad in grads if grad is not None]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        gate, residual, table, _, _, input, _, _ = operands
        return input, table, gate, residual if self.problem.keeps_residual else None

    def _fitted(self, gating: Tensors, fit: Any) -> tuple[Any, Any, Any, Any]:
        problem, (input, table, gate, residual) = self.problem, gating
        return (
            fit("input", input, problem),
            as_table("the statistics", table, problem, TABLE_ROWS, problem.channels),
            per_map("the gate", gate, problem),
            fit("residual", residual, problem),
        )

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        run = prepare(self.problem.backward, self.settings).run
        grads = [as_rows("the gradient", grad, self.problem) for grad in grads]
        product_grad, gate_grad, gate_sums = run(grads, *self._fitted(saved, as_rows))
        residual_grad = product_grad if self.problem.adds else None
        return gate_grad, residual_grad, None, product_grad, gate_sums, None, None, None

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, (input, table, gate, residual) = self.problem, self._fitted(saved, fitted)
        affine = Affine.restored(table, input, self.norm)
        product_grad, gate_grad, value_grad = reference.gradients(
            problem.backward, grads, input, affine, gate, residual
        )
        input_grad, *vectors = affine.gradients(value_grad, input, self.norm.source)
        return (
            gate_grad.to(problem.dtype),
            product_grad.to(problem.dtype) if problem.adds else None,
            *(None,) * 3,
            input_grad.to(problem.dtype),
            *parameter_gradients(self.norm, *vectors),
        )
