"""The launch of gemm.cuh."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid
from ..._runtime.cuda.structs import TENSOR_MAP, CStruct, addresses
from ..merge import MERGE_CHECKS, MOMENTS_FLOATS, merge_grid
from ..structs import NO_NORM, NORM, divider
from .epilogue import GemmEpilogue
from .launch import (
    BARRIER_BYTES,
    MIN_STAGES,
    PANEL_BYTES,
    SIDE,
    THREADS,
    TILE_ROWS,
    Kernels,
    TileWidth,
)
from .matrices import CHUNK, ELEMENTS, MATRIX, NO_MATRIX, pack_maps
from .operand_load import LOAD, NO_LOAD, OperandLoad, load_in_cpp

_SLOTS = 8
_CHANNELS = CStruct(
    "ChannelOperands", norms=NORM.format * 2, bias="P", coefficients="P", vector="P"
)
_EPILOGUE = CStruct(
    "EpilogueOperands",
    tensors="P" * _SLOTS,
    **dict.fromkeys(("by_height", "by_width", "by_factor"), "II"),
    **dict.fromkeys(("height", "width", "factor", "small_height", "small_width"), "I"),
    slope="f",
    pitch="I",
    padding="I",
)
_OPERANDS = CStruct(
    "GemmOperands",
    workspace="P",
    a=MATRIX.format * 3,
    b=MATRIX.format * 3,
    channels=_CHANNELS.format,
    epilogue=_EPILOGUE.format,
    flags="P",
    column_sums="P",
    load=LOAD.format,
    has_maps="I",
    maps=TENSOR_MAP * 6,
)
_CHECKS = "".join(struct.checks for struct in (MATRIX, NORM, _CHANNELS, _EPILOGUE, _OPERANDS))
_MOMENTS = CStruct("MomentsOperands", workspace="P", partials="P", moments="P")
_MERGE = Variant("merge.cuh", "merge_moments<MomentsOperands>", _MOMENTS.checks + MERGE_CHECKS)

_STAGING_BYTES = 16 << 10  # for each panel of a tile's width
_PANEL_ALIGNMENT = 1024
_SUM_BYTES = THREADS * CHUNK * 4  # for each column sum
_MAX_STAGES = {1: 4, 2: 6}  # by the tile's width
# Up to this K the epilogue is most of the work, and two blocks of one panel beat one block of two.
_SMALL_K, _SMALL_K_IF_RESAMPLED = 64, 256


class Tiling(NamedTuple):
    width: TileWidth
    coefficients: int  # for each column
    stages: int = 0
    kept_panels: int = 0  # of B; none if B is copied with each stage

    @property
    def shared_bytes(self) -> int:
        panels = self.width.panels
        stages = self.stages * (2 if self.kept_panels else 2 + panels) * PANEL_BYTES
        small = BARRIER_BYTES + 4 * self.coefficients * self.width.columns
        epilogue = small + -small % _PANEL_ALIGNMENT + panels * _STAGING_BYTES * bool(self.stages)
        return stages + epilogue + self.kept_panels * PANEL_BYTES


class Gemm(NamedTuple):
    """A sum of GEMMs and its epilogue, whose results are images of the given shape."""

    name: str  # for profilers
    shape: tuple[int, ...]
    dtype: torch.dtype
    k_sizes: tuple[int, ...]  # of each GEMM; with none, only the epilogue runs
    epilogue: GemmEpilogue
    slope: float = 0.0
    factor: int = 1  # of an upsampled or strided operand
    is_b_k_major: bool = True  # as a convolution's weight is in forward
    im2col: bool = False  # A is such a view
    conditional: bool = False  # only the tiles with a flagged column are computed
    load: OperandLoad | None = None  # is applied to A, of which there must be only one

    def tiling(self, shared_bytes: int) -> Tiling:
        width = TileWidth.covering(self.shape[1])
        coefficients = 2 + self.epilogue.reads_vector + (len(self.k_sizes) > 1)
        if not self.k_sizes:
            return Tiling(width, coefficients)
        # With fp32 stores as well, a resampled operand would spill the registers of one panel.
        is_resampled = self.factor > 1 and not self.epilogue.stores_float32
        if max(self.k_sizes) <= (_SMALL_K_IF_RESAMPLED if is_resampled else _SMALL_K):
            width = TileWidth(1)
        if self.epilogue.sums and self.epilogue.vector:  # one panel's registers cannot hold both
            width = TileWidth(2)
        all_of_b = width.panels * sum(-(-k // SIDE) for k in self.k_sizes)
        counts = range(_MAX_STAGES[width.panels], MIN_STAGES - 1, -1)
        best_first = (
            Tiling(width, coefficients, stages, kept) for kept in (all_of_b, 0) for stages in counts
        )
        fitting = (x for x in best_first if x.shared_bytes <= width.shared_limit(shared_bytes))
        return next(fitting, Tiling(TileWidth(1), coefficients, MIN_STAGES))

    def variant(self, tiling: Tiling) -> Variant:
        name = re.sub(r"\W+", "_", self.name) + "_epilogue"
        types, panels = f"{ELEMENTS[self.dtype]}, {name}", tiling.width.panels
        kernel = f"epilogue_only<{types}, {panels}>"
        load, load_source = load_in_cpp(self.load)
        if self.k_sizes:
            major = "Major::kK" if self.is_b_k_major else "Major::kMN"
            sizes = f"{len(self.k_sizes)}, {major}, {panels}, {tiling.stages}"
            flags = f"{tiling.kept_panels > 0:d}, {self.im2col:d}, {self.conditional:d}"
            kernel = f"gemm<{types}, {sizes}, {flags}, {load}>"
        return Variant("gemm.cuh", kernel, self.epilogue.in_cpp(name) + load_source + _CHECKS)


@lru_cache(1024)  # Every new shape asks, and deriving the code is slow.
def _kernel_of(gemm: Gemm, shared_bytes: int) -> tuple[Tiling, Variant, list[str]]:
    """Also the names of the tensors that it takes. Of the shape, only the columns count."""
    tiling, slots = gemm.tiling(shared_bytes), [each.name for each in gemm.epilogue.slots]
    names = ["bias", "coefficients", str(gemm.epilogue.vector), *slots]
    return tiling, gemm.variant(tiling), names + [""] * (_SLOTS - len(slots))


class GemmLauncher:
    def __init__(self, kernels: Kernels, gemm: Gemm) -> None:
        (batch, columns, height, width), epilogue = gemm.shape, gemm.epilogue
        rows, of_any_size = batch * height * width, gemm._replace(shape=(0, columns))
        tiling, variant, self._names = _kernel_of(of_any_size, kernels.gpu.limits.shared_bytes)
        down, across = -(-rows // TILE_ROWS), -(-columns // tiling.width.columns)
        self.row_groups = down
        if gemm.k_sizes:  # the kernel is persistent, and its blocks get equal numbers of tiles
            rounds = -(-down // max(tiling.width.blocks_per_sm * kernels.sms // across, 1))
            self.row_groups = -(-down // rounds)
        shared_bytes = max(tiling.shared_bytes, epilogue.floats_per_column * _SUM_BYTES)
        grid = Grid(self.row_groups * across, THREADS, shared_bytes, starts_early=True)
        self._launch = kernels.launcher(variant, _OPERANDS, grid, (rows, columns))
        sizes = height, width, gemm.factor
        dividers = (number for size in sizes for number in divider(size))
        small_sizes = -(-height // gemm.factor), -(-width // gemm.factor)
        self._settings = *dividers, *sizes, *small_sizes, gemm.slope
        self._shape = gemm.shape
        self._strides = height * width * columns, 1, width * columns, columns
        self._stores, self._kernels = list(epilogue.stores), kernels
        self.sum_floats = self.row_groups * epilogue.floats_per_column * columns
        self._merge = None
        if epilogue.takes_moments:
            grid = merge_grid(columns, 4 * MOMENTS_FLOATS)
            merged = columns, self.row_groups, columns, 0
            self._merge = kernels.launcher(_MERGE, _MOMENTS, grid, merged)

    def new_result(self, dtype: torch.dtype) -> Tensor:
        if dtype == torch.bool:
            return self._kernels.gpu.empty((math.prod(self._shape) // 8,), (1,), torch.uint8)
        return self._kernels.gpu.empty(self._shape, self._strides, dtype)

    def __call__(
        self,
        a: Sequence[int],
        b: Sequence[int],
        norms: Sequence[float],
        tensors: Mapping[str, Any],
        pitch: int = 0,
        flags: int = 0,
        load: Sequence[int] = NO_LOAD,
    ) -> dict[str, Any]:
        """Returns `tensors`, with a new one for each store that it lacks, and any "column_sums".

        Any "moments" have the shape (1, 3, columns), in which a norm takes them.

        Args:
            a, b, norms: the packed structs of each GEMM. A norm's trailing zeros may be left out.
            tensors: the epilogue's operands by name, and optionally "bias" and "coefficients".
            pitch: of the pitched operand, in elements.
            flags: an address, for a conditional launch.
            load: the packed operands of A's load.
        """
        known = dict(tensors)
        for each in self._stores:
            if each.name not in known:
                known[each.name] = self.new_result(each.dtype)
        if self.sum_floats:
            known["column_sums"] = self._kernels.floats(self.sum_floats)
        *pointers, column_sums = addresses(*map(known.get, self._names), known.get("column_sums"))
        self._launch(
            *a,
            *(NO_MATRIX * 3)[len(a) :],
            *b,
            *(NO_MATRIX * 3)[len(b) :],
            *norms,
            *(NO_NORM * 2)[len(norms) :],
            *pointers,
            *self._settings,
            pitch // CHUNK,
            0,
            flags,
            column_sums,
            *load,
            *pack_maps(self._kernels.gpu, tuple(a), tuple(b), 3),
        )
        if self._merge:
            columns, empty = self._shape[1], self._kernels.gpu.empty
            known["moments"] = empty((1, 3, columns), (3 * columns, columns, 1), torch.float32)
            self._merge(column_sums, known["moments"].data_ptr())
        return known
