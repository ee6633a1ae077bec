"""A training batch norm of a 1x1 convolution, computed from the input's Gram matrix.

The convolution is `Z = A W^T`, where `A` has a row for each of `M` pixels. The statistics of `Z`
follow from the column means `mu` and the covariance `C` of the smaller `A`. So one GEMM with an
epilogue writes the result, and `Z` is never stored:

    mean = W mu      var = diag(W C W^T)      s = gamma * invstd
    out  = activation(s * A W^T + beta - s * mean + residual)

In backward, `G` is the gradient of the activation's input, `g` holds its column means, and
`P = G^T (A - mu)`:

    d_beta = M g      d_gamma = invstd * rowsum(W * P)      alpha = -s * invstd * d_gamma / M
    dW = s * P + M alpha * W C
    dA = (G - g)(s * W) + (A - mu) W^T diag(alpha) W

A projection shortcut adds its GEMM to the same accumulator. Where the terms of a filter's variance
cancel, a second pass writes its centred output `Z - mean`, sums the squares for the variance, and
multiplies it with `A` for `W C`. docs/numerics.md says how accurate the results are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir import fma
from .._kernels.gemm.epilogue import ACCUMULATOR, SCALE, SHIFT, GemmEpilogue, Operand
from .._kernels.gemm.gemm import Gemm, GemmLauncher
from .._kernels.gemm.gemm_tn import GemmTnLauncher
from .._kernels.gemm.launch import Kernels
from .._kernels.gemm.matrices import ELEMENTS, as_images, as_matrix, pack_dense, pack_images
from .._kernels.structs import NO_NORM, NORM
from .._planning.encoding import Fields
from .._planning.problem import Choice
from .._runtime import Plan
from .._runtime.cuda.compiler import Variant
from .._runtime.cuda.driver import Grid, Launch
from .._runtime.cuda.structs import CStruct, addresses
from .._runtime.plan import Run
from .common import running
from .common.cuda import pack_norm
from .common.formulas import scale_of
from .common.operands import Norm
from .conv.problem import KernelOnlyProblem


def _pointers(*names: str) -> dict[str, str]:
    return dict.fromkeys(("workspace", "weight", *names), "P")


_STATISTICS = CStruct(
    "StatisticsOperands",
    **_pointers("gram", "splits", "reserve", "estimates"),
    eps="f",
    split_count="I",
)
_FINALIZE = CStruct(
    "FinalizeStatisticsOperands",
    **_pointers("estimates", "column_sums", "splits", "reserve"),
    norm=NORM.format,
    row_groups="I",
    split_count="I",
)
_PARAMETERS = CStruct(
    "ParameterGradientOperands",
    **_pointers("grad_times_input", "reserve", "weight_grad", "gamma_grad", "beta_grad"),
)
_GEMM_OPERANDS = "direct", "high", "low", "direct_scale", "correction_scale", "bias"
_INPUT = CStruct(
    "InputGradientOperands", **_pointers("reserve", "gamma_grad", "beta_grad", *_GEMM_OPERANDS)
)
_ALGEBRA = {
    "statistics": ("statistics.cuh", _STATISTICS),
    "finalize_statistics": ("finalize_statistics.cuh", _FINALIZE),
    "parameter_gradients": ("gradients.cuh", _PARAMETERS),
    "input_gradient_weights": ("gradients.cuh", _INPUT),
}

_THREADS, _FILTERS_OF_BLOCK, _CHANNELS_OF_BLOCK = 512, 8, 4

_AFFINE = fma(ACCUMULATOR, SCALE, SHIFT)


class Reserve(NamedTuple):
    """The parts of the fp32 reserve space, or their sizes. algebra.cuh explains them."""

    scale: Any
    shift: Any
    invstd: Any
    grad_scale: Any
    means: Any
    centres: Any
    centred_means: Any
    covariances: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class GramProblem(KernelOnlyProblem[Run]):
    op, pattern = "gram", "gram"
    cudnn_refusal = "it has no graph for a matrix's product with itself and its column sums"

    filters: int

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape[0], self.filters, *self.shape[2:]

    @property
    def reserve_sizes(self) -> Reserve:
        filters, channels = self.filters, self.channels
        return Reserve._make([filters] * 4 + [channels] * 3 + [filters * channels])

    @property
    def reserve_bytes(self) -> int:
        return 4 * sum(self.reserve_sizes)

    def unpack(self, reserve: Tensor) -> Reserve:
        return Reserve(*reserve.split(list(self.reserve_sizes)))

    def rule(self) -> Choice:
        return Choice("cuda", "cuDNN has no graph for the Gram route")

    def own_fields(self) -> Fields:
        return {"filters": self.filters}

    def _algebra(self, kernels: Kernels, name: str, grid: Grid) -> Launch:
        header, operands = _ALGEBRA[name]
        variant = Variant(header, f"{name}<{ELEMENTS[self.dtype]}>", operands.checks)
        size = self.per_channel, self.channels, self.filters
        # These kernels are so short that their launch would otherwise take much of their time.
        return kernels.launcher(variant, operands, grid._replace(starts_early=True), size)


class GramForward(GramProblem[Callable[[Tensor, Tensor, Norm], Tensor]]):
    """From the input, the weight and the norm to the reserve. It updates the running statistics."""

    @cached_property
    def backward(self) -> "GramBackward":
        return GramBackward(**self.values())

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        """The statistics from the Gram matrix, and a second pass for the filters that cancel in it.

        That pass writes and sums the filters' centred output, and multiplies it with the input. Its
        two kernels are always launched, and return at once unless `statistics` flags a filter.
        """
        dtype, rows, channels, filters = self.dtype, self.per_channel, self.channels, self.filters
        blocks = filters // _FILTERS_OF_BLOCK
        gram = GemmTnLauncher(kernels, dtype, (channels, channels, rows))
        shared_floats = _FILTERS_OF_BLOCK * (4 * _THREADS + channels + 1) + channels
        estimate = self._algebra(kernels, "statistics", Grid(blocks, _THREADS, 4 * shared_floats))
        epilogue = GemmEpilogue({Operand("centred", dtype): _AFFINE}, (_AFFINE, _AFFINE * _AFFINE))
        gemm = Gemm("centred", self.output_shape, dtype, (channels,), epilogue, conditional=True)
        centre = GemmLauncher(kernels, gemm)
        covary = GemmTnLauncher(kernels, dtype, (filters, channels, rows), conditional=True)
        grid = Grid(blocks, 32 * _FILTERS_OF_BLOCK)
        finalize = self._algebra(kernels, "finalize_statistics", grid)
        estimate_floats, reserve_floats = 2 * filters + -(-blocks // 4), self.reserve_bytes // 4

        def run(input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
            a, b = pack_images(input), pack_dense(weight.data_ptr(), filters, channels)
            splits = gram(a, a)
            totals, reserve = gram.reduce(splits), kernels.floats(reserve_floats)
            estimates = kernels.floats(estimate_floats)
            estimate(*addresses(weight, totals, splits, reserve, estimates), norm.eps, gram.splits)

            # The op's output has the size of "centred" and is allocated next, so it reuses that.
            scale, flags = reserve.data_ptr(), estimates.data_ptr() + 8 * filters
            second = centre(a, b, (scale, scale + 4 * filters), {}, flags=flags)
            splits = covary(pack_images(second["centred"]), a, flags)
            tensors = addresses(weight, estimates, second["column_sums"], splits, reserve)
            finalize(*tensors, *pack_norm(norm), centre.row_groups, covary.splits)
            return reserve

        second_pass_bytes = 2 * rows * filters + 4 * centre.sum_floats + covary.workspace_bytes
        return kernels.plan(run, gram.workspace_bytes + 4 * estimate_floats + second_pass_bytes)

    def reference(self, input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        rows, output = as_matrix(input), centred_output(input, weight)
        means, var = rows.mean(0), output.square().mean(0)
        mean, invstd = (weight.flatten(1) * means).sum(1), (var + norm.eps).rsqrt()
        scale = scale_of(norm, invstd)
        shift = (0 if norm.bias is None else norm.bias) - mean * scale
        running.update(norm, mean, var, len(rows))
        covariances = (_matmul(output.T, rows - means) / len(rows)).flatten()
        centres = torch.zeros_like(means)
        return torch.cat(Reserve(scale, shift, invstd, scale, means, centres, means, covariances))


class GramBackward(GramProblem[Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]]):
    """From the gradient of the norm's output, the input, the weight and the reserve, to the
    gradients of the input, the weight, gamma and beta."""

    direction = "backward"

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        dtype, channels, filters = self.dtype, self.channels, self.filters
        gemm_tn = GemmTnLauncher(kernels, dtype, (filters, channels, self.per_channel))
        of_parameters = self._algebra(kernels, "parameter_gradients", Grid(filters // 4, 4 * 32))
        shared_floats = _CHANNELS_OF_BLOCK * (4 * _THREADS + 2 * filters + 2) + filters
        grid = Grid(channels // _CHANNELS_OF_BLOCK, _THREADS, 4 * shared_floats)
        write_operands = self._algebra(kernels, "input_gradient_weights", grid)
        epilogue = GemmEpilogue({Operand("grad", dtype): _AFFINE})
        k_sizes = filters, channels, channels
        of_input = GemmLauncher(kernels, Gemm("input_grad", self.shape, dtype, k_sizes, epilogue))
        sizes = *(2 * channels * k for k in k_sizes), *[4 * channels] * 3  # of _GEMM_OPERANDS
        *offsets, operand_bytes = accumulate(sizes, initial=0)
        centres = 4 * Reserve(*accumulate(self.reserve_sizes[:-1], initial=0)).centres

        def run(grad: Tensor, input: Tensor, weight: Tensor, reserve: Tensor) -> Sequence[Tensor]:
            grads, rows = pack_images(grad), pack_images(input)
            sums = gemm_tn.reduce(gemm_tn(grads, rows, centres=reserve.data_ptr() + centres))
            workspace = kernels.floats(operand_bytes // 4)
            weight_grad = kernels.gpu.empty((filters, channels, 1, 1), weight.stride(), dtype)
            vectors = kernels.floats(filters), kernels.floats(filters)
            of_parameters(*addresses(weight, sums, reserve, weight_grad, *vectors))
            operands = [workspace.data_ptr() + offset for offset in offsets]
            write_operands(*addresses(weight, reserve, *vectors), *operands)

            direct, high, low, direct_scale, correction_scale, bias = operands
            b = pack_dense(direct, channels, filters)
            b += pack_dense(high, channels, channels) + pack_dense(low, channels, channels)
            norms = direct_scale, bias, *NO_NORM[2:], correction_scale
            return of_input(grads + 2 * rows, b, norms, {})["grad"], weight_grad, *vectors

        return kernels.plan(run, gemm_tn.workspace_bytes + operand_bytes)

    def reference(self, grad: Tensor, input: Tensor, weight: Tensor, reserve: Tensor) -> Any:
        parts = self.unpack(reserve)
        return gradients(grad, input, weight, parts.grad_scale, parts.invstd)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def _centred(input: Tensor) -> Tensor:
    """The second subtraction removes what rounding has left of a large mean."""
    rows = as_matrix(input)
    rows = rows - rows.mean(0)
    return rows - rows.mean(0)


def centred_output(input: Tensor, weight: Tensor) -> Tensor:
    """The convolution's output less its mean, as an fp32 matrix."""
    return _matmul(_centred(input), weight.float().flatten(1).T)


def gradients(
    grad: Tensor, input: Tensor, weight: Tensor, scale: Tensor, invstd: Tensor
) -> Sequence[Tensor]:
    """`GramBackward` in differentiable torch operations."""
    rows, normalized = as_matrix(grad), centred_output(input, weight) * invstd
    gamma_grad, beta_grad = (rows * normalized).sum(0), rows.sum(0)
    output_grad = scale * (rows - (beta_grad + normalized * gamma_grad) / rows.shape[0])
    input_grad = as_images(_matmul(output_grad, weight.float().flatten(1)), input)
    # The output's gradient sums to zero, so the input's mean would only magnify its rounding.
    weight_grad = _matmul(output_grad.T, _centred(input)).view(weight.shape)
    return input_grad.to(input.dtype), weight_grad.to(weight.dtype), gamma_grad, beta_grad
