"""cuDNN has no graph for the Gram route, so the kernels always take over."""

from typing import NoReturn

from ..._runtime import BuildOptions, Refusal
from .problem import GramBackward, GramForward


def forward(problem: GramForward | GramBackward, options: BuildOptions) -> NoReturn:
    raise Refusal("it has no graph for a matrix's product with itself and its column sums")


backward = forward
