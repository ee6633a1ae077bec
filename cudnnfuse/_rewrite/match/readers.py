"""Who reads a value, and which of its channels.

What they do with it is noted while the graph holds only the program's own operations. Later passes
put calls in their place that do the same, but whose effects cannot be seen.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._ops.norm.joined import Span
from ..dynamo import example
from . import calls, delays, effects, levels, spellings

_IS_ONLY_READ = "cudnnfuse_is_only_read"
_CAN_WAIT = "cudnnfuse_can_wait"
_READ_AS = "cudnnfuse_read_as"


class Views(NamedTuple):
    """A value, under all the names by which its readers know it or some of its channels."""

    spans: dict[Node, Span]
    steps: list[Node]  # the nodes that make those names, each after its operand

    def readers(self, view: Node) -> list[Node]:
        return sorted(user for user in view.users if user not in self.steps)


def views_of(node: Node) -> Views | None:
    """Of a fused call's images, if it is known how many channels they have."""
    value = example(node)
    is_twin = isinstance(value, tuple)
    value = value[0] if is_twin else value
    if value.dim() != 4 or type(value.shape[1]) is not int:
        return None
    whole = 0, value.shape[1]
    if is_twin:
        return Views(dict.fromkeys(node.users, whole), list(node.users))
    views = Views({node: whole}, [])
    for user in node.users:
        if span := spellings.channel_slice(user):
            views.steps.append(user)
            views.spans[user] = span
        elif (spans := spellings.channel_split(user)) and all(map(_is_item, user.users)):
            views.steps.extend((user, *user.users))
            views.spans.update({item: spans[_index_of(item)] for item in user.users})
    return views


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem and type(node.args[1]) is int


def _index_of(item: Node) -> int:
    assert isinstance(item.args[1], int)
    return item.args[1]


def take_notes(graph: Graph) -> None:
    levels.take_notes(graph)
    for node in graph.nodes:
        if levels.ends_sum(node) or spellings.concatenated(node):
            node.meta[_READ_AS] = _dtype_of_convolutions(node)
        if calls.is_call(node) and (views := views_of(node)):
            node.meta[_IS_ONLY_READ] = all(
                reader.op != "output" and effects.only_reads(reader, view)
                for view in views.spans
                for reader in views.readers(view)
            )
        elif (found := spellings.nearest_upsampling(node)) and len(node.users) == 1:
            node.meta[_CAN_WAIT] = delays.stays_until(found[0], node, *node.users)
        elif (bias := _bias_of_piece(node)) is not None:
            node.meta[_CAN_WAIT] = delays.stays_until(bias, node, *node.users)
        elif (addends := spellings.addends(node)) and node.users:
            node.meta[_CAN_WAIT] = _can_join_norm(node, addends, min(node.users))


def _can_join_norm(add: Node, addends: tuple[Node, Node], first: Node) -> bool:
    """True if the sum's first reader is a norm, and no other could tell that it made the sum."""
    return (
        calls.is_call(first)
        and calls.read(first).input is add
        and spellings.are_alike(*addends)
        and example(add).requires_grad == example(first).requires_grad
        and (spellings.overwritten(add) is None or effects.is_private(addends[0]))
        and all(user.op != "output" and effects.only_reads(user, add) for user in add.users)
        and all(delays.stays_until(addend, add, first) for addend in addends)
    )


def _bias_of_piece(node: Node) -> Node | None:
    """Of a convolution that only a concatenation reads."""
    parameters = spellings.convolution_parameters(node) if len(node.users) == 1 else []
    return parameters[1] if parameters[1:] and spellings.concatenated(*node.users) else None


def _dtype_of_convolutions(node: Node) -> torch.dtype | None:
    dtypes = {
        example(user).dtype
        if (own := spellings.convolution_parameters(user)) and node not in own
        else None
        for user in node.users
    }
    return dtypes.pop() if len(dtypes) == 1 else None


def is_only_read(call: Node) -> bool:
    """True if nobody can change, hook or keep the call's result, or a slice of it."""
    return bool(call.meta.get(_IS_ONLY_READ))


def can_wait(node: Node) -> bool:
    """True if its first reader may do an upsampling, an add, or the add of a convolution's bias."""
    return bool(node.meta.get(_CAN_WAIT))


def read_as(join: Node) -> torch.dtype | None:
    """The dtype to which its readers cast it, if they are all convolutions and agree."""
    dtype: torch.dtype | None = join.meta.get(_READ_AS)
    return dtype
