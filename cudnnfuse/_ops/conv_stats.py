"""A 1x1 convolution that takes the moments of its output as it stores, for the norm after it.

That norm then only applies them. Backward is a bare convolution's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._kernels.gemm.epilogue import ACCUMULATOR, GemmEpilogue, Operand
from .._kernels.gemm.gemm import Gemm, GemmLauncher
from .._kernels.gemm.launch import Kernels
from .._kernels.gemm.matrices import (
    aligned_dense,
    in_chunks,
    pack_dense,
    pack_images,
    rounded_images,
)
from .._planning import Settings, prepare
from .._runtime import Plan
from .common import formulas
from .common.op import Tensors
from .conv.passes import ConvolutionOp
from .conv.problem import PointwiseProblem
from .conv_norm.problem import POINTWISE


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvStatsForward(PointwiseProblem[Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]):
    """From the input and the weight, the output and its moments as `Norm` takes them."""

    op, pattern = "conv_stats", "conv+stats"
    cudnn_refusal = "its fused sums would lose the variance of offset data"

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        epilogue = GemmEpilogue({Operand("output", self.dtype): ACCUMULATOR}, takes_moments=True)
        gemm = Gemm(self.op, self.output_shape, self.dtype, (self.channels,), epilogue)
        convolve = GemmLauncher(kernels, gemm)

        def run(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            a, b = pack_images(input), pack_dense(weight.data_ptr(), self.filters, self.channels)
            found = convolve(a, b, (), {})
            return found["output"], found["moments"]

        return kernels.plan(run, 4 * convolve.sum_floats)

    def reference(self, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(input.device.type, enabled=False):
            output = rounded_images(torch.conv2d(input.float(), weight.float()), self.dtype)
        return output, formulas.moments(output)[None]


class ConvStatsOp(ConvolutionOp):
    """It has no bias and no slice. Its second output, the moments, gets no gradient, as the next
    norm's backward accounts for its statistics by itself."""

    takes_absent_gradients = True

    def __init__(self, problem: ConvStatsForward, operands: Tensors, settings: Settings) -> None:
        super().__init__(POINTWISE._replace(filters=problem.filters), operands, False, settings)
        self.problem, self.settings = problem, settings

    def prepare(self) -> None:
        prepare(self.problem, self.settings)

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        input, weight, *_ = operands
        return prepare(self.problem, self.settings).run(in_chunks(input), aligned_dense(weight))
