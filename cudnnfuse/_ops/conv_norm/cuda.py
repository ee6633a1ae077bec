"""The op on our kernels: a GEMM with the epilogue, or the epilogue after torch's convolution."""

# Each new size defines the functions of its plans anew, and would evaluate their annotations.
from __future__ import annotations

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._ir import Expr
from ..._kernels.gemm.epilogue import ACCUMULATOR, GemmEpilogue
from ..._kernels.gemm.gemm import Gemm, GemmLauncher
from ..._kernels.gemm.launch import Kernels
from ..._kernels.gemm.matrices import CHUNK, aligned_dense, every, pack_dense, pack_images
from ..._kernels.layout import gap_of
from ..._planning import current_settings
from ..._runtime import BuildOptions, Knobs, Plan
from ..common.cuda import pack_norm
from ..conv import choice, rules
from .problem import (
    Branch,
    ConvNormBackward,
    ConvNormForward,
    ConvNormProblem,
    Gradients,
    Named,
    Results,
    is_pointwise,
)


def candidates(problem: ConvNormForward | ConvNormBackward, options: BuildOptions) -> list[Knobs]:
    has_choice = isinstance(problem, ConvNormForward) and _has_choice(problem)
    return [{"gemm": True}, {"gemm": False}] if has_choice else []


def _has_choice(problem: ConvNormForward) -> bool:
    is_gemm = is_pointwise(problem.window) and problem.channels % CHUNK == 0
    return is_gemm and not problem.shortcut_channels and problem.saves != "convolution"


def _uses_gemm(problem: ConvNormForward, knobs: Knobs | None) -> bool:
    if not _has_choice(problem):
        return bool(problem.shortcut_channels)
    return bool((knobs or {}).get("gemm", rules.gemm_pays(problem.device, problem.channels)))


def _pack_weight(weight: Tensor) -> tuple[int, ...]:
    return pack_dense(weight.data_ptr(), *weight.shape[:2])


def _pitch(images: Tensor | None) -> int:
    return 0 if images is None else images.shape[1] + (gap_of(images.shape, images.stride()) or 0)


@lru_cache(1024)  # Every new shape asks, and deriving the expressions is slow.
def _epilogue(without_shape: ConvNormProblem[Any], conv: Expr) -> GemmEpilogue:
    return without_shape.epilogue(conv)


def forward_gemm(problem: ConvNormForward, uses_gemm: bool) -> Gemm:
    # The kernel skips a null mask, so a call that saves none can share it.
    declared = problem.replace(shape=(), saves="mask" if problem.has_mask else problem.saves)
    epilogue = _epilogue(declared, ACCUMULATOR if uses_gemm else problem.stored_conv)
    k_sizes = tuple(filter(None, (problem.channels * uses_gemm, problem.shortcut_channels)))
    settings = problem.activation.slope, problem.factor
    return Gemm(problem.pattern, problem.output_shape, problem.dtype, k_sizes, epilogue, *settings)


def backward_gemm(problem: ConvNormBackward) -> Gemm:
    name, k_sizes = f"backward_{problem.pattern}", (problem.k_size,) * bool(problem.k_size)
    settings = problem.activation.slope, problem.factor, not problem.consumer_filters
    epilogue = _epilogue(problem.replace(shape=()), ACCUMULATOR)
    return Gemm(name, problem.shape, problem.dtype, k_sizes, epilogue, *settings)


def forward(problem: ConvNormForward, options: BuildOptions) -> Plan[Any]:
    kernels, uses_gemm = Kernels(problem, options), _uses_gemm(problem, options.knobs)
    launch, window = GemmLauncher(kernels, forward_gemm(problem, uses_gemm)), problem.window
    absent = {} if problem.saves == "mask" else {"mask": None}
    saves_conv, kind = problem.saves == "convolution", problem.device.type

    def run(branches: tuple[Branch, ...], tensors: Named) -> Results:
        input, weight, bias, _ = branches[0]
        coefficients = kernels.floats(2 * window.filters * len(branches))
        tensors = {**tensors, **absent, "bias": bias, "coefficients": coefficients}
        a, b = list[int](), list[int]()
        if uses_gemm:
            for branch in branches:
                a += pack_images(every(window.stride, branch.input))
                b += _pack_weight(branch.weight)
        else:
            is_harmless = torch.get_autocast_dtype(kind) == problem.dtype  # Turning it off is slow.
            with nullcontext() if is_harmless else torch.autocast(kind, enabled=False):
                conv = choice.convolve(window, current_settings(), input, weight)
            tensors["conv"] = conv = aligned_dense(conv)
            if saves_conv:
                tensors["saved_conv"] = conv
            elif problem.outputs[0] == problem.dtype:
                tensors.setdefault("output", conv)  # the epilogue then works in place
        if problem.concat and "output" not in tensors:
            tensors["output"] = launch.new_result(problem.dtype)
        norms = [field for branch in branches for field in pack_norm(branch.norm)]
        known = launch(a, b, norms, tensors, _pitch(tensors["output"]) if problem.concat else 0)
        return Results._make(map(known.get, Results._fields))

    return kernels.plan(run)


def backward(problem: ConvNormBackward, options: BuildOptions) -> Plan[Any]:
    kernels, channels = Kernels(problem, options), problem.channels
    launch = GemmLauncher(kernels, backward_gemm(problem))

    def run(tensors: Named) -> Gradients:
        a = pack_images(tensors["input"]) if problem.k_size else ()
        b = _pack_weight(tensors["weight"]) if problem.k_size else ()
        scale = tensors["scale_and_shift"].data_ptr() if problem.reads_coefficients else 0
        norm = (scale, scale + 4 * channels) if scale else ()
        known = launch(a, b, norm, tensors, _pitch(tensors["grad"]) if problem.concat else 0)
        if problem.learned_slope:
            known["slopes_grad"] = known["column_sums"].view(-1, channels).sum(0)
        return Gradients._make(map(known.get, Gradients._fields))

    return kernels.plan(run, 4 * launch.sum_floats)
