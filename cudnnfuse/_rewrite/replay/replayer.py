"""Decides, call by call, whether a piece runs as it is, is captured, or is replayed."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph

from ..._planning import current_settings
from ..._torch_private import current_stream, has_saved_tensor_hooks, is_ordinary_call
from .. import dynamo
from ..match import effects
from ..watching import watch
from . import bridge, memory
from .requests import Forecast, Request, library_settings
from .slot import Lease, Slot

PATIENCE = 4  # calls that run as they are before a capture; they are its warm-up
MAX_PATIENCE = 256
MAX_STEADY_SHAPES = 3  # among the recent calls
MAX_SLOTS = 4
REPLAYS_TO_PAY_OFF = 16
PAUSE = 500  # calls until a refusal for time or memory is thought over
MIN_OPERATIONS = 8  # fewer launches cost less than the copies around a replay
# A GPU that is never left waiting still idles between eager kernels. Below this share those gaps
# are too few to be worth a pool.
MIN_HOST_SHARE = 0.3
POOL_OVER_SAVED = 1.4  # a pool also holds temporaries, and the gradients

_log = logging.getLogger("cudnnfuse")
_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def is_allowed() -> bool:
    value = os.environ.get("CUDNNFUSE_REPLAY", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"CUDNNFUSE_REPLAY must be 0 or 1, got {value!r}")
    return value != "0"


class Replayers:
    """Those of one model."""

    def __init__(self, always: bool) -> None:
        self._always = always
        self._all: weakref.WeakSet[Replayer] = weakref.WeakSet()

    def wrap(self, function: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
        """`function`, which computes the graph, replayed where that is safe and pays."""
        operations = sum(node.op.startswith("call_") for node in graph.nodes)
        devices = [
            x.device for node in graph.nodes for x in effects.tensors_in(dynamo.example(node))
        ]
        if not devices or (operations < MIN_OPERATIONS and not self._always):
            return function
        replayer = Replayer(function, graph, devices[0], self._always)
        self._all.add(replayer)
        return replayer

    def release(self) -> None:
        for replayer in list(self._all):
            replayer.release()


class Sample(NamedTuple):
    """One forward that ran as it is."""

    host_ms: float
    start: torch.cuda.Event
    end: torch.cuda.Event
    saved_bytes: int
    backward: Forecast

    def host_share(self) -> float:
        """Near 1 if the GPU waited for each launch."""
        self.end.synchronize()
        return self.host_ms / max(self.start.elapsed_time(self.end), 1e-3)


class Replayer:
    def __init__(
        self, function: Callable[..., Any], graph: Graph, device: torch.device, always: bool
    ) -> None:
        self.device, self._function, self._always = device, function, always
        inputs = list(enumerate(graph.find_nodes(op="placeholder")))
        self._arguments = [at for at, node in inputs if dynamo.is_call_input(node)]
        self._numbers = [at for at, node in inputs if not isinstance(dynamo.example(node), Tensor)]
        self._state = sorted({at for at, _ in inputs} - {*self._arguments, *self._numbers})
        self._slots: list[tuple[Hashable, Slot, object]] = []  # least recently used first
        self._recent: deque[tuple[int, bool]] = deque(maxlen=3 * MAX_PATIENCE)  # key, was a miss
        self._samples: dict[int, Sample] = {}
        self._patience, self._pause, self._largest = PATIENCE, 0, -1
        self._is_refused = False
        self._lock = threading.RLock()
        memory.holders.add(self)

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for _, slot, _ in self._slots)

    def release(self, keep: int = 0) -> None:
        """A slot that a backward still awaits goes once that has run."""
        with self._lock:
            while len(self._slots) > keep:
                has_paid = self._slots.pop(0)[1].replays >= REPLAYS_TO_PAY_OFF
                self._patience = PATIENCE if has_paid else 2 * self._patience
                self._is_refused |= self._patience > MAX_PATIENCE

    def __call__(self, *inputs: Any) -> Any:
        if self._is_refused or not _may_replay_now() or not self._is_plain(inputs):
            return self._function(*inputs)
        _callers.add(threading.current_thread())
        key = self._key(inputs)
        with self._lock:
            claim = self._claim(key) or self._capture_if_due(key, inputs)
            self._recent.append((hash(key), claim is None))
            is_due = claim and claim[0].awaits_capture and not _has_company()
            if claim and is_due and not self._attempt(claim[0].capture_backwards):
                claim = None
        if claim is None:
            return self._run_and_watch(hash(key), inputs)
        is_safe = not bridge.would_show(claim[0], inputs)
        return bridge.run(*claim, inputs) if is_safe else self._function(*inputs)

    def _is_plain(self, inputs: Sequence[Any]) -> bool:
        return all(type(inputs[at]) in (Tensor, nn.Parameter) for at in self._arguments) and all(
            isinstance(inputs[at], int | float) for at in self._numbers
        )

    def _key(self, inputs: Sequence[Any]) -> Hashable:
        """All that a graph holds fixed and Dynamo's guards leave open."""
        arguments = [inputs[at] for at in self._arguments]
        return (
            tuple(map(Tensor.data_ptr, map(inputs.__getitem__, self._state))),
            tuple([(x.shape, x.stride(), x.dtype, x.requires_grad) for x in arguments]),
            tuple([inputs[at] for at in self._numbers]),
            current_stream(self.device.index),
            torch.is_inference_mode_enabled(),
            current_settings(),
            library_settings(),
        )

    def _claim(self, key: Hashable) -> tuple[Slot, Lease] | None:
        for at, (own_key, slot, _) in enumerate(self._slots):
            if own_key == key and (lease := slot.claim()):
                self._slots.append(self._slots.pop(at))
                return slot, lease
        return None

    def _misses(self, key: int) -> int:
        """Of this key, lately; none while the shapes keep changing."""
        recent = list(islice(reversed(self._recent), 3 * self._patience))
        is_steady = len({each for each, _ in recent[: 2 * self._patience]}) <= MAX_STEADY_SHAPES
        return recent.count((key, True)) if is_steady else 0

    def _capture_if_due(self, key: Hashable, inputs: Sequence[Any]) -> tuple[Slot, Lease] | None:
        self._pause = max(self._pause - 1, 0)
        sample = self._samples.get(hash(key))
        if sample is None or self._pause or self._misses(hash(key)) < self._patience:
            return None
        if sum(own_key == key for own_key, _, _ in self._slots) == MAX_SLOTS or _has_company():
            return None
        share, nbytes = sample.host_share(), int(POOL_OVER_SAVED * sample.saved_bytes)
        _log.debug("host share %.2f, about %d MB", share, nbytes >> 20)
        is_worth_it = self._always or share >= MIN_HOST_SHARE
        if not (is_worth_it and is_allowed() and memory.has_room(self.device, nbytes)):
            self._pause = PAUSE
            return None
        self._release_for_another()
        self._attempt(lambda: self._capture(key, inputs, nbytes, sample.backward.request))
        del self._samples[hash(key)]
        self._recent = deque(
            ((each, is_miss and each != hash(key)) for each, is_miss in self._recent),
            self._recent.maxlen,
        )
        return self._claim(key)

    def _release_for_another(self) -> None:
        """A slot holds on to its addresses, so a buffer that is rebound never comes back to it."""
        lately = {key for key, _ in islice(reversed(self._recent), self._patience)}

        def is_in_use(entry: tuple[Hashable, Slot, object]) -> bool:
            return entry[1].replays > 1 or hash(entry[0]) in lately

        self._slots.sort(key=is_in_use)
        self.release(keep=min(MAX_SLOTS - 1, sum(map(is_in_use, self._slots))))

    def _capture(
        self, key: Hashable, inputs: Sequence[Any], nbytes: int, backward: Request | None
    ) -> None:
        torch.cuda.empty_cache()  # a pool cannot use what the warm-up left cached
        reserved = torch.cuda.memory_reserved(self.device)
        slot = Slot(self._function, inputs, self._arguments, self.device)
        if backward and not slot.capture_last_backward(backward):
            del slot
            self._capture(key, inputs, nbytes, None)
            return
        slot.nbytes = max(nbytes, torch.cuda.memory_reserved(self.device) - reserved)
        if not memory.has_room(self.device, slot.nbytes):
            raise torch.OutOfMemoryError("it would leave too little memory")
        # Moving a model to another device or dtype replaces its buffers.
        buffers = (inputs[at] for at in self._state if not isinstance(inputs[at], nn.Parameter))
        watches = [watch(buffer, self.release) for buffer in islice(buffers, 1)]
        self._slots.append((key, slot, watches))

    def _attempt(self, capture: Callable[[], None]) -> bool:
        try:
            capture()
        except Exception as error:
            _log.info("a region is not replayed: %s", str(error))
            self._pause = PAUSE
            self._is_refused |= not isinstance(error, torch.OutOfMemoryError)
            self.release()
            return False
        return True

    def _run_and_watch(self, key: int, inputs: Sequence[Any]) -> Any:
        size = sum(inputs[at].numel() for at in self._arguments)
        is_largest = size > self._largest
        if is_largest:
            self._largest = size
            memory.make_room(self.device)
        is_steady = not self._pause and self._misses(key) >= self._patience
        if not (is_largest or is_steady):
            return self._function(*inputs)
        stream, before = torch.cuda.current_stream(self.device), memory.allocated(self.device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if is_steady and not self._always:
            stream.synchronize()  # a full queue would block the host, and make it look slow
        start.record(stream)
        began = time.perf_counter()
        results = self._function(*inputs)
        host_ms = (time.perf_counter() - began) * 1e3
        end.record(stream)
        saved_bytes = max(memory.allocated(self.device) - before, 0)
        if not is_steady:  # measured only for its peak
            return results
        with self._lock:
            if len(self._samples) > 2 * MAX_STEADY_SHAPES:
                self._samples.clear()
            self._samples[key] = Sample(host_ms, start, end, saved_bytes, Forecast(results, inputs))
        return results


def _may_replay_now() -> bool:
    """Hooks on saved tensors belong to a checkpoint or to offloading, which save memory."""
    return is_ordinary_call() and not (
        has_saved_tensor_hooks()
        or torch.is_anomaly_enabled()
        or torch.cuda.is_current_stream_capturing()
    )


def _has_company() -> bool:
    """In mid-capture another thread could neither draw random numbers nor synchronise the GPU."""
    return any(
        each.is_alive() and each is not threading.current_thread() for each in list(_callers)
    )
