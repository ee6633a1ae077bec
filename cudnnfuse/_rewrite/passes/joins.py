"""Lets a fused call serve its readers: a concatenation, a max-pool, and those of some channels.

Each gets a result of its own, and the call's backward adds up their gradients as it reads them.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ..._api import joins, routing
from ..._ops import Window
from ..._ops.norm.joined import Outlets, Span
from ..._ops.norm.problem import MOST_PARTS, MOST_PIECES
from ..._planning.problem import VECTOR_BYTES
from ..dynamo import checkpoint_context_fn, example, set_example
from ..match import effects, readers, spellings
from ..match.calls import Call
from ..replay import segments
from . import leftover_convolutions, levels, pools, sums
from .concatenations import Concatenation, is_image


class _Use(NamedTuple):
    reader: Node
    view: Node  # by which it knows the value
    span: Span


class _Result(NamedTuple):
    span: Span
    uses: list[_Use]


class _Place(NamedTuple):
    concatenation: Concatenation
    run: slice

    def leaves(self, uses: list[_Use]) -> list[_Use]:
        """Those that the place does not serve."""
        node, others = self.concatenation.node, self.concatenation.sources
        del others[self.run]
        return [use for use in uses if use.reader is not node or use.view in others]


class _Branching(NamedTuple):
    results: list[_Result]
    place: _Place | None = None
    pool: Window | None = None
    is_parted: bool = False


def join(graph: Graph, lowered: dict[Node, Call]) -> None:
    """`lowered` has the calls in order, each with what it was before it went to its plans."""
    stretch = dict(_stretches(graph))

    def is_near(first: Node, second: Node) -> bool:
        return stretch[first] == stretch[second]

    # A selective checkpoint's policy must see each operator that it knows.
    is_watched = graph.owning_module is not None and checkpoint_context_fn(graph.owning_module)
    if not is_watched:
        levels.add_levels(graph, is_near)
    planner = _Planner(graph, is_near)
    for node, call in lowered.items():
        views = readers.views_of(node) if readers.is_only_read(node) else None
        if views and (branching := planner.branching(node, call, views)):
            _rewire(node, call, views, branching, is_near)
        else:
            sums.take_sum(node, call, is_near)
    for concatenation in planner.concatenations.values():
        concatenation.finish()
    if not is_watched:
        pools.take_max_pools(graph)


def _stretches(graph: Graph) -> Iterator[tuple[Node, int]]:
    """Nodes and concat buffers must not move across a mode switch or a graph segment's end."""
    number = 0
    for node in graph.nodes:
        yield node, number
        number += segments.ends_segment(node) or effects.may_switch_mode(node)


def _value_of(call: Node) -> Tensor:
    return next(effects.tensors_in(example(call)))


class _Planner:
    def __init__(self, graph: Graph, is_near: Callable[[Node, Node], bool]) -> None:
        self._is_near = is_near
        adopted = (Concatenation.adopt(node, self._is_near) for node in list(graph.nodes))
        self.concatenations = {each.node: each for each in adopted if each}

    def branching(self, node: Node, call: Call, views: readers.Views) -> _Branching | None:
        """None if it would save no pass."""
        if call.pool or call.is_synchronised or not is_image(_value_of(node)):
            return None
        whole = 0, _value_of(node).shape[1]
        uses = sorted(
            _Use(reader, view, span)
            for view, span in views.spans.items()
            for reader in views.readers(view)
        )
        are_whole = all(use.span == whole for use in uses)
        place = self._place(node, call, uses, views)
        for use in uses if are_whole and len(uses) > 1 else ():
            if pool := self._pool(node, call, use.reader):
                others = [other for other in uses if other != use]
                if place and not place.leaves(others):
                    return _Branching([_Result(whole, [use]), _Result(whole, [])], place, pool)
                return _Branching([_Result(whole, [use]), _Result(whole, others)], None, pool)
        has_two_norms = len(call.norms) == 2  # whose backward has no registers left for pieces
        if place and (are_whole or not has_two_norms):
            most = 1 if has_two_norms else MOST_PIECES
            if len(results := _shared_out(place.leaves(uses), most)) <= most:
                return _Branching([_Result(whole, []), *results], place)
        if (
            are_whole
            and not has_two_norms
            and len(results := _shared_out(uses, 1 + MOST_PIECES)) > 2
        ):
            return _Branching(results)
        parts = sorted(_shared_out(uses, 0), key=lambda result: result.span)
        if _can_part(node, call, [span for span, _ in parts]):
            return _Branching(parts, is_parted=True)
        return None

    def _place(
        self, node: Node, call: Call, uses: list[_Use], views: readers.Views
    ) -> _Place | None:
        for use in uses:
            if (
                (concatenation := self.concatenations.get(use.reader))
                and self._is_near(node, use.reader)
                and (run := concatenation.run_of(views.spans, _value_of(node).shape[1]))
                and call.problem().gate != "output"  # which backward would read from the room
            ):
                return _Place(concatenation, run)
        return None

    def _pool(self, node: Node, call: Call, reader: Node) -> Window | None:
        window, input = spellings.max_pool(reader), example(call.input)
        is_fused = (
            window is not None
            and (window.size, window.padding) == (window.stride, (0, 0))
            and not call.has_steps
            and routing.can_fuse_pool(input, example(call.residual), call.norms[0], window)
            and example(reader).dtype == input.dtype
            and self._is_near(node, reader)
        )
        return window if is_fused else None


