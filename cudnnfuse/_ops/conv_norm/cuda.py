"""The unit on the project's kernel: a tensor-core product, or a pass after torch's convolution."""

import torch
from torch import Tensor

from ..._kernels.gemm.gemm import Ends, Product, ProductLauncher
from ..._kernels.gemm.launch import Kernels
from ..._kernels.gemm.matrices import CHUNK, aligned_dense, every, pack_dense, pack_images
from ..._runtime import BuildOptions, Knobs, Plan
from ..conv import rules
from ..cuda import pack_norm
from ..operands import Norm
from .halves import Halves
from .problem import (
    Branch,
    Convolve,
    Gate,
    Gradient,
    Incoming,
    Results,
    UnitBackward,
    UnitForward,
    is_pointwise,
)


def candidates(problem: UnitForward | UnitBackward, options: BuildOptions) -> list[Knobs]:
    has_choice = isinstance(problem, UnitForward) and _has_choice(problem)
    return [{"product": True}, {"product": False}] if has_choice else []


def _has_choice(problem: UnitForward) -> bool:
    return is_pointwise(problem.window) and not (problem.projection or problem.channels % CHUNK)


def _multiplies(problem: UnitForward, knobs: Knobs | None) -> bool:
    if not _has_choice(problem):
        return bool(problem.projection)
    by_rule = rules.product_pays(problem.device, problem.channels)
    return bool((knobs or {}).get("product", by_rule))


def _pack_weight(weight: Tensor) -> tuple[int, ...]:
    return pack_dense(weight.data_ptr(), *weight.shape[:2])


def forward_product(problem: UnitForward, multiplies: bool) -> Product:
    depths = tuple(filter(None, (problem.channels * multiplies, problem.projection)))
    steps = (
        problem.activation,
        not multiplies,
        problem.residual,
        problem.spread,
        problem.sample_scale,
        problem.outputs in ("wide", "both"),
    )
    halves = problem.outputs == "halves"
    return Product(problem.output_shape, problem.dtype, depths, "Activate", *steps, halves=halves)


def backward_product(problem: UnitBackward) -> Product:
    depths = tuple(filter(None, [problem.recomputes or problem.follower]))
    steps = problem.activation, problem.first, problem.second, problem.spread, problem.sample_scale
    return Product(
        problem.shape,
        problem.dtype,
        depths,
        "Derivative" if problem.recomputes else "Gate",
        *steps,
        problem.gated == "wide",
        problem.second_scale,
    )


def forward(problem: UnitForward, options: BuildOptions) -> Plan[Convolve]:
    kernels, multiplies = Kernels(problem, options), _multiplies(problem, options.knobs)
    launch = ProductLauncher(kernels, forward_product(problem, multiplies))
    window = problem.window

    def run(
        branches: tuple[Branch, ...], residual: Tensor | Halves | None, sample_scale: Tensor | None
    ) -> Results:
        input, weight, bias, _ = branches[0]
        lefts, rights, stored = list[int](), list[int](), None
        if multiplies:
            for branch in branches:
                lefts += pack_images(every(window.stride, branch.input))
                rights += _pack_weight(branch.weight)
        else:
            with torch.autocast(input.device.type, enabled=False):
                stored = window.convolve(input, weight)
            stored = aligned_dense(stored)
        narrow = wide = mask = None
        if problem.outputs != "wide":
            narrow = launch.new_result(problem.dtype) if stored is None else stored
        if problem.outputs != "narrow":
            wide = launch.new_result(torch.int16 if problem.outputs == "halves" else torch.float32)
        if problem.mask:
            mask = kernels.gpu.empty((problem.reserve_bytes,), (1,), torch.uint8)
        scale = kernels.floats(window.filters * len(branches))
        added, remainder = residual if isinstance(residual, Halves) else (residual, None)
        ends = Ends(stored, added, remainder, sample_scale, mask, narrow, wide, None, bias, scale)
        launch(lefts, rights, [x for branch in branches for x in pack_norm(branch.norm)], ends)
        return Results(narrow, wide, mask, scale)

    return kernels.plan(run)


def backward(problem: UnitBackward, options: BuildOptions) -> Plan[Gradient]:
    kernels = Kernels(problem, options)
    launch = ProductLauncher(kernels, backward_product(problem))
    is_wide = problem.gated == "wide"

    def run(incoming: Incoming, gate: Gate) -> tuple[Tensor | None, Tensor | None]:
        factors, norm = incoming.follower, Norm("given", gate.scale)
        if problem.second_scale and gate.scale is not None:
            norm = Norm("given", gate.scale, gate.scale[problem.channels :])
        if gate.branch:
            factors, norm = gate.branch[:2], gate.branch.norm
        gated = scaled = None
        if problem.gated:
            gated = launch.new_result(torch.float32 if is_wide else problem.dtype)
        if problem.is_scaled:
            scaled = launch.new_result(problem.dtype)
        results = (None, gated, scaled) if is_wide else (gated, None, scaled)
        ends = Ends(incoming.first, incoming.second, None, gate.sample_scale, gate.mask, *results)
        matrices = (pack_images(factors[0]), _pack_weight(factors[1])) if factors else ((), ())
        launch(*matrices, pack_norm(norm), ends)
        return gated, scaled

    return kernels.plan(run)
