"""Decides, call by call, whether a segment runs as it is, is captured, or is replayed."""

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph

from ..._planning import current_settings
from ..._planning.problem import VECTOR_BYTES
from ..._torch_private import (
    current_stream,
    has_saved_tensor_hooks,
    is_ordinary_call,
    kernel_settings,
)
from .. import dynamo
from ..ir.nodes import tensors_in
from ..watching import watch
from . import allocator, bridge, capture_lock, pool, segments
from .capture_memory import TransientCaptureError
from .inputs import has_cached_cast
from .instance import GraphInstance
from .pool import STEPS_TO_PAY_OFF, Lease, Pool
from .sampling import Sample, sampled_call

PATIENCE = 4  # calls that run as they are before a capture; they are its warm-up
MAX_PATIENCE = 256
MAX_STEADY_SHAPES = 3  # among the recent calls
MAX_INSTANCES = 4
MAX_TIMED_SHAPES = 64
PAUSE = 500  # calls until a capture that was refused for time or memory is considered again
MIN_OPERATIONS = 8  # fewer launches cost less than the copies around a replay
# A GPU that is never left waiting still idles between eager kernels. Below this share those gaps
# are too few to be worth a pool.
MIN_HOST_SHARE = 0.3
POOL_OVER_SAVED = 1.4  # a pool also holds temporaries, and the gradients

_log = logging.getLogger("cudnnfuse")


def is_allowed() -> bool:
    value = os.environ.get("CUDNNFUSE_REPLAY", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"CUDNNFUSE_REPLAY must be 0 or 1, got {value!r}")
    return value != "0"


