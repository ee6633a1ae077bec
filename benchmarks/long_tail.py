"""The multi-scale detector on sizes drawn at random from sixty, most of which are rare.

`time` runs eager and `fuse`, and counts every trace and capture. It fails unless `fuse` ends first,
and its memory is flat over the second half. `bits` runs `replay=True` and `replay=False` under
deterministic algorithms, and fails unless every step's outputs and the last weights are the same.

The runs for `bits` are not timed, so they share the machine with each other, and with the first
steps of the timed runs, in which the host traces. The other timed steps have it to themselves.
"""

import argparse
import hashlib
import math
import os
import random
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

import cudnnfuse

from .job_list import JOBS, shrunk
from .report import describe_machine, number, print_table
from .timing import default_device
from .training import Trainer
from .workers import Pool

CHECKS = {"time": ("eager", "fused"), "bits": ("fused-replay", "fused-no-replay")}
RUNS = (*CHECKS["time"], *CHECKS["bits"])
SHAPES = 60
FIRST_STEPS = 10
STEPS_PER_REPORT = 100  # The parent takes a long silence for a hang.
RECORDED_EVERY = 10
# A rare size may first come, or first be captured, in the second half.
MAX_GROWTH = 0.05


@dataclass
class Run:
    peer: str
    steps: int = 0
    seconds: float = 0
    first_steps_s: float = math.nan
    replayed: float = math.nan  # the share of the recorded steps
    reserved_gb: tuple = ()  # halfway, and at the end
    host_gb: tuple = ()
    digest: str = ""
    checksums: tuple = ()  # for each step, its image size and a checksum of each output


def draw_sizes(steps, sides):
    """Heights and widths, by Zipf's law: the nth most common comes 1/n as often as the first."""
    choices = random.Random(0)
    shapes = list(product(sides, repeat=2))
    shapes = choices.sample(shapes, min(SHAPES, len(shapes)))
    return choices.choices(shapes, [1 / rank for rank in range(1, len(shapes) + 1)], k=steps)


def resident_gb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e9


class Training:
    def __init__(self, peer, job, sizes):
        self.run, self._sizes = Run(peer), sizes
        self._trainer = Trainer(replace(job, sizes=()), peer, default_device())
        self._trainer.wrap()
        self._checksums, self._replayed = [], []

    def train_until(self, end):
        run, trainer = self.run, self._trainer
        start = trainer.now()
        while run.steps < min(end, len(self._sizes)):
            self._step()
            run.steps += 1
            if run.steps in (len(self._sizes) // 2, len(self._sizes)):
                run.reserved_gb += (torch.cuda.memory_reserved() / 1e9,)
                run.host_gb += (resident_gb(),)
        run.seconds += trainer.now() - start

    def _step(self):
        trainer = self._trainer
        trainer.batches = [trainer.draw(self._sizes[self.run.steps])]
        if self.run.steps % RECORDED_EVERY:
            outputs = trainer.step()
        else:
            with cudnnfuse.record() as plans:
                outputs = trainer.step()
            self._replayed.append(any(plan.replayed for plan in plans))
        if self.run.peer in CHECKS["bits"]:
            self._checksums.append(torch.stack([x.view(torch.int16).sum() for x in outputs]))

    def finish(self):
        self.run.replayed = sum(self._replayed) / len(self._replayed)
        state, digest = self._trainer.model.state_dict().values(), hashlib.sha256()
        if not all(tensor.isfinite().all() for tensor in state):
            raise FloatingPointError("the weights are not finite")
        for tensor in (*state, *self._checksums):
            digest.update(tensor.cpu().numpy().tobytes())
        self.run.digest = digest.hexdigest()
        self.run.checksums = tuple(
            zip(self._sizes, map(torch.Tensor.tolist, self._checksums), strict=False)
        )


def train(link, task):
    peer, job, sizes = task
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(peer in CHECKS["bits"])
    training = Training(*task)
    link.with_memory(2 * job.peak_gb, lambda: training.train_until(FIRST_STEPS))
    training.run.first_steps_s = training.run.seconds
    if peer in CHECKS["time"]:
        link.wait_for_quiet()
    while training.run.steps < len(sizes):
        link.report(training.run)
        training.train_until(training.run.steps + STEPS_PER_REPORT)
    training.finish()
    link.report(training.run)


def first_difference(run, other):
    """Says where two runs diverge. It names the step before too, whose backward may be at fault."""
    sizes = [size for size, _ in run.checksums]

    def call_in(step):
        return f"call {sizes[: step + 1].count(sizes[step])} at {sizes[step]}"

    for step, (own, others) in enumerate(zip(run.checksums, other.checksums, strict=True)):
        if own != others:
            previous = f", after {call_in(step - 1)}" if step else ""
            return f"first in the outputs of step {step}: {call_in(step)}{previous}"
    return "but in no step's outputs"


def faults_in(runs, on_gpu):
    """A CPU replays nothing, and its times and memory say nothing."""
    if on_gpu and "fused" in runs:
        fused = runs["fused"]
        if fused.seconds >= runs["eager"].seconds:
            yield "fuse took longer than eager"
        for name, (halfway, last) in {"reserved": fused.reserved_gb, "host": fused.host_gb}.items():
            if last > (1 + MAX_GROWTH) * halfway:
                yield f"{name} memory grew from {halfway:.2f} to {last:.2f} GB over the second half"
    if replayed := runs.get("fused-replay"):
        if replayed.digest != runs["fused-no-replay"].digest:
            yield f"replay changed some bits, {first_difference(replayed, runs['fused-no-replay'])}"
        if on_gpu and not replayed.replayed:
            yield "nothing was replayed, so the bits show nothing"


def print_runs(runs):
    columns = {
        "total, s": lambda run: number(run.seconds, 1),
        f"first {FIRST_STEPS} steps, s": lambda run: number(run.first_steps_s, 1),
        "replayed": lambda run: f"{run.replayed:.0%}",
        "reserved, GB": lambda run: " -> ".join(number(gb, 2) for gb in run.reserved_gb),
        "host, GB": lambda run: " -> ".join(number(gb, 2) for gb in run.host_gb),
        "digest": lambda run: run.digest[:12] if run.peer in CHECKS["bits"] else "-",
    }
    lines = [[run.peer, *(cell(run) for cell in columns.values())] for run in runs]
    print_table("Memory is given halfway and at the end", ["", *columns], lines)


def main(arguments=None):
    device = default_device()
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_tail", description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--steps", type=int, default=1000 if on_gpu else 4)
    options = parser.parse_args(arguments)
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    job = JOBS["multi-scale"] if on_gpu else shrunk(JOBS["multi-scale"])
    sizes, runs, faults = draw_sizes(options.steps, job.sizes), {}, []
    print(f"{describe_machine(device)}\n{len(sizes)} steps of {len(set(sizes))} sizes", flush=True)

    def note(run):
        runs[run.peer] = run
        print(f"{run.peer}: {run.steps} steps in {run.seconds:.1f} s", flush=True)

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic mode asks for it.
    memory_gb = torch.cuda.mem_get_info()[0] / 1e9 if on_gpu else 0
    pool = Pool(
        train, memory_gb, math.inf, note, lambda task, why: faults.append(f"{task[0]}: {why}")
    )
    pool.run(
        (peer, job, sizes) for check in dict.fromkeys(options.checks) for peer in CHECKS[check]
    )
    print_runs(runs.values())
    if faults := faults or list(faults_in(runs, on_gpu)):
        sys.exit("\n".join(faults))
    print("Every check passed.")


if __name__ == "__main__":
    main()
