"""Launches transpose.cuh, which converts several tensors between the two memory formats."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import Refusal
from .._runtime.cuda import driver
from .._runtime.cuda.compiler import Variant
from .._runtime.cuda.structs import CStruct
from .._runtime.store import CacheMiss
from .._torch_private import is_plain_tensor
from .layout import MAX_REMEMBERED, fits_both_formats, gap_of
from .structs import ELEMENTS, divider

_THREADS, _TILE_BITS, _MAX_COPIES = 256, 12, 16
_LEAST_SIDE_BITS = 4  # so that the other side is no longer than a block
_BLOCKS_PER_SM = 8
_MAX_ELEMENTS = 2**31 - 1  # of one tensor, which the kernel indexes in 32 bits
# A matrix with a shorter side is gathered. That reads each sector once for each of its columns,
# unless the matrix is small enough to stay in L1, so a large one must have very few.
_LEAST_TILED_SIDE, _MAX_CACHED_ELEMENTS, _MAX_UNCACHED_COLUMNS = 32, 1 << 15, 4


class Transposition(NamedTuple):
    """The fields of `Copy` that do not depend on the call, and its number of tiles."""

    source_dtype: int
    target_dtype: int
    rows: int
    columns: int
    elements: int
    column_bits: int
    tiles_across: int
    tiles_in_matrix: int
    rows_multiplier: int
    rows_shift: int
    columns_multiplier: int
    columns_shift: int
    tiles: int


_COPY = CStruct(
    "Copy",
    source="Q",
    target="Q",
    **dict.fromkeys(Transposition._fields[:8], "I"),
    by_rows="2I",
    by_columns="2I",
    tiles_end="I",
)
VARIANT = Variant("transpose.cuh", "transpose", _COPY.checks)

Copy = tuple[Tensor, Tensor, Transposition]  # the target comes first


def transposition_for(target: Tensor, source: Tensor) -> Transposition | None:
    """None unless the two are dense, in different formats, and of dtypes that the kernel has."""
    if not is_plain_tensor(source) or source.is_neg() or source.shape != target.shape:
        return None
    return _transposition(
        source.shape, source.stride(), target.stride(), source.dtype, target.dtype
    )


@lru_cache(MAX_REMEMBERED)
def _transposition(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int], *dtypes: torch.dtype
) -> Transposition | None:
    if len(shape) < 3 or fits_both_formats(shape) or not 0 < math.prod(shape) <= _MAX_ELEMENTS:
        return None
    is_last = gap_of(shape, source) == 0
    is_served = gap_of(shape, source, is_last) == gap_of(shape, target, not is_last) == 0
    if not (is_served and ELEMENTS.keys() >= set(dtypes)):
        return None
    channels, pixels = shape[1], math.prod(shape[2:])
    rows, columns = (pixels, channels) if is_last else (channels, pixels)
    from_dtype, to_dtype = map(list(ELEMENTS).index, dtypes)
    sizes, dividers = (rows, columns, math.prod(shape)), (*divider(rows), *divider(columns))
    is_cached = rows < columns or rows * columns <= _MAX_CACHED_ELEMENTS
    if min(rows, columns) < _LEAST_TILED_SIDE and (is_cached or columns <= _MAX_UNCACHED_COLUMNS):
        runs = -(-math.prod(shape) >> _TILE_BITS)
        return Transposition(from_dtype, to_dtype, *sizes, 0, 0, 0, *dividers, runs)
    short_bits = (min(rows, columns) - 1).bit_length()
    short_bits = min(max(short_bits, _LEAST_SIDE_BITS), _TILE_BITS // 2)
    column_bits = short_bits if columns < rows else _TILE_BITS - short_bits
    across, down = -(-columns >> column_bits), -(-rows >> _TILE_BITS - column_bits)
    tiling = column_bits, across, across * down
    return Transposition(from_dtype, to_dtype, *sizes, *tiling, *dividers, across * down * shape[0])


@cache
def transposer(device: torch.device) -> Callable[[Sequence[Copy]], None] | None:
    """None where the kernel cannot run, or may not be built. Torch's copies give the same bits."""
    if device.type != "cuda" or torch.version.hip:
        return None
    try:
        return loaded_on(driver.gpu(device))
    except (Refusal, CacheMiss):
        return None


def loaded_on(gpu: driver.Gpu) -> Callable[[Sequence[Copy]], None]:
    cells = (1 << _TILE_BITS) + (1 << _TILE_BITS - _LEAST_SIDE_BITS)  # with one more in each row
    grid = driver.Grid(_BLOCKS_PER_SM * gpu.limits.sms, _THREADS, 4 * cells)
    kernel = gpu.kernel(VARIANT, "the conversion of layouts")
    launch = gpu.launcher(kernel, grid, [bytes(4)], Struct("Q" + _COPY.packer.format * _MAX_COPIES))

    def transpose(copies: Sequence[Copy]) -> None:
        for first in range(0, len(copies), _MAX_COPIES):
            values, tiles, group = list[int](), 0, copies[first : first + _MAX_COPIES]
            for target, source, how in group:
                tiles += how.tiles
                entry = source.data_ptr(), target.data_ptr(), *how[:-1], tiles
                values += entry
            launch(*values, *entry * (_MAX_COPIES - len(group)))

    return gpu.selected(transpose)