class Replayers:
    """All the replayers of one model."""

    def __init__(self, always: bool) -> None:
        self._always = always
        self._all: weakref.WeakSet[Replayer] = weakref.WeakSet()

    def wrap(self, function: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
        """`function`, which computes the graph, replayed where that is safe and pays."""
        operations = sum(node.op.startswith("call_") for node in graph.nodes)
        devices = [x.device for node in graph.nodes for x in tensors_in(dynamo.example(node))]
        if not devices or (operations < MIN_OPERATIONS and not self._always):
            return function
        replayer = Replayer(function, graph, devices[0], self._always)
        self._all.add(replayer)
        return replayer

    def release(self) -> None:
        for replayer in list(self._all):
            replayer.release()


class Key(NamedTuple):
    """All that a graph holds fixed and Dynamo's guards leave open."""

    addresses: tuple[int, ...]
    arguments: Hashable
    numbers: Hashable
    settings: Hashable


class Entry(NamedTuple):
    key: Key
    instance: GraphInstance
    watches: object  # while these are kept, the weights' death releases the instance


class Replayer:
    def __init__(
        self, function: Callable[..., Any], graph: Graph, device: torch.device, always: bool
    ) -> None:
        self.device, self._function, self._always = device, function, always
        inputs = list(enumerate(graph.find_nodes(op="placeholder")))
        self._arguments = [at for at, node in inputs if dynamo.is_call_input(node)]
        self._numbers = [at for at, node in inputs if not isinstance(dynamo.example(node), Tensor)]
        self._state = sorted({at for at, _ in inputs} - {*self._arguments, *self._numbers})
        self._has_draws = segments.has_draws(graph)
        self._entries: list[Entry] = []  # least recently used first
        self._recent: deque[tuple[int, bool]] = deque(maxlen=3 * MAX_PATIENCE)  # call, was a miss
        self._samples: dict[int, Sample] = {}
        self._host_shares: dict[Hashable, float] = {}  # by the arguments' shapes
        self._patience, self._pause = PATIENCE, 0
        self._is_refused = False
        self._lock = threading.RLock()

    def release(self, keep: int = 0) -> None:
        """An instance whose backward is still to come is freed once that has run."""
        with self._lock:
            while len(self._entries) > keep:
                self._adjust_patience(self._entries.pop(0).instance.replays >= STEPS_TO_PAY_OFF)

    def _adjust_patience(self, has_paid: bool) -> None:
        self._patience = PATIENCE if has_paid else 2 * self._patience
        self._is_refused |= self._patience > MAX_PATIENCE

    def __call__(self, *inputs: Any) -> Any:
        if self._is_refused or not _may_replay_now() or not self._is_plain(inputs):
            return self._function(*inputs)
        key = self._key(inputs)
        # Each thread warms up by itself, because torch caches its convolution plans by thread.
        call = hash((key, threading.get_ident()))
        with self._lock:
            claim = self._claim(key) or self._capture_if_due(key, call, inputs)
            self._recent.append((call, claim is None))
            if claim and claim[0].awaits_capture:
                if not self._attempt(claim[0].capture_backwards):
                    self.release()
                del claim  # its lease does not cover the memory of the new graphs
                claim = self._claim(key)
            is_due = claim is None and self._is_due(key, call)
        if claim is None:
            return self._run_and_sample(key, call, inputs) if is_due else self._function(*inputs)
        instance, lease = claim
        if instance.static_inputs.would_go_stale(inputs) or bridge.would_be_noticed(
            instance, inputs
        ):
            return self._function(*inputs)
        return bridge.run(instance, lease, inputs)

    def _is_plain(self, inputs: Sequence[Any]) -> bool:
        arguments = [inputs[at] for at in self._arguments]
        return (
            all(type(x) in (Tensor, nn.Parameter) for x in arguments)
            and all(isinstance(inputs[at], int | float) for at in self._numbers)
            # Dropout draws another mask for a misaligned tensor than for its aligned copy.
            and not (self._has_draws and any(x.data_ptr() % VECTOR_BYTES for x in arguments))
        )

    def _key(self, inputs: Sequence[Any]) -> Key:
        arguments = [
            (x.shape, x.stride(), x.dtype, x.requires_grad, has_cached_cast(x))
            for x in map(inputs.__getitem__, self._arguments)
        ]
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
        return Key(
            tuple(map(Tensor.data_ptr, map(inputs.__getitem__, self._state))),
            tuple(arguments),
            tuple([inputs[at] for at in self._numbers]),
            (current_stream(self.device.index), modes, current_settings(), kernel_settings()),
        )

    def _claim(self, key: Key) -> tuple[GraphInstance, Lease] | None:
        for at, entry in enumerate(self._entries):
            if entry.key == key and (lease := entry.instance.claim()):
                self._entries.append(self._entries.pop(at))
                return entry.instance, lease
        if evicted := [
            each.instance for each in self._entries if each.instance.reservation.is_evicted
        ]:
            _log.debug("the allocator has taken back the memory of %d captures", len(evicted))
            self._entries = [each for each in self._entries if each.instance not in evicted]
            self._adjust_patience(any(instance.replays >= STEPS_TO_PAY_OFF for instance in evicted))
        return None

    def _is_due(self, key: Key, call: int) -> bool:
        """True once the call has missed often enough, unless the shapes keep changing."""
        if self._pause or sum(entry.key == key for entry in self._entries) >= MAX_INSTANCES:
            return False
        recent = list(islice(reversed(self._recent), 3 * self._patience))
        is_steady = len({each for each, _ in recent[: 2 * self._patience]}) <= MAX_STEADY_SHAPES
        return is_steady and recent.count((call, True)) >= self._patience

    def _run_and_sample(self, key: Key, call: int, inputs: Sequence[Any]) -> Any:
        if not allocator.is_native():  # a pluggable one may have been installed after the trace
            self._is_refused = True
            return self._function(*inputs)
        capture_lock.install()
        # Timing needs an idle GPU. Only the first timing of a shape waits for one.
        is_timed = not self._always and (
            key.arguments not in self._host_shares or torch.cuda.current_stream(self.device).query()
        )
        results, sample = sampled_call(self._function, inputs, self.device, is_timed)
        with self._lock:
            if len(self._samples) > 2 * MAX_STEADY_SHAPES:
                self._samples.clear()
            self._samples[call] = sample
        return results

    def _is_worth_it(self, key: Key, sample: Sample) -> bool:
        shares, timing = self._host_shares, sample.timing
        if timing and (key.arguments not in shares or timing.end.query()):
            if len(shares) >= MAX_TIMED_SHAPES:
                del shares[next(iter(shares))]
            shares[key.arguments] = timing.host_share()
            _log.debug(
                "host share %.2f, %d MB saved", shares[key.arguments], sample.saved_bytes >> 20
            )
        return self._always or shares.get(key.arguments, 0) >= MIN_HOST_SHARE

    def _capture_if_due(
        self, key: Key, call: int, inputs: Sequence[Any]
    ) -> tuple[GraphInstance, Lease] | None:
        self._pause = max(self._pause - 1, 0)
        if call not in self._samples or not self._is_due(key, call):
            return None
        sample = self._samples.pop(call)
        nbytes = int(POOL_OVER_SAVED * sample.saved_bytes)
        if not (
            self._is_worth_it(key, sample)
            and is_allowed()
            and pool.has_memory_for(self.device, nbytes)
        ):
            self._pause = PAUSE
            return None
        self._release_for_another()
        self._attempt(lambda: self._capture(key, inputs, sample))
        self._recent = deque(
            ((each, is_miss and each != call) for each, is_miss in self._recent),
            self._recent.maxlen,
        )
        return self._claim(key)

    def _release_for_another(self) -> None:
        """An instance that ran once, and not lately, was captured for addresses that change."""
        lately = {call for call, _ in islice(reversed(self._recent), self._patience)}

        def is_in_use(entry: Entry) -> bool:
            return entry.instance.replays > 1 or hash((entry.key, threading.get_ident())) in lately

        self._entries.sort(key=is_in_use)
        self.release(keep=min(MAX_INSTANCES - 1, sum(map(is_in_use, self._entries))))

    def _capture(self, key: Key, inputs: Sequence[Any], sample: Sample) -> None:
        needs = sample.saved_large_bytes, sample.backward
        instance = GraphInstance(
            self._function, inputs, self._arguments, Pool.current(self.device), *needs
        )
        # However a model leaves the GPU, the storages of its weights die.
        state = [inputs[at] for at in self._state]
        weights = [x for x in state if isinstance(x, nn.Parameter)] or state
        watches = [watch(weight.untyped_storage(), self.release) for weight in weights]
        self._entries.append(Entry(key, instance, watches))

    def _attempt(self, capture: Callable[[], None]) -> bool:
        try:
            capture()
        except Exception as error:
            _log.info("a region is not replayed: %s", str(error))
            if isinstance(error, TransientCaptureError):
                self._adjust_patience(has_paid=False)
                return False
            self._pause = PAUSE
            self._is_refused |= not isinstance(error, torch.OutOfMemoryError)
            self.release()
            return False
        except BaseException:
            self.release()  # an interrupted instance may hold graphs whose memory no one reserved
            raise
        return True


def _may_replay_now() -> bool:
    """Hooks on saved tensors belong to a checkpoint or to offloading, which save memory."""
    return is_ordinary_call() and not (
        has_saved_tensor_hooks()
        or torch.is_anomaly_enabled()
        or torch.cuda.is_current_stream_capturing()
    )
