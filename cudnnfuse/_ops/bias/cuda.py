"""The bias on the project's kernels. A concatenation's piece uses them too, as it moves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.driver import Launch
from ..._runtime.cuda.structs import addresses
from ..cuda import ELEMENTS
from ..maps.cuda import ROWS, Kernels, operands, pack_rows, partial_bytes
from ..maps.problem import MapProblem
from ..maps.tiling import Tiling
from .problem import Add, BiasBackward, BiasForward, Sum

HEADER = "bias.cuh"

_SECTOR_BYTES = 32
_WALK = operands("BiasOperands", **dict.fromkeys(("from", "to"), ROWS), vector="Q")
_MERGE = operands("BiasGradientOperands", partials="Q", bias_grad="Q")


def adding(
    kernels: Kernels, problem: MapProblem[Any], bias_dtype: torch.dtype
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """From the maps, where they go, and the bias."""
    tiling = kernels.tiling(1, problem.per_channel, problem.channels)
    launch = kernels.walk("add_bias", tiling, _WALK, ELEMENTS[bias_dtype])

    def run(maps: Tensor, place: Tensor, bias: Tensor | None) -> Tensor:
        launch(*pack_rows(maps, place), *addresses(bias))
        return place

    return run


def adding_up(
    kernels: Kernels, walk: Launch, tiling: Tiling, bias_dtype: torch.dtype
) -> Callable[..., Tensor]:
    """From all of a walk's operands but the last, where its sums go, to the bias's gradient."""
    channels, entries = tiling.channels, tiling.maps * tiling.parts
    add_up = kernels.merge(f"bias_gradient<{ELEMENTS[bias_dtype]}>", channels, entries, _MERGE)
    allocators = kernels.table(entries, channels), kernels.table(channels, dtype=bias_dtype)

    def run(*packed: int) -> Tensor:
        partials, bias_grad = (allocate() for allocate in allocators)
        walk(*packed, partials.data_ptr())
        add_up(*addresses(partials, bias_grad))
        return bias_grad

    return run


def summing(
    kernels: Kernels, walk: str, tiling: Tiling, bias_dtype: torch.dtype
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """From the gradient, and where any copy of it goes, to the bias's."""
    add_up = adding_up(kernels, kernels.walk(walk, tiling, _WALK), tiling, bias_dtype)
    return lambda grad, copy: add_up(*pack_rows(grad, copy))


def forward(problem: BiasForward, options: BuildOptions) -> Plan[Add]:
    kernels = Kernels(problem, HEADER)
    add = adding(kernels, problem, problem.dtype)
    return kernels.plan(lambda maps, bias, out: add(maps, out, bias))


def backward(problem: BiasBackward, options: BuildOptions) -> Plan[Sum]:
    kernels, channels = Kernels(problem, HEADER), problem.channels
    rows = kernels.tiling(1, problem.per_channel, channels)
    # A warp then reads whole sectors of the planes, and writes whole sectors of the rows.
    width = min(_SECTOR_BYTES // problem.dtype.itemsize, channels) // problem.lanes
    planes = kernels.tiling(problem.shape[0], problem.pixels, channels, width)
    sum_rows = summing(kernels, "sum_rows", rows, problem.dtype)
    sum_planes = summing(kernels, "sum_planes", planes, problem.dtype)
    new_maps = kernels.maps(problem.shape)

    def run(grad: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor]:
        if grad.is_contiguous(memory_format=torch.channels_last):
            return grad if out is None else out, sum_rows(grad, out)
        return (copy := new_maps() if out is None else out), sum_planes(grad, copy)

    return kernels.plan(run, max(partial_bytes(rows, 1), partial_bytes(planes, 1)))
