"""Training jobs: `fuse` beside eager, torch.compile and its reduce-overhead mode.

A step is forward and loss in the job's precision, backward, fused SGD and `zero_grad`, with a
GradScaler in fp16. Each peer's first step, and the same step again after warm-up, is checked
against a wider precision. The clock is the median of five rounds of four steps, and GPU time is the
sum of the kernels' times. The lead is torch.compile's GPU time over a peer's clock. Without a GPU
the jobs shrink to a size that only shows that the benchmark runs.

For multi-scale and faster-rcnn, which go round ten sizes, the clock is the mean of twenty steps
after seventy. For changing-sizes, in which no size recurs, it is that of twenty after twenty.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import torch

from .job_list import GROUPS, JOBS, shrunk
from .job_worker import Method, Result, Task, measure, measure_first_step
from .report import describe_machine, number, print_table, without_nan
from .timing import default_device
from .training import INDUCTOR_PEERS, WRAPPERS, kernel_table
from .workers import DROPPED, Pool

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUDNNFUSE_CACHE_DIR")
SLOWEST_TO_PREPARE = (
    "densenet121",
    "diffusion-unet",
    "ecapa",
    "resnet50-256",
    "resnet50-32",
    "changing-sizes",
    "multi-scale",
    "faster-rcnn",
)
COMPILE_THREADS = 4  # in each process; Inductor's default is one for every core
USABLE_MEMORY = 0.95


class Board:
    """Every result as it stands, on the screen and in the JSON file."""

    def __init__(self, rows, machine, json_path, kernels_path=None):
        self.results = {row: Result(*row) for row in rows}
        self.machine, self.json_path, self.kernels_path = machine, json_path, kernels_path
        self.started = time.monotonic()
        self.to_retry = []

    def update(self, result):
        before = self.results[result.job, result.peer]
        self.results[result.job, result.peer] = result
        if result.is_finished:
            outcome = result.failure or result.wrong or "checked"
            self.say(f"{result}: {self.figures_of(result)}; {outcome}")
        elif result.errors and not before.errors:
            errors = ", ".join(f"{name} {error:.2g}" for name, error in result.errors.items())
            self.say(f"{result}: first step {result.first_step_s:.1f} s; errors: {errors}")
        if result.is_finished or result.failure:
            self.save()  # not at every round: the host must be quiet then

    def figures_of(self, result):
        figures = f"clock {number(result.clock_ms, 2)} ms, GPU {number(result.gpu_ms, 2)} ms"
        return f"{figures}, peak {number(result.peak_gb, 2)} GB, replayed {replayed(result)}"

    def note_loss(self, task, why):
        """Peers that shared a lost process get one each, since only one may be to blame."""
        for peer in task.peers:
            result = self.results[task.name, peer]
            if result.failure or result.is_finished:
                continue
            result.failure, result.is_finished = why, True
            self.update(result)
            if len(task.peers) > 1 and why != DROPPED:
                self.to_retry.append(task._replace(peers=(peer,), yardstick_file=None))

    def say(self, line):
        print(f"[{time.monotonic() - self.started:4.0f} s] {line}", flush=True)

    def save(self):
        if self.json_path:
            figures = [asdict(result, dict_factory=without_nan) for result in self.results.values()]
            text = json.dumps({"machine": self.machine, "results": figures}, indent=1)
            self.json_path.write_text(text)
        if self.kernels_path:
            tables = [kernel_table(result) for result in self.results.values() if result.kernels]
            self.kernels_path.write_text("".join(f"{table}\n\n" for table in tables))

    def print_summary(self):
        def of_peer(result, peer, figure):
            other = self.results.get((result.job, peer))
            return getattr(other, figure) if other else math.nan

        def against(result, peer, figure):
            return ratio(of_peer(result, peer, figure), result.clock_ms)

        columns = {
            "clock, ms": lambda result: number(result.clock_ms, 2),
            "GPU, ms": lambda result: number(result.gpu_ms, 2),
            "clock/GPU": lambda result: ratio(result.clock_ms, result.gpu_ms),
            "x eager": lambda result: against(result, "eager", "clock_ms"),
            "lead": lambda result: against(result, "compile", "gpu_ms"),
            "x reduce-overhead": lambda result: against(result, "reduce-overhead", "clock_ms"),
            "clock/fused": lambda result: ratio(
                result.clock_ms, of_peer(result, "fused", "clock_ms")
            ),
            "peak, GB": lambda result: number(result.peak_gb, 2),
            "held, GB": lambda result: number(result.held_gb, 2),
            "reserved, GB": lambda result: number(result.reserved_gb, 2),
            "plans": lambda result: str(sum(result.backends.values())),
            "replayed": replayed,
            "check": verdict,
        }
        lines = [[str(r), *(cell(r) for cell in columns.values())] for r in self.results.values()]
        print_table("Training step (x: this clock is so many times as fast)", ["", *columns], lines)


class FirstStepBoard(Board):
    def figures_of(self, result):
        return f"first step {number(result.first_step_s, 1)} s"

    def print_summary(self):
        lines = [[str(r), number(r.first_step_s, 1), verdict(r)] for r in self.results.values()]
        print_table("First step, with empty caches", ["", "seconds", "check"], lines)


def ratio(numerator, denominator):
    return number(numerator / denominator if denominator else math.nan, 3)


def replayed(result):
    if result.replayed is None:
        return "-"
    return {0: "no", 1: "yes"}.get(result.replayed, f"{result.replayed:.0%}")


def verdict(result):
    if result.failure:
        return "dropped" if result.failure == DROPPED else "FAILED"
    return "WRONG" if result.wrong else "ok"


def peers_of(name, peers):
    """torch.compile would compile anew for each of many sizes."""
    return [peer for peer in peers if len(JOBS[name].sizes) == 1 or peer not in INDUCTOR_PEERS]


def job_for(name, options, on_gpu):
    job = JOBS[name] if on_gpu else shrunk(JOBS[name])
    return replace(job, channels_last=options.layout == "channels-last") if options.layout else job


def plan_tasks(options, on_gpu, folder):
    """A task for each job's quick peers, which also takes the fp32 step, and one for each other."""
    method = Method() if on_gpu else Method(warm_up_steps=1, rounds=1, steps=1)
    method = method._replace(kernels_shown=options.profile)
    quick, compiled = [], []
    # A fused peer that uses Inductor is not worth a second wave of processes by itself.
    has_slow_phase = any(peer in INDUCTOR_PEERS for peer in options.peers)
    for name in sorted(options.jobs, key=lambda name: name not in SLOWEST_TO_PREPARE):
        job, peers = job_for(name, options, on_gpu), peers_of(name, options.peers)
        slow = [peer for peer in peers if has_slow_phase and job.uses_inductor(peer)]
        file = Path(folder, f"{name}.pt") if slow else None
        others = tuple(peer for peer in peers if peer not in slow)
        groups = [(peer,) for peer in others] if job.timed_steps else [others]
        quick += [Task(name, job, group, method, file) for group in groups]
        compiled += [Task(name, job, (peer,), method, file) for peer in slow]
    return quick, compiled


