"""The stem on the project's kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._kernels.gemm.gemm import Ends, Product, ProductLauncher
from ..._kernels.gemm.gemm_tn import CrossLauncher
from ..._kernels.gemm.launch import THREADS, Kernels
from ..._kernels.gemm.matrices import CHUNK, ELEMENTS, pack_dense, pack_grid, pack_images
from ..._kernels.structs import divider
from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid
from ..._runtime.cuda.structs import CStruct
from .problem import Convolve, StemBackward, StemForward, WeightGradient

_STEPS = ("image_step", "channel_step", "line_step", "pixel_step")
_PACK = CStruct("PackOperands", **dict.fromkeys(("workspace", "images", *_STEPS, "packed"), "Q"))


def _windows(problem: StemForward | StemBackward) -> tuple[int, ...]:
    """The packed images as a matrix with a row for each window, but for its address."""
    batch, _, height, width = problem.output_shape
    (_, lines, pixels, channels), taps = problem.packed_shape, problem.taps_shape
    line_bytes, run = 2 * pixels * channels, taps[1] * channels
    steps = lines * line_bytes, problem.window.stride[0] * line_bytes, 2 * CHUNK
    runs = *divider(run), run, problem.window.size[1] * channels, line_bytes - 2 * run
    return *pack_grid((batch, height, width), steps, math.prod(taps)), *runs


def forward(problem: StemForward, options: BuildOptions) -> Plan[Convolve]:
    kernels, element = Kernels(problem, options), ELEMENTS[problem.dtype]
    _, lines, pixels, channels = shape = problem.packed_shape
    chunks, strides = math.prod(shape) // CHUNK, torch.empty(shape, device="meta").stride()
    name = f"pack<{'Float32' if problem.wide else element}, {element}, {channels}>"
    size = chunks, pixels * channels // CHUNK, lines, *problem.shape[1:], *problem.window.padding
    grid = Grid(-(-chunks // THREADS), THREADS)
    pack = kernels.launcher(Variant("pack.cuh", name, _PACK.checks), _PACK, grid, size)
    depth = math.prod(problem.taps_shape)
    product = ProductLauncher(
        kernels, Product(problem.output_shape, problem.dtype, (depth,), windows=True)
    )
    windows = _windows(problem)
    filling = 0, channels - problem.channels, 0, problem.taps_shape[1] - problem.window.size[1]

    def run(images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        packed = kernels.gpu.empty(shape, strides, problem.dtype)
        pack(images.data_ptr(), *images.stride(), packed.data_ptr())
        taps = F.pad(weight.movedim(1, -1), filling).clone(memory_format=torch.contiguous_format)
        output, rights = (
            product.new_result(problem.dtype),
            pack_dense(taps.data_ptr(), *taps.flatten(1).shape),
        )
        product((packed.data_ptr(), *windows), rights, (), Ends(narrow=output))
        return output, packed

    return kernels.plan(run)


def backward(problem: StemBackward, options: BuildOptions) -> Plan[WeightGradient]:
    kernels, windows = Kernels(problem, options), _windows(problem)
    filters, channels, _, width = problem.weight_shape
    depth, rows = math.prod(problem.taps_shape), math.prod(problem.output_shape) // filters
    cross = CrossLauncher(kernels, problem.dtype, rows, depth, filters, windows=True)

    def run(grad: Tensor, packed: Tensor) -> Tensor:
        totals = cross((packed.data_ptr(), *windows), pack_images(grad))
        taps = totals[: depth * filters].view(*problem.taps_shape, filters)[:, :width, :channels]
        return taps.permute(3, 2, 0, 1).to(problem.dtype, memory_format=torch.channels_last)

    return kernels.plan(run, cross.workspace_bytes)
