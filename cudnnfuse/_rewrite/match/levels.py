"""Finds a sum of maps of which some are upsampled, as in HRNet and feature pyramids."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._ops import RELU
from ..._ops.upsample_add import MOST_TERMS
from ..dynamo import example
from . import delays, effects, spellings

_ENDS_SUM = "cudnnfuse_ends_sum"
_IN_SUM = "cudnnfuse_in_sum"


class Sum(NamedTuple):
    terms: list[tuple[Node, tuple[int, int]]]  # each with its factors
    steps: list[Node]  # the adds and upsamplings before its end, each after its operands
    relu: bool


def take_notes(graph: Graph) -> None:
    """Last first, so that a sum takes in all that it can."""
    for end in reversed(graph.nodes):
        # Most sums hold no upsampling, which is cheaper to see than whether their steps can wait.
        is_candidate = _IN_SUM not in end.meta and _sum_at(end, lambda step, end: True)
        found = _sum_at(end, _can_wait) if is_candidate else None
        if found and _hides_its_write(end):
            end.meta[_ENDS_SUM] = True
            for step in found.steps:
                step.meta[_IN_SUM] = True


def ends_sum(node: Node) -> bool:
    return _ENDS_SUM in node.meta


def sum_at(end: Node, is_near: Callable[[Node, Node], bool]) -> Sum | None:
    """Of what was noted, as much as other passes have left."""
    if not ends_sum(end):
        return None
    return _sum_at(end, lambda node, _: _IN_SUM in node.meta and is_near(node, end))


def _can_wait(step: Node, end: Node) -> bool:
    """A private operand has no reader but the step, so nothing else can change it."""
    return _hides_its_write(step) and all(
        effects.is_private(operand) or delays.stays_until(operand, step, end)
        for operand in step.all_input_nodes
        if effects.yields_tensors(operand)
    )


def _hides_its_write(node: Node) -> bool:
    written = spellings.overwritten(node)
    return written is None or effects.is_private(written)


def _addends(node: Node) -> tuple[Node, Node] | None:
    addends = spellings.addends(node)
    return addends if addends and spellings.have_one_shape(*addends) else None


def _sum_at(end: Node, may_take: Callable[[Node, Node], bool]) -> Sum | None:
    relu = spellings.activation(end) == RELU
    last = end.all_input_nodes[0] if relu else end

    def is_step(node: Node) -> bool:
        return len(node.users) == 1 and may_take(node, end)

    if not (addends := _addends(last)) or (relu and not is_step(last)):
        return None
    parts, steps = list(addends), [last] * relu
    while len(parts) < MOST_TERMS and parts.count(first := parts[0]) == 1:
        if not ((addends := _addends(first)) and is_step(first)):
            break
        parts[:1], steps[:0] = addends, [first]
    enlarged = {
        part: upsampling
        for part in parts
        if (upsampling := spellings.nearest_upsampling(part)) and is_step(part)
    }
    if not enlarged or not example(end).is_floating_point():
        return None
    return Sum([enlarged.get(part, (part, (1, 1))) for part in parts], [*enlarged, *steps], relu)
