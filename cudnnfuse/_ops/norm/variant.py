"""A problem in the terms of the kernel skeleton: its work, and the kernel's source."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from ..._ir import cpp
from ..._ir.activations import IDENTITY, Activation
from ..._kernels.norm.structs import static_checks
from ..._kernels.norm.tiling import Tiling, sample_tiling_for, tiling_for
from ..._kernels.norm.work import Work
from ..._kernels.structs import ELEMENTS
from ..._runtime.cuda.compiler import Variant
from ..common.epilogue import Epilogue
from ..common.operands import Source
from .formula import cpp_methods
from .problem import NormBackward, NormProblem, Stage
from .reserve import GradientFrom

_BRANCHES = {
    None: "Absent",
    "plain": "Plain",
    "running": "Frozen",
    "given": "Frozen",
    "batch": "Batch",
}


def tiling_of(problem: NormProblem[Any]) -> Tiling:
    has_mask = problem.gradient_from == "mask"
    indexes_pixels = bool(problem.epilogue.pool or problem.extra_outputs or problem.splits)
    if problem.num_groups:
        return sample_tiling_for(problem, has_mask=has_mask, indexes_pixels=indexes_pixels)
    return tiling_for(
        problem,
        has_mask=has_mask,
        indexes_pixels=indexes_pixels,
        indexes_samples=problem.epilogue.sample_scale,
    )


def work_of(problem: NormProblem[Any]) -> Work:
    epilogue, tiling = problem.epilogue, tiling_of(problem)
    batch_norms, is_backward = problem.sources.count("batch"), problem.direction == "backward"
    # Around a max-pool, one phase runs over the windows and not over the input.
    by_windows = epilogue.pool is not None and not (is_backward and problem.keeps_pool_input)
    windows = math.prod(problem.output_shape[2:]) * (1 if problem.num_groups else problem.shape[0])
    rows = windows if by_windows else tiling.rows
    if isinstance(problem, NormBackward):
        held, written = 2 + problem.keeps_residual, problem.tensor_gradients
        read = (
            held
            + problem.two_gradients
            + problem.extra_outputs
            + (problem.gradient_from == "output")
        )
    else:
        held, read = batch_norms, 1 + epilogue.adds
        written = (problem.stage != "sums") + problem.extra_outputs + problem.pre_add
    reads_twice = problem.stage == "whole" and batch_norms > 0 and not by_windows
    return Work(
        problem.numel,
        problem.channels,
        problem.dtype.itemsize,
        problem.shape[0] if problem.num_groups else 1,
        tiling,
        norms=len(problem.sources),
        learns_slope=epilogue.learned_slope,
        slope=epilogue.activation.slope,
        has_mask=problem.gradient_from == "mask",
        has_late_read=epilogue.adds and not is_backward,
        sums=problem.stage != "apply" and (is_backward or batch_norms > 0),
        summed_rows=rows if is_backward else tiling.rows,
        applied_rows=tiling.rows if is_backward else rows,
        tensors_read=read + problem.pre_add,
        tensors_written=written,
        held_tensors=held if reads_twice else 0,
        group_channels=problem.num_groups and problem.channels // problem.num_groups,
    )


class _Fusion(NamedTuple):
    """All that the generated source depends on."""

    direction: str
    is_per_sample: bool
    source: Source
    epilogue: Epilogue
    gradient_from: GradientFrom
    stage: Stage
    pre_add: bool
    input_activation: Activation
    two_gradients: bool
    extra_outputs: int
    splits: int


def _members(fusion: _Fusion) -> list[str]:
    epilogue, pool = fusion.epilogue, fusion.epilogue.pool
    enums = {
        "Input": f"Branch::k{_BRANCHES[fusion.source]}",
        "Residual": f"Branch::k{_BRANCHES[epilogue.residual]}",
        "GradientFrom": f"GradientFrom::k{fusion.gradient_from.title()}",
        "Stage": f"Stage::k{fusion.stage.title()}",
    }
    numbers = {
        "PreAdd": fusion.pre_add,
        "ActivatesInput": fusion.input_activation != IDENTITY,
        "ScalesSamples": epilogue.sample_scale,
        "Selects": epilogue.activation.row.selects,
        "LearnsSlope": epilogue.learned_slope,
        "PostAdd": epilogue.post_add,
        "TwoGradients": fusion.two_gradients and not pool,
        "ExtraOutputs": fusion.extra_outputs,
        "Splits": fusion.splits,
    }
    window = pool and ", ".join(map(str, pool.size + pool.stride + pool.padding))
    return [
        f"using Pool = MaxPool<{window}>;" if pool else "using Pool = NoPool;",
        *(f"static constexpr auto k{name} = {value};" for name, value in enums.items()),
        *(f"static constexpr int k{name} = {value:d};" for name, value in numbers.items()),
        *cpp_methods(epilogue, fusion.gradient_from, fusion.input_activation),
    ]


def variant_for(problem: NormProblem[Any]) -> Variant:
    """Sizes take no part, beyond the index type, so that new shapes reuse compiled code."""
    tiling, largest = tiling_of(problem), max(problem.numel, math.prod(problem.output_shape))
    indexed_together = 1 if tiling.kind == "OddPlanes" else tiling.lanes
    index = "u32" if largest // indexed_together < 2**31 else "u64"
    layout = f"{ELEMENTS[problem.dtype]}, {tiling.lanes}, {tiling.kind}, {index}"
    fusion = _Fusion(
        problem.direction,
        problem.num_groups > 0,
        problem.source,
        problem.epilogue,
        problem.gradient_from,
        problem.stage,
        problem.pre_add,
        problem.input_activation,
        isinstance(problem, NormBackward) and problem.two_gradients,
        problem.extra_outputs,
        problem.splits,
    )
    return _variant(f"{layout}, {str(problem.pitched).lower()}", fusion)


@lru_cache(1024)  # Every new shape asks, and deriving the code is slow.
def _variant(layout: str, fusion: _Fusion) -> Variant:
    # Profilers show this name. It leaves out what does not change the code, so kernels are shared.
    words = ["gn" if fusion.is_per_sample else "bn", *fusion.epilogue.words()]
    name, direction = "_".join(words).replace("+", "_"), fusion.direction
    source = "\n".join(cpp.block(f"struct {name}", _members(fusion), ";\n"))
    kernel = f"{direction}<Op<{layout}, {name}>>"
    return Variant(f"{direction}.cuh", kernel, source + static_checks(direction))
