"""A segment captured for one set of shapes and addresses: its tensors, and its graphs.

The autograd graph that the capture recorded is kept, and with it all that forward saves. So any
derivative can be taken through it, and the usual ones are captured.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._autograd import held_by_ops, history, narrow_edges
from ..._kernels.copies import Copier, Layout, copy_all, strides_of_clone
from ..._runtime.copy_epilogues import CopyEpilogue, copy_epilogue_of
from ..._torch_private import kernel_settings, version_of
from .. import modes
from . import graphs
from .allocator import address_of, non_owning
from .capture_memory import CaptureAllocations, Unsuitable, reserving
from .inputs import StaticInputs, seeded, uninitialised
from .pool import Lease, Reservation
from .requests import Grads, ObservedBackward, Request, Strides
from .saved import Saved, SavedTensors, donating

MAX_BACKWARD_GRAPHS = 4


class Backward(NamedTuple):
    graph: graphs.Graph
    seeds: Sequence[Any]  # None for a result without a gradient
    copy_gradients: Copier
    reads: frozenset[int]  # the parameters and buffers that it needs, by position


class GraphInstance:
    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        arguments: Sequence[int],
        reservation: Reservation,
        expected_bytes: int,
        bytes_to_drop: int,
        observed: ObservedBackward,
    ) -> None:
        """`arguments` are the inputs to copy in. `observed` is the previous call's backward."""
        self.pool, self.reservation, self.arguments = reservation.pool, reservation, arguments
        self.replays, self.has_node_per_output = 0, observed.skips_results
        self._backwards: dict[Request, Backward] = {}
        self._asked: set[Request] = set()
        with reserving(reservation, expected_bytes, reuses_blocks=True) as allocations:
            self.static_inputs = StaticInputs(inputs, arguments)
            self.saved_tensors = SavedTensors(self.static_inputs.state, bytes_to_drop)
            results = self._capture_forward(function)
            self._note_results(results)
            self._note_dependencies()
            allocations.track((*self.static_inputs.buffers.values(), *results))
            allocations.track(saved.tensor for saved in self.saved_tensors.all)
            allocations.track(held_by_ops(history.nodes_behind(self.outputs)))
            allocations.track(
                tensor for epilogue in self._epilogues.values() for tensor in epilogue.tensors
            )
            if (backward := observed.request) and len(backward.strides) == len(self.outputs):
                self._capture_last_backward(backward, allocations)

    def _capture_forward(self, function: Callable[..., Any]) -> tuple[Any, ...]:
        before = modes.Modes.now()
        try:
            with self.saved_tensors.noting(), graphs.capturing(self.pool) as self._forward:
                results = tuple(function(*self.static_inputs.values))
            if modes.Modes.now() != before:
                raise Unsuitable("it ends in another grad mode or autocast than it began in")
        finally:
            before.restore()
            torch.clear_autocast_cache()  # which would keep the casts that the capture made
        return results

    def _note_results(self, results: Sequence[Any]) -> None:
        leaves = self.static_inputs.leaves
        positions = {id(self.static_inputs.values[at]): at for at in leaves}
        self.handed_back = {
            at: positions[id(x)] for at, x in enumerate(results) if id(x) in positions
        }
        first: dict[int, int] = {}
        self.repeats = {  # a tensor that is returned twice must stay one tensor
            at: first[id(x)]
            for at, x in enumerate(results)
            if isinstance(x, Tensor) and first.setdefault(id(x), at) != at
        }
        self.results: tuple[Any, ...] = tuple(
            None if at in self.handed_back or at in self.repeats else x
            for at, x in enumerate(results)
        )
        _check_results(self.results, leaves.values())
        self.written = [at for at, leaf in leaves.items() if version_of(leaf)]
        if not set(self.written).isdisjoint(self.arguments):
            raise Unsuitable("it writes to an argument")
        self.values = [x.detach() if isinstance(x, Tensor) else x for x in self.results]
        self._epilogues = {
            at: epilogue for at, x in enumerate(self.results) if (epilogue := copy_epilogue_of(x))
        }
        layouts = {
            at: _layout_of_copy(value, value, self._epilogues.get(at))
            for at, value in enumerate(self.values)
            if isinstance(value, Tensor)
        }
        self.copy_values = Copier(self.values, layouts, self._epilogues)
        self.live = [at for at, x in enumerate(self.results) if getattr(x, "requires_grad", False)]
        self.outputs = [self.results[at] for at in self.live]

    def _note_dependencies(self) -> None:
        leaves = self.static_inputs.leaves
        positions = {id(leaf): at for at, leaf in leaves.items()}
        self.saved = sorted(_sources(self.saved_tensors.all))
        self.addresses = [leaves[at].data_ptr() for at in self.saved]
        behind = [history.nodes_behind([output]) for output in self.outputs]
        reached = [
            {positions[id(leaf)] for leaf in history.leaves_of(nodes) if id(leaf) in positions}
            for nodes in behind
        ]
        self.sources = sorted(set().union(*reached))
        # By output: which of the sources it depends on.
        self.related = [[n for n, at in enumerate(self.sources) if at in each] for each in reached]
        # The inputs that only some of the outputs depend on.
        self.uneven = sorted(set().union(*(set(self.sources) - each for each in reached)))
        self.shared_sources = sorted(set(self.sources).difference(self.uneven))
        # By output: the outputs that its backward leaves without what they saved.
        savers = [set(filter(history.saves_tensors, nodes)) for nodes in behind]
        self.freed_with = [
            {at for at, other in enumerate(savers) if other is each or not each.isdisjoint(other)}
            for each in savers
        ]
        self.leaves = [leaves[at] for at in self.sources]
        edges = narrow_edges(set().union(*behind))
        self._ends = [edges.get(id(leaf), leaf) for leaf in self.leaves]

    def claim(self) -> Lease | None:
        lease = self.reservation.claim()
        self.replays += lease is not None
        return lease

    def forward(self, inputs: Sequence[Any]) -> None:
        self.static_inputs.copy_in(inputs)
        self._forward.replay()
        if self.written:
            torch.autograd.graph.increment_version([inputs[at] for at in self.written])

    def backward_for(self, request: Request) -> Backward | None:
        """If there is none yet, the next forward captures it, on the user's thread."""
        harmless = request._replace(is_last=False)
        backward = self._backwards.get(request) or self._backwards.get(harmless)
        if not backward and len(self._backwards) + len(self._asked) < MAX_BACKWARD_GRAPHS:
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
        epilogues = map(self._epilogues.get, self.live)
        layouts = list(map(_strides_of_seed, self.outputs, request.strides, epilogues))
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
            at: _layout_of_copy(grad, self.leaves[at], getattr(self._ends[at], "node", None))
            for at, grad in enumerate(grads)
            if grad is not None
        }
        copier = Copier(grads, layouts_of_copies, {})
        self._backwards[request] = Backward(graph, targets, copier, _sources(read))


