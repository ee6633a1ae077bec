"""A training step as users write it, and its figures."""

import copy
import math
import re
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map

import cudnnfuse

from .report import number
from .tasks import Classification

# These peers keep their own layout whatever the job's is, so that one run can compare the two.
CHANNELS_LAST_OF_PEER = {"fused-channels-first": False, "fused-channels-last": True}
WRAPPERS = {
    "eager": lambda model: model,
    "compile": lambda model: torch.compile(model, dynamic=False),
    "reduce-overhead": lambda model: torch.compile(model, dynamic=False, mode="reduce-overhead"),
    "max-autotune": lambda model: torch.compile(model, dynamic=False, mode="max-autotune"),
    "fused": cudnnfuse.fuse,
    "fused-no-replay": partial(cudnnfuse.fuse, replay=False),
    "fused-replay": partial(cudnnfuse.fuse, replay=True),
    "fused-untuned": cudnnfuse.fuse,
    "fused+inductor": partial(cudnnfuse.fuse, inductor=True),
    **dict.fromkeys(CHANNELS_LAST_OF_PEER, cudnnfuse.fuse),
}
INDUCTOR_PEERS = ("compile", "reduce-overhead", "max-autotune", "fused+inductor")
CHANNELS_LAST_OF_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}
PROFILED_STEPS = 3
KERNEL_NAME_LENGTH = 110
FIRST_LOSS_SCALE = 2.0**16  # GradScaler's default
MAX_OVERFLOWS = 16  # So many halvings take that scale down to 1.


