"""Cuts a tensor into tiles, with the widest vectors that it allows. See tile.cuh."""

import math
from typing import Any, Literal, NamedTuple

from ..._planning import Problem

MAX_THREADS = 512
WARP = 32
MAX_GROUP_CHANNELS = 2048  # a block keeps the totals of up to two whole groups in shared memory
MAX_STATISTICS = 2**27  # of all samples and channels: the reserve's vectors are indexed in 32 bits

_MAX_FOLDED_CHANNELS = 256  # a folded row is one slice, whose table must fit in shared memory
_FEWEST_PLANE_VECTORS = 32  # below a warp's worth, neighbouring channels make the longer runs
_MAX_GATHERED_LANES = 4  # each takes a register, and a vector has four


class Tiling(NamedTuple):
    kind: Literal["Columns", "Interleaved", "Planes", "OddPlanes", "SampleColumns", "SamplePlanes"]
    lanes: int  # elements in a vector
    row_vectors: int  # for Planes, in a plane
    rows: int  # after folding; for Planes, a channel's vectors; for a sample's tiling, its own
    plane: int = 1
    fold: int = 1
    slice_unit: int = 1  # a slice has a multiple of this many channels

    @property
    def is_planar(self) -> bool:
        return self.kind in ("Planes", "OddPlanes", "SamplePlanes")

    def width(self, slice_channels: int) -> int:
        """Vectors across a slice."""
        if self.is_planar:
            return slice_channels
        return slice_channels * self.plane * self.fold // self.lanes


def tiling_for(
    problem: Problem[Any], *, has_mask: bool, indexes_pixels: bool, indexes_samples: bool
) -> Tiling:
    """If the kernel needs a vector's pixel or its sample, no vector may span two of those."""
    plane = math.prod(problem.shape[2:])
    may_fold = not (problem.pitched or indexes_pixels or indexes_samples)
    lanes = max(problem.alignment // problem.dtype.itemsize, 1)
    while True:
        if problem.channels_last or plane == 1:
            tiling = _channels_last(problem, lanes, has_mask, may_fold)
        else:
            tiling = _channels_first(problem, lanes, plane, may_gather=not indexes_samples)
        if tiling:
            return tiling
        lanes //= 2


def sample_tiling_for(problem: Problem[Any], *, has_mask: bool, indexes_pixels: bool) -> Tiling:
    """For a group or instance norm. No vector may span two samples."""
    channels, plane = problem.channels, math.prod(problem.shape[2:])
    lanes = max(problem.alignment // problem.dtype.itemsize, 1)
    is_one_plane = channels == 1 and not (problem.pitched or indexes_pixels)
    if plane > 1 and (is_one_plane or not problem.channels_last):
        lanes = math.gcd(lanes, plane)
        return Tiling("SamplePlanes", lanes, plane // lanes, plane // lanes)
    lanes = math.gcd(lanes, channels)
    unit = 8 if has_mask else lanes
    return Tiling("SampleColumns", lanes, channels // lanes, plane, slice_unit=unit)


def _channels_last(
    problem: Problem[Any], lanes: int, has_mask: bool, may_fold: bool
) -> Tiling | None:
    channels, rows = problem.channels, problem.per_channel
    if channels % lanes == 0:
        return Tiling(
            "Columns", lanes, channels // lanes, rows, slice_unit=8 if has_mask else lanes
        )
    fold = lanes // math.gcd(channels, lanes)
    if not may_fold or rows % fold or channels > _MAX_FOLDED_CHANNELS:
        return None
    return Tiling("Interleaved", lanes, fold * channels // lanes, rows // fold, 1, fold, channels)


def _channels_first(
    problem: Problem[Any], lanes: int, plane: int, may_gather: bool
) -> Tiling | None:
    batch, channels = problem.shape[:2]
    if plane % lanes == 0 and plane // lanes >= _FEWEST_PLANE_VECTORS:
        images = math.gcd(batch, _MAX_GATHERED_LANES)
        if lanes == 1 and images > 1 and may_gather:
            return Tiling("OddPlanes", images, plane, batch // images * plane)
        return Tiling("Planes", lanes, plane // lanes, batch * plane // lanes)
    unit = lanes // math.gcd(plane, lanes)
    if channels % unit or unit * plane > MAX_THREADS * lanes:
        return None
    return Tiling("Interleaved", lanes, channels * plane // lanes, batch, plane, 1, unit)
