"""The launches of kernels/cross.cuh."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid
from ..._runtime.cuda.structs import CStruct
from .launch import (
    MIN_STAGES,
    SIDE,
    THREADS,
    TILE_ROWS,
    Kernels,
    resident_blocks,
    room_of_block,
    stage_bytes,
)
from .matrices import ELEMENTS, MATRIX

_CROSS = CStruct(
    "CrossOperands",
    workspace="Q",
    left=MATRIX.format,
    right=MATRIX.format,
    parts="Q",
    flags="Q",
    centres="Q",
)
_PARTS = CStruct("PartsOperands", workspace="Q", parts="Q", totals="Q")

_MAX_STAGES = 8
_MIN_STEPS = 4  # in a part; fewer would write more sums than they read rows


class CrossLauncher:
    """`left' * right` in fp32, of that height and width. After it, `left`'s column sums."""

    def __init__(
        self,
        kernels: Kernels,
        dtype: torch.dtype,
        rows: int,
        height: int,
        width: int,
        windows: bool = False,
        conditional: bool = False,
    ) -> None:
        squares = 1 if width <= SIDE else 2
        tiles, all_steps = -(-height // TILE_ROWS) * -(-width // (squares * SIDE)), -(-rows // SIDE)
        most_parts = max(resident_blocks(squares) * kernels.sms // tiles, 1)
        steps = max(-(-all_steps // most_parts), _MIN_STEPS)
        parts = -(-all_steps // steps)
        fitting = room_of_block(kernels.gpu.limits.shared_bytes, squares) // stage_bytes(squares)
        stages = min(max(fitting, MIN_STAGES), _MAX_STAGES)

        name = f"cross<{ELEMENTS[dtype]}, {squares}, {stages}, {windows:d}>"
        grid = Grid(parts * tiles, THREADS, stages * stage_bytes(squares), starts_early=conditional)
        self._multiply = kernels.launcher(
            Variant("cross.cuh", name, _CROSS.checks), _CROSS, grid, [steps]
        )
        self._kernels, self.parts, self._floats = kernels, parts, height * (width + 1)
        quads = self._floats // 4
        variant, grid = (
            Variant("cross.cuh", "add_parts", _PARTS.checks),
            Grid(-(-8 * quads // THREADS), THREADS, starts_early=True),
        )
        self._add = kernels.launcher(variant, _PARTS, grid, [parts, quads])
        self.workspace_bytes = 4 * (parts + 1) * self._floats

    def in_parts(
        self, left: Sequence[int], right: Sequence[int], flags: int = 0, centres: int = 0
    ) -> Tensor:
        """The result for each part of the rows. `flags` and `centres` are addresses, or 0."""
        parts = self._kernels.floats(self.parts * self._floats)
        self._multiply(*left, *right, parts.data_ptr(), flags, centres)
        return parts

    def added(self, parts: Tensor) -> Tensor:
        totals = self._kernels.floats(self._floats)
        self._add(parts.data_ptr(), totals.data_ptr())
        return totals

    def __call__(self, left: Sequence[int], right: Sequence[int], centres: int = 0) -> Tensor:
        return self.added(self.in_parts(left, right, centres=centres))
