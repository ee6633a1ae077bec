"""Decides, call by call, whether a segment runs as it is, is captured, or is replayed."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from ..watching import watch
from . import allocator, bridge, capture_lock, pool, segments, tally
from .capture_memory import MIN_FIRST_BLOCK_BYTES, Fragmented, TransientCaptureError
from .instance import GraphInstance, Sizes
from .lists import ListRunners
from .pool import STEPS_TO_PAY_OFF, Lease, Pool, Reservation
from .recomputation import Budget
from .requests import ObservedBackward
from .sampling import Sample, sampled_call
from .shapes import MAX_PATIENCE, MAX_STEADY_KEYS, WINDOW, Call, Entry, Shape
from .signature import Key, Signature, device_of, is_short, may_replay_now

PATIENCE = 4  # calls that run as they are before a capture; they are its warm-up
MAX_INSTANCES_OF_A_SHAPE = 4
MAX_INSTANCES = 64  # of a segment; each holds its graphs and an autograd graph in the host's memory
PAUSE = 500  # calls until a capture that was refused for time or memory is considered again
# A GPU that is never left waiting still idles between eager kernels. Below this share those gaps
# are too few to be worth a pool.
MIN_HOST_SHARE = 0.3
POOL_OVER_SAVED = 1.4  # a pool also holds temporaries, and the gradients
MAX_POOL_OVER_STEP = 1.1  # A pool that exceeds a whole eager step by more is fragmented.
# If this many shapes have recurred, new ones are captured sooner. If this many have come only once,
# more new shapes are expected.
MANY_SHAPES = 4
# A shape has recurred after this many calls. Among thousands of sizes, many come twice by chance.
RECURRING_CALLS = 3
MAX_GROWTH_IN_PLACE = 1.1  # A shape that outgrows the shared memory by more gets new memory.
# New memory is sized for the largest shape seen so far, up to this multiple of the current shape.
MAX_HEADROOM = 3
UNSEEN_HEADROOM = 1.25  # While new shapes keep coming, the largest has probably not come yet.

_log = logging.getLogger("cudnnfuse")


def is_allowed() -> bool:
    value = os.environ.get("CUDNNFUSE_REPLAY", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"CUDNNFUSE_REPLAY must be 0 or 1, got {value!r}")
    return value != "0"


class Replayers:
    """All the replayers of one model, and the memory that they share."""

    def __init__(self, always: bool) -> None:
        self.always = always
        self.lists = ListRunners()  # for the regions that hold a checkpoint
        self._all: weakref.WeakSet[Replayer] = weakref.WeakSet()
        self._reservations: list[weakref.ref[Reservation]] = []  # The instances keep them.

    def wrap(self, function: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
        """`function`, which computes the graph, replayed where that is safe and pays."""
        if (device := device_of(graph)) is None or (is_short(graph) and not self.always):
            return function
        replayer = Replayer(function, graph, device, self)
        self._all.add(replayer)
        return replayer

    def release(self) -> None:
        self.lists.release()
        for replayer in list(self._all):
            replayer.release()

    def free_reservation(self, pool: Pool) -> Reservation:
        """The first that no forward is using. So each segment of a step finds the same one again,
        whatever the shapes, and a second forward before the first one's backward finds another."""
        alive = list(filter(None, (each() for each in self._reservations)))
        found = next((each for each in alive if each.pool is pool and each.claim()), None)
        if found is None:
            alive.append(found := Reservation(pool))
        self._reservations = list(map(weakref.ref, alive))
        return found

    def large_enough(self, reservation: Reservation, expected_bytes: int) -> Reservation:
        """The reservation, or a new one in its place if it was made for a smaller shape.

        Larger tensors fit badly into the blocks of smaller ones: growing step by step took twice
        the memory. The smaller shapes are captured again as they come.
        """
        is_small = max(reservation.expected_bytes, MIN_FIRST_BLOCK_BYTES) < expected_bytes
        if is_small and reservation.expected_bytes and reservation.give_up():
            at = self._reservations.index(weakref.ref(reservation))
            reservation = Reservation(reservation.pool)
            self._reservations[at] = weakref.ref(reservation)
        reservation.expected_bytes = max(reservation.expected_bytes, expected_bytes)
        return reservation


