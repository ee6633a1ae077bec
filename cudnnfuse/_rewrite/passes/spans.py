"""What the passes over several calls ask of the nodes between them, and how they swap nodes."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch.fx import Node

from ..._autograd import cast_together
from ..dynamo import example, set_example
from ..match import calls, delays, effects
from ..match.calls import Call
from ..replay.segments import ends_segment


def lone_norm(node: Node) -> Call | None:
    """The call, if it is one norm of this rank's own, with at most an activation."""
    if not calls.is_call(node):
        return None
    call = calls.read(node)
    norm = call.norms[0]
    is_own = norm.source != "given" and norm.group is None and norm.moments is None
    return call if is_own and call == Call(call.input, None, (norm,), call.activation) else None


def origin(node: Node) -> Node:
    """The fused call, for one of the aliases that it hands to its readers."""
    is_alias = node.target is operator.getitem and calls.is_call(source := node.all_input_nodes[0])
    return source if is_alias and isinstance(example(source), tuple) else node


def is_quiet(start: Node, end: Node, tensors: Sequence[Node]) -> bool:
    """True if private values may be carried from one node to the other, and the tensors read at
    either: nothing between changes them or a mode, or ends a graph segment."""
    # The storages are found only on demand, because a dense layer asks about all of its features.
    node, storages = start, cache(lambda: effects.storages(tensors))
    while node is not end:
        if ends_segment(node) or (node is not start and _disturbs(node, storages)):
            return False
        node = node.next
    return True


def _disturbs(node: Node, storages: Callable[[], effects.Storages]) -> bool:
    its = delays.footprint(node)
    if its.is_barrier or its.writes_input:
        return node.target is not cast_together and origin(node) is node
    return bool(its.exposed) and effects.overlap(its.exposed, storages()) and origin(node) is node


def call_before(
    node: Node, function: Callable[..., Any], *arguments: Any, value: object = ()
) -> Node:
    """A new node. `value` is its example: by default, something that holds no tensor."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, arguments)
    set_example(new, value)
    return new


def replace(old: Node, new: Node) -> None:
    """The new node takes over the uses, the example, the observers and any end of a segment."""
    new.meta = old.meta
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
