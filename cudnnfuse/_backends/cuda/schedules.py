"""Choosing a schedule."""

from collections.abc import Iterator

from ..plan import Refusal
from .geometry import Geometry, Job, Limits, Schedule, ceil_div, round_up


def slice_options(job: Job) -> list[int]:
    walk, channels = job.walk, job.problem.channels
    if walk.kind == "Planes":
        return [1]
    column_bytes = walk.plane * walk.fold * job.problem.dtype.itemsize
    wanted = (
        ceil_div(row_bytes, column_bytes) for row_bytes in (32, 64, 128, 256, 512, 1024, 2048)
    )
    return sorted({min(round_up(min(count, 256), walk.slice_unit), channels) for count in wanted})


def default_schedule(job: Job, limits: Limits) -> Schedule:
    options = slice_options(job)
    slice_channels = options[min(2 + (job.problem.gate == "mask"), len(options) - 1)]
    slices = job.slices(slice_channels)
    held = job.problem.numel * job.problem.dtype.itemsize * job.held_tensors
    rounds = max(1, ceil_div(held, 52_000_000))
    if rounds > slices:
        rounds = 1
    team_size = max(1, min(limits.sms // ceil_div(slices, rounds), ceil_div(job.walk.rows * job.walk.width(slice_channels), 1024)))
    barrier = "none" if team_size == 1 or not job.sums else "grid" if limits.cooperative else "launch"
    return Schedule(slice_channels, team_size, barrier, 512, 227)


def alternatives(job: Job, limits: Limits) -> list[Schedule]:
    return [default_schedule(job, limits)]
