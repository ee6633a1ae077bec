"""The Gram route on the project's kernels."""

from collections.abc import Sequence
from itertools import accumulate
from struct import pack

import torch
from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid, Launch
from ..._runtime.cuda.structs import CStruct, addresses
from .. import matrix
from ..cuda import NORM, pack_norm
from ..matrix import MATRIX, pack_dense, pack_images
from ..operands import Norm
from ..unit.product import Ends, Product, ProductLauncher
from .problem import Gradients, GramBackward, GramForward, Measure

Either = GramForward | GramBackward


def _pointers(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Q")


_CROSS = CStruct("CrossOperands", workspace="Q", left=MATRIX.format, right=MATRIX.format, parts="Q")
_PARTS = CStruct("PartsOperands", **_pointers("workspace", "parts", "totals"))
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

_ALGEBRA_THREADS, _FILTERS_OF_BLOCK, _CHANNELS_OF_BLOCK = 512, 8, 4
_MIN_STAGES, _MAX_STAGES = 3, 8
_MIN_STEPS = 4  # in a part; fewer would write more sums than they read rows


class _Kernels:
    """Loads a plan's kernels, and knows whether they all came from the disk."""

    def __init__(self, problem: Either) -> None:
        self.problem, self.gpu, self.from_disk = problem, driver.gpu(problem.device), True
        self.element = matrix.ELEMENTS[problem.dtype]

    def launcher(self, header: str, name: str, operands: CStruct, grid: Grid, *size: int) -> Launch:
        matrix.check_shared_memory(self.gpu, grid.shared_bytes)
        kernel = self.gpu.kernel(Variant(header, name, operands.checks), str(self.problem))
        self.from_disk &= kernel.from_disk
        size = size or (self.problem.per_channel, self.problem.channels, self.problem.filters)
        return self.gpu.launcher(kernel, grid, [pack(f"{len(size)}I", *size)], operands.packer)

    def floats(self, count: int) -> Tensor:
        return self.gpu.empty((count,), (1,), torch.float32)


class _Cross:
    """`left' * right` and the sums of `left`'s columns, where `right` is the problem's input."""

    def __init__(self, kernels: _Kernels, height: int, options: BuildOptions) -> None:
        width, limits = kernels.problem.channels, kernels.gpu.limits
        squares = matrix.squares_for(width)
        tiles = -(-height // matrix.TILE_ROWS) * -(-width // (squares * matrix.SIDE))
        all_steps = -(-kernels.problem.per_channel // matrix.SIDE)
        most_parts = max((limits.sms - options.spare_sms) // tiles, 1)
        steps = max(-(-all_steps // most_parts), _MIN_STEPS)
        parts, stage_bytes = -(-all_steps // steps), matrix.stage_bytes(squares)
        stages = min(max(limits.shared_bytes // stage_bytes, _MIN_STAGES), _MAX_STAGES)
        matrix.check_shared_memory(kernels.gpu, _MIN_STAGES * matrix.stage_bytes(2))

        name = f"cross<{kernels.element}, {squares}, {stages}>"
        grid = Grid(parts * tiles, matrix.THREADS, stages * stage_bytes)
        self._multiply = kernels.launcher("cross.cuh", name, _CROSS, grid, steps)
        self._kernels, self._parts, self._floats = kernels, parts, height * (width + 1)
        quads = self._floats // 4
        grid = Grid(-(-8 * quads // matrix.THREADS), matrix.THREADS)
        self._add = kernels.launcher("cross.cuh", "add_parts", _PARTS, grid, parts, quads)
        self.workspace_bytes = 4 * (parts + 1) * self._floats

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        parts, totals = map(self._kernels.floats, (self._parts * self._floats, self._floats))
        self._multiply(*pack_images(left), *pack_images(right), parts.data_ptr())
        self._add(parts.data_ptr(), totals.data_ptr())
        return totals


def forward(problem: GramForward, options: BuildOptions) -> Plan[Measure]:
    kernels, channels = _Kernels(problem), problem.channels
    cross = _Cross(kernels, channels, options)
    shared_floats = _FILTERS_OF_BLOCK * (4 * _ALGEBRA_THREADS + channels + 3) + channels
    grid = Grid(problem.filters // _FILTERS_OF_BLOCK, _ALGEBRA_THREADS, 4 * shared_floats)
    measure = kernels.launcher(
        "statistics.cuh", f"statistics<{kernels.element}>", _STATISTICS, grid
    )

    def run(input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        gram, reserve = cross(input, input), kernels.floats(problem.reserve_bytes // 4)
        measure(*pack_images(input), *addresses(weight, gram, reserve), *pack_norm(norm))
        return reserve

    return Plan(kernels.gpu.selected(run), cross.workspace_bytes, kernels.from_disk)


def backward(problem: GramBackward, options: BuildOptions) -> Plan[Gradients]:
    kernels, channels, filters = _Kernels(problem), problem.channels, problem.filters
    gpu, cross = kernels.gpu, _Cross(kernels, filters, options)
    grid = Grid(filters // 4, 4 * 32)
    fold = kernels.launcher("gradients.cuh", f"fold<{kernels.element}>", _FOLD, grid)
    shared_floats = _CHANNELS_OF_BLOCK * (4 * _ALGEBRA_THREADS + 2 * filters + 2) + filters
    grid = Grid(channels // _CHANNELS_OF_BLOCK, _ALGEBRA_THREADS, 4 * shared_floats)
    mix = kernels.launcher("gradients.cuh", f"mix<{kernels.element}>", _MIX, grid)
    product = ProductLauncher(gpu, Product(problem.shape, problem.dtype, 3), str(problem))
    sizes = 2 * channels * filters, *[2 * channels * channels] * 2, *[4 * channels] * 3
    *offsets, mixed_bytes = accumulate(sizes, initial=0)

    def run(grad: Tensor, input: Tensor, weight: Tensor, reserve: Tensor) -> Sequence[Tensor]:
        sums, mixed = cross(grad, input), kernels.floats(mixed_bytes // 4)
        weight_grad = gpu.empty(weight.shape, weight.stride(), problem.dtype)
        vectors = kernels.floats(filters), kernels.floats(filters)
        fold(*addresses(weight, sums, reserve, weight_grad, *vectors))
        places = [mixed.data_ptr() + offset for offset in offsets]
        mix(*addresses(weight, reserve, *vectors), *places)

        direct, high, low, direct_scale, mix_scale, bias = places
        input_grad = product.new_result(problem.dtype)
        rights = pack_dense(direct, channels, filters)
        rights += pack_dense(high, channels, channels) + pack_dense(low, channels, channels)
        norms = direct_scale, bias, *[0] * 8, mix_scale
        product(pack_images(grad) + 2 * pack_images(input), rights, norms, Ends(narrow=input_grad))
        return input_grad, weight_grad, *vectors

    from_disk = kernels.from_disk and product.from_disk
    return Plan(gpu.selected(run), cross.workspace_bytes + mixed_bytes, from_disk)