def differentiate(
    outputs: Sequence[Tensor],
    leaves: Sequence[Any],
    grads: Grads,
    unrequested: frozenset[int],
    create_graph: bool = False,
) -> Grads:
    """One gradient for each leaf. Unrequested ones are not computed, and are None."""
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None]
    roots, seeds = zip(*pairs, strict=True)
    asked = [leaf for at, leaf in enumerate(leaves) if at not in unrequested]
    found = iter(
        torch.autograd.grad(
            roots, asked, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    )
    return [None if at in unrequested else next(found) for at in range(len(leaves))]


def _sources(saved: Iterable[Saved]) -> frozenset[int]:
    return frozenset(each.source for each in saved if each.source is not None)


def _layout_of_copy(value: Tensor, like: Tensor, converter: object) -> Layout:
    """`converter` is a copy epilogue or a grouped cast's node, which may ask for other strides."""
    strides = getattr(converter, "strides", None) or strides_of_clone(value)
    return Layout(tuple(value.shape), strides, like.dtype)


def _strides_of_seed(
    output: Tensor, strides: Strides | None, epilogue: CopyEpilogue | None
) -> Strides | None:
    """The strides of the gradient's clone, or the output's if an epilogue copies it in."""
    if strides is None:
        return None
    if epilogue:
        return output.stride()
    untouched = torch.empty_strided(output.shape, strides, dtype=torch.uint8, device="cpu")
    return strides_of_clone(untouched)


def _check_results(results: Sequence[Any], inputs: Any) -> None:
    """Refuse results that a copy cannot stand in for."""
    owners: dict[int, Tensor | None] = dict.fromkeys(map(address_of, inputs))
    for result in results:
        if not isinstance(result, Tensor):
            if not isinstance(result, int | float | torch.Size | None):
                raise Unsuitable(f"it yields a {type(result).__name__}")
            continue
        if strides_of_clone(result) != result.stride():
            raise Unsuitable("a result is a view with gaps or repeats")
        first = owners.setdefault(address_of(result), result)
        # The two aliases that a fused call makes for its readers are never written to.
        are_aliases = first is not None and first.grad_fn is result.grad_fn is not None
        if first is not result and result.numel() and not (are_aliases and result._base is None):
            raise Unsuitable("a result shares memory with another, or with an input")
