"""Whether a fused call, or the read of a tensor, may be delayed until a later node.

A long skip connection passes over most of the graph, so each node's effects are worked out once.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from ..dynamo import is_usage_log
from . import calls, effects
from .effects import Storages, overlap

_FOOTPRINT = "cudnnfuse_footprint"


class Footprint(NamedTuple):
    """What a node does that can keep other work from moving past it."""

    args: object  # A rewrite gives the node new arguments, which makes the footprint stale.
    kwargs: object
    read: Storages
    exposed: Storages  # The node may write to these, or return a view of them.
    has_effect: bool
    is_barrier: bool
    writes_input: bool
    may_read_a_buffer: bool
    is_synchronised: bool


def footprint(node: Node) -> Footprint:
    known: Footprint | None = node.meta.get(_FOOTPRINT)
    if known is None or known.args is not node.args or known.kwargs is not node.kwargs:
        known = node.meta[_FOOTPRINT] = _worked_out(node)
    return known


def _worked_out(node: Node) -> Footprint:
    return Footprint(
        node.args,
        node.kwargs,
        read=effects.storages(node.all_input_nodes),
        exposed=effects.exposed_storages(node),
        has_effect=effects.is_run_for_its_effect(node) and not is_usage_log(node),
        is_barrier=effects.is_barrier(node),
        writes_input=bool(effects.overwritten_inputs(node)),
        may_read_a_buffer=any(map(effects.could_be_a_buffer, node.all_input_nodes)),
        is_synchronised=calls.is_call(node) and calls.read(node).is_synchronised,
    )


def _between(start: Node, end: Node) -> Iterator[tuple[Node, Footprint]]:
    node = start
    while (node := node.next) is not end:
        yield node, footprint(node)


def obstacle_to_delay(node: Node, until: Node) -> Node | None:
    """What keeps a fused call from running in a later node's place.

    No guard says which of the graph's inputs share memory, so any of them may.
    """
    operands = effects.storages(node.all_input_nodes)
    buffers = effects.storages(calls.read(node).buffers)
    for between, its in _between(node, until):
        uses_buffers = buffers and (its.may_read_a_buffer or overlap(its.read, buffers))
        if its.has_effect or its.writes_input or uses_buffers or overlap(its.exposed, operands):
            return between
    return None


def stays_until(tensor: Node, node: Node, until: Node) -> bool:
    """True if nothing between the two nodes may change the tensor."""
    own = effects.storages([tensor])
    return not any(
        its.writes_input or overlap(its.exposed, own) for _, its in _between(node, until)
    )


def obstacle_across_ranks(node: Node, until: Node) -> Node | None:
    """What a fused call may not be moved past, because another rank may run the program as written.

    Collectives must keep their order, and those of backward include DDP's, which any parameter's
    gradient can set off.
    """
    is_synchronised = calls.read(node).is_synchronised
    for between, its in _between(node, until):
        if its.is_synchronised or (is_synchronised and _computes_tensors(between)):
            return between
    return None


def _computes_tensors(node: Node) -> bool:
    return node.op.startswith("call_") and effects.yields_tensors(node)
