"""Chooses a schedule: lists the sensible ones for a GPU, and ranks them by estimated time.

The estimate's constants are fitted to timings of some 3,000 schedules of 170 layers on an H100,
where its choice averages 2% slower than the best. The unit of cost is the time that one SM takes to
move one byte. On another GPU, the costs that stand for a wait are scaled by its bandwidth per SM.

A group or instance norm has many more slices, each in one sample. Its schedules may put several
small blocks on an SM, so that one moves data while another adds up.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ..._runtime import Refusal
from ..._runtime.cuda.driver import Limits
from .geometry import MAX_CLUSTER_BLOCKS, Geometry, Schedule
from .tiling import MAX_THREADS
from .work import Work, ceil_div, round_up

_MAX_SLICE_CHANNELS = 256  # every block reads each other one's total for each of them
_SLICE_BYTES = (32, 64, 128, 256, 512, 1024, 2048)
_MAX_ROUNDS = 64
_MAX_WAVES = 16  # of blocks that share no sums
_TUNED_SHAPES = 8
_SLACK = 1 - 1e-9  # so that rounding cannot lift a lower bound above its estimate

# With no more than this to read, a block of 256 threads adds up about 1 µs sooner than one of 512.
_SMALL_BLOCK_BYTES = 100_000
_FEWEST_KB_FOR_LARGE_BLOCKS = 96  # their sums can take 70
_PREFETCH_STEPS = 4  # 2 gains less, and 8 delays the barrier
_L1_KB = 32  # left to L1 where accesses straddle lines: up to 4% faster

_MICROSECOND = 21_000  # an H100 multiprocessor's share of 2.8 TB/s
_H100_SM_BANDWIDTH = 25_400  # and of its peak, which is what a device reports
_ROUND_COST = 3.1 * _MICROSECOND
_BARRIER_MICROSECONDS = {"none": 0, "cluster": 0.8, "grid": 1.6, "launch": 4}
_COLLECT_COST = 0.0002 * _MICROSECOND  # for each total that a block collects
_ACCESS_COST = 0.15 * _MICROSECOND  # for each vector that a thread moves, if memory were instant
_L2_SHARE = 0.5  # of L2, which still holds rows when they are read again
_L2_HIT_COST = 0.36  # of a read from memory
_SATURATING_SHARE = 0.66  # of the multiprocessors, which can use all the bandwidth
_WASTEFUL_RUN_BYTES = 30  # runs this short move twice their size
_SECTOR_BYTES = 32
_SPLIT_MASK_COST = 31  # in tensors, over a slice's channels: mask sectors revisited in each round

# For group and instance norms. Over 3,500 schedules of 32 layers on an H200, the choice averages 4%
# slower than the best.
_BLOCKS_PER_SM = (1, 2, 4)  # registers allow MAX_THREADS threads in all
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_MAX_SAMPLE_ROUNDS = 16  # of a grid; with more slices than that, clusters serve better
_NARROW_UNIT = 64  # slices cut through groups only if whole ones make them wider than this
_SMALL_BLOCK_SAVING = 1.0 * _MICROSECOND  # from MAX_THREADS threads to half as many
_BLOCK_START_COST = 0.0006 * _MICROSECOND  # for each block of the first wave
_EXPOSED_SHARE = {1: 1.0, 2: 0.35, 4: 0.2}  # of a round's adding up, by the blocks on an SM
_CLUSTER_FILL = {2: 1.0, 4: 0.94, 8: 0.55}  # of the SMs, which clusters of this size keep busy


class _Candidate(NamedTuple):
    """A shape of launch, and a lower bound of its cost that is linear in the tensor's size."""

    schedule: Schedule
    cost_per_byte: float = 0
    fixed_cost: float = 0


def default_schedule(work: Work, limits: Limits) -> Schedule:
    """The first of `alternatives`. Every new size asks, so this skips the shapes that must lose."""
    (kind, candidates), size = _candidates(work, limits), work.tensor_bytes
    bounds = [size * per_byte + fixed for _, per_byte, fixed in candidates]
    found, least = [], math.inf
    for at in sorted(range(len(bounds)), key=bounds.__getitem__):
        if bounds[at] * _SLACK > least:
            break
        for geometry in _valid(work, limits, [candidates[at].schedule]):
            estimate = kind(work, limits, geometry)
            found.append((cost := estimate.cost(), at, estimate))
            least = min(least, cost)
    if not found:
        raise Refusal(f"no schedule fits in {limits.shared_bytes} bytes of shared memory")
    return min(found)[-1].refined()


