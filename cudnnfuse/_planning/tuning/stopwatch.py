"""Times plans as replays of CUDA graphs, over enough inputs that none is still in L2."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._backends import Plan
from ..._problem import Problem
from ..._torch_private import tree_leaves
from .operands import Operands, copied

COLD_BYTES = 200 << 20
MAX_COPIES = 256  # inputs too small to outgrow L2 by then are bound by latency anyway

Laps = Callable[[int], list[float]]
"""Runs a plan for so many laps, and returns the microseconds that a call took in each."""


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """With the collector paused: destroying an old graph would invalidate the capture."""
    was_collecting = gc.isenabled()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
        graph.capture_end()


def copies_needed(operands: Operands, l2_bytes: int) -> int:
    size = sum(leaf.nbytes for leaf in tree_leaves(operands) if isinstance(leaf, Tensor))
    return min(max(-(-max(COLD_BYTES, 4 * l2_bytes) // size), 2), MAX_COPIES)


class Stopwatch:
    """For the plans of one problem. Their graphs share one memory pool, as they never overlap."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self._device = problem.device
        l2_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        self._calls = [copied(operands, problem) for _ in range(copies_needed(operands, l2_bytes))]
        self._pool = torch.cuda.graph_pool_handle()
        # A graph runs its plan's code, and the pool ends with its last graph.
        self._kept: list[tuple[torch.cuda.CUDAGraph, Plan]] = []
        torch.cuda.empty_cache()  # the allocator cannot give memory back during a capture

    def laps_of(self, plan: Plan) -> Laps:
        graph = self._capture(plan)
        return lambda count: self._replay(graph, count)

    def _capture(self, plan: Plan) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which empties the allocator's cache for every candidate.
        graph = torch.cuda.CUDAGraph()
        self._kept.append((graph, plan))
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(_capture_stream(self._device)):
            plan.run(*self._calls[0])  # whatever a plan sets up for a stream is not to be timed
            torch.cuda.synchronize()
            with _capturing(graph, self._pool):
                # Held until the end, so that every call writes to cold memory too.
                results = [plan.run(*operands) for operands in self._calls]
            del results
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
        with torch.cuda.device(self._device):
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
            for mark in marks:  # the replay before the first mark is not timed
                graph.replay()
                mark.record()
            marks[-1].synchronize()
        calls = len(self._calls)
        return [start.elapsed_time(end) * 1000 / calls for start, end in pairwise(marks)]
