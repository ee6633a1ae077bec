"""A segment captured for one set of shapes and addresses: its tensors, and its graphs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._autograd import held_by_ops, history
from ..._kernels.copies import Copier, copy_all, strides_of_clone
from ..._runtime.copy_epilogues import copy_epilogue_of, strides_of_copy
from ..._torch_private import kernel_settings
from .. import modes
from . import bridge, graphs
from .allocator import non_owning
from .capture_memory import CaptureAllocations, Unsuitable, reserving
from .inputs import seeded, uninitialised
from .pool import Lease, Reservation
from .recorded import MAX_KINDS_OF_BACKWARD, RecordedCall, differentiate, layout_of_copy, sources_of
from .requests import Grads, ObservedBackward, Request, Strides
from .saved import donating
from .saved_forward import SavedForward


class Backward(NamedTuple):
    graph: graphs.Graph
    seeds: Sequence[Any]  # None for a result without a gradient
    copy_gradients: Copier
    reads: frozenset[int]  # the parameters and buffers that it needs, by position


class Sizes(NamedTuple):
    """In bytes."""

    expected: int  # of the large tensors that forward keeps
    to_drop: int  # of those that backward computes again
    limit: float = math.inf  # A capture whose blocks exceed this raises `Fragmented`.


class GraphInstance(RecordedCall):
    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        arguments: Sequence[int],
        reservation: Reservation,
        sizes: Sizes,
        observed: ObservedBackward,
    ) -> None:
        self.pool, self.reservation, self.replays = reservation.pool, reservation, 0
        self._backwards: dict[Request, Backward] = {}
        self._asked: set[Request] = set()
        with reserving(reservation, sizes.expected, True, sizes.limit) as allocations:
            super().__init__(inputs, arguments, observed, sizes.to_drop)
            self._note_results(results := self._capture_forward(function))
            self._prepare_copies()
            self.addresses = [inputs[at].data_ptr() for at in self.saved]
            allocations.track((*self.static_inputs.tensors_of_arguments(), *results))
            allocations.track(saved.tensor for saved in self.saved_tensors.all)
            allocations.track(held_by_ops(history.nodes_behind(self.outputs)))
            allocations.track(
                tensor for epilogue in self._epilogues.values() for tensor in epilogue.tensors
            )
            if (backward := observed.request) and len(backward.strides) == len(self.outputs):
                allocations.end_forward()
                self._capture_last_backward(backward, allocations)

    def _capture_forward(self, function: Callable[..., Any]) -> tuple[Any, ...]:
        before = modes.Modes.now()
        try:
            with (
                self.static_inputs.donated(),
                self.saved_tensors.noting(),
                graphs.capturing(self.pool) as self._forward,
            ):
                results = tuple(function(*self.static_inputs.values))
            if modes.Modes.now() != before:
                raise Unsuitable("it ends in another grad mode or autocast than it began in")
        finally:
            before.restore()
            torch.clear_autocast_cache()  # which would keep the casts that the capture made
        return results

    def _prepare_copies(self) -> None:
        self.values = [x.detach() if isinstance(x, Tensor) else x for x in self.results]
        self._epilogues = {
            at: epilogue for at, x in enumerate(self.results) if (epilogue := copy_epilogue_of(x))
        }
        strides = list(map(strides_of_copy, self.results))
        # The gradients of these results are copied in with the results' own layout.
        self._converted = self._epilogues.keys() | {at for at, each in enumerate(strides) if each}
        layouts = {
            at: layout_of_copy(value, value.dtype, strides[at])
            for at, value in enumerate(self.values)
            if isinstance(value, Tensor)
        }
        self._copy_values = Copier(self.values, layouts, self._epilogues)

    def claim(self) -> Lease | None:
        lease = self.reservation.claim()
        self.replays += lease is not None
        return lease

    def replay(self, lease: Lease, inputs: Sequence[Any]) -> list[Any]:
        """Replay forward. The results are the caller's to keep."""
        try:
            self.static_inputs.copy_in(inputs)
            self._forward.replay()
            self.note_writes(inputs)
            results = self._copy_values()
        finally:
            self.pool.fence()
        forward = _ForwardInPool(self, lease, inputs) if self.live else None
        return bridge.connected(self, inputs, results, forward)

    def backward_for(self, request: Request) -> Backward | None:
        """If there is none yet, the next forward captures it, on the user's thread."""
        backward = self._backwards.get(request)
        if backward is None:
            backward = self._backwards.get(harmless := request._replace(is_last=False))
            if not backward and len(self._backwards) + len(self._asked) < MAX_KINDS_OF_BACKWARD:
                self._asked.add(harmless)
        return backward

    def replay_backward(self, backward: Backward, grads: Grads) -> Grads:
        """Gradients for the leaves, each in a storage of its own that nothing will overwrite."""
        targets, sources = [], []
        for at, seed, grad in zip(self.live, backward.seeds, grads, strict=True):
            if grad is not None and at in self._epilogues:
                self._epilogues[at].copy_in(seed, grad)
            elif grad is not None:
                targets.append(seed)
                sources.append(grad)
        copy_all(targets, sources)
        backward.graph.replay()
        return backward.copy_gradients()

    @property
    def awaits_capture(self) -> bool:
        return bool(self._asked)

    def capture_backwards(self) -> None:
        with reserving(self.reservation) as allocations:
            allocations.end_forward()
            while self._asked:
                self._capture_backward(self._asked.pop(), allocations)

    def _capture_last_backward(self, request: Request, allocations: CaptureAllocations) -> None:
        """Captures a backward that reuses the memory of forward's results and saved tensors."""
        addresses = allocations.addresses()
        for tensor in (*self.results, *self.values):
            if isinstance(tensor, Tensor):
                tensor.data = donating(tensor, addresses)
        with self.saved_tensors.donated(addresses, self.outputs):
            self._capture_backward(request, allocations)

    def _capture_backward(self, request: Request, allocations: CaptureAllocations) -> None:
        if request.settings != kernel_settings():
            return
        autocast = torch.autocast("cuda", request.autocast, request.autocast is not None)
        are_converted = (at in self._converted for at in self.live)
        layouts = list(map(_strides_of_seed, self.outputs, request.strides, are_converted))
        with autocast, self.saved_tensors.watched() as read, graphs.capturing(self.pool) as graph:
            seeds = [
                None if strides is None else uninitialised(output, strides)
                for output, strides in zip(self.outputs, layouts, strict=True)
            ]
            targets = [seed if seed is None else non_owning(seed) for seed in seeds]
            root = seeded(self.outputs, seeds)
            grads = differentiate([root], self._ends, [root.detach()], request.unrequested)
        if any(grad is not None and grad.layout != torch.strided for grad in grads):
            raise Unsuitable("a gradient is sparse")
        allocations.track(grads)
        layouts_of_copies = {
            at: self._layout_of_gradient(at, grad)
            for at, grad in enumerate(grads)
            if grad is not None
        }
        copier = Copier(grads, layouts_of_copies, {})
        self._backwards[request] = Backward(graph, targets, copier, sources_of(read))