def alternatives(work: Work, limits: Limits) -> list[Schedule]:
    """What the tuner times: the likeliest shapes of launch, and variations on the first two."""
    kind, candidates = _candidates(work, limits)
    shapes = (each.schedule for each in candidates)
    estimates = [kind(work, limits, each) for each in _valid(work, limits, shapes)]
    likeliest = sorted(estimates, key=_Estimate.cost)[:_TUNED_SHAPES]
    ranked = [estimate.refined() for estimate in likeliest]
    found = list(ranked)
    for schedule in ranked[:2]:
        found += (
            schedule._replace(threads=256 if schedule.threads > 256 else MAX_THREADS),
            schedule._replace(shared_kb=max(schedule.shared_kb - _L1_KB, 0)),
            schedule._replace(prefetch_steps=0 if schedule.prefetch_steps else _PREFETCH_STEPS),
            schedule._replace(evict_first=not schedule.evict_first),
        )
    return [geometry.schedule for geometry in _valid(work, limits, dict.fromkeys(found))]


def _candidates(work: Work, limits: Limits) -> tuple[type["_Estimate"], list[_Candidate]]:
    if work.group_channels:  # How much of the adding is hidden depends on the geometry.
        return _SampleEstimate, list(map(_Candidate, _sample_shapes(work, limits)))
    # Once every block of the largest group has a step to take, more rows change no shape.
    tiling, most_blocks = work.tiling, limits.sms * (1 if work.sums else _MAX_WAVES)
    narrowest = tiling.width(_slice_size(work, _SLICE_BYTES[0]))
    tiling = tiling._replace(rows=min(tiling.rows, ceil_div(most_blocks * MAX_THREADS, narrowest)))
    is_small = work.tensor_bytes * work.tensors_read <= _SMALL_BLOCK_BYTES * limits.sms
    unsized = work._replace(numel=0, tiling=tiling, summed_rows=0, applied_rows=0)
    return _Estimate, _bounded_shapes(unsized, limits, is_small)


@lru_cache(1024)
def _bounded_shapes(work: Work, limits: Limits, is_small: bool) -> list[_Candidate]:
    """The bounds hold if memory alone sets the pace, and no row is read twice."""
    bandwidth, found = _relative_bandwidth(limits), []
    saturating, tensors = (
        min(_SATURATING_SHARE * bandwidth, 1),
        work.tensors_read + work.tensors_written,
    )
    shapes = _shapes(work, limits, is_small)
    for size, alike in itertools.groupby(shapes, lambda each: each.slice_channels):
        slices, traffic = work.slices(size), tensors * _run_waste(work, size)
        for schedule in alike:
            blocks = slices * schedule.group_size
            adding = work.sums * ceil_div(blocks, limits.sms) * _adding_once(work, schedule)
            busy_sms = min(blocks / saturating, limits.sms)
            found.append(_Candidate(schedule, traffic / busy_sms, adding * bandwidth))
    return found


def _valid(work: Work, limits: Limits, schedules: Iterable[Schedule]) -> Iterator[Geometry]:
    for schedule in schedules:
        with suppress(Refusal):
            yield Geometry(work, schedule, limits)


def _slice_size(work: Work, run_bytes: int) -> int:
    tiling = work.tiling
    if tiling.is_planar:
        return 1
    wanted = ceil_div(run_bytes, tiling.plane * tiling.fold * work.itemsize)
    return min(round_up(min(wanted, _MAX_SLICE_CHANNELS), tiling.slice_unit), work.channels)


def _slice_sizes(work: Work) -> list[int]:
    return sorted({_slice_size(work, run_bytes) for run_bytes in _SLICE_BYTES})


def _shapes(work: Work, limits: Limits, is_small: bool) -> Iterator[Schedule]:
    """Every way to share out the slices that keeps the multiprocessors busy."""
    shared_kb = limits.shared_bytes // 1024
    is_small |= shared_kb < _FEWEST_KB_FOR_LARGE_BLOCKS
    if work.tiling.kind != "Columns" and shared_kb > 4 * _L1_KB:
        shared_kb -= _L1_KB
    for size in _slice_sizes(work):
        slices, width = work.slices(size), work.tiling.width(size)
        threads = 256 if is_small and max(width, size) <= 256 else MAX_THREADS
        max_blocks = ceil_div(work.tiling.rows * width, threads)  # with a step for each
        if not work.sums:  # blocks are independent: one wave of them, or enough to even out
            wanted = (2 if slices < limits.sms / 4 else _MAX_WAVES) * limits.sms // slices
            blocks = max(min(wanted, max_blocks), 1)
            yield Schedule(size, blocks, "none", max(256, width, size))
            continue
        yield Schedule(size, 1, "none", threads, shared_kb)
        yield Schedule(size, 2, "cluster", threads, shared_kb)  # larger ones leave SMs unused
        # Several rounds help only by keeping rows on chip, which needs a cooperative grid.
        max_rounds = _MAX_ROUNDS if work.held_tensors and limits.cooperative else 1
        filling = _filling_group_sizes(slices, max_rounds, limits.sms)
        barrier: Any = "grid" if limits.cooperative else "launch"
        for blocks in sorted({min(count, max_blocks) for count in filling} - {0, 1}):
            yield Schedule(size, blocks, barrier, threads, shared_kb)


