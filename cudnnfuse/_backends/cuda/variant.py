"""Which instance of the kernel templates serves a problem. See kernels/op.cuh."""

from typing import NamedTuple

import torch

from ..._problem import Problem
from .walk import Walk

_ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "Float32"}
_BRANCHES = {
    None: "kAbsent",
    "plain": "kPlain",
    "running": "kFrozen",
    "given": "kFrozen",
    "batch": "kBatch",
}


class Variant(NamedTuple):
    header: str
    kernel: str  # a C++ name, with its template arguments


def variant_for(problem: Problem, walk: Walk) -> Variant:
    """Sizes take no part, beyond the index type, so that new shapes reuse compiled code."""
    direction = "backward" if problem.routine == "gradient" else "forward"
    stage = "sums" if problem.routine == "moments" else problem.stage
    pool = "NoPool"
    if window := problem.window:
        pool = f"MaxPool<{', '.join(map(str, window.size + window.stride + window.padding))}>"
    largest = max(problem.numel, torch.Size(problem.output_shape).numel())
    indexed_together = 1 if walk.kind == "OddPlanes" else walk.lanes
    arguments = (
        _ELEMENTS[problem.dtype],
        str(walk.lanes),
        walk.kind,
        "u32" if largest // indexed_together < 2**31 else "u64",
        f"activation::{problem.activation.name}",
        f"Branch::{_BRANCHES[problem.source]}",
        f"Branch::{_BRANCHES[problem.residual]}",
        f"Gate::k{problem.gate.title()}",
        f"Stage::k{stage.title()}",
        "true" if problem.two_gradients and not window else "false",
        pool,
    )
    return Variant(f"{direction}.cuh", f"{direction}<Op<{', '.join(arguments)}>>")


def finalize_variant(problem: Problem) -> Variant:
    return Variant("finalize.cuh", problem.routine)
