"""The Gram route on the project's kernels."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid, Launch
from ..._runtime.cuda.structs import CStruct, addresses
from ..cuda import NO_NORM, NORM, pack_norm
from ..matrix.cross import CrossLauncher
from ..matrix.images import ELEMENTS, MATRIX, pack_dense, pack_images
from ..matrix.launching import Kernels
from ..matrix.product import Ends, Product, ProductLauncher
from ..operands import Norm
from .problem import Gradients, GramBackward, GramForward, Measure

Either = GramForward | GramBackward


def _pointers(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Q")


_STATISTICS = CStruct(
    "StatisticsOperands",
    workspace="Q",
    input=MATRIX.format,
    **_pointers("weight", "gram", "reserve"),
    norm=NORM.format,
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
    "fold": ("gradients.cuh", _FOLD),
    "mix": ("gradients.cuh", _MIX),
}

_ALGEBRA_THREADS, _FILTERS_OF_BLOCK, _CHANNELS_OF_BLOCK = 512, 8, 4


def _algebra(kernels: Kernels, problem: Either, name: str, grid: Grid) -> Launch:
    header, operands = _ALGEBRA[name]
    variant = Variant(header, f"{name}<{ELEMENTS[problem.dtype]}>", operands.checks)
    size = problem.per_channel, problem.channels, problem.filters
    return kernels.launcher(variant, operands, grid, size)


def forward(problem: GramForward, options: BuildOptions) -> Plan[Measure]:
    kernels, channels = Kernels(problem, options), problem.channels
    cross = CrossLauncher(kernels, problem.dtype, problem.per_channel, channels, channels)
    shared_floats = _FILTERS_OF_BLOCK * (4 * _ALGEBRA_THREADS + channels + 3) + channels
    grid = Grid(problem.filters // _FILTERS_OF_BLOCK, _ALGEBRA_THREADS, 4 * shared_floats)
    measure = _algebra(kernels, problem, "statistics", grid)

    def run(input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        rows = pack_images(input)
        gram, reserve = cross(rows, rows), kernels.floats(problem.reserve_bytes // 4)
        measure(*rows, *addresses(weight, gram, reserve), *pack_norm(norm))
        return reserve

    return kernels.plan(run, cross.workspace_bytes)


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

    def run(grad: Tensor, input: Tensor, weight: Tensor, reserve: Tensor) -> Sequence[Tensor]:
        grads, rows = pack_images(grad), pack_images(input)
        sums, mixed = cross(grads, rows), kernels.floats(mixed_bytes // 4)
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
