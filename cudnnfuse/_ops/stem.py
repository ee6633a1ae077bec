"""A network's first convolution, on one to four channels, where cuDNN is slow.

One kernel casts the images and pads their edges and channels, so that one stride is a chunk of
eight elements. Each line of a window is then a run of whole chunks, and the convolution is one GEMM
on an im2col view of the padded images.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from .._kernels.gemm.epilogue import ACCUMULATOR, GemmEpilogue, Operand
from .._kernels.gemm.gemm import Gemm, GemmLauncher
from .._kernels.gemm.gemm_tn import GemmTnLauncher
from .._kernels.gemm.launch import THREADS, Kernels
from .._kernels.gemm.matrices import (
    CHUNK,
    ELEMENTS,
    in_chunks,
    pack_dense,
    pack_grid,
    pack_images,
    rounded_images,
)
from .._kernels.layout import check_operand
from .._kernels.structs import divider
from .._planning import Settings, prepare
from .._planning.encoding import Fields
from .._planning.problem import Choice
from .._runtime import Plan
from .._runtime.cuda.compiler import Variant
from .._runtime.cuda.driver import Grid
from .._runtime.cuda.structs import CStruct
from .._runtime.plan import Run
from .common.epilogue import Window
from .common.op import Op, Tensors
from .conv.problem import KernelOnlyProblem, WindowProblem

MAX_CHANNELS = 4
MAX_SIZES = {(1, 1): 3, (2, 2): 16}  # by stride

_STRIDES = ("image_stride", "channel_stride", "line_stride", "pixel_stride")
_PAD = CStruct("PadOperands", workspace="P", images="P", **dict.fromkeys(_STRIDES, "Q"), padded="P")


def is_stem(channels: int, window: Window) -> bool:
    return (
        channels <= MAX_CHANNELS
        and (window.dilation, window.groups) == ((1, 1), 1)
        and max(window.size) <= MAX_SIZES.get(window.stride, 0)
        and window.filters % CHUNK == 0
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class StemProblem(WindowProblem[Run], KernelOnlyProblem[Run]):
    op, pattern = "stem", "conv"
    cudnn_refusal = "its graphs cannot read windows that overlap"

    is_float32: bool = False  # the images are fp32, and not of the problem's dtype

    @property
    def padded_window(self) -> tuple[int, int, int]:
        """(H, W, C), where W is rounded up to whole strides."""
        (height, width), stride = self.window.size, self.window.stride[0]
        return height, width + -width % stride, CHUNK // stride

    @cached_property
    def padded_shape(self) -> tuple[int, ...]:
        """(N, H, W, C)"""
        batch, _, down, across = self.output_shape
        (height, width, channels), stride = self.padded_window, self.window.stride[0]
        return batch, stride * (down - 1) + height, stride * (across - 1) + width, channels

    def rule(self) -> Choice:
        return Choice("cuda", "cuDNN is slow on so few channels")

    def own_fields(self) -> Fields:
        return super().own_fields() | ({"input_dtype": "float32"} if self.is_float32 else {})

    def _im2col(self) -> tuple[int, ...]:
        """The fields of `Matrix` after its address, with a row for each window."""
        batch, _, height, width = self.output_shape
        (_, lines, pixels, channels), window = self.padded_shape, self.padded_window
        line_bytes, run = 2 * pixels * channels, window[1] * channels
        strides = lines * line_bytes, self.window.stride[0] * line_bytes, 2 * CHUNK
        runs = *divider(run), run, self.window.size[1] * channels, line_bytes - 2 * run
        return *pack_grid((batch, height, width), strides, math.prod(window)), *runs

    def _as_images(self, padded: Tensor) -> Tensor:
        return padded[..., : self.channels].movedim(-1, 1).float()


class StemForward(StemProblem[Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]):
    """From the images, of any strides, and the weight, to the output and the padded images."""

    @cached_property
    def backward(self) -> "StemBackward":
        return StemBackward(**self.values())

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        dtype, k_size, im2col = self.dtype, math.prod(self.padded_window), self._im2col()
        _, lines, pixels, channels = shape = self.padded_shape
        chunks, strides = math.prod(shape) // CHUNK, torch.empty(shape, device="meta").stride()
        source = "Float32" if self.is_float32 else ELEMENTS[dtype]
        name = f"pad_images<{source}, {ELEMENTS[dtype]}, {channels}>"
        size = chunks, pixels * channels // CHUNK, lines, *self.shape[1:], *self.window.padding
        grid = Grid(-(-chunks // THREADS), THREADS)
        pad = kernels.launcher(Variant("pad_images.cuh", name, _PAD.checks), _PAD, grid, size)
        epilogue = GemmEpilogue({Operand("output", dtype): ACCUMULATOR})
        gemm = Gemm("stem", self.output_shape, dtype, (k_size,), epilogue, im2col=True)
        convolve = GemmLauncher(kernels, gemm)
        margins = 0, channels - self.channels, 0, self.padded_window[1] - self.window.size[1]

        def run(images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            padded = kernels.gpu.empty(shape, strides, dtype)
            pad(images.data_ptr(), *images.stride(), padded.data_ptr())
            weight = F.pad(weight.movedim(1, -1), margins)
            weight = weight.clone(memory_format=torch.contiguous_format)
            b = pack_dense(weight.data_ptr(), len(weight), k_size)
            return convolve((padded.data_ptr(), *im2col), b, (), {})["output"], padded

        return kernels.plan(run)

    def reference(self, images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        (_, lines, pixels, filled), (top, left) = self.padded_shape, self.window.padding
        _, channels, height, width = self.shape
        margins = 0, filled - channels, left, pixels - left - width, top, lines - top - height
        padded = F.pad(images.to(self.dtype).movedim(1, -1), margins).contiguous()
        with torch.autocast(images.device.type, enabled=False):
            output = torch.conv2d(self._as_images(padded), weight.float(), None, self.window.stride)
        return output.to(self.dtype, memory_format=torch.channels_last), padded


class StemBackward(StemProblem[Callable[[Tensor, Tensor], Tensor]]):
    """From the output's gradient and the padded images to the weight's gradient."""

    direction = "backward"

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        (filters, channels, _, width), window = self.weight_shape, self.padded_window
        sizes = math.prod(window), filters, math.prod(self.output_shape) // filters
        gemm_tn, im2col = GemmTnLauncher(kernels, self.dtype, sizes, im2col=True), self._im2col()

        def run(grad: Tensor, padded: Tensor) -> Tensor:
            totals = gemm_tn.reduce(gemm_tn((padded.data_ptr(), *im2col), pack_images(grad)))
            totals = totals[: sizes[0] * filters].view(*window, filters)[:, :width, :channels]
            return totals.permute(3, 2, 0, 1).to(self.dtype, memory_format=torch.channels_last)

        return kernels.plan(run, gemm_tn.workspace_bytes)

    def reference(self, grad: Tensor, padded: Tensor) -> Tensor:
        operands = self._as_images(padded), self.weight_shape, grad.float()
        with torch.autocast(grad.device.type, enabled=False):
            return rounded_images(conv2d_weight(*operands, stride=self.window.stride), self.dtype)


class StemOp(Op):
    """Its operands have been checked: the images, which get no gradient, and the weight."""

    def __init__(self, problem: StemForward, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def prepare(self) -> None:
        prepare(self.problem, self.settings)

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return prepare(self.problem, self.settings).run(*operands)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return (results[1],)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, (padded,) = self.problem, saved
        check_operand("the padded images", padded, problem.padded_shape, problem.device)
        if padded.dtype != problem.dtype or padded.storage_offset() or not padded.is_contiguous():
            padded = padded.to(problem.dtype, copy=True, memory_format=torch.contiguous_format)
        return None, prepare(problem.backward, self.settings).run(in_chunks(grads[0]), padded)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return None, self.problem.backward.reference(*grads, *saved)
