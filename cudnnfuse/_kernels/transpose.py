"""Launches transpose.cuh, which converts several tensors between the two memory formats."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.cuda import driver
from .._runtime.cuda.compiler import Variant
from .._runtime.cuda.structs import CStruct
from .._torch_private import is_plain_tensor
from .layout import MAX_REMEMBERED, fits_both_formats, gap_of
from .structs import ELEMENTS, divider

_THREADS, _TILE_BITS, _MAX_COPIES = 256, 12, 48
_LEAST_SIDE_BITS = 4  # so that the other side is no longer than a block
_BLOCKS_PER_SM = 8
_MAX_ELEMENTS = 2**31 - 1  # of one tensor, which the kernel indexes in 32 bits
# A matrix with a shorter side is gathered. That reads each sector once for each of its columns,
# unless the matrix is small enough to stay in L1, so a large one must have very few.
_LEAST_TILED_SIDE, _MAX_CACHED_ELEMENTS, _MAX_UNCACHED_COLUMNS = 32, 1 << 15, 4
_LEAST_SIDE_IF_LONG, _LONG_SIDE = 24, 128  # These fill most of a tile, as 3x3x3 filters do.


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
    target="P",
    source="P",
    **dict.fromkeys(Transposition._fields[:8], "I"),
    by_rows="2I",
    by_columns="2I",
    tiles_end="I",
)
VARIANT = Variant("transpose.cuh", "transpose", _COPY.checks)
_AFTER_ADDRESSES = Struct(_COPY.packer.format.removeprefix("PP"))
_OPERANDS = Struct("PI" + f"PP{_AFTER_ADDRESSES.size}s" * _MAX_COPIES)

Source = tuple[Tensor, Transposition]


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
    gathered = _gathered(dtypes, rows, columns, math.prod(shape))
    is_cached = rows < columns or rows * columns <= _MAX_CACHED_ELEMENTS
    is_narrow = min(rows, columns) < _LEAST_TILED_SIDE and not (
        min(rows, columns) >= _LEAST_SIDE_IF_LONG and max(rows, columns) >= _LONG_SIDE
    )
    if is_narrow and (is_cached or columns <= _MAX_UNCACHED_COLUMNS):
        return gathered
    short_bits = (min(rows, columns) - 1).bit_length()
    short_bits = min(max(short_bits, _LEAST_SIDE_BITS), _TILE_BITS // 2)
    column_bits = short_bits if columns < rows else _TILE_BITS - short_bits
    across, down = -(-columns >> column_bits), -(-rows >> _TILE_BITS - column_bits)
    return gathered._replace(
        column_bits=column_bits,
        tiles_across=across,
        tiles_in_matrix=across * down,
        tiles=across * down * shape[0],
    )


def flat_copy(source: Tensor, dtype: torch.dtype) -> Transposition | None:
    """For a dense source, and a target with the same strides. None for dtypes that it lacks."""
    elements = source.numel()
    is_served = is_plain_tensor(source) and not source.is_neg() and 0 < elements <= _MAX_ELEMENTS
    if not (is_served and ELEMENTS.keys() >= {source.dtype, dtype}):
        return None
    return _gathered((source.dtype, dtype), 1, 1, elements)


def _gathered(
    dtypes: Sequence[torch.dtype], rows: int, columns: int, elements: int
) -> Transposition:
    from_dtype, to_dtype = map(list(ELEMENTS).index, dtypes)
    dividers, runs = (*divider(rows), *divider(columns)), -(-elements >> _TILE_BITS)
    return Transposition(from_dtype, to_dtype, rows, columns, elements, 0, 0, 0, *dividers, runs)


class Transposer:
    def __init__(self, gpu: driver.Gpu) -> None:
        cells = (1 << _TILE_BITS) + (1 << _TILE_BITS - _LEAST_SIDE_BITS)  # one more in each row
        grid = driver.Grid(_BLOCKS_PER_SM * gpu.limits.sms, _THREADS, 4 * cells)
        kernel = gpu.kernel(VARIANT, "the conversion of layouts")
        self._launch = gpu.selected(gpu.launcher(kernel, grid, [bytes(4)], _OPERANDS))

    def prepared(self, sources: Sequence[Source]) -> Callable[[Sequence[Tensor]], None]:
        """A function of the targets, which packs only their addresses. The sources must stay."""
        launches = []
        for first in range(0, len(sources), _MAX_COPIES):
            tiles, entries = 0, list[Any]()
            for source, how in sources[first : first + _MAX_COPIES]:
                tiles += how.tiles
                entries += None, source.data_ptr(), _AFTER_ADDRESSES.pack(*how[:-1], tiles)
            count = len(entries) // 3
            launches.append((first, count, entries + [0, 0, b""] * (_MAX_COPIES - count)))

        def copy(targets: Sequence[Tensor]) -> None:
            for first, count, entries in launches:
                values = entries.copy()
                values[: 3 * count : 3] = map(Tensor.data_ptr, targets[first : first + count])
                self._launch(count, *values)

        return copy


@cache
def transposer(device: torch.device) -> Transposer | None:
    """None where the kernel cannot run, or may not be built. Torch's copies give the same bits."""
    return driver.build_if_possible(Transposer, device)
