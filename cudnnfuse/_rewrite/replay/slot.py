"""A piece captured for one set of shapes and addresses: its tensors, and its graphs.

The autograd graph that the capture recorded is kept, and with it all that forward saves. So any
derivative can be taken through it, and the usual ones are captured.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._autograd import history, narrow_edges
from ..._runtime.batches import Copier, copy_all, strides_of_clone
from ..._runtime.ports import Port, port_of
from ..._torch_private import version_of
from ..passes import modes
from .gradients import Gradients
from .graphs import Graph, Pool
from .lending import Loan, SavedTensors, address_of
from .requests import Grads, Request, Strides, library_settings

MAX_BACKWARD_GRAPHS = 4


class Unsuitable(Exception):
    """Replaying the piece would show."""


class Backward(NamedTuple):
    graph: Graph
    seeds: Sequence[Any]  # None for a result without a gradient
    gradients: Gradients


class Lease:
    """While one lives, the slot holds what its forward saved."""


class Slot:
    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        arguments: Sequence[int],
        device: torch.device,
    ) -> None:
        """`arguments` are the inputs to copy in. The other tensors are read where they lie."""
        self.pool, self.arguments = Pool(device), arguments
        self.replays = self.nbytes = 0
        self._lease: Callable[[], Lease | None] = lambda: None
        self._backwards: dict[Request, Backward] = {}
        self._asked: set[Request] = set()
        self._saved = SavedTensors()
        with torch.inference_mode(False):
            self._buffers = [torch.empty_like(inputs[at]) for at in arguments]
            own = list(inputs)
            for at, buffer in zip(arguments, self._buffers, strict=True):
                own[at] = buffer.requires_grad_(inputs[at].requires_grad)
            # Leaves of our own keep the capture from the user's hooks, and from their versions.
            own = [
                x.data.requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in own
            ]
            self._buffers = [buffer.data for buffer in self._buffers]
        self._capture_forward(function, own)
        self._note_roles(own)

    def _capture_forward(self, function: Callable[..., Any], own: list[Any]) -> None:
        before = modes.Modes.now()
        try:
            with self._saved.noting(), self.pool.capturing() as self._forward:
                self.results = tuple(function(*own))
            if modes.Modes.now() != before:
                raise Unsuitable("it ends in another grad mode or autocast than it began in")
        finally:
            before.restore()

    def _note_roles(self, own: list[Any]) -> None:
        tensors = {at: x for at, x in enumerate(own) if isinstance(x, Tensor)}
        places = {id(tensor): at for at, tensor in tensors.items()}
        self.handed_back = {
            at: places[id(x)] for at, x in enumerate(self.results) if id(x) in places
        }
        self.results = tuple(None if id(x) in places else x for x in self.results)
        _check_results(self.results, tensors.values())
        self.written = [at for at, tensor in tensors.items() if version_of(tensor)]
        if not set(self.written).isdisjoint(self.arguments):
            raise Unsuitable("it writes to an argument")
        in_place, saved = tensors.keys() - set(self.arguments), self._saved.addresses()
        self.saved = sorted(at for at in in_place if address_of(tensors[at]) in saved)
        self.addresses = [tensors[at].data_ptr() for at in self.saved]
        self.values = [x.detach() if isinstance(x, Tensor) else x for x in self.results]
        ports = {at: port for at, x in enumerate(self.results) if (port := port_of(x))}
        self.copy_values = Copier(self.values, self.values, ports)
        self.live = [at for at, x in enumerate(self.results) if getattr(x, "requires_grad", False)]
        self.outputs = [self.results[at] for at in self.live]
        self._ports = list(map(ports.get, self.live))
        behind = [history.nodes_behind([output]) for output in self.outputs]
        reached = [
            {places[id(leaf)] for leaf in history.leaves_of(nodes) if id(leaf) in places}
            for nodes in behind
        ]
        self.sources = sorted(set().union(*reached))
        # By output: the inputs that only other outputs depend on, and the outputs that its
        # backward leaves without what they saved.
        self.unrelated = [set(self.sources) - each for each in reached]
        self.uneven = sorted(set().union(*self.unrelated))
        savers = [set(filter(history.saves_tensors, nodes)) for nodes in behind]
        self.freed_with = [
            {at for at, other in enumerate(savers) if other is each or not each.isdisjoint(other)}
            for each in savers
        ]
        self.leaves = [tensors[at] for at in self.sources]
        edges = narrow_edges(set().union(*behind))
        self._ends = [edges.get(id(leaf), leaf) for leaf in self.leaves]
        self._own = own  # holds the addresses that the graphs read

    def claim(self) -> Lease | None:
        if self._lease() is not None:
            return None
        lease = Lease()
        self._lease = weakref.ref(lease)
        self.replays += 1
        return lease

    def forward(self, inputs: Sequence[Any]) -> None:
        for buffer, at in zip(self._buffers, self.arguments, strict=True):
            buffer.copy_(inputs[at].detach())
        self._forward.replay()
        if self.written:
            torch.autograd.graph.increment_version([inputs[at] for at in self.written])

    def backward(self, grads: Grads, is_last: bool) -> Grads:
        """Gradients for the leaves, which nothing will overwrite."""
        request = Request.of(grads, is_last)
        harmless = request._replace(is_last=False)
        if backward := self._backwards.get(request) or self._backwards.get(harmless):
            self._copy_in(backward.seeds, grads)
            backward.graph.replay()
            return backward.gradients()
        # This run is the warm-up. The capture waits for the next forward, on the user's thread.
        if len(self._backwards) + len(self._asked) < MAX_BACKWARD_GRAPHS:
            self._asked.add(harmless)
        return copies(differentiate(self.outputs, self.leaves, grads))

    def _copy_in(self, seeds: Sequence[Any], grads: Grads) -> None:
        targets, sources = [], []
        for port, seed, grad in zip(self._ports, seeds, grads, strict=True):
            if grad is not None and port:
                port.copy_in(seed, grad)
            elif grad is not None:
                targets.append(seed)
                sources.append(grad)
        copy_all(targets, sources)

    @property
    def awaits_capture(self) -> bool:
        return bool(self._asked)

    def capture_backwards(self) -> None:
        torch.cuda.empty_cache()  # a pool cannot use what the warm-up left cached
        while self._asked:
            self._capture_backward(self._asked.pop())

    def capture_last_backward(self, request: Request) -> bool:
        """Right after forward, into the memory that it saved. False if that spoiled the slot."""
        if len(request.strides) != len(self.outputs):
            return True
        loan = Loan(self.pool)
        for tensor in (*self.results, *self.values):
            if isinstance(tensor, Tensor):
                tensor.data = loan.alias(tensor)
        with self._saved.given_up(loan, self.outputs):
            self._capture_backward(request)
        borrowers = [
            x for each in self._backwards.values() for x in (*each.seeds, *each.gradients.in_graph)
        ]
        is_sound = not loan.is_taken_by_others(borrowers)
        self.pool.move_on()
        return is_sound

    def _capture_backward(self, request: Request) -> None:
        if request.settings != library_settings():
            return
        autocast = torch.autocast("cuda", request.autocast, request.autocast is not None)
        layouts = list(map(_strides_of_seed, self.outputs, request.strides, self._ports))
        with autocast, self.pool.capturing() as graph:
            seeds = list(map(_unfilled, self.outputs, layouts))
            grads = differentiate(self.outputs, self._ends, seeds)
            if any(grad is not None and grad.layout != torch.strided for grad in grads):
                raise Unsuitable("a gradient is sparse")
            gradients = Gradients(grads, self.leaves)
        self._backwards[request] = Backward(graph, seeds, gradients)


def differentiate(
    outputs: Sequence[Tensor], leaves: Sequence[Any], grads: Grads, create_graph: bool = False
) -> Grads:
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None]
    roots, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(
        roots, leaves, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
    )


def copies(grads: Grads) -> list[Tensor | None]:
    return [grad if grad is None else grad.clone() for grad in grads]


def _strides_of_seed(output: Tensor, strides: Strides | None, port: Port | None) -> Strides | None:
    """Those of the gradient's clone, unless a port takes it in."""
    if strides is None:
        return None
    if port:
        return output.stride()
    untouched = torch.empty_strided(output.shape, strides, dtype=torch.uint8, device="cpu")
    return strides_of_clone(untouched)


def _unfilled(output: Tensor, strides: Strides | None) -> Tensor | None:
    """Under deterministic algorithms, `torch.empty` would put a fill into the graph."""
    if strides is None:
        return None
    storage = torch.UntypedStorage(output.nbytes, device=output.device)
    return output.new_empty(0).set_(storage, 0, output.shape, strides)


def _check_results(results: Sequence[Any], inputs: Any) -> None:
    """A copy must be all that a result is."""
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
        are_twins = first is not None and first.grad_fn is result.grad_fn is not None
        if first is not result and result.numel() and not (are_twins and result._base is None):
            raise Unsuitable("a result shares memory with another, or with an input")
