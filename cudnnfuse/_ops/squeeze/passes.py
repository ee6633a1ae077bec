"""The squeeze's two passes over plans, with no autograd in them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, fitted
from ..._planning import Settings, prepare
from ..epilogue import Activation
from ..maps.affine import TABLE_ROWS
from ..maps.operands import LinkedOp, as_rows, as_table, parameter_gradients, per_map, ready
from ..op import Tensors
from ..operands import Norm, Source
from ..stats.passes import run_moments
from . import reference
from .problem import SqueezeForward


@lru_cache(MAX_REMEMBERED)
def problem_of(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    source: Source,
    activation: Activation,
) -> SqueezeForward:
    return SqueezeForward(shape, dtype, device, source=source, activation=activation)


class SqueezeOp(LinkedOp):
    """Operands: the input, the weight and the bias. Outputs: the means, two links and the table.

    The links are for one excitation alone. Its backward sends the product's gradient along the
    first and its gate sums along the second, so that one pass here makes the input's gradient.
    """

    def __init__(self, problem: SqueezeForward, settings: Settings, norm: Norm) -> None:
        self.problem, self.settings, self.norm = problem, settings, norm

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, input = self.problem, as_rows("input", operands[0], self.problem)
        run = prepare(problem, self.settings).run
        with ready(self.norm, problem) as (norm,):
            moments = run_moments(input, True, self.settings) if norm.source == "batch" else None
            means, averages, table = run(input, moments, norm)
        return means, input.detach(), averages, table

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return operands[0], *results[2:]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        means_grad, product_grad, gate_sums, input, *tables = self._fitted(grads, saved)
        product_grad = as_rows("the gradient", product_grad, self.problem)
        input = as_rows("input", input, self.problem)
        run = prepare(self.problem.backward, self.settings).run
        return run(means_grad, product_grad, gate_sums, input, *tables)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        operands: Any = *self._fitted(grads, saved), self.norm
        return reference.gradients(self.problem.backward, *operands)

    def _fitted(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, (means_grad, product_grad, gate_sums, _) = self.problem, self.unmarked(grads)
        if means_grad is None:
            means_grad = product_grad.new_zeros(problem.shape[:2])
        return (
            per_map("the means' gradient", means_grad, problem),
            product_grad,
            as_table("the gate's sums", gate_sums, problem, *problem.sums_shape),
            fitted("input", saved[0], problem),
            as_table("the averages", saved[1], problem, *problem.sums_shape),
            as_table("the statistics", saved[2], problem, TABLE_ROWS, problem.channels),
        )

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        return results[0], *parameter_gradients(self.norm, *results[1:])
