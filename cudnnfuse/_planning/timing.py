"""Times a plan as replays of a CUDA graph, over enough inputs that none is still in L2."""

import math
from functools import cache, cached_property
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

from .._runtime import Plan
from .._runtime.cuda.graphs import without_garbage_collection
from .._torch_private import tree_leaves
from .backends import sample_operands
from .problem import Problem

COLD_BYTES = 200 << 20
MAX_COPIES = 256  # inputs too small to outgrow L2 by then are bound by latency anyway
REPLAYS = 11
# cuDNN's fallback engines can be a thousand times too slow. One call of such a plan is enough, once
# it takes this many times the best so far, and these microseconds more for the host's share.
HOPELESS, HOST_MICROSECONDS = 10, 3000


def copies_needed(operands: object, l2_bytes: int) -> int:
    size = sum(leaf.nbytes for leaf in tree_leaves(operands) if isinstance(leaf, Tensor))
    return min(max(-(-max(COLD_BYTES, 4 * l2_bytes) // size), 2), MAX_COPIES)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Timer:
    def __init__(self, problem: Problem[Any]) -> None:
        self._problem, self._best = problem, math.inf

    @cached_property
    def _calls(self) -> list[tuple[Any, ...]]:
        first = sample_operands(self._problem)
        l2_bytes = torch.cuda.get_device_properties(self._problem.device).L2_cache_size
        others = range(copies_needed(first, l2_bytes) - 1)
        return [first, *(sample_operands(self._problem) for _ in others)]

    def microseconds(self, plan: Plan[Any]) -> float:
        calls = self._calls
        with torch.cuda.device(self._problem.device):
            graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._problem.device)
            torch.cuda.synchronize()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            with torch.cuda.stream(stream):  # a plan may set things up for a new stream
                start.record()
                plan.run(*calls[0])
                end.record()
            end.synchronize()
            once = float(start.elapsed_time(end)) * 1000
            if once > HOPELESS * self._best + HOST_MICROSECONDS:
                return once
            capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            with without_garbage_collection(), capture:
                # The results are kept until the end, so that every call writes to cold memory too.
                results = [plan.run(*operands) for operands in calls]
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
            for mark in marks:  # the replay before the first mark is not timed
                graph.replay()
                mark.record()
            marks[-1].synchronize()
        each = float(median(a.elapsed_time(b) for a, b in pairwise(marks))) * 1000 / len(results)
        self._best = min(self._best, each)
        return each
