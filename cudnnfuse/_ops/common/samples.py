"""Operands for warming up and tuning. They leave torch's global random state alone."""

from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import new_vector
from ..._planning.problem import VECTOR_BYTES, Problem
from .operands import Norm, Source


class Sampler:
    """Values are eighths, so that their sums and small multiples are exact in any dtype."""

    def __init__(self, problem: Problem[Any]) -> None:
        self._problem = problem
        self._generator = torch.Generator(problem.device).manual_seed(0)

    def _filled(self, tensor: Tensor, mean: float) -> Tensor:
        return tensor.normal_(8 * mean, 8, generator=self._generator).round_().div_(8)

    def data(self, shape: tuple[int, ...], mean: float = 0.0) -> Tensor:
        """In the problem's dtype and format, and lying no better than it promises."""
        problem, (batch, channels, *sides) = self._problem, shape
        start = problem.alignment % VECTOR_BYTES // problem.dtype.itemsize
        pitch = channels + problem.pitched * VECTOR_BYTES
        stored = torch.Size((batch, *sides, pitch) if problem.channels_last else shape)
        buffer = torch.empty(start + stored.numel(), dtype=problem.dtype, device=problem.device)
        values = self._filled(buffer, mean)[start:].view(stored)
        return values[..., :channels].movedim(-1, 1) if problem.channels_last else values

    def vector(self, *rows: int) -> Tensor:
        return self._filled(new_vector(self._problem, *rows), 0.0)

    def positive_vector(self, *rows: int) -> Tensor:
        return self.vector(*rows).abs() + 0.5

    def norm(self, source: Source) -> Norm:
        norm = Norm(source, self.vector(), self.vector(), self.vector())
        if source == "given":
            return norm
        counter = torch.full((), 3, device=self._problem.device) if source == "batch" else None
        return norm._replace(var=self.positive_vector(), counter=counter, momentum=0.1, eps=1e-5)
