"""Cuts a tensor into tiles, with the widest vectors that it allows. See kernels/tile.cuh."""

import math
from typing import Any, Literal, NamedTuple

from .problem import NormProblem

MOST_THREADS = 512
WARP = 32

_MOST_FOLDED_CHANNELS = 256  # a folded row is one slice, whose table must fit in shared memory
_FEWEST_PLANE_VECTORS = 32  # below a warp's worth, neighbouring channels make the longer runs
_MOST_GATHERED_LANES = 4  # each takes a register, and a vector has four


class Tiling(NamedTuple):
    kind: Literal["Columns", "Interleaved", "Planes", "OddPlanes"]
    lanes: int  # elements in a vector
    row_vectors: int  # for Planes, in a plane
    rows: int  # after folding; for Planes, a channel's vectors
    plane: int = 1
    fold: int = 1
    slice_unit: int = 1  # a slice has a multiple of this many channels

    @property
    def is_planar(self) -> bool:
        return self.kind in ("Planes", "OddPlanes")

    def width(self, slice_channels: int) -> int:
        """Vectors across a slice."""
        if self.is_planar:
            return 1
        return slice_channels * self.plane * self.fold // self.lanes


def tiling_for(problem: NormProblem[Any]) -> Tiling:
    plane = math.prod(problem.shape[2:])
    tiling_with = _channels_last if problem.channels_last or plane == 1 else _channels_first
    lanes = max(problem.alignment // problem.dtype.itemsize, 1)
    while (tiling := tiling_with(problem, lanes, plane)) is None:
        lanes //= 2
    return tiling


def _channels_last(problem: NormProblem[Any], lanes: int, plane: int) -> Tiling | None:
    channels, rows = problem.channels, problem.per_channel
    if channels % lanes == 0:
        unit = 8 if problem.gate == "mask" else lanes
        return Tiling("Columns", lanes, channels // lanes, rows, slice_unit=unit)
    fold = lanes // math.gcd(channels, lanes)
    needs_own_rows = problem.epilogue.pool or problem.pitched or problem.epilogue.sample_scale
    has_pieces = problem.pieces or problem.parts
    if needs_own_rows or has_pieces or rows % fold or channels > _MOST_FOLDED_CHANNELS:
        return None
    return Tiling("Interleaved", lanes, fold * channels // lanes, rows // fold, 1, fold, channels)


def _channels_first(problem: NormProblem[Any], lanes: int, plane: int) -> Tiling | None:
    batch, channels = problem.shape[:2]
    if plane % lanes == 0 and plane // lanes >= _FEWEST_PLANE_VECTORS:
        images = math.gcd(batch, _MOST_GATHERED_LANES)
        if lanes == 1 and images > 1 and not problem.epilogue.sample_scale:
            return Tiling("OddPlanes", images, plane, batch // images * plane)
        return Tiling("Planes", lanes, plane // lanes, batch * plane // lanes)
    unit = lanes // math.gcd(plane, lanes)
    if channels % unit or unit * plane > MOST_THREADS * lanes:
        return None
    return Tiling("Interleaved", lanes, channels * plane // lanes, batch, plane, 1, unit)
