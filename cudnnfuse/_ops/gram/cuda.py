"""The Gram route on the project's kernels."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ..._kernels.gemm.gemm import Ends, Product, ProductLauncher
from ..._kernels.gemm.gemm_tn import CrossLauncher
from ..._kernels.gemm.launch import Kernels
from ..._kernels.gemm.matrices import ELEMENTS, pack_dense, pack_images
from ..._kernels.structs import NO_NORM, NORM
from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid, Launch
from ..._runtime.cuda.structs import CStruct, addresses
from ..cuda import pack_norm
from ..operands import Norm
from .problem import Gradients, GramBackward, GramForward, Measure

Either = GramForward | GramBackward


def _pointers(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Q")


_STATISTICS = CStruct(
    "StatisticsOperands",
    **_pointers("workspace", "weight", "gram", "parts", "reserve", "estimates"),
    eps="f",
    part_count="I",
)
_FINALIZE = CStruct(
    "FinalizeStatisticsOperands",
    **_pointers("workspace", "weight", "estimates", "column_sums", "parts", "reserve"),
    norm=NORM.format,
    sum_count="I",
    part_count="I",
)
_FOLD = CStruct(
    "FoldOperands",
    **_pointers("workspace", "weight", "cross", "reserve", "weight_grad", "gain_grad", "bias_grad"),
)
_MIX = CStruct(
    "MixOperands",
    **_pointers("workspace", "weight", "reserve", "gain_grad", "bias_grad"),
    **_pointers("direct", "high", "low", "direct_scale", "mix_scale", "bias"),
)
_ALGEBRA = {
    "statistics": ("statistics.cuh", _STATISTICS),
    "finalize_statistics": ("finalize_statistics.cuh", _FINALIZE),
    "fold": ("gradients.cuh", _FOLD),
    "mix": ("gradients.cuh", _MIX),
}

_ALGEBRA_THREADS, _FILTERS_OF_BLOCK, _CHANNELS_OF_BLOCK = 512, 8, 4


def _algebra(kernels: Kernels, problem: Either, name: str, grid: Grid) -> Launch:
    header, operands = _ALGEBRA[name]
    variant = Variant(header, f"{name}<{ELEMENTS[problem.dtype]}>", operands.checks)
    size = problem.per_channel, problem.channels, problem.filters
    # These kernels are so short that their launch would otherwise take much of their time.
    return kernels.launcher(variant, operands, grid._replace(starts_early=True), size)


def forward(problem: GramForward, options: BuildOptions) -> Plan[Measure]:
    """The statistics from the Gram matrix, and a second pass for the filters that cancel in it.

    That pass writes and sums the filters' centred output, and multiplies it with the input. Its two
    kernels are always launched, and return at once where `statistics` has flagged no filter.
    """
    kernels, channels, filters = Kernels(problem, options), problem.channels, problem.filters
    dtype, blocks = problem.dtype, filters // _FILTERS_OF_BLOCK
    cross = CrossLauncher(kernels, dtype, problem.per_channel, channels, channels)
    shared_floats = _FILTERS_OF_BLOCK * (4 * _ALGEBRA_THREADS + channels + 1) + channels
    grid = Grid(blocks, _ALGEBRA_THREADS, 4 * shared_floats)
    estimate = _algebra(kernels, problem, "statistics", grid)
    centre = ProductLauncher(
        kernels,
        Product(problem.output_shape, dtype, (channels,), conditional=True, column_sums=True),
    )
    covary = CrossLauncher(kernels, dtype, problem.per_channel, filters, channels, conditional=True)
    grid = Grid(blocks, 32 * _FILTERS_OF_BLOCK)
    finalize = _algebra(kernels, problem, "finalize_statistics", grid)
    estimate_floats, sum_floats = 2 * filters + -(-blocks // 4), 2 * filters * centre.parts

    def run(input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        rows = pack_images(input)
        parts = cross.in_parts(rows, rows)
        gram, reserve = cross.added(parts), kernels.floats(problem.reserve_bytes // 4)
        estimates = kernels.floats(estimate_floats)
        estimate(*addresses(weight, gram, parts, reserve, estimates), norm.eps, cross.parts)

        # The unit's output has this size and is allocated next, so it reuses the memory.
        centred, sums = centre.new_result(dtype), kernels.floats(sum_floats)
        scale, flags = reserve.data_ptr(), estimates.data_ptr() + 8 * filters
        rights = pack_dense(weight.data_ptr(), filters, channels)
        norms = scale, scale + 4 * filters
        centre(rows, rights, norms, Ends(narrow=centred), flags, sums.data_ptr())
        parts = covary.in_parts(pack_images(centred), rows, flags)
        tensors = addresses(weight, estimates, sums, parts, reserve)
        finalize(*tensors, *pack_norm(norm), centre.parts, covary.parts)
        return reserve

    second_pass_bytes = 2 * problem.per_channel * filters + 4 * sum_floats + covary.workspace_bytes
    return kernels.plan(run, cross.workspace_bytes + 4 * estimate_floats + second_pass_bytes)


def backward(problem: GramBackward, options: BuildOptions) -> Plan[Gradients]:
    kernels, channels, filters = Kernels(problem, options), problem.channels, problem.filters
    cross = CrossLauncher(kernels, problem.dtype, problem.per_channel, filters, channels)
    fold = _algebra(kernels, problem, "fold", Grid(filters // 4, 4 * 32))
    shared_floats = _CHANNELS_OF_BLOCK * (4 * _ALGEBRA_THREADS + 2 * filters + 2) + filters
    grid = Grid(channels // _CHANNELS_OF_BLOCK, _ALGEBRA_THREADS, 4 * shared_floats)
    mix = _algebra(kernels, problem, "mix", grid)
    product = ProductLauncher(
        kernels, Product(problem.shape, problem.dtype, (filters, channels, channels))
    )
    sizes = 2 * channels * filters, *[2 * channels * channels] * 2, *[4 * channels] * 3
    *offsets, mixed_bytes = accumulate(sizes, initial=0)
    centres_offset = 4 * sum(problem.reserve_sizes[:-3])

    def run(grad: Tensor, input: Tensor, weight: Tensor, reserve: Tensor) -> Sequence[Tensor]:
        grads, rows = pack_images(grad), pack_images(input)
        sums = cross(grads, rows, reserve.data_ptr() + centres_offset)
        mixed = kernels.floats(mixed_bytes // 4)
        weight_grad = kernels.gpu.empty((filters, channels, 1, 1), weight.stride(), problem.dtype)
        vectors = kernels.floats(filters), kernels.floats(filters)
        fold(*addresses(weight, sums, reserve, weight_grad, *vectors))
        places = [mixed.data_ptr() + offset for offset in offsets]
        mix(*addresses(weight, reserve, *vectors), *places)

        direct, high, low, direct_scale, mix_scale, bias = places
        input_grad = product.new_result(problem.dtype)
        rights = pack_dense(direct, channels, filters)
        rights += pack_dense(high, channels, channels) + pack_dense(low, channels, channels)
        norms = direct_scale, bias, *NO_NORM[2:], mix_scale
        product(grads + 2 * rows, rights, norms, Ends(narrow=input_grad))
        return input_grad, weight_grad, *vectors

    return kernels.plan(run, cross.workspace_bytes + mixed_bytes)
