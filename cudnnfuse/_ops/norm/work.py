"""A problem as the kernels see it: its tiling, its phases and the tensors that they move."""

import math
from typing import Any, NamedTuple

from .problem import NormBackward, NormProblem
from .tiling import Tiling, tiling_for


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Work(NamedTuple):
    problem: NormProblem[Any]
    tiling: Tiling
    sums: bool  # whether blocks have totals to share
    gradients: int  # that come in; none in a forward pass
    held_tensors: int  # read in both phases, and so worth holding on chip

    @classmethod
    def of(cls, problem: NormProblem[Any]) -> "Work":
        batch_norms = problem.sources.count("batch")
        gradients = 0
        if isinstance(problem, NormBackward):
            gradients = 1 + problem.two_gradients + problem.pieces
        sums = problem.stage != "apply" and gradients + batch_norms > 0
        held = 2 + problem.keeps_residual if gradients else batch_norms
        by_windows = problem.epilogue.pool and not (gradients and problem.skips_pool)
        reads_twice = problem.stage == "whole" and batch_norms > 0 and not by_windows
        return cls(problem, tiling_for(problem), sums, gradients, held if reads_twice else 0)

    @property
    def tensor_bytes(self) -> int:
        return self.problem.numel * self.problem.dtype.itemsize

    @property
    def tensors_read(self) -> int:
        problem = self.problem
        if not self.gradients:
            return 1 + problem.epilogue.adds + problem.adds_first
        others = problem.keeps_residual + (problem.gate == "output") + problem.adds_first
        return 1 + self.gradients + others

    @property
    def tensors_written(self) -> int:
        if isinstance(self.problem, NormBackward):
            return self.problem.tensor_gradients
        return (self.problem.stage != "sums") + self.problem.pieces + self.problem.adds_first

    @property
    def stashed_vector_bytes(self) -> int:
        """Whole registers go into shared memory."""
        lane_bytes = 4 if self.tiling.kind == "OddPlanes" else self.problem.dtype.itemsize
        return max(self.tiling.lanes * lane_bytes, 4)

    def slices(self, slice_channels: int) -> int:
        return ceil_div(self.problem.channels, slice_channels)

    def phase_rows(self) -> tuple[int, int]:
        """Rows that are summed, and rows that are applied."""
        problem, rows = self.problem, self.tiling.rows
        if problem.epilogue.pool is None or (self.gradients and problem.skips_pool):
            return rows, rows
        pooled = math.prod(problem.output_shape) // problem.channels
        return (pooled, rows) if problem.direction == "backward" else (rows, pooled)