def _can_part(node: Node, call: Call, spans: list[Span]) -> bool:
    """Parts that end off the boundary of a half vector would slow the whole pass down."""
    value, ends = _value_of(node), list(map(sum, spans))
    return (
        call.residual is call.post_add is None
        and 1 < len(spans) <= MOST_PARTS
        and [0, *ends] == [*(first for first, _ in spans), value.shape[1]]
        and all(end * value.itemsize % (VECTOR_BYTES // 2) == 0 for end in ends)
    )


def _shared_out(uses: list[_Use], most: int) -> list[_Result]:
    """A result for each span, and up to `most` in all, so that fewer gradients meet in autograd."""
    by_span: dict[Span, list[_Use]] = defaultdict(list)
    for use in uses:
        by_span[use.span].append(use)
    results = [_Result(*item) for item in by_span.items()]
    for span, shared in list(results):
        for use in list(filter(_sends_gradient, shared))[:-1][: max(most - len(results), 0)]:
            shared.remove(use)
            results.append(_Result(span, [use]))
    return results


def _sends_gradient(use: _Use) -> bool:
    values = example(use.view), *effects.tensors_in(example(use.reader))
    return values[0].requires_grad and any(value.requires_grad for value in values[1:])


def _rewire(
    node: Node,
    call: Call,
    views: readers.Views,
    branching: _Branching,
    is_near: Callable[[Node, Node], bool],
) -> None:
    graph, (results, place, pool, is_parted), replaced = node.graph, branching, list(views.steps)
    with graph.inserting_before(node.next):
        items = [graph.call_function(operator.getitem, (node, at)) for at in range(len(results))]
    room, first_channel = None, None
    if place:
        room, first_channel = place.concatenation.give_place(place.run, node, items[bool(pool)])
    # Convolutions save a concatenation that they read, and never change it.
    is_kept = (
        place and not pool and readers.read_as(place.concatenation.node) == _value_of(node).dtype
    )
    for item, (span, uses) in zip(items, results, strict=True):
        set_example(item, _value_of(node).narrow(1, *span))
        for use in uses:
            use.reader.replace_input_with(use.view, item)
            if is_kept and use.reader.args[:1] == (item,) and is_near(node, use.reader):
                leftover_convolutions.offer_source(use.reader, items[0], span[0])
    if pool:
        replaced.append(pooling := results[0].uses[0].reader)
        set_example(items[0], example(pooling))
        pooling.replace_all_uses_with(items[0])
    segments.hand_over_end(node, items[-1])
    for step in reversed(replaced):
        segments.hand_over_end(step, step.prev)
        graph.erase_node(step)
    spans = tuple(span for span, _ in (results if is_parted else results[1:]))
    outlets = Outlets(() if pool else spans, first_channel, is_parted)
    undisturbed, steps = node.args[6], node.args[7] if call.has_steps else call.steps
    node.target = joins.normalize
    node.args = *node.args[:4], pool, False, undisturbed, steps, outlets, room
