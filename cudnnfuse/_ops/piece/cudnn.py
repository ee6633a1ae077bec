"""cuDNN leaves a concatenation's pieces to the kernels."""

from typing import Any, NoReturn

from ..._runtime import BuildOptions, Refusal
from .problem import PieceProblem


def forward(problem: PieceProblem[Any], options: BuildOptions) -> NoReturn:
    raise Refusal("it has no graph that writes part of a concatenation")


backward = forward