@dataclass(frozen=True)
class Job:
    model: Callable
    batch: int
    sizes: tuple  # the images' side, or height and width, for each step of a cycle
    task: object = field(default_factory=Classification)
    learning_rate: float = 0.01
    trains: bool = True  # if not, a step is one forward pass in eval under `no_grad`
    channels_last: bool = True  # whether the model and its inputs are converted by hand
    precision: torch.dtype = torch.bfloat16  # 16 bits mean autocast, and fp16 a GradScaler too
    fuse_options: dict = field(default_factory=dict)
    searches_convolutions: bool = False  # cudnn.benchmark
    checkpoints: bool = False  # around each block, by the switch that timm's models have
    # If given, the clock is the mean of these steps, counted from 0, and each peer has a process of
    # its own, so that the peers share no cache of plans and no reserved memory.
    timed_steps: range | None = None
    samples_by_value: bool = False  # as a detector samples its best boxes, which rounding reorders
    peak_gb: float = math.nan  # roughly, to plan which jobs fit side by side
    on_cpu: dict = field(default_factory=dict)  # the fields to replace when the job is shrunk

    def options_for(self, peer):
        return self.fuse_options if peer.startswith("fused") else {}

    def is_channels_last_for(self, peer):
        return CHANNELS_LAST_OF_PEER.get(peer, self.channels_last)

    def uses_inductor(self, peer):
        return peer in INDUCTOR_PEERS or self.options_for(peer).get("inductor", False)

    def has_eagers_masks(self, peer):
        """Inductor has a generator of its own, and torch draws a mask in memory order."""
        same_layout = self.is_channels_last_for(peer) == self.channels_last
        return same_layout and not (self.uses_inductor(peer) or self.samples_by_value)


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

    def __init__(self, job, peer, device, loss_scale=FIRST_LOSS_SCALE):
        torch.manual_seed(0)
        self.job, self.task, self.peer, self.device = job, job.task, peer, device
        with device:
            self.model = job.model()
        if job.checkpoints:
            self.model.set_grad_checkpointing()
        self.batches = list(map(self.draw, job.sizes))
        self.trains = job.trains
        self.model.train(job.trains)
        if job.precision == torch.float64:
            self.model.double()
        if job.is_channels_last_for(peer):
            ranks = {parameter.dim() for parameter in self.model.parameters()}
            for rank in ranks & CHANNELS_LAST_OF_RANK.keys():
                self.model.to(memory_format=CHANNELS_LAST_OF_RANK[rank])
        self.initial_state = copy.deepcopy(self.model.state_dict())
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trained, job.learning_rate, momentum=0.9, fused=True)
        self.scaler = torch.amp.GradScaler(
            device.type, loss_scale, enabled=job.precision == torch.float16
        )
        if self.scaler.is_enabled():
            # Fused SGD leaves its momentum uninitialised if its first step is skipped.
            for parameter in trained:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.call = None
        self.position = 0
        self.forward_plans = []  # of the last `first_step`, without those that backward recomputed
        self.reserved_gb = math.nan
        self.peak_gb = math.nan  # over all the blocks of `watching_memory`

    def wrap(self):
        self.call = WRAPPERS[self.peer](self.model, **self.job.options_for(self.peer))

    def draw(self, size):
        with self.device:
            batch = self.task.draw(self.job.batch, size)
        return tree_map(self._converted, batch)

    def _converted(self, tensor):
        if not tensor.is_floating_point():
            return tensor
        if self.job.precision == torch.float64:
            tensor = tensor.double()
        if self.job.is_channels_last_for(self.peer) and tensor.dim() in CHANNELS_LAST_OF_RANK:
            return tensor.contiguous(memory_format=CHANNELS_LAST_OF_RANK[tensor.dim()])
        return tensor.contiguous()

    def step(self, unscales=False, after_forward=lambda: None):
        """With `unscales`, the gradients are left as they would be without a GradScaler."""
        batch = self.batches[self.position % len(self.batches)]
        self.position += 1
        self.optimizer.zero_grad()
        precision = self.job.precision
        untuned = self.peer == "fused-untuned"
        with (
            torch.set_grad_enabled(self.trains),
            torch.autocast(self.device.type, precision)
            if precision.itemsize == 2
            else nullcontext(),
            cudnnfuse.use_backend("auto", tuned=False) if untuned else nullcontext(),
        ):
            outputs = self.task.outputs(self.call(*batch.inputs))
            loss = self.task.loss(outputs, batch)
        after_forward()
        if self.trains:
            self.scaler.scale(loss).backward()
            if unscales:
                self.scaler.unscale_(self.optimizer)
            self.scaler.step(self.optimizer)
            self.scaler.update()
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

    def without_overflow(self, work):
        """Repeats `work()` until GradScaler skips none of its steps. A skip lowers the scale."""
        for _ in range(MAX_OVERFLOWS + 1):
            scale = self.scaler.get_scale()
            result = work()
            if self.scaler.get_scale() >= scale:
                return result
            del result
        raise FloatingPointError(f"the gradients are not finite even at a loss scale of {scale:g}")

    def first_step(self, seed=0):
        """Its seconds, the plans it ran, and its outputs. It can be taken again at any time."""
        start = self.now()
        plans, outputs = self.without_overflow(partial(self._step_from_initial_state, seed))
        return self.now() - start, plans, outputs

    def _step_from_initial_state(self, seed):
        self.model.load_state_dict(self.initial_state)  # in place, so CUDA graphs stay valid
        self.position = 0
        torch.manual_seed(seed)
        if self.call is None:
            self.wrap()
        self.forward_plans = []
        with cudnnfuse.record() as plans:
            outputs = self.step(True, after_forward=lambda: self.forward_plans.extend(plans))
        return plans, outputs

    def round_ms(self, steps):
        return self.without_overflow(partial(self._time_steps, steps))

    def _time_steps(self, steps):
        self.step()  # another peer has had the caches
        start = self.now()
        for _ in range(steps):
            self.step()
        return (self.now() - start) * 1e3 / steps

    def others_bytes(self):
        """What is allocated now, and is not this trainer's."""
        self.optimizer.zero_grad()
        own = [*self.model.state_dict().values()]
        own += tree_leaves(self.batches)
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
            self.step()
            return math.nan
        self.note_reserved()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return (torch.cuda.max_memory_allocated() + idle_in_pools() - others_bytes) / 1e9

    def note_reserved(self):
        """The most that the process has reserved since warm-up began."""
        if self.device.type == "cuda":
            self.reserved_gb = max(torch.cuda.max_memory_reserved() / 1e9, self.reserved_gb)

    def kernels(self):
        """Operators stand in for them on the CPU."""
        return self.without_overflow(self._profile_steps)

    def _profile_steps(self):
        on_gpu = self.device.type == "cuda"
        steps = PROFILED_STEPS if len(self.batches) == 1 else len(self.batches)
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
            for _ in range(steps):
                self.step()
            self.now()
        rows = [
            (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event)
            for event in run.key_averages()
            if not on_gpu or (event.device_type == DeviceType.CUDA and not event.is_user_annotation)
        ]
        return sorted(((us / 1e3 / steps, e.count / steps, e.key) for us, e in rows), reverse=True)


def idle_in_pools():
    pooled = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def measure_kernels(result, trainer, shown):
    kernels = trainer.kernels()
    if trainer.device.type == "cuda":
        result.gpu_ms = sum(ms for ms, _, _ in kernels)
    result.kernels = [(ms, count, shortened(name)) for ms, count, name in kernels]
    print(kernel_table(result, shown), flush=True)


def shortened(kernel_name):
    """Without the namespaces, the cut keeps the functor that tells torch's kernels apart."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", kernel_name)
    return name[:KERNEL_NAME_LENGTH]


def kernel_table(result, shown=None):
    launches = sum(count for _, count, _ in result.kernels)
    title = f"{result}: GPU time {number(result.gpu_ms, 2)} ms in {launches:.0f} launches"
    lines = [f"{ms:9.3f} ms {count:5.0f} x {name}" for ms, count, name in result.kernels[:shown]]
    return "\n".join([title, *lines])


def attempt(result, measure, *arguments):
    """One peer's failure must not cost the others' figures."""
    try:
        return measure(result, *arguments)
    except Exception as error:
        traceback.print_exc(limit=-6)
        result.failure = f"{type(error).__name__}: {error}"[:300]
        print(f"{result}: FAILED", flush=True)
        return None
