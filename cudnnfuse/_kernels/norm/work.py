"""A problem as the schedules see it: its tiling, its phases, and the tensors that they move."""

from typing import NamedTuple

from .tiling import Tiling


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Work(NamedTuple):
    numel: int
    channels: int
    itemsize: int
    samples: int  # how many sets of statistics a channel has
    tiling: Tiling
    norms: int
    learns_slope: bool  # that gradient's sum takes as much shared memory as one more norm's
    slope: float
    has_mask: bool
    has_late_read: bool  # the apply phase reads a tensor that the sum phase does not
    sums: bool  # whether blocks have totals to share
    summed_rows: int
    applied_rows: int  # differs from `summed_rows` only around a max-pool
    tensors_read: int
    tensors_written: int
    held_tensors: int  # read in both phases, and so worth holding on chip
    # For a group or instance norm, the channels in a group. Rows and slices are then one sample's.
    group_channels: int = 0

    @property
    def tensor_bytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def stashed_vector_bytes(self) -> int:
        """A vector takes whole registers, and those are copied to shared memory as they are."""
        lane_bytes = 4 if self.tiling.kind == "OddPlanes" else self.itemsize
        return max(self.tiling.lanes * lane_bytes, 4)

    def slices(self, slice_channels: int) -> int:
        return self.samples * ceil_div(self.channels, slice_channels)

    def straddles(self, slice_channels: int) -> bool:
        """Whether a group of channels lies in several slices."""
        return self.group_channels > 0 and slice_channels % self.group_channels > 0
