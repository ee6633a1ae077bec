"""The sum's plans on the project's kernels: one walk each."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..cuda import ELEMENTS
from ..maps.cuda import ROWS, Kernels, operands, pack_rows
from .problem import MOST_TERMS, Add, LevelsBackward, LevelsForward, LevelsProblem, Share, Term

_OPERANDS = operands("LevelsOperands", read=MOST_TERMS * ROWS, written=ROWS, width="I")


def _walk(
    problem: LevelsProblem[Any], name: str, written: Term
) -> tuple[Kernels, Callable[[Sequence[Tensor | None]], Tensor]]:
    """What runs the kernel on the tensors that it reads."""
    kernels, shape = Kernels(problem, "levels.cuh"), problem.shape_of(written)
    levels = [
        f"Level<{ELEMENTS[problem.dtype_of(term)]}, {term.down}, {term.across}>"
        for term in (problem.result, *problem.terms)
    ]
    tiling = kernels.tiling(1, shape[0] * shape[2] * shape[3], problem.channels)
    launch = kernels.walk(name, tiling, _OPERANDS, str(problem.relu).lower(), *levels)
    allocate = kernels.maps(shape, problem.dtype_of(written))

    def run(read: Sequence[Tensor | None]) -> Tensor:
        result = allocate()
        launch(*pack_rows(*read, *[None] * (MOST_TERMS - len(read)), result), shape[3])
        return result

    return kernels, run


def forward(problem: LevelsForward, options: BuildOptions) -> Plan[Add]:
    kernels, run = _walk(problem, "add_levels", problem.result)
    return kernels.plan(run)


def backward(problem: LevelsBackward, options: BuildOptions) -> Plan[Share]:
    kernels, run = _walk(problem, "share_of_level", problem.terms[0])
    return kernels.plan(lambda grad, output: run((grad, output)))
