"""The max-pool's plans on the project's kernels: one walk each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda import driver
from ..maps.cuda import ROWS, Kernels, operands, pack_rows
from .problem import MaximumBackward, MaximumForward, MaximumProblem, Scatter, Select

_OPERANDS = operands(
    "MaximumOperands",
    **dict.fromkeys(("full", "pooled"), ROWS),
    places="Q",
    **dict.fromkeys(("height", "width", "pooled_height", "pooled_width"), "i"),
)


def _walk(
    problem: MaximumProblem[Any], name: str, written: Sequence[int]
) -> tuple[Kernels, driver.Launch]:
    kernels, window = Kernels(problem, "maximum.cuh"), problem.window
    pool = f"MaxPool<{', '.join(map(str, window.size + window.stride + window.padding))}>"
    tiling = kernels.tiling(written[0], written[2] * written[3], problem.channels)
    return kernels, kernels.walk(name, tiling, _OPERANDS, pool)


def forward(problem: MaximumForward, options: BuildOptions) -> Plan[Select]:
    kernels, launch = _walk(problem, "select_maxima", problem.output_shape)
    new_output = kernels.maps(problem.output_shape)
    new_places = kernels.table(*problem.places_shape, dtype=torch.uint8)
    sides = *problem.shape[2:], *problem.output_shape[2:]

    def run(input: Tensor) -> Sequence[Tensor]:
        output, places = new_output(), new_places()
        launch(*pack_rows(input, output), places.data_ptr(), *sides)
        return output, places

    return kernels.plan(run)


def backward(problem: MaximumBackward, options: BuildOptions) -> Plan[Scatter]:
    kernels, launch = _walk(problem, "scatter_to_maxima", problem.shape)
    new_gradient, sides = (
        kernels.maps(problem.shape),
        (*problem.shape[2:], *problem.output_shape[2:]),
    )

    def run(grad: Tensor, places: Tensor) -> Tensor:
        result = new_gradient()
        launch(*pack_rows(result, grad), places.data_ptr(), *sides)
        return result

    return kernels.plan(run)
