"""Loads a plan's walks and merges."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import gap_of, strides_of
from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import CStruct
from ..._runtime.plan import Plan, Run
from ..cuda import ELEMENTS
from ..epilogue import Activation
from .problem import MapProblem
from .tiling import RESIDENT, THREADS, Merge, Tiling

ROWS = "2Q"

_TILING = CStruct("Tiling", **dict.fromkeys(Tiling._fields, "I"))
_MERGE = CStruct("Merge", **dict.fromkeys(Merge._fields, "I"))
_CONSTANTS = f"static_assert(kThreads == {THREADS} && kResident == {RESIDENT});\n"
_SOURCES: dict[str, str] = {}
_MOST_SUMS, _MOST_COEFFICIENTS = 3, 7


def operands(name: str, **fields: str) -> CStruct:
    return CStruct(name, workspace="Q", **fields)


def pack_rows(*tensors: Tensor | None) -> list[int]:
    packed: list[int] = []
    for tensor in tensors:
        if tensor is None:
            packed += 0, 0
        else:
            pitch = tensor.shape[1] + (gap_of(tensor.shape, tensor.stride()) or 0)
            packed += tensor.data_ptr(), pitch * tensor.itemsize
    return packed


def in_cpp(activation: Activation) -> str:
    name, _SOURCES[name] = activation.in_cpp()
    return name


class Kernels:
    """Those of one plan, all from one header."""

    def __init__(self, problem: MapProblem[Any], header: str) -> None:
        self._problem, self._header = problem, header
        self._gpu, self._from_disk = driver.gpu(problem.device), True
        self.element = ELEMENTS[problem.dtype]

    def tiling(self, maps: int, pixels: int, channels: int, width: int = 0) -> Tiling:
        return Tiling.of(maps, pixels, channels, self._problem.lanes, self._gpu.limits.sms, width)

    def walk(self, name: str, tiling: Tiling, struct: CStruct, *arguments: str) -> driver.Launch:
        """The kernel's template arguments are its Walker, then the given ones."""
        lanes = self._problem.lanes
        kernel = f"{name}<{', '.join((f'Walker<{self.element}, {lanes}>', *arguments))}>"
        floats = max(_MOST_SUMS * lanes, _MOST_COEFFICIENTS)
        return self._load(kernel, _TILING, tiling, struct, floats)

    def merge(self, kernel: str, outputs: int, entries: int, struct: CStruct) -> driver.Launch:
        return self._load(kernel, _MERGE, Merge.of(outputs, entries), struct, _MOST_SUMS)

    def _load(
        self, name: str, kind: CStruct, cut: Tiling | Merge, struct: CStruct, floats_a_thread: int
    ) -> driver.Launch:
        functors = "".join(
            _SOURCES[each] for each in sorted(_SOURCES) if re.search(rf"{each}\b", name)
        )
        variant = Variant(self._header, name, _CONSTANTS + kind.checks + struct.checks + functors)
        kernel = self._gpu.kernel(variant, str(self._problem))
        self._from_disk &= kernel.from_disk
        grid = driver.Grid(cut.blocks, THREADS, 4 * floats_a_thread * THREADS)
        return self._gpu.launcher(kernel, grid, [kind.packer.pack(*cut)], struct.packer)

    def maps(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
        """Allocates channels-last data."""
        strides = strides_of(self._problem, shape)
        return partial(self._gpu.empty, tuple(shape), strides, dtype or self._problem.dtype)

    def table(self, *shape: int, dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        """Allocates a contiguous tensor."""
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, size * strides[0])
        return partial(self._gpu.empty, shape, tuple(strides), dtype)

    def plan(self, run: Run, workspace_bytes: int = 0) -> Plan[Run]:
        return Plan(self._gpu.selected(run), workspace_bytes, self._from_disk)


def partial_bytes(tiling: Tiling, sums: int) -> int:
    return 4 * tiling.parts * sums * tiling.maps * tiling.channels
