"""A concatenation's piece on the project's kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._kernels.layout import strides_of
from ..._kernels.structs import divider
from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import CStruct
from ..bias import cuda as biases
from ..cuda import ELEMENTS
from ..maps.cuda import Kernels, partial_bytes
from ..norm.cuda import gaps_of
from ..norm.variant import DIVISOR
from .problem import Gather, PieceBackward, PieceForward, PieceProblem, Spread

_THREADS = 256
_BATCH = 4
_SIZES = CStruct("PieceSizes", vectors="Q", row_vectors=DIVISOR.format, line_rows=DIVISOR.format)
_OPERANDS = CStruct(
    "PieceOperands", workspace="Q", piece="Q", place="Q", piece_gap="I", place_gap="I"
)


def variant_for(problem: PieceProblem[Any]) -> Variant:
    lanes = problem.lanes
    index = "u32" if math.prod(problem.output_shape) // lanes < 2**31 else "u64"
    arguments = ", ".join(map(str, (ELEMENTS[problem.dtype], lanes, index, *problem.factors)))
    kernel = "spread" if problem.direction == "forward" else "gather"
    constants = f"static_assert(kPieceThreads == {_THREADS} && kPieceBatch == {_BATCH});\n"
    checks = DIVISOR.checks + _SIZES.checks + _OPERANDS.checks + constants
    return Variant("piece.cuh", f"{kernel}<Enlarging<{arguments}>>", checks)


def _launcher(problem: PieceProblem[Any]) -> tuple[Callable[[Tensor, Tensor], None], bool]:
    """Either kernel takes the piece and its place. And whether it came from the disk."""
    gpu, lanes = driver.gpu(problem.device), problem.lanes
    kernel, vectors = gpu.kernel(variant_for(problem), str(problem)), problem.numel // lanes
    divisors = problem.channels // lanes, problem.shape[3]
    sizes = _SIZES.packer.pack(vectors, *(n for each in divisors for n in (each, *divider(each))))
    grid = driver.Grid(-(-vectors // (_THREADS * _BATCH)), _THREADS)
    launch = gpu.launcher(kernel, grid, [sizes], _OPERANDS.packer)

    def run(piece: Tensor, place: Tensor) -> None:
        launch(piece.data_ptr(), place.data_ptr(), *gaps_of(piece, place))

    return run, kernel.from_disk


def forward(problem: PieceForward, options: BuildOptions) -> Plan[Spread]:
    if problem.adds_bias:
        kernels = Kernels(problem, biases.HEADER)
        return kernels.plan(biases.adding(kernels, problem, problem.compute_dtype))
    launch, from_disk = _launcher(problem)

    def run(piece: Tensor, place: Tensor, bias: Tensor | None) -> Tensor:
        launch(piece, place)
        return place

    return Plan(driver.gpu(problem.device).selected(run), 0, from_disk)


def _gather_and_sum(problem: PieceBackward) -> Plan[Gather]:
    kernels = Kernels(problem, biases.HEADER)
    tiling, new_maps = (
        kernels.tiling(1, problem.per_channel, problem.channels),
        kernels.maps(problem.shape),
    )
    sum_rows = biases.summing(kernels, "sum_rows", tiling, problem.compute_dtype)

    def run(grad: Tensor) -> Sequence[Tensor]:
        return (result := new_maps()), sum_rows(grad, result)

    return kernels.plan(run, partial_bytes(tiling, 1))


def backward(problem: PieceBackward, options: BuildOptions) -> Plan[Gather]:
    if problem.adds_bias:
        return _gather_and_sum(problem)
    gpu, strides = driver.gpu(problem.device), strides_of(problem, problem.shape)
    launch, from_disk = _launcher(problem)

    def run(grad: Tensor) -> Sequence[Tensor]:
        result = gpu.empty(problem.shape, strides, problem.dtype)
        launch(result, grad)
        return (result,)

    return Plan(gpu.selected(run), 0, from_disk)