@lru_cache(1024)
def _filling_group_sizes(slices: int, max_rounds: int, sms: int) -> set[int]:
    """The blocks for each slice that fill the GPU, for each number of rounds."""
    return {sms // ceil_div(slices, rounds) for rounds in range(1, max_rounds + 1)}


def _sample_slice_sizes(work: Work) -> list[int]:
    """Sizes that hold whole groups, and that share a sample out evenly where they can."""
    tiling, channels = work.tiling, work.channels
    unit = math.lcm(tiling.slice_unit, work.group_channels)
    largest = min(channels, max(unit, _MAX_SLICE_CHANNELS))
    wanted = [4**power for power in range(5)] if tiling.is_planar else _slice_sizes(work)
    sizes = {min(round_up(count, unit), largest // unit * unit) for count in wanted}
    sizes |= {size for size in range(unit, largest + 1, unit) if channels % size == 0}
    if unit > _NARROW_UNIT:
        sizes |= {min(count, channels) for count in wanted}
    return sorted(size for size in sizes if size <= MAX_THREADS)


def _sample_shapes(work: Work, limits: Limits) -> Iterator[Schedule]:
    """Lone blocks and clusters of every size, and grids that take a few slices at a time."""
    for size in _sample_slice_sizes(work):
        slices, width = work.slices(size), work.tiling.width(size)
        for blocks_per_sm in _BLOCKS_PER_SM:
            threads = MAX_THREADS // blocks_per_sm
            if threads < size:
                continue
            shared_bytes = (limits.shared_bytes + _RESERVED_SHARED_BYTES) // blocks_per_sm
            shared_kb = (shared_bytes - _RESERVED_SHARED_BYTES) // 1024
            max_blocks = ceil_div(work.tiling.rows * width, threads)  # with a step for each
            yield Schedule(size, 1, "none", threads, shared_kb)
            for blocks in _CLUSTER_FILL:
                if blocks <= min(max_blocks, MAX_CLUSTER_BLOCKS):
                    yield Schedule(size, blocks, "cluster", threads, shared_kb)
            blocks = min(ceil_div(limits.sms * blocks_per_sm, slices), max_blocks)
            yield Schedule(size, blocks, "launch", threads)
        # Where groups straddle slices, a round takes whole samples.
        together = slices // work.samples if work.straddles(size) else 1
        rounds = range(1, _MAX_SAMPLE_ROUNDS + 1)
        groups = {round_up(ceil_div(slices, count), together) for count in rounds}
        max_blocks = ceil_div(work.tiling.rows * width, MAX_THREADS)
        for blocks in sorted({min(limits.sms // count, max_blocks) for count in groups} - {0}):
            yield Schedule(size, blocks, "grid", MAX_THREADS, limits.shared_bytes // 1024)


@lru_cache
def _relative_bandwidth(limits: Limits) -> float:
    """A multiprocessor's over an H100's. Bounded, as a slice of a GPU may report the whole bus."""
    if not limits.sm_bandwidth:
        return 1
    return min(max(round(limits.sm_bandwidth / _H100_SM_BANDWIDTH, 1), 0.2), 2)


def _adding_once(work: Work, schedule: Schedule) -> float:
    totals = work.norms * schedule.group_size * schedule.slice_channels
    adding = _ROUND_COST + (schedule.group_size > 1) * totals * _COLLECT_COST
    return adding + _BARRIER_MICROSECONDS[schedule.barrier] * _MICROSECOND


def _run_waste(work: Work, slice_channels: int) -> float:
    """Bytes moved for each one wanted, when a slice is a short run in every row."""
    tiling = work.tiling
    if work.slices(slice_channels) == 1:
        return 1
    vector_bytes = tiling.lanes * work.itemsize
    row = tiling.row_vectors * vector_bytes
    run = row if tiling.is_planar else tiling.width(slice_channels) * vector_bytes
    straddles = row % (2 * _SECTOR_BYTES) > 0 or run % (2 * _SECTOR_BYTES) > 0
    return 1 + (_WASTEFUL_RUN_BYTES / run) ** 2 + straddles * _SECTOR_BYTES / run


class _Estimate:
    def __init__(self, work: Work, limits: Limits, geometry: Geometry) -> None:
        self._work, self._limits, self._geometry = work, limits, geometry
        schedule = geometry.schedule
        self._resident = min(geometry.grid.blocks, self._slots())
        self._rounds = ceil_div(geometry.slices * schedule.group_size, self._resident)
        self._channels_at_once = self._resident * schedule.slice_channels / schedule.group_size
        # Of the rows that are read twice, `_streamed` is the share that is not in shared memory,
        # and `_missed` the share of those that L2 has evicted by then.
        self._streamed = 1 - geometry.held_steps / geometry.steps
        in_play = min(self._channels_at_once / (work.channels * work.samples), 1)
        streamed_bytes = work.tensor_bytes * work.held_tensors * in_play * self._streamed
        self._missed = max(1 - _L2_SHARE * limits.l2_bytes / max(streamed_bytes, 1), 0)

    def _slots(self) -> int:
        """The blocks that the GPU holds at once."""
        return self._limits.sms

    def _busy_blocks(self) -> float:
        return self._resident

    def cost(self) -> float:
        work, geometry, schedule = self._work, self._geometry, self._geometry.schedule
        tensors = work.tensors_read + work.tensors_written
        reread_cost = self._missed + (1 - self._missed) * _L2_HIT_COST
        traffic = tensors + work.held_tensors * self._streamed * reread_cost
        if work.has_mask and self._rounds > 1 and self._channels_at_once < 256:
            traffic += _SPLIT_MASK_COST / schedule.slice_channels
        bandwidth = _relative_bandwidth(self._limits)
        busy_sms = min(
            self._busy_blocks() / min(_SATURATING_SHARE * bandwidth, 1), self._limits.sms
        )
        moving = work.tensor_bytes * traffic * self._waste() / busy_sms
        waiting = self._rounds * geometry.steps * (tensors + work.held_tensors) * _ACCESS_COST
        return max(moving, waiting * bandwidth) + work.sums * self._adding() * bandwidth

    def _adding(self) -> float:
        """The time in which memory idles while blocks add up."""
        return self._rounds * _adding_once(self._work, self._geometry.schedule)

    def _waste(self) -> float:
        return _run_waste(self._work, self._geometry.schedule.slice_channels)

    def refined(self) -> Schedule:
        """The schedule, with the settings that follow from what fits on chip."""
        work, schedule = self._work, self._geometry.schedule
        has_next_slice = self._geometry.slices > self._geometry.groups
        prefetches = work.sums and (has_next_slice or work.has_late_read)
        return schedule._replace(
            prefetch_steps=_PREFETCH_STEPS if prefetches else 0,
            # This gains up to 3% where L2 can keep most rows, and loses as much where it cannot.
            evict_first=work.held_tensors > 0 and self._missed < 0.6,
        )


class _SampleEstimate(_Estimate):
    """A group or instance norm's blocks may share an SM, and may take many waves."""

    def __init__(self, work: Work, limits: Limits, geometry: Geometry) -> None:
        grid = geometry.grid
        by_memory = (limits.shared_bytes + _RESERVED_SHARED_BYTES) // (
            grid.shared_bytes + _RESERVED_SHARED_BYTES
        )
        self._per_sm = 1 if grid.cooperative else min(MAX_THREADS // grid.threads, by_memory)
        super().__init__(work, limits, geometry)
        if geometry.schedule.barrier == "launch":  # all samples are summed before any is read again
            kept = _L2_SHARE * limits.l2_bytes / (work.tensor_bytes * max(work.held_tensors, 1))
            self._missed = max(1 - kept, 0)

    def _slots(self) -> int:
        fill = _CLUSTER_FILL.get(self._geometry.grid.cluster, 1)
        return max(int(self._limits.sms * self._per_sm * fill), 1)

    def _busy_blocks(self) -> float:
        """The mean over the waves, the last of which may be nearly empty."""
        return self._geometry.slices * self._geometry.schedule.group_size / self._rounds

    def _adding(self) -> float:
        """The first round's is never hidden, because all blocks start together."""
        is_alone = self._geometry.schedule.group_size == 1  # Smaller blocks need larger clusters.
        threads = max(self._geometry.grid.threads, MAX_THREADS // (4 if is_alone else 2))
        once = _adding_once(self._work, self._geometry.schedule)
        once -= _SMALL_BLOCK_SAVING * 2 * (1 - threads / MAX_THREADS)
        exposed = _EXPOSED_SHARE[max(count for count in _BLOCKS_PER_SM if count <= self._per_sm)]
        return once * (1 + (self._rounds - 1) * exposed) + self._resident * _BLOCK_START_COST

    def _waste(self) -> float:
        tiling, geometry = self._work.tiling, self._geometry
        if geometry.slices == self._work.samples and not tiling.is_planar:
            return 1
        if not tiling.is_planar:
            # A narrow last slice keeps its blocks as long as a whole one would.
            channels = geometry.slices // self._work.samples * geometry.schedule.slice_channels
            return super()._waste() * channels / self._work.channels
        vectors = geometry.height * (geometry.width if geometry.height == tiling.rows else 1)
        run = vectors * tiling.lanes * self._work.itemsize
        return 1 + (_WASTEFUL_RUN_BYTES / run) ** 2
