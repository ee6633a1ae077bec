"""What one process of `benchmarks.jobs` does: prepare, check and time some peers of one job."""

import math
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from .timing import default_device
from .training import Figures, Job, Trainer, attempt, measure_kernels
from .yardstick import Yardstick, check_plans

# GPU memory to ask for, as multiples of a job's usual peak.
PEER_SHARE, EAGER_SHARE, FP32_SHARE = 1.15, 1.6, 3


@dataclass
class Result(Figures):
    job: str
    peer: str
    steady_errors: dict = field(default_factory=dict)  # of the first step, taken again when warm
    replayed: float | None = None  # the share of that step's plans that ran in CUDA graphs
    held_gb: float = math.nan  # a warm step's peak, with the whole of its CUDA graphs' pools
    reserved_gb: float = math.nan  # the most in warm-up and timing, if it had the process to itself
    wrong: str = ""  # which check failed; the peer is timed all the same
    is_finished: bool = False

    def __str__(self):
        return f"{self.job} {self.peer}"


class Method(NamedTuple):
    warm_up_steps: int = 12
    rounds: int = 5
    steps: int = 4
    kernels_shown: int = 0
    turns: int = 1  # in a round
    prepared_steps: int = 1  # taken while other processes prepare; the first is checked

    def for_job(self, job):
        if job.timed_steps is None:
            sizes = len(job.sizes)
            return self._replace(turns=math.ceil(sizes / self.steps), prepared_steps=sizes)
        prepared = min(len(job.sizes), job.timed_steps.start // 2)
        return self._replace(
            prepared_steps=prepared,
            # Warm-up ends with one more step, and a turn begins with one that is not timed.
            warm_up_steps=job.timed_steps.start - prepared - 2,
            rounds=1,
            steps=len(job.timed_steps),
        )


class Task(NamedTuple):
    name: str
    job: Job
    peers: tuple
    method: Method
    yardstick_file: Path | None = None  # written if it is missing, for later tasks of the job


class Peer:
    """The stages of one peer's measurement. Each takes the result to fill in."""

    def __init__(self, task, yardstick):
        self.job, self.method, self.yardstick = task.job, task.method.for_job(task.job), yardstick
        self.turns_ms = []

    def prepare(self, result, link):
        share = EAGER_SHARE if result.peer == "eager" else PEER_SHARE
        link.with_memory(share * self.job.peak_gb, lambda: self._start(result))

    def _start(self, result):
        trainer = Trainer(self.job, result.peer, self.yardstick.device, self.yardstick.loss_scale)
        with trainer.watching_memory():
            result.first_step_s, plans, outputs = trainer.first_step()
        self.first_values = self.yardstick.values(trainer, outputs)
        note_if_wrong(result, "first step", check_plans, result, trainer, plans)
        del outputs
        with trainer.watching_memory():
            for _ in range(1, self.method.prepared_steps):
                trainer.step()
        trainer.optimizer.zero_grad()
        self.trainer = trainer

    def check_first_step(self, result):
        result.errors = self.yardstick.errors(self.first_values)
        del self.first_values
        has_eagers_masks = self.job.has_eagers_masks(result.peer)
        note_if_wrong(result, "first step", self.yardstick.check, result.errors, has_eagers_masks)

    def warm_up(self, result):
        """On the quiet machine, because `fuse` decides from these steps whether to replay."""
        result.held_gb = self.trainer.warm_up(self.method.warm_up_steps)
        result.peak_gb = self.trainer.peak_gb

    def check_steady_step(self, result):
        _, plans, outputs = self.trainer.first_step()
        result.steady_errors = self.yardstick.errors(self.yardstick.values(self.trainer, outputs))
        if plans:
            result.replayed = statistics.fmean(getattr(plan, "replayed", False) for plan in plans)
        note_if_wrong(result, "steady step", check_plans, result, self.trainer, plans)
        note_if_wrong(result, "steady step", self.yardstick.check, result.steady_errors, False)

    def take_turn(self, result):
        self.turns_ms.append(self.trainer.round_ms(self.method.steps))

    def end_round(self, result):
        result.rounds_ms.append(statistics.fmean(self.turns_ms))
        result.clock_ms = statistics.median(result.rounds_ms)
        self.turns_ms.clear()
        if self.job.timed_steps:
            self.trainer.note_reserved()
            result.reserved_gb = self.trainer.reserved_gb

    def profile(self, result):
        if len(self.job.sizes) == 1 or self.method.kernels_shown:  # a whole cycle takes long
            measure_kernels(result, self.trainer, self.method.kernels_shown)


def note_if_wrong(result, step, check, *arguments):
    try:
        check(*arguments)
    except AssertionError as error:
        result.wrong = result.wrong or f"{step}: {error}"


def drop_shared_peaks(results):
    """A replayed step also holds the pools of earlier peers, so its peak is not its own."""
    for result in [result for result in results if result.replayed][1:]:
        result.peak_gb = result.held_gb = math.nan


def measure_first_step(link, task):
    """It checks that every norm ran fused, but not the values."""

    def take_step(result):
        trainer = Trainer(task.job, result.peer, default_device())
        result.first_step_s, plans, _ = trainer.first_step()
        note_if_wrong(result, "first step", check_plans, result, trainer, plans)

    result = Result(task.name, *task.peers, is_finished=True)
    attempt(result, take_step)
    link.report(result)


def measure(link, task):
    torch.set_num_threads(1)
    job, file, device = task.job, task.yardstick_file, default_device()
    yardstick = Yardstick(job, device)
    is_saved = file is not None and file.exists()
    if job.searches_convolutions or not is_saved:
        # cuDNN's search runs here, while other processes still trace and the GPU is nearly idle.
        link.with_memory(EAGER_SHARE * job.peak_gb, yardstick.run_eager, job.searches_convolutions)
    if is_saved:
        yardstick = torch.load(file, weights_only=False)
    peers = [(Result(task.name, name), Peer(task, yardstick)) for name in task.peers]

    def run_stage(stage, *arguments):
        for result, peer in peers:
            if not result.failure:
                attempt(result, getattr(peer, stage), *arguments)
                link.report(result)
                if result.failure and device.type == "cuda":
                    torch.cuda.synchronize()  # if CUDA is broken, end here and blame no other peer

    run_stage("prepare", link)
    if not is_saved:
        link.with_memory(FP32_SHARE * job.peak_gb, yardstick.run_exact)
        if file is not None:
            draft = file.with_suffix(f".{os.getpid()}")
            torch.save(yardstick, draft)
            draft.replace(file)
    run_stage("check_first_step")
    link.wait_for_quiet()
    run_stage("warm_up")
    method = task.method.for_job(job)
    for _ in range(method.rounds):
        # Peers take turns, because a host's speed drifts by more than they may differ.
        for _ in range(method.turns):
            run_stage("take_turn")
        run_stage("end_round")
    run_stage("check_steady_step")
    drop_shared_peaks(result for result, _ in peers)
    run_stage("profile")  # last, because launches stay slower once the profiler has attached
    for result, _ in peers:
        result.is_finished = True
        link.report(result)
