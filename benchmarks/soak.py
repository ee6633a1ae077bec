"""Steps of changing shapes on 8 threads and 2 streams, with results checked along the way.

Fails unless memory levels off and evicted plans are freed. A CUDA graph and some backward passes
from before the first step must still work after their plans have been evicted.

With --jobs, whole fused networks train instead, replayed, with a validation in every round.
"""

import argparse
import ctypes
import gc
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import cudnnfuse
from cudnnfuse._planning import CachedPlan, planner

from . import report, timing
from .checking import Expectation, results_of
from .job_list import JOBS, shrunk
from .norm_layers import fused, layer_inputs, preactivation
from .suites import Layer
from .training import Trainer
from .workload import random_norm
from .yardstick import Yardstick

THREADS, STREAMS, ROUNDS = 8, 2, 10
CHANNELS = (16, 58, 64, 256)
CHECK_EVERY = 20

# Growth allowed over the second half, in MB. Allocators keep some of what is freed.
GROWTH_LIMITS = {"host": 64, "tensors": 1, "reserved": 32}


class Usage(NamedTuple):
    """Memory in MB, and the plans that have not been freed."""

    host: float
    tensors: float
    reserved: float
    device: float  # by every process, loaded code included
    plans: int


def usage(device):
    gc.collect()
    plans = sum(type(thing) is CachedPlan for thing in gc.get_objects())
    ctypes.CDLL(None).malloc_trim(0)  # each thread's heap keeps what a compile once needed
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    sizes = [pages * os.sysconf("SC_PAGE_SIZE"), 0, 0, 0]
    if device.type == "cuda":
        # Torch keeps the most that the threads ever needed at once, which is a matter of chance.
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        tensors = torch.cuda.memory_stats()["requested_bytes.all.current"]
        sizes[1:] = tensors, torch.cuda.memory_reserved(), total - free
    return Usage(*(size / 1e6 for size in sizes), plans)


def random_layers(count, longest_side):
    choices = random.Random(0)
    return [
        Layer(
            (
                choices.randint(2, 16),
                choices.choice(CHANNELS),
                *(choices.randint(3, longest_side) for _ in range(2)),
            ),
            add=choices.random() < 0.5,
            channels_last=choices.random() < 0.75,
        )
        for _ in range(count)
    ]


def norm_for(channels, device):
    return nn.ModuleList([random_norm(nn.BatchNorm2d, channels)]).to(device)


class Worker:
    """One thread's share of the steps, on norms of its own."""

    def __init__(self, stream, device):
        self._stream, self._device = stream, device
        self._norms = {channels: norm_for(channels, device) for channels in CHANNELS}
        self._steps = 0

    def run(self, layers):
        with torch.cuda.stream(self._stream):
            for layer in layers:
                try:
                    self._step(layer)
                except Exception as error:
                    raise RuntimeError(f"at {layer!r}: {error!r}") from error
            counted = sum(norms[0].num_batches_tracked.item() for norms in self._norms.values())
        if counted != self._steps:
            raise AssertionError(f"{self._steps} steps were counted as {counted}")

    def _step(self, layer):
        modules, inputs = self._norms[layer.shape[1]], layer_inputs(layer, self._device)
        is_checked = self._steps % CHECK_EVERY == 0
        expectation = Expectation(modules, inputs, preactivation) if is_checked else None
        grad = expectation.grad if expectation else inputs[0].detach()
        results = results_of(fused(modules, *inputs), modules, inputs, grad)
        if expectation:
            expectation.check(results)
        self._steps += 1


class Survivors:
    """A graph and a pending backward, on a shape that no later step has."""

    def __init__(self, device):
        self._inputs = layer_inputs(Layer((17, 64, 9, 9), add=True), device)
        self._modules, self._device = norm_for(64, device), device
        self._expectation = Expectation(self._modules, self._inputs, preactivation)
        self._graph = None
        with timing.capturable(device):
            self._replayed = self._step()
            if device.type == "cuda":
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                    self._replayed = self._step()
            self._pending = fused(self._modules, *self._inputs)

    def _step(self):
        return self._backward(fused(self._modules, *self._inputs))

    def _backward(self, output):
        return results_of(output, self._modules, self._inputs, self._expectation.grad)

    def check(self):
        with timing.capturable(self._device):
            if self._graph:
                for result in self._replayed:
                    result.fill_(torch.nan)
                self._graph.replay()
                self._expectation.check(self._replayed)
            self._expectation.check(self._backward(self._pending))
            self._pending = fused(self._modules, *self._inputs)


