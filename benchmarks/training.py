"""A training step as users write it, and its figures: bf16 autocast, channels-last, fused SGD."""

import math
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.profiler import DeviceType, ProfilerActivity, profile

import cudnnfuse

from .report import number

WRAPPERS = {
    "eager": lambda model: model,
    "compile": lambda model: torch.compile(model, dynamic=False),
    "reduce-overhead": lambda model: torch.compile(model, dynamic=False, mode="reduce-overhead"),
    "fused": lambda model: cudnnfuse.fuse(model),
    "fused-no-replay": lambda model: cudnnfuse.fuse(model, replay=False),
    "fused-replay": lambda model: cudnnfuse.fuse(model, replay=True),
    "fused-untuned": lambda model: cudnnfuse.fuse(model),
    "fused+inductor": lambda model: cudnnfuse.fuse(model, inductor=True),
}
INDUCTOR_PEERS = ("compile", "reduce-overhead", "fused+inductor")
PROFILED_STEPS = 3


class Classification:
    def labels(self, batch, size):
        return torch.randint(1000, (batch,))

    def outputs(self, returned):
        return [returned[0] if isinstance(returned, tuple) else returned]  # auxiliary heads

    def loss(self, outputs, labels):
        return F.cross_entropy(outputs[0], labels)


class Segmentation(Classification):
    CLASSES = 2

    def labels(self, batch, size):
        return torch.randint(self.CLASSES, (batch, size, size))


class FeatureMaps:
    """Stands in for a detection loss, which would time its own matching and not the network."""

    def labels(self, batch, size):
        return torch.tensor([])

    def outputs(self, returned):
        return list(returned.values() if isinstance(returned, dict) else returned)

    def loss(self, outputs, labels):
        return sum((output.float() - 0.5).square().mean() for output in outputs)


@dataclass(frozen=True)
class Job:
    model: Callable
    batch: int
    sizes: tuple  # the images' side, for each step of a cycle
    task: object = field(default_factory=Classification)
    learning_rate: float = 0.01
    trains: bool = True  # if not, a step is one forward pass in eval under `no_grad`
    searches_convolutions: bool = False  # cudnn.benchmark
    peak_gb: float = math.nan  # roughly, to plan which jobs fit side by side


@dataclass(kw_only=True)
class Figures:
    first_step_s: float = math.nan
    clock_ms: float = math.nan
    rounds_ms: list = field(default_factory=list)  # the clock is their median
    gpu_ms: float = math.nan
    peak_gb: float = math.nan
    errors: dict = field(default_factory=dict)  # of the first step, relative to fp32
    backends: dict = field(default_factory=dict)  # how many plans of a step each ran
    kernels: list = field(default_factory=list)  # (ms per step, launches per step, name)
    failure: str = ""


class Trainer:
    """A model, its optimiser and its batches, the same for every peer."""

    def __init__(self, job, peer, device, autocast=True):
        torch.manual_seed(0)
        self.task, self.peer, self.device, self.autocast = job.task, peer, device, autocast
        with device:
            self.model = job.model()
            self.batches = [
                (
                    torch.randn(job.batch, size, size, 3).movedim(-1, 1),
                    job.task.labels(job.batch, size),
                )
                for size in job.sizes
            ]
        self.trains = job.trains
        self.model.to(memory_format=torch.channels_last).train(job.trains)
        self.initial_state = {k: v.clone() for k, v in self.model.state_dict().items()}
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trained, job.learning_rate, momentum=0.9, fused=True)
        self.call = None
        self.position = 0
        self.peak_gb = math.nan  # over all the blocks of `watching_memory`

    def step(self):
        images, labels = self.batches[self.position % len(self.batches)]
        self.position += 1
        self.optimizer.zero_grad()
        untuned = self.peer == "fused-untuned"
        with (
            torch.set_grad_enabled(self.trains),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast),
            cudnnfuse.use_backend("auto", tuned=False) if untuned else nullcontext(),
        ):
            outputs = self.task.outputs(self.call(images))
            loss = self.task.loss(outputs, labels)
        if self.trains:
            loss.backward()
            self.optimizer.step()
        return [output.detach() for output in outputs]

    @contextmanager
    def validating(self):
        trained, self.trains = self.trains, False
        self.model.eval()
        yield
        self.trains = trained
        self.model.train(trained)

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def first_step(self, seed=0):
        """Its seconds, the plans it ran, and its outputs. It can be taken again at any time."""
        self.model.load_state_dict(self.initial_state)  # in place, so CUDA graphs stay valid
        self.position = 0
        torch.manual_seed(seed)
        start = self.now()
        if self.call is None:
            self.call = WRAPPERS[self.peer](self.model)
        with cudnnfuse.record() as plans:
            outputs = self.step()
        return self.now() - start, plans, outputs

    def round_ms(self, steps):
        self.step()  # another peer has had the caches
        start = self.now()
        for _ in range(steps):
            self.step()
        return (self.now() - start) * 1e3 / steps

    def others_bytes(self):
        """What is allocated now, and is not this trainer's."""
        self.optimizer.zero_grad()
        own = [*self.model.state_dict().values()]
        own += [tensor for batch in self.batches for tensor in batch]
        own += [state["momentum_buffer"] for state in self.optimizer.state.values()]
        return torch.cuda.memory_allocated() - sum(tensor.nbytes for tensor in own)

    @contextmanager
    def watching_memory(self):
        """Counts what this trainer holds and what the block adds, but not the other peers."""
        if self.device.type != "cuda":
            yield
            return
        others_bytes = self.others_bytes()
        torch.cuda.reset_peak_memory_stats()
        yield
        peak_gb = (torch.cuda.max_memory_allocated() - others_bytes) / 1e9
        self.peak_gb = peak_gb if math.isnan(self.peak_gb) else max(self.peak_gb, peak_gb)

    def warm_up(self, steps):
        """The GB that a step ties up afterwards. To torch, most of a graph's pool is not in use."""
        on_gpu = self.device.type == "cuda"
        others_bytes = self.others_bytes() + idle_in_pools() if on_gpu else 0
        with self.watching_memory():
            for _ in range(steps):
                self.step()
        if not on_gpu:
            return math.nan
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return (torch.cuda.max_memory_allocated() + idle_in_pools() - others_bytes) / 1e9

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


def idle_in_pools():
    pooled = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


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


def attempt(result, measure, *arguments):
    """One peer's failure must not cost the others' figures."""
    try:
        return measure(result, *arguments)
    except Exception as error:
        traceback.print_exc(limit=-6)
        result.failure = f"{type(error).__name__}: {error}"[:300]
        print(f"{result}: FAILED", flush=True)
        return None
