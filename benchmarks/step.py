"""A whole training step of torchvision models: fused, beside eager and torch.compile.

bf16 autocast, channels-last, fused SGD and `cudnn.benchmark` on. Without a GPU the defaults shrink
to a size that only shows that the benchmark runs.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
import torchvision

from .report import describe_machine, number, print_table, without_nan
from .timing import default_device
from .training import Figures, Job, Trainer, attempt, measure_kernels
from .yardstick import Yardstick, check_plans

PEERS = ("eager", "compile", "fused", "fused-untuned", "fused+inductor")
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUDNNFUSE_CACHE_DIR")


@dataclass
class Result(Figures):
    model: str
    batch: int
    peer: str

    def __str__(self):
        return f"{self.model} batch {self.batch} {self.peer}"


def job_of(model, batch, options):
    build = partial(torchvision.models.get_model, model)
    return Job(build, batch, (options.size,), searches_convolutions=not options.quick_start)


def start(result, options, device):
    trainer = Trainer(job_of(result.model, result.batch, options), result.peer, device)
    result.first_step_s, plans, outputs = trainer.first_step()
    check_plans(result, trainer, plans)
    return trainer, outputs


def prepare(result, options, device):
    start(result, options, device)
    print(f"{result}: first step {result.first_step_s:.2f} s", flush=True)


def first_step_in_fresh_process(result, options, device):
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "result.json")
        command = [sys.executable, "-m", "benchmarks.step", "--prepare", f"--json={answer}"]
        command += [f"--models={result.model}", f"--batches={result.batch}"]
        command += [f"--peers={result.peer}", f"--size={options.size}"]
        empty_caches = {name: str(Path(folder, name.lower())) for name in CACHES}
        root = Path(__file__).parent.parent
        subprocess.run(command, check=True, cwd=root, env=os.environ | empty_caches)
        result.first_step_s = json.loads(answer.read_text())["results"][0]["first_step_s"]


def start_and_check(result, options, device, yardstick):
    trainer, outputs = start(result, options, device)
    result.errors = yardstick.errors(yardstick.values(trainer, outputs))
    yardstick.check(result.errors, trainer.job.has_eagers_masks(result.peer))
    with trainer.watching_memory():
        trainer.step()
    result.peak_gb = trainer.peak_gb
    errors = ", ".join(f"{name} {error:.2g}" for name, error in result.errors.items())
    print(
        f"{result}: peak {number(result.peak_gb, 2)} GB, first step "
        f"{result.first_step_s:.1f} s, plans {result.backends}; against fp32: {errors}",
        flush=True,
    )
    return trainer


def measure_round(result, trainer, steps):
    result.rounds_ms.append(trainer.round_ms(steps))
    result.clock_ms = statistics.median(result.rounds_ms)


def measure_all(results, options, device):
    started = []
    for (model, batch), peers in itertools.groupby(results, lambda r: (r.model, r.batch)):
        yardstick = Yardstick(job_of(model, batch, options), device)
        yardstick.run_eager()
        yardstick.run_exact()
        group = [(r, attempt(r, start_and_check, options, device, yardstick)) for r in peers]
        # Peers take turns, because a host's speed drifts by more than they may differ.
        for _, (result, trainer) in itertools.product(range(options.rounds), group):
            if not result.failure:
                attempt(result, measure_round, trainer, options.steps)
        started += group
    # Last, because launches stay slower once the profiler has attached to the process.
    for result, trainer in started:
        if not result.failure:
            attempt(result, measure_kernels, trainer, options.profile)


def print_summary(results):
    by_key = {(result.model, result.batch, result.peer): result for result in results}

    def speedup(result, baseline, figure):
        other = by_key.get((result.model, result.batch, baseline))
        return number(getattr(other, figure) / getattr(result, figure) if other else math.nan, 3)

    figures = {"clock_ms": "clock, ms", "gpu_ms": "GPU, ms", "first_step_s": "first step, s"}
    baselines = ("eager", "compile")
    header = [""]
    for title in figures.values():
        header += [title, *(f"x {baseline}" for baseline in baselines)]
    lines = []
    for result in results:
        line = [str(result)]
        for figure in figures:
            line.append(number(getattr(result, figure), 2))
            line += [speedup(result, baseline, figure) for baseline in baselines]
        lines.append([*line, number(result.peak_gb, 2)])
    print_table("Training step (x: times as fast as)", [*header, "peak, GB"], lines)


def parse_options(arguments, on_gpu):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["resnet50" if on_gpu else "resnet18"], metavar="NAME")
    add("--batches", nargs="+", type=int, default=[256 if on_gpu else 8], metavar="N")
    default_peers = ["eager", "compile", "fused"] if on_gpu else ["eager", "fused"]
    add("--peers", nargs="+", choices=PEERS, default=default_peers)
    add("--size", type=int, default=224 if on_gpu else 32, help="the images' side")
    add("--steps", type=int, default=10 if on_gpu else 1, help="in each round")
    add("--rounds", type=int, default=5, help="for each peer; more steady a host-bound step")
    add("--quick-start", action="store_true", help="leave cudnn.benchmark off, for every peer")
    add("--profile", type=int, nargs="?", const=20, default=0, metavar="N", help="top N kernels")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--prepare", action="store_true", help="only run the first steps: fills the disk caches")
    mode(
        "--first-step",
        action="store_true",
        help="time only the first steps, each in a fresh process with empty caches and "
        "cudnn.benchmark off",
    )
    options = parser.parse_args(arguments)
    known = torchvision.models.list_models(torchvision.models)
    if unknown := [name for name in options.models if name not in known]:
        parser.error(f"not a torchvision classifier: {', '.join(unknown)}")
    if min(*options.batches, options.size, options.steps, options.rounds) < 1:
        parser.error("--batches, --size, --steps and --rounds must be positive")
    return options


def main(arguments=None):
    device = default_device()
    options = parse_options(arguments, device.type == "cuda")
    rows = itertools.product(options.models, options.batches, options.peers)
    results = [Result(*row) for row in rows]
    machine = describe_machine(device)
    if not options.prepare:
        print(machine, flush=True)
    if options.prepare or options.first_step:
        measure = prepare if options.prepare else first_step_in_fresh_process
        for result in results:
            attempt(result, measure, options, device)
    else:
        # Models of one class share Dynamo's limit.
        with torch.compiler.config.patch(recompile_limit=len(results) + 8):
            measure_all(results, options, device)
    if not options.prepare:
        print_summary(results)
    if options.json:
        figures = [asdict(result, dict_factory=without_nan) for result in results]
        options.json.write_text(json.dumps({"machine": machine, "results": figures}, indent=1))
    if failures := [f"FAILED {result}: {result.failure}" for result in results if result.failure]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
