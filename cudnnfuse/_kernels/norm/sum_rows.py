"""The host side of sum_rows.cuh."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Gpu, Grid
from ..._runtime.cuda.structs import CStruct, addresses
from .tiling import WARP
from .work import ceil_div

_MAX_JOBS = 7
_THREADS = 256
_LOADS_IN_FLIGHT = 8
_DTYPES = torch.float32, torch.float16, torch.bfloat16

_JOB = CStruct("Job", **dict.fromkeys(("first_block", "outputs", "rows", "sharers", "dtype"), "i"))
_JOBS = CStruct("Jobs", of=_MAX_JOBS * _JOB.format, count="i", channels="i")
_OPERANDS = CStruct(
    "SumRowsOperands", workspace="P", matrices=f"{_MAX_JOBS}P", results=f"{_MAX_JOBS}P"
)
VARIANT = Variant("sum_rows.cuh", "sum_rows", _JOB.checks + _JOBS.checks + _OPERANDS.checks)


class Job(NamedTuple):
    matrix_rows: int
    result_rows: int  # each is the sum of an equal share of the matrix's
    dtype: torch.dtype  # of the result


def launcher(
    gpu: Gpu, jobs: Sequence[Job], channels: int, purpose: object
) -> tuple[Callable[[Sequence[Tensor], Sequence[Tensor]], None], bool]:
    """A function of the fp32 matrices and the results, and whether its kernel came from disk."""
    fields: list[int] = []
    blocks, unused = 0, [0] * (_MAX_JOBS - len(jobs))
    for matrix_rows, result_rows, dtype in jobs:
        rows, outputs = matrix_rows // result_rows, result_rows * channels
        sharers = (min(ceil_div(rows, _LOADS_IN_FLIGHT), WARP) - 1).bit_length()
        fields += blocks, outputs, rows, sharers, _DTYPES.index(dtype)
        blocks += ceil_div(outputs, _THREADS >> sharers)
    constants = _JOBS.packer.pack(*fields, *unused * len(_JOB.format), len(jobs), channels)
    kernel, grid = gpu.kernel(VARIANT, purpose), Grid(blocks, _THREADS, starts_early=True)
    launch = gpu.launcher(kernel, grid, [constants], _OPERANDS.packer)

    def run(matrices: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        launch(*addresses(*matrices), *unused, *addresses(*results), *unused)

    return run, kernel.from_disk