def soak(layers, device):
    """Returns the usage after each round, and the launches of each backend."""
    survivors, launches, usages = Survivors(device), Counter(), []
    streams = [torch.cuda.Stream() if device.type == "cuda" else None for _ in range(STREAMS)]
    workers = [Worker(streams[index % STREAMS], device) for index in range(THREADS)]
    if device.type == "cuda":
        torch.cuda.synchronize()  # the workers' streams do not wait for this one
    with ThreadPoolExecutor(THREADS) as pool:
        for turn in range(ROUNDS):
            shares = [layers[turn::ROUNDS][index::THREADS] for index in range(THREADS)]
            with cudnnfuse.record() as plans:
                list(pool.map(Worker.run, workers, shares))
            launches.update(plan.backend for plan in plans)
            if turn in (ROUNDS // 2 - 1, ROUNDS - 1):  # seldom, as a backward renews its plan
                survivors.check()
            usages.append(usage(device))
    return usages, launches


class Training:
    """One of the jobs. Every round ends on its first step, which is checked against fp32."""

    def __init__(self, job, device):
        self._yardstick = Yardstick(job, device)
        self._yardstick.run_eager()
        self._yardstick.run_exact()
        self._trainer = Trainer(job, "fused-replay", device)  # also on a busy GPU
        self._trainer.first_step()

    def round(self, steps):
        trainer, yardstick = self._trainer, self._yardstick
        for _ in range(steps):
            trainer.step()
        with trainer.validating(), cudnnfuse.record():  # which has it traced in the first round
            for _ in range(steps // 4):
                trainer.step()
        _, plans, outputs = trainer.first_step()
        yardstick.check(yardstick.errors(yardstick.values(trainer, outputs)), False)
        # Gradients land in whichever cached segment is free, and each would keep its whole segment.
        trainer.optimizer.zero_grad()
        return plans


def soak_jobs(jobs, steps, device):
    trainings, launches, usages = [Training(job, device) for job in jobs], Counter(), []
    for _ in range(ROUNDS):
        for training in trainings:
            plans = training.round(steps // ROUNDS // len(jobs))
            launches.update(f"{plan.op}{', replayed' * plan.replayed}" for plan in plans)
        usages.append(usage(device))
    return usages, launches


def faults_in(usages, max_plans):
    halfway, last = usages[ROUNDS // 2 - 1], usages[-1]
    for name, limit in GROWTH_LIMITS.items():
        growth = getattr(last, name) - getattr(halfway, name)
        if growth > limit:
            yield f"{name} memory grew by {growth:.3f} MB over the second half"
    if last.plans > max_plans:
        yield f"{last.plans} plans are alive, but the cache holds {max_plans}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--backend", choices=["auto", "cudnn", "cuda", "torch"], default="auto")
    parser.add_argument("--max-plans", type=int, help="shrink the cache, so that short runs evict")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[], metavar="NAME")
    options = parser.parse_args(arguments)
    device = timing.default_device()
    max_plans = options.max_plans or cudnnfuse.cache_info().max_size
    print(report.describe_machine(device))
    torch.manual_seed(0)
    layers = random_layers(options.steps, longest_side=40 if device.type == "cuda" else 6)
    jobs = [JOBS[name] if device.type == "cuda" else shrunk(JOBS[name]) for name in options.jobs]

    start, before = time.perf_counter(), cudnnfuse.cache_info()
    with (
        cudnnfuse.use_backend(options.backend),
        mock.patch.object(planner._plans, "max_size", max_plans),
    ):
        usages, launches = soak_jobs(jobs, options.steps, device) if jobs else soak(layers, device)
    after = cudnnfuse.cache_info()
    made = after.builds + after.disk_hits - before.builds - before.disk_hits

    lines = [
        [str(turn), *(report.number(size, 1) for size in each[:-1]), str(each.plans)]
        for turn, each in enumerate(usages, 1)
    ]
    report.print_table("after each round: MB, and plans alive", ["", *Usage._fields], lines)
    print(
        f"{options.steps} steps in {time.perf_counter() - start:.0f} s, launches: {dict(launches)}"
    )
    print(f"{made} plans made, {before.size + made - after.size} evicted")
    if faults := list(faults_in(usages, max_plans)):
        sys.exit("\n".join(faults))
    print("Every checked result was right, and memory levelled off.")


if __name__ == "__main__":
    main()
