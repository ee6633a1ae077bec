"""The autograd graph of one call of a segment, which stands for all calls of its kind.

It is kept so that any derivative can be taken through it, and not only the usual one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd import history, narrow_edges
from ..._kernels.copies import Layout, strides_of_clone
from ..._torch_private import version_of
from .allocator import address_of
from .capture_memory import Unsuitable
from .inputs import StaticInputs
from .requests import Grads, ObservedBackward, Strides
from .saved import Saved, SavedTensors

MAX_KINDS_OF_BACKWARD = 4  # that get a CUDA graph or a launch list


class RecordedCall:
    """A subclass runs the segment on `static_inputs`, and then calls `_note_results`."""

    def __init__(
        self,
        inputs: Sequence[Any],
        arguments: Sequence[int],
        observed: ObservedBackward,
        bytes_to_drop: int = 0,
    ) -> None:
        """`arguments` are the inputs to copy in. `observed` is the previous call's backward."""
        self.arguments, self.has_node_per_output = arguments, observed.skips_results
        self.static_inputs = StaticInputs(inputs, arguments)
        self.saved_tensors = SavedTensors(self.static_inputs.state, bytes_to_drop)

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
        check_results(self.results, self.static_inputs.live_leaves())
        self.written = [at for at, leaf in leaves.items() if version_of(leaf)]
        if not set(self.written).isdisjoint(self.arguments):
            raise Unsuitable("it writes to an argument")
        self.live = [at for at, x in enumerate(self.results) if getattr(x, "requires_grad", False)]
        self.outputs = [self.results[at] for at in self.live]
        self._note_dependencies()

    def _note_dependencies(self) -> None:
        leaves = self.static_inputs.leaves
        positions = {id(leaf): at for at, leaf in leaves.items()}
        self.saved = sorted(sources_of(self.saved_tensors.all))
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
        all_nodes = set().union(*behind)
        all_savers = set(filter(history.saves_tensors, all_nodes))
        savers = [nodes & all_savers for nodes in behind]
        self.freed_with = [
            {at for at, other in enumerate(savers) if other is each or not each.isdisjoint(other)}
            for each in savers
        ]
        self.leaves = [leaves[at] for at in self.sources]
        edges = narrow_edges(all_nodes)
        self._ends = [edges.get(id(leaf), leaf) for leaf in self.leaves]

    def note_writes(self, inputs: Sequence[Any]) -> None:
        """The recorded kernels write past autograd, so each forward must call this."""
        if self.written:
            torch.autograd.graph.increment_version([inputs[at] for at in self.written])

    def _layout_of_gradient(self, at: int, grad: Tensor) -> Layout:
        """What the user gets of a gradient at one of `_ends`, which may be that of a cast."""
        cast = getattr(self._ends[at], "node", None)
        return layout_of_copy(grad, self.leaves[at].dtype, getattr(cast, "strides", None))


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


def sources_of(saved: Iterable[Saved]) -> frozenset[int]:
    return frozenset(each.source for each in saved if each.source is not None)


def layout_of_copy(value: Tensor, dtype: torch.dtype, strides: Strides | None) -> Layout:
    """Without `strides`, the copy has those of a clone."""
    return Layout(tuple(value.shape), strides or strides_of_clone(value), dtype)


def check_results(results: Iterable[Any], inputs: Iterable[Tensor]) -> None:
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
