"""A problem in the terms of the kernel skeleton: its work, and the kernel's source."""

import math
from typing import Any

from ..._ir import cpp
from ..._ir.activations import IDENTITY
from ..._kernels.norm.structs import static_checks
from ..._kernels.norm.tiling import Tiling, sample_tiling_for, tiling_for
from ..._kernels.norm.work import Work
from ..._kernels.structs import ELEMENTS
from ..._runtime.cuda.compiler import Variant
from .formula import cpp_methods
from .problem import NormBackward, NormProblem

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
        problem,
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


def _fusion_members(problem: NormProblem[Any]) -> list[str]:
    epilogue, pool = problem.epilogue, problem.epilogue.pool
    two_gradients = isinstance(problem, NormBackward) and problem.two_gradients and not pool
    enums = {
        "Input": f"Branch::k{_BRANCHES[problem.source]}",
        "Residual": f"Branch::k{_BRANCHES[epilogue.residual]}",
        "GradientFrom": f"GradientFrom::k{problem.gradient_from.title()}",
        "Stage": f"Stage::k{problem.stage.title()}",
    }
    numbers = {
        "PreAdd": problem.pre_add,
        "ActivatesInput": problem.input_activation != IDENTITY,
        "ScalesSamples": epilogue.sample_scale,
        "Selects": epilogue.activation.row.selects,
        "LearnsSlope": epilogue.learned_slope,
        "PostAdd": epilogue.post_add,
        "TwoGradients": two_gradients,
        "ExtraOutputs": problem.extra_outputs,
        "Splits": problem.splits,
    }
    window = pool and ", ".join(map(str, pool.size + pool.stride + pool.padding))
    return [
        f"using Pool = MaxPool<{window}>;" if pool else "using Pool = NoPool;",
        *(f"static constexpr auto k{name} = {value};" for name, value in enums.items()),
        *(f"static constexpr int k{name} = {value:d};" for name, value in numbers.items()),
        *cpp_methods(epilogue, problem.gradient_from, problem.input_activation),
    ]


def variant_for(problem: NormProblem[Any]) -> Variant:
    """Sizes take no part, beyond the index type, so that new shapes reuse compiled code."""
    tiling, direction = tiling_of(problem), problem.direction
    largest = max(problem.numel, math.prod(problem.output_shape))
    indexed_together = 1 if tiling.kind == "OddPlanes" else tiling.lanes
    index = "u32" if largest // indexed_together < 2**31 else "u64"
    # Profilers show this name. It leaves out what does not change the code, so kernels are shared.
    fusion = "_".join(["gn" if problem.num_groups else "bn", *problem.epilogue.words()]).replace(
        "+", "_"
    )
    layout = f"{ELEMENTS[problem.dtype]}, {tiling.lanes}, {tiling.kind}, {index}"
    kernel = f"{direction}<Op<{layout}, {str(problem.pitched).lower()}, {fusion}>>"
    source = "\n".join(cpp.block(f"struct {fusion}", _fusion_members(problem), ";\n"))
    return Variant(f"{direction}.cuh", kernel, source + static_checks(direction))
