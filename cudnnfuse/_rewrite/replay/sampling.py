"""Measures a call that runs eagerly, to decide whether a capture would pay and fit."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import memory
from .requests import ObservedBackward


class Timing(NamedTuple):
    host_ms: float
    start: torch.cuda.Event
    end: torch.cuda.Event

    def host_share(self) -> float:
        """Near 1 if the GPU waited for each launch."""
        self.end.synchronize()
        return self.host_ms / max(self.start.elapsed_time(self.end), 1e-3)


class Sample(NamedTuple):
    timing: Timing | None
    saved_bytes: int
    saved_large_bytes: int  # the part that is in large blocks
    step_bytes: int  # the job's peak memory, less what was allocated before this call
    backward: ObservedBackward


def sampled_call(
    function: Callable[..., Any], inputs: Sequence[Any], device: torch.device, is_timed: bool
) -> tuple[Any, Sample]:
    before = memory.counters(device)
    results, timing = _timed(function, inputs, device) if is_timed else (function(*inputs), None)
    after = memory.counters(device)
    saved = max(after.allocated - before.allocated, 0)
    large = max(after.allocated_large - before.allocated_large, 0)
    step = memory.peak(device) - before.allocated
    return results, Sample(timing, saved, large, step, ObservedBackward(results, inputs))


def _timed(
    function: Callable[..., Any], inputs: Sequence[Any], device: torch.device
) -> tuple[Any, Timing]:
    stream = torch.cuda.current_stream(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if not stream.query():  # a full queue would block the host, and make it look slow
        stream.record_event().synchronize()
    start.record(stream)
    began = time.perf_counter()
    results = function(*inputs)
    host_ms = (time.perf_counter() - began) * 1e3
    end.record(stream)
    return results, Timing(host_ms, start, end)
