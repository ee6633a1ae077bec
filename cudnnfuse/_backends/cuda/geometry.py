"""From a schedule to a launch: blocks, threads, shared memory, and the kernel's `Geometry`."""

from struct import Struct
from typing import Literal, NamedTuple

from ..plan import Refusal
from .job import Job, ceil_div, round_up
from .walk import MOST_THREADS, WARP

MOST_CLUSTER_BLOCKS = 8

_PAIR_BYTES = 8
_COEFFICIENTS = 6  # kCoefficients in norm.cuh
_GEOMETRY = Struct("2Q 10I 3i 2i 2i 2i 4i 3i i 2i 4i 3i 3f 0Q")  # Geometry in tile.cuh
_BARRIER_CODES = {"none": 0, "launch": 0, "cluster": 1, "grid": 2}


class Limits(NamedTuple):
    """What a launch may use of a GPU."""

    sms: int
    shared_bytes: int  # for one block
    l2_bytes: int
    cooperative: bool
    clusters: bool


class Schedule(NamedTuple):
    """The choices that bear on speed alone. These are the backend's knobs."""

    slice_channels: int
    team_size: int
    # How a team meets: it need not, as a cluster, in a cooperative grid, or between two launches.
    barrier: Literal["none", "cluster", "grid", "launch"]
    threads: int = MOST_THREADS
    shared_kb: int = 0  # a block's share; what its sums leave of it holds rows
    prefetch_steps: int = 0
    guards_l2: bool = False  # the second phase's reads leave L2 first


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cooperative: bool = False
    cluster: int = 1
    workspace_bytes: int = 0


class Geometry:
    """Everything that follows from a schedule. Refuses one that the job or the GPU rules out."""

    def __init__(self, job: Job, schedule: Schedule, limits: Limits) -> None:
        _check(job, schedule, limits)
        self._job, self.schedule = job, schedule
        walk, norms = job.walk, len(job.problem.sources)
        slice_channels, team_size = schedule.slice_channels, schedule.team_size

        self.width = walk.width(slice_channels)
        self.height = min(schedule.threads // self.width, ceil_div(walk.rows, team_size))
        threads = round_up(max(self.width * self.height, slice_channels), WARP)
        self.steps = ceil_div(walk.rows, team_size * self.height)
        self.slices = job.slices(slice_channels)
        is_resident = schedule.barrier == "grid"
        self.teams = min(self.slices, limits.sms // team_size) if is_resident else self.slices

        # Shared memory: the coefficient table, a lone block's totals, scratch, then the stash.
        self._table_pitch = round_up(slice_channels + slice_channels // 32 * 4, 4)
        self._totals_offset = round_up(4 * norms * _COEFFICIENTS * self._table_pitch, 16)
        block_totals_bytes = norms * round_up(slice_channels, 4) * _PAIR_BYTES
        self._scratch_offset = self._totals_offset + block_totals_bytes
        cells = (1 if walk.is_planar else walk.lanes) * self.width * (self.height | 1)
        self._stash_offset = round_up(self._scratch_offset + job.sums * cells * _PAIR_BYTES, 16)
        if self._stash_offset > limits.shared_bytes:
            raise Refusal(f"{schedule} needs {self._stash_offset} bytes of shared memory")
        step_bytes = threads * job.stashed_vector_bytes * job.held_tensors
        room = min(schedule.shared_kb * 1024, limits.shared_bytes) - self._stash_offset
        holds = step_bytes > 0 and schedule.barrier != "launch"
        self.held_steps = min(self.steps, max(room, 0) // step_bytes) if holds else 0

        self.grid = Grid(
            self.teams * team_size,
            threads,
            self._stash_offset + self.held_steps * step_bytes,
            is_resident,
            team_size if schedule.barrier == "cluster" else 1,
            self.slices * team_size * block_totals_bytes if job.sums and team_size > 1 else 0,
        )

    def launches(self) -> list[bytes]:
        """The kernel's `Geometry` for each launch: one, or one for each phase."""
        if self.schedule.barrier == "launch":
            return [self._pack(sums=True, applies=False), self._pack(sums=False, applies=True)]
        return [self._pack(sums=True, applies=True)]

    def _pack(self, *, sums: bool, applies: bool) -> bytes:
        problem, walk, schedule = self._job.problem, self._job.walk, self.schedule
        summed, applied = self._job.phase_rows()
        step_rows = schedule.team_size * self.height
        channels, spread = schedule.slice_channels, walk.plane * walk.fold
        divisors = walk.row_vectors, self.width, schedule.team_size, walk.plane, channels
        return _GEOMETRY.pack(
            *(walk.row_vectors, problem.numel // walk.lanes),
            *(number for divisor in divisors for number in _divider(divisor)),
            *(problem.channels, walk.plane, walk.fold),
            *(schedule.slice_channels, self.slices),
            *(self.width, self.height),
            *(schedule.team_size, self.teams),
            *(*divmod(summed, step_rows), *divmod(applied, step_rows)),
            *(self.held_steps, schedule.prefetch_steps, schedule.guards_l2),
            _BARRIER_CODES[schedule.barrier],
            *(sums, applies),
            *(self._table_pitch, self._totals_offset, self._scratch_offset, self._stash_offset),
            self._sharers(channels * spread, self.height),
            self._sharers(channels, spread),
            self._sharers(channels, schedule.team_size),
            summed % step_rows / self.height,
            *(problem.per_channel, problem.activation.slope),
        )

    def _sharers(self, outputs: int, entries: int) -> int:
        """log2 of the threads that add up one output: as many as are free and have work."""
        sharers = min(WARP, self.grid.threads // outputs, ceil_div(entries, 2))
        return max(sharers, 1).bit_length() - 1


def _divider(divisor: int) -> tuple[int, int]:
    """m and s such that n // divisor == ((n * m >> 32) + n) >> s for every n below 2**31."""
    shift = (divisor - 1).bit_length()
    return (2**32 * (2**shift - divisor) // divisor + 1) % 2**32, shift


def _check(job: Job, schedule: Schedule, limits: Limits) -> None:
    """Schedules come back from files, and a wrong one must never reach a kernel."""
    slice_channels, team_size, barrier, threads, *amounts, guards_l2 = schedule
    walk = job.walk
    numbers = (slice_channels, team_size, threads, *amounts)
    fits = (
        all(type(number) is int and 0 <= number < 2**16 for number in numbers)
        and type(guards_l2) is bool
        and 0 < slice_channels <= (1 if walk.is_planar else job.problem.channels)
        and slice_channels % walk.slice_unit == 0
        and max(walk.width(slice_channels), slice_channels) <= threads <= MOST_THREADS
        and team_size > 0
        and (barrier == "none") == (team_size == 1 or not job.sums)
        and (
            barrier in ("none", "launch")
            or (barrier == "grid" and limits.cooperative and team_size <= limits.sms)
            or (barrier == "cluster" and limits.clusters and team_size <= MOST_CLUSTER_BLOCKS)
        )
    )
    if not fits:
        raise Refusal(f"{schedule} does not suit {job.problem} on this GPU")
