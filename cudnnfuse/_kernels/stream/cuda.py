"""A streaming plan on the generated kernels. How its arguments are packed is worked out once."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import DisplacedAddress
from ..layout import gap_of, strides_of
from ..structs import divider
from .codegen import FieldType, source_of
from .declaration import Operand, Pass, in_three_axes, operand_of
from .tiling import MERGE, THREADS, TILING, Merge, Tiling

if TYPE_CHECKING:
    from .problem import Arguments, StreamProblem

_SECTOR_BYTES = 32

# An interpolation waits for the caches more than for DRAM, and uses few registers. So it gets this
# many times the usual blocks, and a multiprocessor holds as many of them as fit.
_GATHER_BLOCKS = 4

Pack = Callable[[Any], Sequence[float]]


def build(problem: "StreamProblem", options: BuildOptions) -> Plan[Any]:
    launchers = [_Launcher(problem, each) for each in problem.passes]

    def run(arguments: "Arguments") -> "Arguments":
        for launcher in launchers:
            launcher.run(arguments)
        return arguments

    workspace = max((4 * each.partial_sums for each in launchers), default=0)
    from_disk = all(each.from_disk for each in launchers)
    return Plan(driver.gpu(problem.device).selected(run), workspace, from_disk)


def _sides_of(declared: Pass) -> tuple[float, ...]:
    """The members of the struct `Sides`."""
    (depth, height, width), geometry = in_three_axes(declared.shape[2:], 1), declared.geometry
    source_depth, *source_sides = in_three_axes(geometry.source, 1)
    return (
        *(declared.shape[1], height, width, *divider(width), *source_sides),
        *(depth, *divider(height), source_depth),
        *(*in_three_axes(geometry.scales, 0.0), *in_three_axes(geometry.shifts, 0), geometry.fill),
    )


class _Launcher:
    """The kernels of one pass."""

    def __init__(self, problem: "StreamProblem", declared: Pass) -> None:
        self._problem, self._pass, self._gpu = problem, declared, driver.gpu(problem.device)
        lanes = problem.alignment // problem.dtype.itemsize
        self._source = source = source_of(
            f"{problem.op}_{problem.direction}", declared, problem.dtype_of, lanes
        )
        (batch, channels), self._sides = declared.shape[:2], _sides_of(declared)
        self._allocators = [(repr(each), self._allocator(each)) for each in declared.outputs]
        self._packers = [(name, self._packer(*field)) for name, field in source.fields.items()]
        self._launches: list[driver.Launch] = []
        self.from_disk, tiling = True, self._tiling()
        entries = tiling.samples * tiling.parts
        self.partial_sums = len(source.sums) * entries * channels
        if source.has_loop:
            floats = max(len(source.sums) * source.lanes, len(source.coefficients))
            self._add(source.loop, TILING.packer.pack(*tiling), tiling.blocks, floats)
        for axes, stores in source.merges.items():
            merge = Merge.of(channels, entries if source.sums else batch)
            if axes == "nc":
                merge = Merge.of(batch * channels, tiling.parts)
            floats = len(source.sums) + len(stores)
            self._add(source.merge_kernels[axes], MERGE.packer.pack(*merge), merge.blocks, floats)

    def run(self, arguments: "Arguments") -> None:
        if not self._pass.is_wanted(arguments):
            return
        for name, allocate in self._allocators:
            if name not in arguments:
                arguments[name] = allocate()
        values: list[float] = []
        for name, pack in self._packers:
            values += pack(arguments.get(name))
        partials = None
        if self.partial_sums:
            partials = self._gpu.empty((self.partial_sums,), (1,), torch.float32)
        for launch in self._launches:
            launch(*values, 0 if partials is None else partials.data_ptr(), *self._sides)

    def _tiling(self) -> Tiling:
        (batch, channels, *sides), source = self._pass.shape, self._source
        samples, width = batch if source.is_per_sample else 1, 0
        if self._pass.channels_first and self._pass.geometry.source:
            width = 1  # A gather reads far more than it writes, so a warp keeps to its planes.
        elif self._pass.channels_first:
            # A warp then reads whole sectors of the planes, and writes whole sectors of the rows.
            width = min(_SECTOR_BYTES // self._problem.dtype.itemsize, channels) // source.lanes
        rows = batch // samples * math.prod(sides) // math.prod(self._pass.window)
        sms = self._gpu.limits.sms * (_GATHER_BLOCKS if self._pass.geometry.scales else 1)
        return Tiling.of(samples, rows, channels, source.lanes, sms, width)

    def _add(self, variant: Variant, grid: bytes, blocks: int, floats_a_thread: int) -> None:
        kernel = self._gpu.kernel(variant, self._problem)
        self.from_disk &= kernel.from_disk
        geometry = driver.Grid(blocks, THREADS, 4 * floats_a_thread * THREADS)
        self._launches.append(
            self._gpu.launcher(kernel, geometry, [grid], self._source.struct.packer)
        )

    def _allocator(self, output: Any) -> Callable[[], Tensor]:
        operand, shape = (
            operand_of(output),
            self._pass.stack_of(output) + self._pass.shape_of(output),
        )
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if operand.axes == "nchw":
            strides = strides_of(self._problem, shape)
        return partial(self._gpu.empty, shape, strides, self._problem.dtype_of(operand.precision))

    def _packer(self, kind: FieldType, operand: Operand) -> Pack:
        if kind == "float":
            known = self._pass.numbers.get(operand.name)
            return lambda number: (number if known is None else known,)
        itemsize = self._problem.dtype_of(operand.precision).itemsize
        channels = self._pass.slices.get(operand.name)
        # A slice's address is that of the pass's channel 0, which may lie outside the tensor.
        shift = 0 if channels is None else channels.start * itemsize
        extent: tuple[int, ...] = (
            () if channels is None else (channels.start % 2**32, len(channels))
        )
        if groups := self._pass.padded.get(operand.name):
            extent = *divider(groups.width), groups.width, groups.padded_width - groups.width
        absent, is_image = (0,) * (2 + len(extent)), operand.axes == "nchw"

        def pack_vector(tensor: Tensor | None) -> Sequence[int]:
            return absent if tensor is None else (tensor.data_ptr(), 0)

        def pack(tensor: Tensor | None) -> Sequence[int]:
            if tensor is None:
                return absent
            if is_image:
                shape = tensor.shape
                pitch = shape[1] + (gap_of(shape, tensor.stride()) or 0)
            else:
                pitch = tensor.stride(0) if operand.rows else 0
            address = DisplacedAddress(tensor.data_ptr(), shift) if shift else tensor.data_ptr()
            return address, pitch * itemsize, *extent

        return pack if is_image or operand.rows or extent else pack_vector