def time_steps(board, options, on_gpu):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(COMPILE_THREADS))
    # No memory to share out on a CPU, so there one process runs at a time.
    memory_gb = USABLE_MEMORY * torch.cuda.mem_get_info()[0] / 1e9 if on_gpu else 0
    pool = Pool(measure, memory_gb, board.started + options.deadline, board.update, board.note_loss)
    with tempfile.TemporaryDirectory() as folder:
        quick, compiled = plan_tasks(options, on_gpu, folder)
        pool.run(quick)
        pool.run(board.to_retry)
        pool.run(compiled)


def time_first_steps(board, options, on_gpu):
    """Each peer has the machine to itself, in a new process that inherits empty caches."""
    deadline = board.started + options.deadline
    pool = Pool(measure_first_step, 0, deadline, board.update, board.note_loss)
    for name, peer in board.results:
        with tempfile.TemporaryDirectory() as folder:
            caches = {cache: str(Path(folder, cache.lower())) for cache in CACHES}
            with mock.patch.dict(os.environ, caches):
                pool.run([Task(name, job_for(name, options, on_gpu), (peer,), Method())])


def parse_options(arguments, on_gpu):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    add = parser.add_argument
    add(
        "--jobs",
        nargs="+",
        choices=[*GROUPS, *JOBS],
        default=["ten"],
        metavar="NAME",
        help="jobs or groups of them. "
        + "".join(f"{group}: {', '.join(names)}. " for group, names in GROUPS.items())
        + "In no group: "
        + ", ".join(name for name in JOBS if not any(name in group for group in GROUPS.values())),
    )
    add(
        "--layout",
        choices=("channels-first", "channels-last"),
        help="of every job's model and inputs, in place of the job's own",
    )
    default_peers = ["eager", "compile", "reduce-overhead"] if on_gpu else ["eager"]
    add("--peers", nargs="+", choices=WRAPPERS, default=[*default_peers, "fused"])
    add(
        "--deadline",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="then drop the peers that are still preparing, and time the rest",
    )
    add(
        "--first-step",
        action="store_true",
        help="time only the first step, in a new process with empty caches and no cudnn.benchmark",
    )
    add("--profile", type=int, nargs="?", const=20, default=0, metavar="N", help="top N kernels")
    add("--json", type=Path, metavar="FILE", help="also write every figure here, as it arrives")
    add("--kernels", type=Path, metavar="FILE", help="list every kernel of each peer's step here")
    options = parser.parse_args(arguments)
    options.jobs = [name for chosen in options.jobs for name in GROUPS.get(chosen, [chosen])]
    options.jobs, options.peers = (list(dict.fromkeys(v)) for v in (options.jobs, options.peers))
    if not options.deadline >= 0 or options.profile < 0:
        parser.error("--deadline and --profile must not be negative")
    if idle := [name for name in options.jobs if not peers_of(name, options.peers)]:
        parser.error(f"{idle[0]} does not run under torch.compile: choose another peer")
    return options


def main(arguments=None):
    device = default_device()
    on_gpu = device.type == "cuda"
    options = parse_options(arguments, on_gpu)
    rows = [(name, peer) for name in options.jobs for peer in peers_of(name, options.peers)]
    kind, run = (FirstStepBoard, time_first_steps) if options.first_step else (Board, time_steps)
    board = kind(rows, describe_machine(device), options.json, options.kernels)
    board.save()  # a path that cannot be written fails before the work
    board.say(board.machine)
    run(board, options, on_gpu)
    board.print_summary()
    failures = [result for result in board.results.values() if verdict(result) != "ok"]
    if failures:
        sys.exit("\n".join(f"{verdict(r)} {r}: {r.failure or r.wrong}" for r in failures))


if __name__ == "__main__":
    main()
