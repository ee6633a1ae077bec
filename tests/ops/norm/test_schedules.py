"""Launch shapes are sound for any problem on any GPU."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnnfuse._kernels.norm.geometry import Geometry, Schedule
from cudnnfuse._kernels.norm.schedules import _candidates, _shapes, alternatives, default_schedule
from cudnnfuse._kernels.structs import divider
from cudnnfuse._ops import RELU
from cudnnfuse._ops.norm.variant import tiling_of, work_of
from cudnnfuse._runtime import Refusal
from cudnnfuse._runtime.cuda.driver import Limits
from tests.ops.problems import DIRECTIONS, problem

H100 = Limits(132, 227 << 10, 50 << 20, cooperative=True, clusters=True)
GPUS = {
    "H100": H100,
    "H100 with no cooperative launch": H100._replace(cooperative=False),
    "H100 with one SM to spare": H100._replace(sms=1),
    "A100": Limits(108, 163 << 10, 40 << 20, True, clusters=False, sm_bandwidth=14_400),
    "RTX 4090": Limits(128, 99 << 10, 72 << 20, True, clusters=False, sm_bandwidth=7_900),
    "RTX 5090": Limits(170, 99 << 10, 96 << 20, True, clusters=True, sm_bandwidth=10_500),
    "T4": Limits(40, 64 << 10, 4 << 20, True, clusters=False, sm_bandwidth=8_000),
}

sizes = st.one_of(st.integers(1, 300), st.sampled_from([511, 512, 2048, 65544]))
problems = st.builds(
    problem,
    direction=st.sampled_from(DIRECTIONS),
    shape=st.tuples(st.integers(1, 512), sizes, st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    channels_last=st.booleans(),
    alignment=st.sampled_from([4, 8, 16, 16]),
    activation=st.just(RELU),
    source=st.sampled_from(["batch", "running"]),
    residual=st.sampled_from([None, "plain", "batch"]),
)


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(problem=problems)
def test_every_offered_schedule_fits_the_gpu(gpu, problem):
    check_offered_schedules(problem, GPUS[gpu])


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(problem=problems, width=st.sampled_from([1, 4, 10, 30, 65, 521, 2048]))
def test_group_norms_have_schedules_too(gpu, problem, width):
    batch, groups, *sides = problem.shape
    groups = groups % 40 + 1
    shape = batch, groups * width, *sides
    check_offered_schedules(
        problem.replace(shape=shape, source="batch", num_groups=groups), GPUS[gpu]
    )


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(problem=problems)
def test_the_shapes_that_sizes_share_are_each_sizes_own(gpu, problem):
    work, limits = work_of(problem), GPUS[gpu]
    shared = [each.schedule for each in _candidates(work, limits)[1]]
    assert shared in [list(_shapes(work, limits, is_small)) for is_small in (False, True)]


def check_offered_schedules(problem, limits):
    work = work_of(problem)
    schedules = alternatives(work, limits)
    assert schedules[0] == default_schedule(work, limits)
    for schedule in schedules:
        geometry = Geometry(work, Schedule.of(json.loads(json.dumps(schedule.knobs()))), limits)
        grid = geometry.grid
        assert grid.threads % 32 == 0 and schedule.slice_channels <= grid.threads <= 512
        assert grid.shared_bytes <= limits.shared_bytes
        assert not grid.cooperative or (limits.cooperative and grid.blocks <= limits.sms)
        assert grid.cluster == 1 or limits.clusters
        assert geometry.steps * geometry.height * schedule.group_size >= work.tiling.rows
        assert geometry.launches()


@pytest.mark.parametrize(
    ("shape", "channels_last", "kind", "lanes"),
    [
        ((8, 64, 56, 56), True, "Columns", 8),
        ((8, 58, 28, 28), True, "Interleaved", 8),
        ((3, 58, 7, 7), True, "Columns", 2),
        ((8, 64, 56, 56), False, "Planes", 8),
        ((8, 64, 7, 7), False, "Interleaved", 8),
        ((8, 64, 65, 65), False, "OddPlanes", 4),
    ],
)
def test_accesses_are_as_wide_as_the_layout_allows(shape, channels_last, kind, lanes):
    tiling = tiling_of(problem(shape=shape, channels_last=channels_last))
    assert (tiling.kind, tiling.lanes) == (kind, lanes)


def test_the_estimate_follows_the_bandwidth_and_is_as_fitted_on_an_h100():
    shapes = [(n, c, side, side) for n in (8, 256) for c in (64, 1024) for side in (7, 14, 56)]

    def schedules(sm_bandwidth):
        limits = H100._replace(sm_bandwidth=sm_bandwidth)
        return [alternatives(work_of(problem(shape=shape)), limits) for shape in shapes]

    assert schedules(3_352_320 / 132) == schedules(0) != schedules(8_000)


def test_too_little_shared_memory_is_a_refusal():
    with pytest.raises(Refusal, match="1024 bytes of shared memory"):
        default_schedule(work_of(problem()), H100._replace(shared_bytes=1024))


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((256, 256, 14, 14), 0),
        ((64, 512, 8, 8), 32),
        ((64, 128, 32, 32), 32),
        ((2, 128, 32768), 128),
    ],
)
def test_a_layer_that_fits_on_chip_is_read_once(shape, groups):
    work = work_of(problem(shape=shape, num_groups=groups))
    geometry = Geometry(work, default_schedule(work, H100), H100)
    assert geometry.held_steps == geometry.steps


@pytest.mark.parametrize(
    "fields",
    [
        {"slice_channels": 12},
        {"slice_channels": 0},
        {"slice_channels": 64.0},
        {"group_size": 133},
        {"group_size": -1},
        {"barrier": "none"},
        {"barrier": "cluster"},
        {"barrier": "spin"},
        {"threads": 1024},
        {"threads": 32},
        {"evict_first": "yes"},
    ],
    ids=str,
)
def test_a_stored_schedule_that_does_not_fit_is_refused(fields):
    work, good = work_of(problem()), Schedule(64, 132, "grid")
    assert Geometry(work, good, H100).grid.blocks == 132
    with pytest.raises(Refusal):
        Geometry(work, good._replace(**fields), H100)


def test_knobs_are_the_fields_of_a_schedule():
    assert Schedule.of({"slice_channels": 64, "group_size": 2, "barrier": "grid"})[:2] == (64, 2)
    with pytest.raises(Refusal, match="not a schedule"):
        Schedule.of({"slice_channels": 64, "team_size": 2, "barrier": "grid"})


@settings(max_examples=500, derandomize=True, database=None)
@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_division_by_multiplication_is_exact(number, divisor):
    multiplier, shift = divider(divisor)
    assert (((number * multiplier >> 32) + number) % 2**32) >> shift == number // divisor
