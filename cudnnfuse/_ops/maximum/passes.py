"""The max-pool's two passes over plans, with no autograd in them."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, check_operand
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from ..epilogue import Window
from ..maps.operands import as_rows
from ..op import Op, Tensors
from . import reference
from .problem import MaximumForward


@lru_cache(MAX_REMEMBERED)
def problem_of(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, window: Window, ceils: bool
) -> MaximumForward:
    return MaximumForward(shape, dtype, device, window=window, ceil_mode=ceils)


class MaximumOp(Op):
    """The one operand is the input. Only the places are saved."""

    def __init__(self, problem: MaximumForward, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        input = as_rows("input", operands[0], self.problem)
        return prepare(self.problem, self.settings).run(input)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return results[1:]

    def _places(self, saved: Tensors) -> Tensor:
        check_operand(
            "the max-pool's places", saved[0], self.problem.places_shape, self.problem.device
        )
        places: Tensor = saved[0].to(torch.uint8).contiguous()
        return places

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        grad = as_rows("the gradient", grads[0], self.problem, self.problem.output_shape)
        places = self._places(saved)
        places = places.clone() if places.data_ptr() % VECTOR_BYTES else places
        return [prepare(self.problem.backward, self.settings).run(grad, places)]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [reference.gradient(self.problem.backward, grads[0], self._places(saved))]
