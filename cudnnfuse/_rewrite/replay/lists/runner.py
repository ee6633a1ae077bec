"""Decides, call by call, whether a segment runs op by op, is recorded, or runs from its lists."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ...._torch_private import version_of
from ... import modes
from .. import bridge, memory
from ..capture_memory import Unsuitable
from ..recorded import check_results
from ..requests import ObservedBackward
from ..shapes import MAX_PATIENCE, WINDOW
from ..signature import Signature, device_of, is_short, may_replay_now
from .instance import ListInstance

PATIENCE = 8  # calls that run op by op before a recording, which costs about as much as they do
MAX_INSTANCES = 64  # of a segment; each holds its lists and an autograd graph in the host's memory

_log = logging.getLogger("cudnnfuse")


class ListRunners:
    """All the list runners of one model."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[ListRunner] = weakref.WeakSet()

    def wrap(self, function: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
        """`function`, which computes the graph, run from launch lists where that is safe."""
        if (device := device_of(graph)) is None or is_short(graph):
            return function
        self._all.add(runner := ListRunner(function, Signature(graph, device)))
        return runner

    def release(self) -> None:
        for runner in list(self._all):
            runner.release()


@dataclass
class _Entry:
    """The calls with one key and one set of shapes."""

    calls: int = 0
    observed: ObservedBackward | None = None
    instance: ListInstance | None = None


class ListRunner:
    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self._function, self._signature = function, signature
        self._entries: dict[Hashable, _Entry] = {}  # least recently used first
        self._patience, self._is_refused = PATIENCE, False
        self._lock = threading.Lock()

    def release(self) -> None:
        self._entries = {}

    def __call__(self, *inputs: Any) -> Any:
        signature = self._signature
        # In inference mode the recorder would get composite operators whole, and without autocast.
        is_ruled_out = self._is_refused or torch.is_inference_mode_enabled()
        if is_ruled_out or not (may_replay_now() and signature.is_plain(inputs, True)):
            return self._function(*inputs)
        with self._lock:
            entry = self._entry_for(inputs)
            observed, entry.observed = entry.observed, None
        if instance := entry.instance:
            if instance.is_ready() and not bridge.would_be_noticed(instance, inputs):
                return instance.run(inputs)
        elif observed:
            return self._record(entry, observed, inputs)
        elif entry.calls >= self._patience:
            return self._run_and_check(entry, inputs)
        return self._function(*inputs)

    def _entry_for(self, inputs: Sequence[Any]) -> _Entry:
        key = self._signature.key(inputs), self._signature.shapes(inputs)
        self._entries[key] = entry = self._entries.pop(key, None) or _Entry()
        entry.calls += 1
        if len(self._entries) > WINDOW:
            del self._entries[next(iter(self._entries))]
        return entry

    def _run_and_check(self, entry: _Entry, inputs: Sequence[Any]) -> Any:
        """Checks that copies can stand in for the arguments and the results.

        The recording call runs on such copies, and cannot be undone if they turn out not to.
        """
        arguments = [inputs[at] for at in self._signature.arguments]
        versioned = [each for each in arguments if not each.is_inference()]
        before = modes.Modes.now(), list(map(version_of, versioned))
        results = self._function(*inputs)
        given = set(map(id, inputs))
        try:
            if (modes.Modes.now(), list(map(version_of, versioned))) != before:
                raise Unsuitable("it changes an argument, the grad mode or autocast")
            made = {id(each): each for each in results if id(each) not in given}
            check_results(made.values(), (each for each in inputs if isinstance(each, Tensor)))
        except Unsuitable as error:
            self._refuse(str(error))
        else:
            entry.observed = ObservedBackward(results, inputs)
        return results

    def _record(self, entry: _Entry, observed: ObservedBackward, inputs: Sequence[Any]) -> Any:
        signature, entry.calls = self._signature, 0
        if observed.skips_results:  # A node for each result could free nothing during backward.
            self._refuse("a backward for chosen inputs skips some of its results")
            return self._function(*inputs)
        memory.counters(signature.device)
        # The copies must fit. So must all the gradients together, since one node returns them.
        gradient_bytes = sum(x.nbytes for x in inputs if getattr(x, "requires_grad", False))
        if not memory.has_memory_for(signature.device, gradient_bytes):
            return self._function(*inputs)
        try:
            instance = ListInstance(inputs, signature, observed)
        except Unsuitable as error:
            self._refuse(str(error))
            return self._function(*inputs)
        if instance.static_inputs.would_go_stale(inputs):
            return self._function(*inputs)
        self._evict()
        results = instance.record(self._function, inputs)
        if instance.refusal:
            self._refuse(instance.refusal)
        else:
            entry.instance = instance
        return results

    def _evict(self) -> None:
        """If the instance that has to go has not paid off, the next recording waits longer."""
        with self._lock:
            recorded = [entry for entry in self._entries.values() if entry.instance]
        for entry in recorded[: 1 - MAX_INSTANCES]:
            if entry.instance and entry.instance.runs < 2 * PATIENCE:
                self._patience = min(2 * self._patience, MAX_PATIENCE)
            entry.instance, entry.calls = None, 0

    def _refuse(self, reason: str) -> None:
        _log.info("a region runs op by op: %s", reason)
        self._is_refused = True
        self.release()
