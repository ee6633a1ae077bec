"""The launches of gemm_tn.cuh."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid
from ..._runtime.cuda.structs import TENSOR_MAP, CStruct
from .launch import (
    BARRIER_BYTES,
    MAX_STAGES,
    MIN_STAGES,
    PANEL_BYTES,
    SIDE,
    THREADS,
    TILE_ROWS,
    Kernels,
    TileWidth,
)
from .matrices import ELEMENTS, MATRIX, pack_maps
from .operand_load import LOAD, NO_LOAD, OperandLoad, load_in_cpp

_OPERANDS = CStruct(
    "GemmTnOperands",
    workspace="P",
    **dict.fromkeys(("a", "b"), MATRIX.format),
    **dict.fromkeys(("splits", "flags", "centres"), "P"),
    load=LOAD.format,
    is_gram="I",
    has_maps="I",
    maps=TENSOR_MAP * 2,
)
_REDUCE = CStruct("ReduceSplitsOperands", workspace="P", splits="P", totals="P")

_MIN_STEPS = 4  # in a split; with fewer, it would write more bytes than it reads


class GemmTnLauncher:
    """The split-K GEMM `A' * B` in fp32, then A's column sums. `sizes` is (M, N, K).

    Any `load` is applied to A, whose sums are then left out.
    """

    def __init__(
        self,
        kernels: Kernels,
        dtype: torch.dtype,
        sizes: tuple[int, int, int],
        im2col: bool = False,
        conditional: bool = False,
        load: OperandLoad | None = None,
    ) -> None:
        m, n, k = sizes
        width = TileWidth.covering(n)
        tiles, all_steps = -(-m // TILE_ROWS) * -(-n // width.columns), -(-k // SIDE)
        max_splits = max(width.blocks_per_sm * kernels.sms // tiles, 1)
        steps = max(-(-all_steps // max_splits), _MIN_STEPS)
        self.splits, stage_bytes = -(-all_steps // steps), (2 + width.panels) * PANEL_BYTES
        fitting = (
            width.shared_limit(kernels.gpu.limits.shared_bytes) - BARRIER_BYTES
        ) // stage_bytes
        stages = min(max(fitting, MIN_STAGES), MAX_STAGES)

        load_name, load_source = load_in_cpp(load)
        name = f"gemm_tn<{ELEMENTS[dtype]}, {width.panels}, {stages}, {im2col:d}, {load_name}>"
        variant = Variant("gemm_tn.cuh", name, load_source + MATRIX.checks + _OPERANDS.checks)
        shared_bytes = stages * stage_bytes + BARRIER_BYTES
        grid = Grid(self.splits * tiles, THREADS, shared_bytes, starts_early=conditional)
        self._multiply = kernels.launcher(variant, _OPERANDS, grid, [steps])
        self._kernels, self._floats = kernels, m * (n + 1)
        quads = self._floats // 4
        variant = Variant("gemm_tn.cuh", "reduce_splits", _REDUCE.checks)
        grid = Grid(-(-8 * quads // THREADS), THREADS, starts_early=True)
        self._reduce = kernels.launcher(variant, _REDUCE, grid, [self.splits, quads])
        self.workspace_bytes = 4 * (self.splits + 1) * self._floats

    def __call__(
        self,
        a: Sequence[int],
        b: Sequence[int],
        flags: int = 0,
        centres: int = 0,
        load: Sequence[int] = NO_LOAD,
    ) -> Tensor:
        """The result of each split. `flags` and `centres` are addresses, or 0."""
        splits = self._kernels.floats(self.splits * self._floats)
        maps, is_gram = pack_maps(self._kernels.gpu, tuple(a), tuple(b), 1), a == b and not centres
        self._multiply(*a, *b, splits.data_ptr(), flags, centres, *load, is_gram, *maps)
        return splits

    def reduce(self, splits: Tensor) -> Tensor:
        totals = self._kernels.floats(self._floats)
        self._reduce(splits.data_ptr(), totals.data_ptr())
        return totals
