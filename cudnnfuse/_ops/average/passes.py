"""The average pool's two passes over plans, with no autograd in them."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED
from ..._planning import Settings, prepare
from ..maps.operands import as_rows
from ..op import Op, Tensors
from . import reference
from .problem import AverageForward, Averaging


@lru_cache(MAX_REMEMBERED)
def problem_of(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, window: Averaging
) -> AverageForward:
    return AverageForward(shape, dtype, device, window=window)


class AverageOp(Op):
    """The one operand is the input. Nothing is saved."""

    def __init__(self, problem: AverageForward, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        input = as_rows("input", operands[0], self.problem)
        return [prepare(self.problem, self.settings).run(input)]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        grad = as_rows("the gradient", grads[0], self.problem, self.problem.output_shape)
        return [prepare(self.problem.backward, self.settings).run(grad)]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [reference.gradient(self.problem.backward, grads[0])]
