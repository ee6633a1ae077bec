"""Device time, host time and memory of one call.

Device time is the median over replays of a CUDA graph that cycles through enough inputs to keep
the L2 cache cold. On the CPU the clock stands in for it, which only shows that a benchmark runs.
"""

import math
import statistics
import time
from contextlib import nullcontext
from functools import cache
from itertools import pairwise

import torch

COLD_BYTES = 200e6
FLOOR_BYTES_PER_US = 3.0e6  # what an elementwise kernel reaches on an H100
REPLAYS = 11


def default_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def copies_for_cold_cache(input_bytes, device):
    """How many sets of inputs a graph must cycle through."""
    return math.ceil(COLD_BYTES / input_bytes) if device.type == "cuda" else 1


@cache
def _capture_stream():
    return torch.cuda.Stream()


def capturable(device):
    """Work on the stream that graphs are captured on: autograd ties each leaf to a stream."""
    if device.type != "cuda":
        return nullcontext()
    _capture_stream().wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(_capture_stream())


def device_time(steps, device, replays=REPLAYS):
    """Microseconds per step, and the first step's result from the last replay.

    `steps` are calls without arguments, one for each set of inputs, already warmed up inside
    `capturable`. Their results must be detached from autograd.
    """
    if device.type != "cuda":
        start = time.perf_counter()
        results = [step() for step in steps]
        return (time.perf_counter() - start) * 1e6 / len(steps), results[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        results = [step() for step in steps]  # all kept, so that outputs are as cold as inputs
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()  # uploads the graph, and lets the host run ahead
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
    return milliseconds * 1e3 / len(steps), results[0]


def host_time(call, device, rounds=7, calls=20):
    """Microseconds of host time per call, in bursts too short to fill the launch queue."""
    times = []
    for _ in range(rounds):
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def _requested_bytes(which):
    """Requested, not allocated: the allocator's rounding depends on what it has cached."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def held_bytes(forward, device):
    """What a forward pass leaves allocated for backward, beyond its output. NaN on the CPU."""
    if device.type != "cuda":
        return math.nan
    before = _requested_bytes("current")
    output = forward()
    return _requested_bytes("current") - before - output.nbytes


def peak_bytes(step, device):
    """The most that a step has allocated at once. NaN on the CPU."""
    if device.type != "cuda":
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = _requested_bytes("current")
    step()
    return _requested_bytes("peak") - before
