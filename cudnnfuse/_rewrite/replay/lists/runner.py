"""Decides, call by call, whether a segment runs op by op, is recorded, or runs from its lists."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph

from ...._torch_private import version_of
from ... import modes
from .. import bridge, memory
from ..capture_memory import Unsuitable
from ..inputs import shares_memory_with_state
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
class _Kind:
    """The calls with one key and one set of shapes."""

    calls: int = 0
    observed: ObservedBackward | None = None
    instance: ListInstance | None = None


class ListRunner:
    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self._function, self._signature = function, signature
        self._kinds: dict[Hashable, _Kind] = {}  # least recently used first
        self._patience, self._is_refused = PATIENCE, False
        self._lock = threading.Lock()

    def release(self) -> None:
        self._kinds = {}

    def __call__(self, *inputs: Any) -> Any:
        signature = self._signature
        if self._is_refused or not (may_replay_now() and signature.is_plain(inputs, True)):
            return self._function(*inputs)
        with self._lock:
            kind = self._kind_of(inputs)
            observed, kind.observed = kind.observed, None
        if instance := kind.instance:
            if instance.is_ready() and not bridge.would_be_noticed(instance, inputs):
                return instance.run(inputs)
        elif observed:
            return self._record(kind, observed, inputs)
        elif kind.calls >= self._patience:
            return self._run_and_check(kind, inputs)
        return self._function(*inputs)

    def _kind_of(self, inputs: Sequence[Any]) -> _Kind:
        key = self._signature.key(inputs), self._signature.shapes(inputs)
        self._kinds[key] = kind = self._kinds.pop(key, None) or _Kind()
        kind.calls += 1
        if len(self._kinds) > WINDOW:
            del self._kinds[next(iter(self._kinds))]
        return kind

    def _run_and_check(self, kind: _Kind, inputs: Sequence[Any]) -> Any:
        """A recording runs for real, on copies. So it must be known beforehand that those do."""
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
            kind.observed = ObservedBackward(results, inputs)
        return results

    def _record(self, kind: _Kind, observed: ObservedBackward, inputs: Sequence[Any]) -> Any:
        signature, kind.calls = self._signature, 0
        memory.counters(signature.device)
        if shares_memory_with_state(inputs, signature.arguments, signature.state) or not (
            memory.has_memory_for(signature.device, 0)  # The copies must fit.
        ):
            return self._function(*inputs)
        self._make_room()
        instance = ListInstance(inputs, signature, observed)
        results = instance.record(self._function, inputs)
        if instance.refusal:
            self._refuse(instance.refusal)
        else:
            kind.instance = instance
        return results

    def _make_room(self) -> None:
        """If the instance that has to go has not paid off, the next recording waits longer."""
        with self._lock:
            recorded = [kind for kind in self._kinds.values() if kind.instance]
        for kind in recorded[: 1 - MAX_INSTANCES]:
            if kind.instance and kind.instance.runs < 2 * PATIENCE:
                self._patience = min(2 * self._patience, MAX_PATIENCE)
            kind.instance, kind.calls = None, 0

    def _refuse(self, reason: str) -> None:
        _log.info("a region runs op by op: %s", reason)
        self._is_refused = True
        self.release()
