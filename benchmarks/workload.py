"""Random operands for one layer, and the measurement of a peer on them, with its result checked."""

import math
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import cudnnfuse

from . import timing
from .checking import Expectation, results_of


class Peer(NamedTuple):
    forward: Callable  # (modules, *inputs) -> output
    setting: Callable = nullcontext  # makes the context that it runs in


@dataclass
class Measurement:
    """One peer on one layer. Times are in microseconds; NaN is "not measured"."""

    time: float = math.nan
    held_bytes: float = math.nan
    peak_bytes: float = math.nan
    host_forward: float = math.nan
    host_both: float = math.nan
    backends: list = field(default_factory=list)  # of each plan, in the order they ran
    refusals: list = field(default_factory=list)
    error: str = ""


def random_tensor(shape, dtype, channels_last, device, mean=0.0):
    stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
    values = torch.empty(stored, dtype=dtype, device=device).normal_(mean)
    return values.movedim(-1, 1) if channels_last else values


def random_norm(kind, channels):
    bn = kind(channels)
    nn.init.uniform_(bn.weight, 0.5, 1.5)
    nn.init.normal_(bn.bias, std=0.5)
    return bn


class Workload:
    """A layer, forward and backward back to back. `Expectation` explains the arguments."""

    def __init__(self, modules, make_inputs, preactivation, device, arrange=None, **ending):
        self.modules = nn.ModuleList(modules).to(device)
        self.device = device
        inputs = make_inputs()
        self._expectation = Expectation(self.modules, inputs, preactivation, **ending)
        grad = self._expectation.grad
        input_bytes = sum(tensor.nbytes for tensor in (*inputs, grad))
        copies = timing.copies_for_cold_cache(input_bytes, device)
        self._operands = [(inputs, grad)]
        self._operands += [(make_inputs(), torch.randn_like(grad)) for _ in range(copies - 1)]
        if arrange:  # gives the inputs and the gradient their layout
            self._operands = [(list(map(arrange, xs)), arrange(dy)) for xs, dy in self._operands]

    def _step(self, peer, inputs, grad):
        return results_of(peer.forward(self.modules, *inputs), self.modules, inputs, grad)

    def measure(self, peer, *, prepare_only=False, host=False):
        """A failure is reported in the result, so that the other peers still get their turn."""
        measurement = Measurement()
        try:
            with peer.setting():
                self._measure(peer, measurement, prepare_only, host)
        except Exception as error:
            traceback.print_exc(limit=-3)
            return Measurement(error=f"{type(error).__name__}: {error}")
        return measurement

    def _measure(self, peer, measurement, prepare_only, host):
        steps = [partial(self._step, peer, *operands) for operands in self._operands]
        forward = partial(peer.forward, self.modules, *self._operands[0][0])
        with cudnnfuse.record() as plans:
            self._expectation.check(steps[0]())
        measurement.backends = [plan.backend for plan in plans]
        measurement.refusals = [plan.reason for plan in plans if "refused" in plan.reason]
        if prepare_only:
            return
        measurement.peak_bytes = timing.peak_bytes(steps[0], self.device)
        measurement.held_bytes = timing.held_bytes(forward, self.device)
        if host:
            measurement.host_forward = timing.host_time(forward, self.device)
            measurement.host_both = timing.host_time(steps[0], self.device)
        measurement.time, results = timing.device_time(steps, self.device)
        self._expectation.check(results)
