"""The sum's two passes over plans, with no autograd in them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, check_operand, gap_of, readable
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from ..op import Op, Tensors
from . import reference
from .problem import LevelsBackward, LevelsForward, LevelsProblem, Term


@lru_cache(MAX_REMEMBERED)
def problem_of(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    terms: tuple[Term, ...],
    relu: bool,
    wide: bool,
) -> LevelsForward:
    return LevelsForward(shape, dtype, device, terms=terms, relu=relu, wide=wide)


def _as_rows(name: str, tensor: Tensor, problem: LevelsProblem[Any], term: Term) -> Tensor:
    """With each of its rows on the boundary of a vector."""
    check_operand(name, tensor, problem.shape_of(term), problem.device)
    tensor = readable(tensor.to(problem.dtype_of(term)), channels_last=True)
    gap_bytes = (gap_of(tensor.shape, tensor.stride()) or 0) * tensor.itemsize
    if (tensor.data_ptr() | gap_bytes) % VECTOR_BYTES:
        return reference.new_maps(problem, term).copy_(tensor)
    return tensor


class LevelsOp(Op):
    """The operands are the terms. A ReLU saves the result, as torch's does."""

    def __init__(self, problem: LevelsForward, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, self.needs_gradient = self.problem, [each.requires_grad for each in operands]
        terms = zip(operands, problem.terms, strict=True)
        maps = [_as_rows("a term", tensor, problem, term) for tensor, term in terms]
        return [prepare(problem, self.settings).run(maps)]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return (results[0] if self.problem.relu else None,)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, result = self.problem, self.problem.result
        grad = _as_rows("the gradient", grads[0], problem, result)
        output = _as_rows("output", saved[0], problem, result) if problem.relu else None
        return self._shares(grad, lambda own: prepare(own, self.settings).run(grad, output))

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._shares(grads[0], lambda own: reference.gradient(own, grads[0], saved[0]))

    def _shares(self, grad: Tensor, share: Callable[[LevelsBackward], Tensor]) -> Tensors:
        """Terms of one kind get the same tensor."""
        terms = list(zip(self.problem.terms, self.needs_gradient, strict=True))
        found = {
            term: share(problem)
            for term, problem in self.problem.backwards.items()
            if (term, True) in terms
        }
        return [found.get(term, grad) if is_needed else None for term, is_needed in terms]
