"""Ten training jobs: `fuse` beside eager, torch.compile and its reduce-overhead mode.

A step is forward and loss under bf16 autocast, backward, fused SGD and `zero_grad`. Each peer's
first step, and the same step again after warm-up, is checked against fp32. The clock is the median
of five rounds of four steps, and GPU time is the sum of the kernels' times. Without a GPU the jobs
shrink to a size that only shows that the benchmark runs.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch

from .job_list import JOBS, TEN_JOBS, shrunk
from .job_worker import Method, Result, Task, measure
from .report import describe_machine, number, print_table, without_nan
from .timing import default_device
from .training import INDUCTOR_PEERS
from .workers import DROPPED, Pool

PEERS = ("eager", "compile", "reduce-overhead", "fused", "fused-no-replay")
SLOWEST_TO_PREPARE = ("densenet121", "resnet50-256", "resnet50-32", "changing-sizes")
COMPILE_THREADS = 4  # in each process; Inductor's default is one for every core
USABLE_MEMORY = 0.95


class Board:
    """Every result as it stands, on the screen and in the JSON file."""

    def __init__(self, rows, machine, json_path):
        self.results = {row: Result(*row) for row in rows}
        self.machine, self.json_path = machine, json_path
        self.started = time.monotonic()
        self.to_retry = []

    def update(self, result):
        before = self.results[result.job, result.peer]
        self.results[result.job, result.peer] = result
        if result.is_finished:
            figures = f"clock {number(result.clock_ms, 2)} ms, GPU {number(result.gpu_ms, 2)} ms"
            figures += f", peak {number(result.peak_gb, 2)} GB, replayed {replayed(result)}"
            self.say(f"{result}: {figures}; {result.failure or result.wrong or 'checked'}")
        elif result.errors and not before.errors:
            errors = ", ".join(f"{name} {error:.2g}" for name, error in result.errors.items())
            self.say(f"{result}: first step {result.first_step_s:.1f} s; against fp32: {errors}")
        if result.is_finished or result.failure:
            self.save()  # not at every round: the host must be quiet then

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

    def print_summary(self):
        def against(result, peer, figure):
            other = self.results.get((result.job, peer))
            return ratio(getattr(other, figure) if other else math.nan, result.clock_ms)

        columns = {
            "clock, ms": lambda result: number(result.clock_ms, 2),
            "GPU, ms": lambda result: number(result.gpu_ms, 2),
            "clock/GPU": lambda result: ratio(result.clock_ms, result.gpu_ms),
            "x eager": lambda result: against(result, "eager", "clock_ms"),
            "x compile's GPU": lambda result: against(result, "compile", "gpu_ms"),
            "x reduce-overhead": lambda result: against(result, "reduce-overhead", "clock_ms"),
            "peak, GB": lambda result: number(result.peak_gb, 2),
            "held, GB": lambda result: number(result.held_gb, 2),
            "replayed": replayed,
            "check": verdict,
        }
        lines = [[str(r), *(cell(r) for cell in columns.values())] for r in self.results.values()]
        print_table("Training step (x: this clock is so many times as fast)", ["", *columns], lines)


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


def plan_tasks(options, on_gpu, folder):
    """A task for each job's quick peers, which also takes the fp32 step, and one for each other."""
    method = Method() if on_gpu else Method(warm_up_steps=1, rounds=1, steps=1)
    method = method._replace(kernels_shown=options.profile)
    quick, compiled = [], []
    for name in sorted(options.jobs, key=lambda name: name not in SLOWEST_TO_PREPARE):
        job, peers = JOBS[name] if on_gpu else shrunk(JOBS[name]), peers_of(name, options.peers)
        slow = [peer for peer in peers if peer in INDUCTOR_PEERS]
        file = Path(folder, f"{name}.pt") if slow else None
        quick.append(Task(name, job, tuple(p for p in peers if p not in slow), method, file))
        compiled += [Task(name, job, (peer,), method, file) for peer in slow]
    return quick, compiled


def parse_options(arguments, on_gpu):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    add = parser.add_argument
    add(
        "--jobs",
        nargs="+",
        choices=JOBS,
        default=list(TEN_JOBS),
        metavar="NAME",
        help=f"{', '.join(TEN_JOBS)}; and only when named, "
        + ", ".join(name for name in JOBS if name not in TEN_JOBS),
    )
    default_peers = ["eager", "compile", "reduce-overhead"] if on_gpu else ["eager"]
    add("--peers", nargs="+", choices=PEERS, default=[*default_peers, "fused"])
    add(
        "--deadline",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="then drop the peers that are still preparing, and time the rest",
    )
    add("--profile", type=int, nargs="?", const=20, default=0, metavar="N", help="top N kernels")
    add("--json", type=Path, metavar="FILE", help="also write every figure here, as it arrives")
    options = parser.parse_args(arguments)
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
    board = Board(rows, describe_machine(device), options.json)
    board.save()  # a path that cannot be written fails before the work
    board.say(board.machine)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(COMPILE_THREADS))
    # No memory to share out on a CPU, so there one process runs at a time.
    memory_gb = USABLE_MEMORY * torch.cuda.mem_get_info()[0] / 1e9 if on_gpu else 0
    pool = Pool(measure, memory_gb, board.started + options.deadline, board.update, board.note_loss)
    with tempfile.TemporaryDirectory() as folder:
        quick, compiled = plan_tasks(options, on_gpu, folder)
        pool.run(quick)
        pool.run(board.to_retry)
        pool.run(compiled)
    board.print_summary()
    failures = [result for result in board.results.values() if verdict(result) != "ok"]
    if failures:
        sys.exit("\n".join(f"{verdict(r)} {r}: {r.failure or r.wrong}" for r in failures))


if __name__ == "__main__":
    main()
