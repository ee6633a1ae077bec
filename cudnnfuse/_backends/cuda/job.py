"""A problem as the kernels see it: its walk, its phases and the tensors that they move."""

import math
from typing import NamedTuple

from ..._problem import Problem
from .walk import Walk, walk_for


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Job(NamedTuple):
    problem: Problem
    walk: Walk
    sums: bool  # whether blocks have totals to share
    held_tensors: int  # read in both phases, and so worth holding on chip

    @classmethod
    def of(cls, problem: Problem) -> "Job":
        batch_norms = problem.sources.count("batch")
        is_backward = problem.routine == "gradient"
        sums = problem.stage != "apply" and (is_backward or batch_norms > 0)
        held = 2 + problem.keeps_residual if is_backward else batch_norms
        reads_twice = problem.stage == "whole" and problem.routine != "moments" and batch_norms > 0
        return cls(
            problem, walk_for(problem), sums, held if reads_twice and not problem.window else 0
        )

    @property
    def tensor_bytes(self) -> int:
        return self.problem.numel * self.problem.dtype.itemsize

    @property
    def tensors_read(self) -> int:
        problem = self.problem
        if problem.routine != "gradient":
            return 1 + (problem.residual is not None)
        return 2 + problem.two_gradients + problem.keeps_residual + (problem.gate == "output")

    @property
    def tensors_written(self) -> int:
        if self.problem.routine == "gradient":
            return (self.problem.stage != "sums") + self.problem.writes_residual_gradient
        return int(self.problem.routine == "normalize")

    @property
    def stashed_vector_bytes(self) -> int:
        """Whole registers go into shared memory."""
        lane_bytes = 4 if self.walk.kind == "OddPlanes" else self.problem.dtype.itemsize
        return max(self.walk.lanes * lane_bytes, 4)

    def slices(self, slice_channels: int) -> int:
        return ceil_div(self.problem.channels, slice_channels)

    def phase_rows(self) -> tuple[int, int]:
        """Rows that are summed, and rows that are applied."""
        problem, rows = self.problem, self.walk.rows
        if problem.window is None:
            return rows, rows
        pooled = math.prod(problem.output_shape) // problem.channels
        return (pooled, rows) if problem.direction == "backward" else (rows, pooled)
