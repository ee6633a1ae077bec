"""The unit on the project's kernel: a tensor-core product, or a pass after torch's convolution."""

import torch
from torch import Tensor

from ..._runtime import BuildOptions, Knobs, Plan
from ..._runtime.cuda import driver
from ..cuda import pack_norm
from ..matrix import CHUNK, aligned_dense, every, pack_dense, pack_images
from ..operands import Norm
from . import rules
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
from .product import Ends, Product, ProductLauncher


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
    products = multiplies + bool(problem.projection)
    steps = problem.activation, problem.residual == "wide"
    return Product(problem.output_shape, problem.dtype, products, "Activate", *steps)


def backward_product(problem: UnitBackward) -> Product:
    products = int(bool(problem.follower or problem.recomputes))
    steps = problem.activation, problem.second == "wide", problem.spread
    return Product(
        problem.shape,
        problem.dtype,
        products,
        "Derivative" if problem.recomputes else "Gate",
        *steps,
    )


def forward(problem: UnitForward, options: BuildOptions) -> Plan[Convolve]:
    gpu = driver.gpu(problem.device)
    multiplies = _multiplies(problem, options.knobs)
    launch = ProductLauncher(gpu, forward_product(problem, multiplies), str(problem))
    _, stride, padding, dilation, filters, groups = problem.window

    def run(
        branches: tuple[Branch, ...], residual: Tensor | None, sample_scale: Tensor | None
    ) -> Results:
        input, weight, bias, _ = branches[0]
        lefts, rights, stored = list[int](), list[int](), None
        if multiplies:
            for branch in branches:
                lefts += pack_images(every(stride, branch.input))
                rights += _pack_weight(branch.weight)
        else:
            with torch.autocast(input.device.type, enabled=False):
                stored = torch.conv2d(input, weight, None, stride, padding, dilation, groups)
            stored = aligned_dense(stored)
        narrow = wide = mask = None
        if problem.outputs != "wide":
            narrow = launch.new_result(problem.dtype) if stored is None else stored
        if problem.outputs != "narrow":
            wide = launch.new_result(torch.float32)
        if problem.mask:
            mask = gpu.empty((problem.reserve_bytes,), (1,), torch.uint8)
        scale = gpu.empty((filters,), (1,), torch.float32)
        ends = Ends(stored, residual, sample_scale, mask, narrow, wide, None, bias, scale)
        launch(lefts, rights, [x for branch in branches for x in pack_norm(branch.norm)], ends)
        return Results(narrow, wide, mask, scale)

    return Plan(gpu.selected(run), 0, launch.from_disk)


def backward(problem: UnitBackward, options: BuildOptions) -> Plan[Gradient]:
    gpu = driver.gpu(problem.device)
    launch = ProductLauncher(gpu, backward_product(problem), str(problem))
    is_wide = problem.gated == "wide"

    def run(incoming: Incoming, gate: Gate) -> tuple[Tensor | None, Tensor | None]:
        factors, norm = incoming.follower, Norm("given", gate.scale)
        if gate.branch:
            factors, norm = gate.branch[:2], gate.branch.norm
        gated = scaled = None
        if problem.gated:
            gated = launch.new_result(torch.float32 if is_wide else problem.dtype)
        if problem.is_scaled:
            scaled = launch.new_result(problem.dtype)
        results = (None, gated, scaled) if is_wide else (gated, None, scaled)
        ends = Ends(incoming.first, incoming.second, gate.sample_scale, gate.mask, *results)
        matrices = (pack_images(factors[0]), _pack_weight(factors[1])) if factors else ((), ())
        launch(*matrices, pack_norm(norm), ends)
        return gated, scaled

    return Plan(gpu.selected(run), 0, launch.from_disk)
