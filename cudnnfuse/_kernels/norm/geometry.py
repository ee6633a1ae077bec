"""From a schedule to a launch: blocks, threads, shared memory, and the kernel's `Geometry`."""

from typing import Literal, NamedTuple

from ..._runtime import Knobs, Refusal
from ..._runtime.cuda.driver import Grid, Limits
from ..._runtime.cuda.structs import CStruct
from ..structs import divider
from .tiling import MAX_THREADS, WARP
from .work import Work, ceil_div, round_up

MAX_CLUSTER_BLOCKS = 8

_PAIR_BYTES = 8
COEFFICIENTS = 6
GEOMETRY = CStruct(
    "Geometry",
    row_vectors="Q",
    lane_stride="Q",
    **dict.fromkeys(("by_row_vectors", "by_width", "by_group_size", "by_plane"), "2I"),
    by_slice_channels="2I",
    **dict.fromkeys(("channels", "plane", "fold", "slice_channels", "slices"), "i"),
    **dict.fromkeys(("width", "height", "group_size", "groups"), "i"),
    summed="2i",
    applied="2i",
    **dict.fromkeys(
        ("held_steps", "prefetch_steps", "evict_first", "barrier", "sums", "applies"), "i"
    ),
    **dict.fromkeys(("table_pitch", "totals_offset", "scratch_offset", "stash_offset"), "i"),
    **dict.fromkeys(("row_sharers", "spread_sharers", "block_sharers"), "i"),
    **dict.fromkeys(("blocks_in_last_step", "count", "slope"), "f"),
    **dict.fromkeys(("by_height", "by_sample_slices", "by_group_channels"), "2I"),
    **dict.fromkeys(("samples", "sample_slices", "group_channels", "straddles", "reach"), "i"),
    channel_sharers="i",
    recomputes="i",
)
_BARRIER_CODES = {"none": 0, "launch": 0, "cluster": 1, "grid": 2}


class Schedule(NamedTuple):
    """The choices that bear on speed alone. These are the backend's knobs."""

    slice_channels: int
    group_size: int  # the blocks that share a slice
    # How a group's blocks wait for each other. With "launch", each phase is a launch of its own.
    barrier: Literal["none", "cluster", "grid", "launch"]
    threads: int = MAX_THREADS
    shared_kb: int = 0  # for each block; whatever the sums do not need holds rows
    prefetch_steps: int = 0
    evict_first: bool = False  # L2 evicts the second phase's reads first

    def knobs(self) -> Knobs:
        return self._asdict()

    @classmethod
    def of(cls, knobs: Knobs) -> "Schedule":
        try:
            return cls(**knobs)
        except TypeError as error:
            raise Refusal(f"{knobs} is not a schedule") from error


