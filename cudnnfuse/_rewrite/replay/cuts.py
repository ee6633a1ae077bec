"""Finds the nodes at which a region must be cut to be replayed."""

import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch.fx import Graph, Node

from ..._runtime.cuda.driver import is_nvidia
from .. import dynamo
from ..dynamo import example, usual
from ..ir import effects, nodes, ops
from ..ir.nodes import SHARED, Memory, needs_gradient
from ..lift.mutation import may_return_operand
from . import operators


def host_numbers(graph: Graph) -> set[Node]:
    """Sizes, counters and rates that come in, and what is computed from them alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_number = dynamo.is_wrapped_number(node) or not nodes.yields_tensors(node)
        else:
            is_number = found.issuperset(node.all_input_nodes or [node])
            is_number &= node.op != "output" and not nodes.yields_tensors(node)
        if is_number:
            found.add(node)
    return found


def eager_nodes(graph: Graph) -> list[Node]:
    """The nodes that must run outside any CUDA graph, in order."""
    eager, ends = set(uncapturable(graph)), set(ends_at_results(graph))
    while True:
        cuts = with_mode_switches(graph, eager)
        found = {*_writers_to_copies(graph, cuts, ends), *_views_with_gaps(graph, cuts, ends)}
        if not found:
            return sorted(eager)
        eager |= found


def with_mode_switches(graph: Graph, eager: Collection[Node]) -> set[Node]:
    """A segment must end in the mode that it began in, so any cut makes each switch a cut too."""
    return {*eager, *filter(dynamo.switches_mode, graph.nodes)} if eager else set()


def uncapturable(graph: Graph, among: Callable[[Node], bool] = bool) -> Iterator[Node]:
    """Checkpoints are left out. One with such a node is an obstacle to the whole region."""
    exempt = {*host_numbers(graph), *filter(dynamo.is_checkpoint, graph.nodes)}
    for node in graph.nodes:
        if node.op.startswith("call_") and node not in exempt and among(node):
            tensors = nodes.tensors_in((*map(example, node.all_input_nodes), example(node)))
            is_dense = all(is_nvidia(x.device) and x.layout == torch.strided for x in tensors)
            if not (is_dense and operators.is_capturable(node)):
                yield node


def _writers_to_copies(graph: Graph, eager: set[Node], ends: set[Node]) -> Iterator[Node]:
    """A segment gets copies of all inputs but the model's own tensors, so a write would be lost."""
    segment: set[Node] = set()
    copied: Memory = frozenset()
    for node in graph.nodes:
        if node.op.startswith("call_") and node not in eager:
            outside = [each for each in node.all_input_nodes if each not in segment]
            copied |= effects.storages(each for each in outside if not is_state(each))
            # A checkpoint that really writes to its inputs is an obstacle to the whole region.
            writes = effects.of(node).writes - SHARED
            if effects.overlap(writes, copied) and not dynamo.is_checkpoint(node):
                yield node
                segment, copied = set(), frozenset()
            else:
                segment.add(node)
        if node in eager or node in ends:
            segment, copied = set(), frozenset()


def _views_with_gaps(graph: Graph, eager: set[Node], ends: set[Node]) -> Iterator[Node]:
    """A segment hands out copies of its results, and a copy cannot have such a view's strides."""
    segments: dict[Node, int] = {}
    count = 0
    for node in graph.nodes:
        if node.op.startswith("call_") and node not in eager:
            segments[node] = count
        count += node in eager or node in ends
    for node, segment in segments.items():
        leaves = any(segments.get(user) != segment for user in node.users)
        if leaves and any(map(_has_gaps, nodes.tensors_in(example(node)))):
            yield node
            # A segment takes no tuple, so the parts of a split are picked outside too.
            yield from (user for user in node.users if nodes.match(user, ops.Item))


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Also true for a tensor that repeats its elements."""
    sizes, strides = list(map(usual, tensor.shape)), map(usual, tensor.stride())
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return 0 not in sizes and span != math.prod(sizes)


def is_state(node: Node) -> bool:
    return node.op == "placeholder" and not dynamo.is_call_input(node)


def ends_at_results(graph: Graph) -> list[Node]:
    """Where to cut, so that no result of a segment gets a gradient from inside that segment."""
    results, made, ends = _visible_tensors(graph), set[Node](), []
    for node in graph.nodes:
        if node.op.startswith("call_") and needs_gradient(node):
            if not made.isdisjoint(node.all_input_nodes):
                made = set()
                ends.append(node.prev)
            if node in results:
                made.add(node)
    return ends


def _visible_tensors(graph: Graph) -> set[Node]:
    """The graph's results, and the operands of calls that may put a hook on them."""
    # Few nodes have hidden effects, which is far cheaper to see than whether one can be captured.
    readers = graph.output_node(), *uncapturable(graph, effects.has_hidden_effects)
    visible = {each for reader in readers for each in reader.all_input_nodes}
    for node in list(visible):
        while may_return_operand(node):  # as `y.float()` returns `y` itself in fp32
            operand = node.all_input_nodes[0]
            if example(operand).dim() != example(node).dim():
                break
            node = operand
            if len(node.users) > 1:
                visible.add(node)
    return visible
