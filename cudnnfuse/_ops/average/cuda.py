"""The average pool's plans on the project's kernels: one walk each way."""

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..maps.cuda import ROWS, Kernels, operands, pack_rows
from .problem import AverageBackward, AverageForward, AverageProblem, Pool

_OPERANDS = operands(
    "AverageOperands",
    **dict.fromkeys(("from", "to"), ROWS),
    **dict.fromkeys(("from_height", "from_width", "to_height", "to_width"), "i"),
)


def forward(problem: AverageForward, options: BuildOptions) -> Plan[Pool]:
    return _plan(problem, "ToWindow", problem.shape, problem.output_shape)


def backward(problem: AverageBackward, options: BuildOptions) -> Plan[Pool]:
    return _plan(problem, "ToPixel", problem.output_shape, problem.shape)


def _plan(
    problem: AverageProblem, gather: str, read: tuple[int, ...], written: tuple[int, ...]
) -> Plan[Pool]:
    kernels, window = Kernels(problem, "average.cuh"), problem.window
    axes = (
        f"{gather}<Axis<{size}, {stride}, {padding}, {str(window.count_include_pad).lower()}>>"
        for size, stride, padding in zip(window.size, window.stride, window.padding, strict=True)
    )
    tiling = kernels.tiling(written[0], written[2] * written[3], problem.channels)
    launch, allocate = kernels.walk("average", tiling, _OPERANDS, *axes), kernels.maps(written)

    def run(tensor: Tensor) -> Tensor:
        result = allocate()
        launch(*pack_rows(tensor, result), *read[2:], *written[2:])
        return result

    return kernels.plan(run)
