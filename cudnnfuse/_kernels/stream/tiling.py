"""How a pass, and the merge of its sums, are cut into blocks. The structs are in stream.cuh."""

import math
from typing import NamedTuple

from ..._runtime.cuda.structs import CStruct

THREADS = 256
RESIDENT = 2  # blocks on a multiprocessor

_LEAST_WIDTH = 8  # in vectors, since narrower slices waste DRAM's bursts
_WIDTH_UNIT = 4  # so that slices meet on the boundary of a pair of sectors
_BLOCK_OVERHEAD = 8  # the cost of a block's coefficients and sums, in steps of its loop
_MAX_THREADS_A_SUM = 32  # so that a warp still writes a whole sector of outputs
_TERMS_A_THREAD = 4


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


class Tiling(NamedTuple):
    samples: int
    rows: int
    channels: int
    slices: int
    parts: int
    width: int
    height: int

    @classmethod
    def of(
        cls, samples: int, rows: int, channels: int, lanes: int, sms: int, width: int = 0
    ) -> "Tiling":
        vectors = channels // lanes
        width = width or _width(vectors, THREADS // lanes)
        slices, height = _ceil_div(vectors, width), THREADS // width
        parts = _parts(samples * slices, _ceil_div(rows, height), RESIDENT * sms)
        return cls(samples, rows, channels, slices, parts, width, height)

    @property
    def blocks(self) -> int:
        return self.samples * self.slices * self.parts


def _width(vectors: int, most: int) -> int:
    """Whole rows if each channel can have a thread, or else the slices that idle fewest threads."""
    if vectors <= most:
        return vectors
    widths = range(most, _LEAST_WIDTH - 1, -_WIDTH_UNIT)
    return min(widths, key=lambda width: _ceil_div(vectors, width) / (THREADS // width))


def _parts(tiles: int, steps: int, resident: int) -> int:
    """More parts fill the last wave of blocks better, but each block pays its overhead."""
    best, least = 1, math.inf
    for parts in range(1, min(steps, resident) + 1):
        waves = -(-tiles * parts // resident)
        if waves * _BLOCK_OVERHEAD + tiles * steps // resident >= least:
            break  # With this many waves or more, even full ones would lose.
        if (cost := waves * (-(-steps // parts) + _BLOCK_OVERHEAD)) < least:
            best, least = parts, cost
    return best


class Merge(NamedTuple):
    outputs: int
    entries: int
    threads: int

    @classmethod
    def of(cls, outputs: int, entries: int) -> "Merge":
        threads = 1 << (_ceil_div(entries, _TERMS_A_THREAD) - 1).bit_length()
        return cls(outputs, entries, min(threads, _MAX_THREADS_A_SUM))

    @property
    def blocks(self) -> int:
        return _ceil_div(self.outputs * self.threads, THREADS)


TILING = CStruct("Tiling", **dict.fromkeys(Tiling._fields, "I"))
MERGE = CStruct("Merge", **dict.fromkeys(Merge._fields, "I"))
SIDES = CStruct(
    "Sides",
    channels="I",
    height="I",
    width="I",
    by_width="2I",
    source_height="i",
    source_width="i",
    depth="I",
    by_height="2I",
    source_depth="i",
    scales="3f",
    shifts="3i",
    fill="f",
)