class Replayer:
    def __init__(
        self, function: Callable[..., Any], graph: Graph, device: torch.device, owner: Replayers
    ) -> None:
        self.device, self._function, self._owner = device, function, owner
        self._signature, self._has_draws = Signature(graph, device), segments.has_draws(graph)
        self._budget = Budget(graph, self._signature.arguments)
        self._shapes: dict[Hashable, Shape] = {}  # least recently used first
        self._patience, self._now, self._paused_until = PATIENCE, 0, 0
        self._most_elements = 0  # in the arguments of any call
        self._refusal = ""  # why it is never replayed again
        self._setback = ""  # why the last capture failed
        self.tally = tally.Tally()
        self._lock = threading.RLock()

    def release(self) -> None:
        """An instance whose backward is still to come is freed once that has run."""
        with self._lock:
            self._drop(lambda shape, entry: True)

    def reservations(self) -> list[Reservation]:
        with self._lock:
            return [x.instance.reservation for each in self._shapes.values() for x in each.entries]

    def _drop(self, is_dropped: Callable[[Shape, Entry], bool]) -> None:
        """If none of these instances has paid off, the next capture waits twice as long."""
        replays = []
        for shape in list(self._shapes.values()):
            dropped = [entry for entry in shape.entries if is_dropped(shape, entry)]
            shape.entries = [entry for entry in shape.entries if entry not in dropped]
            replays += [entry.instance.replays for entry in dropped]
        if replays:
            self._adjust_patience(has_paid=sum(replays) >= STEPS_TO_PAY_OFF)

    def _adjust_patience(self, has_paid: bool) -> None:
        self._patience = PATIENCE if has_paid else 2 * self._patience
        if self._patience > MAX_PATIENCE:
            self._refusal = self._refusal or self._setback or tally.NEVER_PAID

    def __call__(self, *inputs: Any) -> Any:
        if self._refusal or not may_replay_now():
            return self._run_eagerly(inputs, self._refusal or tally.why_not_now())
        # Dropout draws another mask for a misaligned tensor than for its aligned copy.
        if not self._signature.is_plain(inputs, needs_alignment=self._has_draws):
            return self._run_eagerly(inputs, tally.NOT_PLAIN)
        key = self._signature.key(inputs)
        # Each thread warms up by itself, because torch caches its convolution plans by thread.
        kind = hash((key, threading.get_ident()))
        with self._lock:
            self._now += 1
            shape = self._shape_of(inputs)
            claim = self._claim(shape, key) or self._capture_if_due(shape, key, kind, inputs)
            shape.calls.append(Call(self._now, kind, is_miss=claim is None))
            if claim and claim[0].awaits_capture:
                if not self._attempt(claim[0].capture_backwards):
                    self.release()
                del claim  # its lease does not cover the memory of the new graphs
                claim = self._claim(shape, key)
            is_due = claim is None and self._is_due(shape, key, kind)
            self.tally.why_not = "" if claim else self._why_missed(shape, key)
        if claim is None:
            return self._run_and_sample(shape, kind, inputs) if is_due else self._function(*inputs)
        instance, lease = claim
        if instance.static_inputs.would_go_stale(inputs):
            return self._run_eagerly(inputs, tally.ALIASED)
        if bridge.would_be_noticed(instance, inputs):
            return self._run_eagerly(inputs, tally.OBSERVED)
        self.tally.replays += 1
        return instance.replay(lease, inputs)

    def _run_eagerly(self, inputs: Sequence[Any], reason: str) -> Any:
        self.tally.why_not = reason
        return self._function(*inputs)

    def _why_missed(self, shape: Shape, key: Key) -> str:
        if setback := self._refusal or shape.setback or self._setback:
            return setback
        if any(entry.key == key for entry in shape.entries):
            return tally.IN_USE
        is_steady = len(shape.kinds_lately(2 * PATIENCE, self._now)) <= MAX_STEADY_KEYS
        return tally.WARMING_UP if is_steady else tally.UNSTEADY

    def _shape_of(self, inputs: Sequence[Any]) -> Shape:
        arguments = self._signature.shapes(inputs)
        if (shape := self._shapes.pop(arguments, None)) is None:
            shape = Shape(sum(inputs[at].numel() for at in self._signature.arguments))
            self._most_elements = max(self._most_elements, shape.elements)
        self._shapes[arguments] = shape
        if len(self._shapes) > WINDOW:
            del self._shapes[next(iter(self._shapes))]
        return shape

    def _claim(self, shape: Shape, key: Key) -> tuple[GraphInstance, Lease] | None:
        for at, entry in enumerate(shape.entries):
            if entry.key == key and (lease := entry.instance.claim()):
                shape.entries.append(shape.entries.pop(at))
                return entry.instance, lease
        if any(entry.instance.reservation.is_evicted for entry in shape.entries):
            _log.debug("the allocator has taken back the memory of some captures")
            shape.setback = tally.EVICTED
            self._drop(lambda _, entry: entry.instance.reservation.is_evicted)
        return None

    def _is_due(self, shape: Shape, key: Key, kind: int) -> bool:
        """True once the call has missed often enough. A capture costs about as much as that."""
        return (
            self._now >= self._paused_until
            and sum(entry.key == key for entry in shape.entries) < MAX_INSTANCES_OF_A_SHAPE
            and shape.has_missed_enough(kind, self._patience_for(shape), self._now)
        )

    def _patience_for(self, shape: Shape) -> int:
        """Where sizes recur, a new shape is captured sooner.

        A shape's first call makes plans, so only its second shows whether replay pays. If a larger
        shape is already replayed, replay pays for this one too, and one eager call is enough.
        """
        if sum(len(each.calls) >= RECURRING_CALLS for each in self._shapes.values()) < MANY_SHAPES:
            return self._patience
        return self._patience // (PATIENCE if self._larger_captured_shapes(shape) else 2)

    def _larger_captured_shapes(self, shape: Shape) -> list[Shape]:
        return [x for x in self._shapes.values() if x.entries and x.elements > shape.elements]

    def _run_and_sample(self, shape: Shape, kind: int, inputs: Sequence[Any]) -> Any:
        if not allocator.is_native():  # a pluggable one may have been installed after the trace
            self._refusal = tally.OTHER_ALLOCATOR
            return self._run_eagerly(inputs, self._refusal)
        capture_lock.install()
        if shape.host_share is None:
            shape.host_share = self._host_share_of_larger(shape)
        # Timing needs an idle GPU. We wait for that only while the host's share is unknown.
        is_timed = not self._owner.always and (
            shape.host_share is None or torch.cuda.current_stream(self.device).query()
        )
        results, sample = sampled_call(self._function, inputs, self.device, is_timed)
        with self._lock:
            if len(shape.samples) > 2 * MAX_STEADY_KEYS:
                shape.samples.clear()
            shape.samples[kind] = sample
        return results

    def _host_share_of_larger(self, shape: Shape) -> float | None:
        """A lower bound for this shape, which has as many launches and less work on the GPU."""
        with self._lock:
            larger = self._larger_captured_shapes(shape)
            return max((each.host_share for each in larger if each.host_share), default=None)

    def _is_worth_it(self, shape: Shape, sample: Sample) -> bool:
        timing = sample.timing
        if timing and (shape.host_share is None or timing.end.query()):
            shape.host_share = timing.host_share()
            _log.debug("host share %.2f, %d MB saved", shape.host_share, sample.saved_bytes >> 20)
        return self._owner.always or (shape.host_share or 0) >= MIN_HOST_SHARE

    def _why_no_capture(self, shape: Shape, sample: Sample, more_bytes: int) -> str:
        if not self._is_worth_it(shape, sample):
            return tally.GPU_BOUND
        if not is_allowed():
            return tally.TURNED_OFF
        if not pool.has_memory_for(self.device, more_bytes):
            return tally.NO_MEMORY
        return "" if self._make_room(shape) else tally.TOO_MANY_SHAPES

    def _capture_if_due(
        self, shape: Shape, key: Key, kind: int, inputs: Sequence[Any]
    ) -> tuple[GraphInstance, Lease] | None:
        if (sample := shape.take_outgrown(kind)) is None:
            if kind not in shape.samples or not self._is_due(shape, key, kind):
                return None
            sample = shape.samples.pop(kind)
        reservation = self._owner.free_reservation(Pool.current(self.device))
        more_bytes = max(int(POOL_OVER_SAVED * sample.saved_bytes) - reservation.large_bytes, 0)
        shape.setback = self._why_no_capture(shape, sample, more_bytes)
        if shape.setback:
            shape.paused_until = self._now + PAUSE
            return None
        to_drop = self._budget.bytes_to_drop(sample.saved_bytes)
        arguments = [inputs[at] for at in self._signature.arguments]
        copied_bytes = sum(each.nbytes for each in arguments)
        kept_bytes = max(sample.saved_large_bytes - to_drop, 0)
        # Forward may free an argument's copy, unless that argument needs a gradient.
        kept_bytes += sum(each.nbytes for each in arguments if each.requires_grad)
        expected_bytes = max(kept_bytes, copied_bytes)
        if expected_bytes > MAX_GROWTH_IN_PLACE * reservation.expected_bytes:
            expected_bytes = self._with_headroom(expected_bytes, shape)
            reservation = self._owner.large_enough(reservation, expected_bytes)
        sizes, step_bytes = Sizes(expected_bytes, to_drop), sample.step_bytes + copied_bytes

        def capture() -> None:
            instance = self._new_instance(inputs, reservation, sizes, step_bytes, sample.backward)
            shape.entries.append(Entry(key, instance, self._watches(key, inputs), kind, sample))

        self._attempt(capture)
        shape.forgive(kind)
        return self._claim(shape, key)

    def _with_headroom(self, nbytes: int, shape: Shape) -> int:
        """The bytes that the largest shape so far would need, if there is memory for those.

        A shape that outgrows the memory has all the others captured again.
        """
        seen_once = sum(len(each.calls) == 1 for each in self._shapes.values() if each is not shape)
        most = self._most_elements * (UNSEEN_HEADROOM if seen_once >= MANY_SHAPES else 1)
        grown = int(nbytes * min(most / max(shape.elements, 1), MAX_HEADROOM))
        return grown if pool.has_memory_for(self.device, int(POOL_OVER_SAVED * grown)) else nbytes

    def _new_instance(
        self,
        inputs: Sequence[Any],
        memory: Reservation,
        sizes: Sizes,
        step_bytes: int,
        observed: ObservedBackward,
    ) -> GraphInstance:
        """Captures once more, with a larger first block, if the first capture is fragmented.

        That happens where large temporaries do not fit in that block, and each gets its own.
        """
        capture = partial(GraphInstance, self._function, inputs, self._signature.arguments, memory)
        step_bytes = max(step_bytes, sizes.expected)
        limit = MAX_POOL_OVER_STEP * step_bytes + 2 * MIN_FIRST_BLOCK_BYTES
        with suppress(Fragmented):
            is_new = not (memory.large or memory.small)
            return capture(sizes._replace(limit=limit if is_new else math.inf), observed)
        return capture(sizes._replace(expected=step_bytes), observed)

    def _make_room(self, shape: Shape) -> bool:
        """Drops the instances that are of no more use. False if there are still too many."""
        lately = shape.kinds_lately(self._patience, self._now)

        def is_in_use(entry: Entry) -> bool:
            """An instance that ran once, and not lately, was captured for addresses that change."""
            return entry.instance.replays > 1 or hash((entry.key, threading.get_ident())) in lately

        kept = list(filter(is_in_use, shape.entries))[1 - MAX_INSTANCES_OF_A_SHAPE :]
        self._drop(lambda owner, entry: owner is shape and entry not in kept)
        self._drop(lambda owner, _: owner is not shape and not owner.is_in_use(self._now))
        return sum(len(each.entries) for each in self._shapes.values()) < MAX_INSTANCES

    def _watches(self, key: Key, inputs: Sequence[Any]) -> object:
        """However a model leaves the GPU, the storages of its weights die."""
        for entry in (entry for shape in self._shapes.values() for entry in shape.entries):
            if entry.key.addresses == key.addresses:
                return entry.watches
        state = [inputs[at] for at in self._signature.state]
        weights = [x for x in state if isinstance(x, nn.Parameter)] or state
        return [watch(weight.untyped_storage(), self.release) for weight in weights]

    def _attempt(self, capture: Callable[[], None]) -> bool:
        try:
            capture()
        except Exception as error:
            _log.info("a region is not replayed: %s", str(error))
            self._setback = f"its capture failed: {error}".partition("\n")[0]
            if isinstance(error, TransientCaptureError):
                self._adjust_patience(has_paid=False)
                return False
            self._paused_until = self._now + PAUSE
            if not isinstance(error, torch.OutOfMemoryError):
                self._refusal = self._setback
            self.release()
            return False
        except BaseException:
            self.release()  # an interrupted instance may hold graphs whose memory no one reserved
            raise
        self._setback = ""
        self.tally.captures += 1
        return True
