"""Graphs use only memory that they hold, and a job that fits in stock fits fused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cudnnfuse
from cudnnfuse._rewrite.replay import allocator, memory, pool

from . import emulator
from .loops import STEPS, batch, compare_loop, network, plain_step

CONFIG = "PYTORCH_CUDA_ALLOC_CONF"
EXPANDABLE = {CONFIG: "expandable_segments:True"}
ON_BOTH = [
    "phases_with_replay",
    "cublas_workspaces_are_cleared",
    "memory_is_freed_while_a_replay_runs",
    "the_cache_is_emptied_at_every_step",
    "the_cache_is_emptied_before_every_backward",
    "a_gradient_penalty_costs_no_capture",
    "adam_s_state_comes_late",
    "a_metric_needs_most_of_the_card",
    "the_model_leaves_the_gpu",
    "twenty_small_models",
]
PROGRAMS = [
    *((name, environment) for name in ON_BOTH for environment in ({}, EXPANDABLE)),
    ("the_loss_may_use_backward_s_memory", {}),
    ("large_temporaries_do_not_fragment_the_pool", {}),
    ("phases_with_replay", {CONFIG: "max_split_size_mb:32,garbage_collection_threshold:0.6"}),
    ("phases_without_replay", {CONFIG: "backend:cudaMallocAsync"}),
    ("phases_without_replay", {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    ("phases_on_a_pluggable_allocator", {}),
    ("steps_in_the_user_s_pool", {}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "environment"), PROGRAMS, ids=str)
def test_a_program(name, environment):
    run = subprocess.run(
        [sys.executable, "-m", "tests.rewrite.replay.programs", name],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    print(run.stdout)
    assert run.stdout.endswith("passed\n"), run.stderr[-3000:]


def test_another_allocator_is_never_asked_for_its_statistics(launches, monkeypatch):
    emulator.install(monkeypatch)
    monkeypatch.setattr(allocator, "is_native", lambda: False)
    monkeypatch.delattr(allocator, "counters")
    net = network("cpu")
    assert "torch's own allocator" in cudnnfuse.explain(net, batch(net)).regions[0].replay_obstacle
    assert compare_loop(net, plain_step, launches) == [0] * STEPS


class Cache:
    """The caching allocator, as far as a pool can tell: whole blocks, lowest address first."""

    def __init__(self):
        self.sizes, self.free, self.top, self.mallocs, self.retries = {}, set(), 0, 0, 0

    def allocate(self, size, stream=0):
        address = min((at for at in self.free if self.sizes[at] == size), default=None)
        if address is None:
            address, self.top, self.mallocs = self.top + 1, self.top + size, self.mallocs + 1
            self.sizes[address] = size
        self.free.discard(address)
        return address

    def empty(self):
        while self.free:
            del self.sizes[self.free.pop()]

    def blocks(self, streams):
        return [
            allocator.Block(0, at, size, at in self.free, size <= 1 << 20, False)
            for at, size in self.sizes.items()
        ]

    @property
    def in_use(self):
        return self.sizes.keys() - self.free


@pytest.fixture
def cache(monkeypatch):
    adopt, cache = pool.Pool.reserve_free_blocks, Cache()
    emulator.install(monkeypatch)

    def counters(device):
        return allocator.Counters(0, 0, 0, cache.mallocs, 0, cache.retries, True)

    monkeypatch.setattr(pool.Pool, "reserve_free_blocks", adopt)
    monkeypatch.setattr(pool, "allocate_bytes", cache.allocate)
    monkeypatch.setattr(pool, "free_bytes", cache.free.add)
    monkeypatch.setattr(allocator, "blocks", cache.blocks)
    monkeypatch.setattr(allocator, "counters", counters)
    return cache


LARGE, SMALL = 20 << 20, 1 << 20


def captured(cache, *sizes, for_backward=()):
    """A reservation, and the addresses that its graphs would point to."""
    reservation = pool.Reservation(pool.Pool.current(torch.device("cpu")))
    _lease = reservation.pool.lease()
    cache.empty()
    addresses, of_forward = list(map(cache.allocate, sizes)), cache.blocks(())
    addresses += map(cache.allocate, for_backward)
    cache.free.update(addresses)
    assert reservation.pool.reserve_free_blocks(reservation, of_forward)
    return reservation, addresses


def test_large_blocks_are_held_only_during_a_step(cache):
    reservation, (large, small) = captured(cache, LARGE, SMALL)
    assert cache.in_use == {small}
    lease = reservation.pool.lease(reservation)
    assert cache.in_use == {large, small}
    del lease
    assert cache.in_use == {small}
    del reservation
    assert cache.in_use == set()


def test_backward_s_own_blocks_are_held_only_from_its_start(cache):
    reservation, (first, second) = captured(cache, LARGE, for_backward=[LARGE])
    lease = reservation.pool.lease(reservation)
    assert cache.in_use == {first}
    reservation.pool.hold_for_backward()
    assert cache.in_use == {first, second} and not reservation.is_evicted
    del lease
    assert cache.in_use == set()
    captured(cache, LARGE)  # which empties the cache
    assert second in cache.sizes


def test_a_later_segment_s_capture_leaves_them_free(cache):
    reservation, (first, _) = captured(cache, LARGE, for_backward=[LARGE])
    lease = reservation.pool.lease(reservation)
    with reservation.pool.claimed_for_capture():
        pool.lease_all()
    assert lease and cache.in_use == {first}


def test_blocks_that_were_lost_before_a_backward_are_held_from_forward_on(cache):
    reservation, (first, _) = captured(cache, LARGE, for_backward=[LARGE])
    lease = reservation.pool.lease(reservation)
    cache.empty()
    reservation.pool.hold_for_backward()
    assert reservation.is_evicted and cache.in_use == {first}
    del reservation, lease
    reservation, addresses = captured(cache, LARGE, for_backward=[LARGE])
    lease = reservation.pool.lease(reservation)
    assert lease and cache.in_use == set(addresses)


def test_other_free_blocks_are_passed_over(cache):
    (first, _), (second, addresses) = captured(cache, LARGE, LARGE), captured(cache, LARGE)
    del first
    lease = second.pool.lease(second)
    assert lease and cache.in_use == set(addresses)


@pytest.mark.parametrize("cause", ["the blocks were freed", "the job has grown"])
def test_graphs_are_lost_with_their_memory(cache, cause, monkeypatch):
    (large, _), (small, addresses) = captured(cache, LARGE), captured(cache, SMALL)
    if cause == "the blocks were freed":
        cache.empty()
    else:
        cache.mallocs += 1
        monkeypatch.setitem(memory._peaks, torch.device("cpu"), emulator.CAPACITY)
    assert large.pool.lease(large) is None
    assert large.is_evicted and small.pool.lease(small)
    assert cache.in_use == set(addresses)


@pytest.mark.parametrize(
    ("size", "runs_out", "is_held"),
    [(LARGE, False, True), (LARGE, True, False), (emulator.CAPACITY // 8, False, False)],
)
def test_a_small_pool_stays_if_the_user_keeps_emptying_the_cache(cache, size, runs_out, is_held):
    for _ in range(pool.EARLY_EVICTIONS_BEFORE_HOLDING + 1):
        reservation, _ = captured(cache, size)
        cache.empty()
        cache.retries += runs_out
        has_survived = reservation.pool.lease(reservation) is not None
    assert has_survived == is_held
