"""How a walk or a merge is cut into blocks. The structs are in kernels/maps.cuh."""

from typing import NamedTuple

THREADS = 256
RESIDENT = 2  # blocks on a multiprocessor

_LEAST_WIDTH = 8  # vectors: narrower slices waste DRAM's bursts
_WIDTH_UNIT = 4  # so that slices meet on the boundary of a pair of sectors
_BLOCK_OVERHEAD = 8  # in steps: its coefficients before the walk, and its sums after
_MOST_SHARERS = 32  # leaves a sector's worth of outputs side by side
_TERMS_PER_SHARER = 4


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


class Tiling(NamedTuple):
    maps: int
    pixels: int
    channels: int
    slices: int
    parts: int
    width: int
    height: int

    @classmethod
    def of(
        cls, maps: int, pixels: int, channels: int, lanes: int, sms: int, width: int = 0
    ) -> "Tiling":
        vectors = channels // lanes
        width = width or _width(vectors, THREADS // lanes)
        slices, height = _ceil_div(vectors, width), THREADS // width
        parts = _parts(maps * slices, _ceil_div(pixels, height), RESIDENT * sms)
        return cls(maps, pixels, channels, slices, parts, width, height)

    @property
    def blocks(self) -> int:
        return self.maps * self.slices * self.parts


def _width(vectors: int, most: int) -> int:
    """Whole rows if each channel can have a thread, else the slices that idle the fewest."""
    if vectors <= most:
        return vectors
    widths = range(most, _LEAST_WIDTH - 1, -_WIDTH_UNIT)
    return min(widths, key=lambda width: _ceil_div(vectors, width) / (THREADS // width))


def _parts(tiles: int, steps: int, resident: int) -> int:
    """More parts fill the last wave of blocks, and each pays its overhead."""

    def cost(parts: int) -> int:
        return _ceil_div(tiles * parts, resident) * (_ceil_div(steps, parts) + _BLOCK_OVERHEAD)

    return min(range(1, min(steps, resident) + 1), key=cost)


class Merge(NamedTuple):
    outputs: int
    entries: int
    sharers: int

    @classmethod
    def of(cls, outputs: int, entries: int) -> "Merge":
        sharers = 1 << (_ceil_div(entries, _TERMS_PER_SHARER) - 1).bit_length()
        return cls(outputs, entries, min(sharers, _MOST_SHARERS))

    @property
    def blocks(self) -> int:
        return _ceil_div(self.outputs * self.sharers, THREADS)
