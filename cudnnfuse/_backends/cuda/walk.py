"""How threads walk a tensor: the widest vectors that its layout allows. See kernels/tile.cuh."""

import math
from typing import Literal, NamedTuple

from ..._problem import Problem

MOST_THREADS = 512  # kMostThreads in op.cuh
WARP = 32

_MOST_FOLDED_CHANNELS = 256  # a folded row is one slice, whose table must fit in shared memory
_FEWEST_PLANE_VECTORS = 32  # below a warp's worth, neighbouring channels make the longer runs
_MOST_GATHERED_LANES = 4  # each takes a register, and a vector has four


class Walk(NamedTuple):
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


def walk_for(problem: Problem) -> Walk:
    plane = math.prod(problem.shape[2:])
    walk_with = _channels_last if problem.channels_last or plane == 1 else _channels_first
    lanes = max(problem.alignment // problem.dtype.itemsize, 1)
    while (walk := walk_with(problem, lanes, plane)) is None:
        lanes //= 2
    return walk


def _channels_last(problem: Problem, lanes: int, plane: int) -> Walk | None:
    channels, rows = problem.channels, problem.per_channel
    if channels % lanes == 0:
        unit = 8 if problem.gate == "mask" else lanes
        return Walk("Columns", lanes, channels // lanes, rows, slice_unit=unit)
    fold = lanes // math.gcd(channels, lanes)
    if problem.window or rows % fold or channels > _MOST_FOLDED_CHANNELS:
        return None
    return Walk("Interleaved", lanes, fold * channels // lanes, rows // fold, 1, fold, channels)


def _channels_first(problem: Problem, lanes: int, plane: int) -> Walk | None:
    batch, channels = problem.shape[:2]
    if plane % lanes == 0 and plane // lanes >= _FEWEST_PLANE_VECTORS:
        if lanes == 1 and (images := math.gcd(batch, _MOST_GATHERED_LANES)) > 1:
            return Walk("OddPlanes", images, plane, batch // images * plane)
        return Walk("Planes", lanes, plane // lanes, batch * plane // lanes)
    unit = lanes // math.gcd(plane, lanes)
    if channels % unit or unit * plane > MOST_THREADS * lanes:
        return None
    return Walk("Interleaved", lanes, channels * plane // lanes, batch, plane, 1, unit)
