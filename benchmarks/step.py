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
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch.profiler import DeviceType, ProfilerActivity, profile

import cudnnfuse

from .report import describe_machine, number, print_table
from .timing import default_device

PEERS = {
    "eager": lambda model: model,
    "compile": lambda model: torch.compile(model, dynamic=False),
    "fused": lambda model: cudnnfuse.fuse(model),
    "fused-untuned": lambda model: cudnnfuse.fuse(model),
    "fused+inductor": lambda model: cudnnfuse.fuse(model, inductor=True),
}
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUDNNFUSE_CACHE_DIR")
PROFILED_STEPS = 3


@dataclass
class Result:
    model: str
    batch: int
    peer: str
    first_step_s: float = math.nan
    clock_ms: float = math.nan
    rounds_ms: list = field(default_factory=list)  # the clock is their median
    gpu_ms: float = math.nan
    peak_gb: float = math.nan
    errors: dict = field(default_factory=dict)  # of the first step, relative to fp32
    backends: dict = field(default_factory=dict)  # how many plans of the first step each ran
    kernels: list = field(default_factory=list)  # (ms per step, launches per step, name)
    failure: str = ""

    def __str__(self):
        return f"{self.model} batch {self.batch} {self.peer}"


class Trainer:
    """A model, its optimiser and one batch, the same for every peer."""

    def __init__(self, result, size, device, autocast=True):
        torch.manual_seed(0)
        self.device, self.autocast, self.peer = device, autocast, result.peer
        with device:
            self.model = torchvision.models.get_model(result.model)
            self.images = torch.randn(result.batch, size, size, 3).movedim(-1, 1)
            self.labels = torch.randint(1000, (result.batch,))
        self.model.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9, fused=True)
        self.call = None

    def step(self):
        self.optimizer.zero_grad()
        untuned = self.peer == "fused-untuned"
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast),
            cudnnfuse.use_backend("auto", tuned=False) if untuned else nullcontext(),
        ):
            output = self.call(self.images)
            logits = output[0] if isinstance(output, tuple) else output  # auxiliary heads
            loss = F.cross_entropy(logits, self.labels)
        loss.backward()
        self.optimizer.step()
        return logits.detach()

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def first_step(self):
        """Its seconds, the plans it ran, and what it computed."""
        start = self.now()
        self.call = PEERS[self.peer](self.model)
        with cudnnfuse.record() as plans:
            logits = self.step()
        seconds = self.now() - start
        values = {
            "logits": [logits],
            "gradients": [p.grad for p in self.model.parameters() if p.grad is not None],
            "buffers": [b for b in self.model.buffers() if b.is_floating_point()],
        }
        joined = {
            name: torch.cat([tensor.float().flatten() for tensor in tensors]).cpu()
            for name, tensors in values.items()
            if tensors
        }
        return seconds, plans, joined

    def round_ms(self, steps):
        self.step()  # another peer has had the caches
        start = self.now()
        for _ in range(steps):
            self.step()
        return (self.now() - start) * 1e3 / steps

    def peak_gb(self, others_bytes):
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return (torch.cuda.max_memory_allocated() - others_bytes) / 1e9

    def kernels(self):
        """Operators stand in for them on the CPU."""
        on_gpu = self.device.type == "cuda"
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
            for _ in range(PROFILED_STEPS):
                self.step()
            self.now()
        rows = [
            (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event)
            for event in run.key_averages()
            if not on_gpu or (event.device_type == DeviceType.CUDA and not event.is_user_annotation)
        ]
        steps = PROFILED_STEPS
        return sorted(((us / 1e3 / steps, e.count / steps, e.key) for us, e in rows), reverse=True)


class Yardstick:
    """The first step in fp32, and how far from it eager lands in bf16."""

    def __init__(self, model, batch, size, device, searches_convolutions):
        eager = Result(model, batch, "eager")
        trainer = Trainer(eager, size, device, autocast=False)
        generator = torch.cuda if device.type == "cuda" else torch
        random_state = generator.get_rng_state()
        torch.backends.cudnn.benchmark = False  # not worth its seconds for one step
        self.exact = trainer.first_step()[2]
        torch.backends.cudnn.benchmark = searches_convolutions
        self.is_random = not torch.equal(random_state, generator.get_rng_state())
        self.eager_errors = self.errors(Trainer(eager, size, device).first_step()[2])

    def errors(self, values):
        return {k: float((values[k] - v).norm() / v.norm()) for k, v in self.exact.items()}

    def check(self, result, values):
        result.errors = self.errors(values)
        # Inductor draws other random numbers, so there only NaN and infinity can be caught.
        is_comparable = not self.is_random or result.peer in ("eager", "fused", "fused-untuned")
        for name, error in result.errors.items():
            allowed = 2 * self.eager_errors[name] + 1e-3 if is_comparable else math.inf
            if not error < allowed:
                raise AssertionError(f"{name} differ from fp32 by {error:.3g}; limit {allowed:.3g}")


def check_plans(result, trainer, plans):
    """Every batch norm that counted the step ran fused, and on a GPU not on the torch backend."""
    result.backends = dict(Counter(plan.backend for plan in plans))
    counters = [b for n, b in trainer.model.named_buffers() if n.endswith("num_batches_tracked")]
    called = sum(map(int, counters))
    fused = sum(
        plan.pattern.split("+").count("bn") for plan in plans if plan.direction == "forward"
    )
    if fused != (called if result.peer.startswith("fused") else 0):
        raise AssertionError(f"{fused} of {called} batch norms ran fused")
    if trainer.device.type == "cuda" and "torch" in result.backends:
        raise AssertionError(f"plans ran on the torch backend: {result.backends}")


def start(result, options, device):
    trainer = Trainer(result, options.size, device)
    result.first_step_s, plans, values = trainer.first_step()
    check_plans(result, trainer, plans)
    return trainer, values


def attempt(result, measure, *arguments):
    """One peer's failure must not cost the others' figures."""
    try:
        return measure(result, *arguments)
    except Exception as error:
        traceback.print_exc(limit=-6)
        result.failure = f"{type(error).__name__}: {error}"[:300]
        print(f"{result}: FAILED", flush=True)
        return None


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
    others_bytes = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    trainer, values = start(result, options, device)
    yardstick.check(result, values)
    if device.type == "cuda":
        result.peak_gb = trainer.peak_gb(others_bytes)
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


def measure_kernels(result, trainer, shown):
    kernels = trainer.kernels()
    if trainer.device.type == "cuda":
        result.gpu_ms = sum(ms for ms, _, _ in kernels)
    result.kernels = kernels[:shown]
    launches = sum(count for _, count, _ in kernels)
    print(f"{result}: GPU time {number(result.gpu_ms, 2)} ms in {launches:.0f} launches")
    for ms, count, name in result.kernels:
        print(f"{ms:9.3f} ms {count:5.0f} x {name[:110]}")
    sys.stdout.flush()


def measure_all(results, options, device):
    started = []
    for (model, batch), peers in itertools.groupby(results, lambda r: (r.model, r.batch)):
        yardstick = Yardstick(model, batch, options.size, device, not options.quick_start)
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


def without_nan(pairs):
    return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in pairs}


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