class Geometry:
    """Everything that follows from a schedule. Refuses one that the work or the GPU rules out."""

    def __init__(self, work: Work, schedule: Schedule, limits: Limits) -> None:
        _check(work, schedule, limits)
        self._work, self.schedule = work, schedule
        tiling, norms = work.tiling, work.norms + work.learns_slope
        slice_channels, group_size = schedule.slice_channels, schedule.group_size

        self.width = tiling.width(slice_channels)
        self.height = min(schedule.threads // self.width, ceil_div(tiling.rows, group_size))
        threads = round_up(max(self.width * self.height, slice_channels), WARP)
        self.steps = ceil_div(tiling.rows, group_size * self.height)
        self.slices = work.slices(slice_channels)
        is_resident = schedule.barrier == "grid"
        self.groups = min(self.slices, limits.sms // group_size) if is_resident else self.slices
        self._sample_slices = self.slices // work.samples
        self._reach = slice_channels
        if straddles := work.straddles(slice_channels):
            whole_groups = round_up(slice_channels + work.group_channels - 1, work.group_channels)
            self._reach = min(whole_groups, work.channels)
            self.groups -= self.groups % self._sample_slices  # a barrier must cover whole samples
            if not self.groups:
                raise Refusal(f"{schedule} leaves part of a sample outside the grid")

        # Shared memory: the coefficient table, a lone block's totals, scratch, then the stash.
        self._table_pitch = round_up(slice_channels + slice_channels // 32 * 4, 4)
        self._totals_offset = round_up(4 * norms * COEFFICIENTS * self._table_pitch, 16)
        block_totals_bytes = norms * round_up(slice_channels, 4) * _PAIR_BYTES
        self._scratch_offset = self._totals_offset + block_totals_bytes
        cells = (1 if tiling.is_planar else tiling.lanes) * self.width * (self.height | 1)
        scratch_bytes = work.sums * cells * _PAIR_BYTES
        if work.group_channels:  # channel_groups.cuh reuses the scratch
            pairs = self._reach + self._reach // work.group_channels
            scratch_bytes = max(scratch_bytes, pairs * _PAIR_BYTES + 4 * self._reach)
        self._stash_offset = round_up(self._scratch_offset + scratch_bytes, 16)
        if self._stash_offset > limits.shared_bytes:
            raise Refusal(f"{schedule} needs {self._stash_offset} bytes of shared memory")
        step_bytes = threads * work.stashed_vector_bytes * work.held_tensors
        free_bytes = min(schedule.shared_kb * 1024, limits.shared_bytes) - self._stash_offset
        holds = step_bytes > 0 and schedule.barrier != "launch"
        self.held_steps = min(self.steps, max(free_bytes, 0) // step_bytes) if holds else 0

        totals_bytes = self.slices * block_totals_bytes
        if work.group_channels:
            totals_bytes = work.samples * norms * round_up(work.channels, 4) * _PAIR_BYTES
        shares_totals = work.sums and (group_size > 1 or straddles)
        self.grid = Grid(
            self.groups * group_size,
            threads,
            self._stash_offset + self.held_steps * step_bytes,
            is_resident,
            group_size if schedule.barrier == "cluster" else 1,
            group_size * totals_bytes if shares_totals else 0,
            # This saves a small group norm half a microsecond. Batch norms gained nothing.
            starts_early=work.group_channels > 0 and not is_resident,
        )

    def launches(self) -> list[bytes]:
        """The kernel's `Geometry` for each launch: one, or one for each phase."""
        if self.schedule.barrier == "launch":
            return [self._pack(sums=True, applies=False), self._pack(sums=False, applies=True)]
        return [self._pack(sums=True, applies=True)]

    def recomputation(self) -> bytes:
        """The second phase alone, on known statistics. The schedule must hold no rows."""
        return self._pack(sums=False, applies=True, recomputes=True)

    def _pack(self, *, sums: bool, applies: bool, recomputes: bool = False) -> bytes:
        work, tiling, schedule = self._work, self._work.tiling, self.schedule
        summed, applied = work.summed_rows, work.applied_rows
        step_rows = schedule.group_size * self.height
        channels, spread = schedule.slice_channels, tiling.plane * tiling.fold
        divisors = tiling.row_vectors, self.width, schedule.group_size, tiling.plane, channels
        samples, group_channels = work.samples, work.group_channels or 1
        sample_divisors = self.height, self._sample_slices, group_channels
        return GEOMETRY.packer.pack(
            *(tiling.row_vectors, work.numel // tiling.lanes),
            *(number for divisor in divisors for number in divider(divisor)),
            *(work.channels, tiling.plane, tiling.fold),
            *(schedule.slice_channels, self.slices),
            *(self.width, self.height),
            *(schedule.group_size, self.groups),
            *(*divmod(summed, step_rows), *divmod(applied, step_rows)),
            *(self.held_steps, schedule.prefetch_steps, schedule.evict_first),
            _BARRIER_CODES[schedule.barrier],
            *(sums, applies),
            *(self._table_pitch, self._totals_offset, self._scratch_offset, self._stash_offset),
            self._sharers(channels * spread, self.height),
            self._sharers(channels, spread),
            self._sharers(self._reach, schedule.group_size),
            summed % step_rows / self.height,
            *(work.numel // work.channels // samples, work.slope),
            *(number for divisor in sample_divisors for number in divider(divisor)),
            *(samples, self._sample_slices, group_channels),
            *(work.straddles(channels), self._reach),
            self._sharers(self._reach // group_channels, group_channels),
            recomputes,
        )

    def _sharers(self, outputs: int, entries: int) -> int:
        """log2 of the threads that add up one output: as many as are free and have work."""
        sharers = min(WARP, self.grid.threads // outputs, ceil_div(entries, 2))
        return max(sharers, 1).bit_length() - 1


def _check(work: Work, schedule: Schedule, limits: Limits) -> None:
    """Schedules come back from files, and a wrong one must never reach a kernel."""
    slice_channels, group_size, barrier, threads, *amounts, evict_first = schedule
    tiling = work.tiling
    has_one_channel = tiling.is_planar and not work.group_channels
    numbers = (slice_channels, group_size, threads, *amounts)
    fits = (
        all(type(number) is int and 0 <= number < 2**16 for number in numbers)
        and type(evict_first) is bool
        and 0 < slice_channels <= (1 if has_one_channel else work.channels)
        and slice_channels % tiling.slice_unit == 0
        and max(tiling.width(slice_channels), slice_channels) <= threads <= MAX_THREADS
        and group_size > 0
        and (
            barrier in ("grid", "launch")
            if work.straddles(slice_channels)
            else (barrier == "none") == (group_size == 1 or not work.sums)
        )
        and (
            barrier in ("none", "launch")
            or (barrier == "grid" and limits.cooperative and group_size <= limits.sms)
            or (barrier == "cluster" and limits.clusters and group_size <= MAX_CLUSTER_BLOCKS)
        )
    )
    if not fits:
        raise Refusal(f"{schedule} does not suit the problem on this GPU")