class _ForwardInPool(SavedForward):
    """While it holds the lease, the instance's memory has what this forward saved."""

    instance: GraphInstance

    def __init__(self, instance: GraphInstance, lease: Lease, inputs: Sequence[Any]) -> None:
        super().__init__(instance, inputs)
        self._lease = lease

    def replay_backward(self, request: Request, grads: Grads) -> Grads | None:
        # FSDP, for one, gathers the parameters anew for backward, wherever there is room.
        if list(map(Tensor.data_ptr, self._saved)) != self.instance.addresses:
            return None
        backward = self.instance.backward_for(request)
        if backward is None or not backward.reads.isdisjoint(self._overwritten()):
            return None
        self.instance.pool.hold_for_backward()
        if self.instance.reservation.is_evicted:
            return None
        try:
            return self.instance.replay_backward(backward, grads)
        finally:
            self.instance.pool.fence()

    @contextmanager
    def _in_eager_backward(self) -> Iterator[None]:
        # Autograd runs each node on the stream of its forward, which is the pool's. So what it
        # allocates could otherwise come to lie in the blocks of the backward graphs.
        self.instance.pool.hold_for_backward()
        with self.instance.pool.outside_capture():
            yield
        self.instance.pool.fence()


def _strides_of_seed(output: Tensor, strides: Strides | None, is_converted: bool) -> Strides | None:
    """The strides of the gradient's clone, or the output's if the copy converts it."""
    if strides is None:
        return None
    if is_converted:
        return output.stride()
    untouched = torch.empty_strided(output.shape, strides, dtype=torch.uint8, device="cpu")
    return strides_of_clone(untouched)
