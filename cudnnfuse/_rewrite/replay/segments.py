"""Cuts a graph into segments that are replayed one by one, each as an autograd node of its own.

One node hands over all its gradients at once. That would hide from a result the gradient that
reaches it through another, and keep DDP's all-reduce waiting for the end of backward. A graph is
also cut at each operator that a CUDA graph may not hold, which then runs eagerly between segments.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from ..._autograd import has_other_ranks
from .. import subgraphs
from ..dynamo import checkpoint_body, example, is_call_input, is_checkpoint
from ..ir import effects, nodes, ops
from . import cuts, operators, rng
from .inputs import take_ownership
from .signature import OPERATIONS, count_operations

MAX_SEGMENTS = 8
SEGMENTS_ACROSS_RANKS = 4

_IS_EAGER = "cudnnfuse_is_eager"


def has_draws(graph: Graph) -> bool:
    """For a segment, whose draws have been wrapped by `rng.outside_graphs`."""
    return any(getattr(node.target, "__module__", None) == rng.__name__ for node in graph.nodes)


def mark_segments(graph: Graph) -> None:
    eager = cuts.with_mode_switches(graph, cuts.eager_nodes(graph))
    for node in eager:
        node.meta[_IS_EAGER] = True
    for node in filter(is_checkpoint, graph.nodes):
        node.meta[OPERATIONS] = count_operations(checkpoint_body(node).graph)
    overlap = _ends_for_overlap(graph) if has_other_ranks() else ()
    for node in {*eager, *cuts.ends_at_results(graph), *overlap}:
        nodes.insert(node.next, ops.SegmentEnd())


def _ends_for_overlap(graph: Graph) -> Iterator[Node]:
    """The norms and checkpoints after which to cut, for even shares of the parameters."""

    def parameter_bytes(node: Node) -> int:
        value = example(node)
        return value.nbytes if isinstance(value, nn.Parameter) and value.requires_grad else 0

    share = sum(map(parameter_bytes, graph.find_nodes(op="placeholder"))) / SEGMENTS_ACROSS_RANKS
    unread = {node: len(node.users) for node in graph.nodes}
    alive: set[Node] = set()
    passed, count = 0, 1
    for node in (node for node in graph.nodes if node.op.startswith("call_")):
        for operand in node.all_input_nodes:
            unread[operand] -= 1
            if not unread[operand]:
                alive.discard(operand)
                passed += parameter_bytes(operand)
        if node.users and nodes.yields_tensors(node):
            alive.add(node)
        is_due = share and count < SEGMENTS_ACROSS_RANKS and passed >= count * share
        if (
            is_due
            and (nodes.match(node, ops.FusedNorm) or _is_result_of_checkpoint(node))
            and _can_cross(alive)
            and node.next.op != "output"
        ):
            count = max(count + 1, int(passed / share) + 1)
            yield node


def _is_result_of_checkpoint(node: Node) -> bool:
    return node.target is operator.getitem and any(map(is_checkpoint, node.all_input_nodes))


def _can_cross(values: set[Node]) -> bool:
    """True if copies can stand in for all the values that are alive at a cut.

    A checkpoint's declared effects assume the worst. But one that writes to its inputs, or returns
    views of them, is an obstacle to the whole region.
    """

    def only_reads(user: Node, node: Node) -> bool:
        return user.op == "output" or is_checkpoint(user) or effects.only_reads(user, node)

    return all(
        isinstance(example(node), Tensor)
        and all(only_reads(user, node) for user in node.users)
        and (_is_result_of_checkpoint(node) or not effects.of(node).exposes)
        for node in values
    )


def in_segments(module: GraphModule, wrap: Callable[[GraphModule], Any]) -> GraphModule:
    """A graph that runs the host's arithmetic and the eager nodes, and calls `wrap(segment)`."""
    outer, on_host = Graph(), cuts.host_numbers(module.graph)
    values: dict[Node, Node] = {}
    body, ends = list[Node](), set[Node]()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr") or node in on_host:
            values[node] = outer.node_copy(node, values.__getitem__)
        elif nodes.match(node, ops.SegmentEnd):
            ends.update(body[-1:])
        elif node.op != "output":
            body.append(node)
    eager = _with_adjacent_aliases(body)
    for run in _runs(body, eager, ends):
        if run[0] in eager:
            values[run[0]] = outer.node_copy(run[0], values.__getitem__)
        else:
            segment = subgraphs.extract(module, run)
            _defer_draws(segment.module.graph)
            _take_arguments(segment.module.graph)
            segment.module.recompile()
            subgraphs.add_call(outer, wrap(segment.module), segment, values)
    outer.node_copy(module.graph.output_node(), values.__getitem__)
    return GraphModule(module, outer)


def _with_adjacent_aliases(body: list[Node]) -> set[Node]:
    """The eager nodes, with the views just before them and the views and writes just after.

    A segment that returned a view or wrote to an argument could not be replayed at all.
    """

    def aliases(node: Node, operands: Iterable[Node]) -> bool:
        return operators.is_torch_call(node) and effects.may_alias([node], operands)

    eager = {node for node in body if _IS_EAGER in node.meta}
    for before, node in pairwise(body):
        if before in eager and aliases(node, eager.intersection(node.all_input_nodes)):
            eager.add(node)
    for after, node in pairwise(reversed(body)):
        if after in eager and not eager.isdisjoint(node.users):
            viewed = [each for each in node.all_input_nodes if example(each) is not example(node)]
            if aliases(node, viewed):
                eager.add(node)
    return eager


def _runs(body: list[Node], eager: set[Node], ends: set[Node]) -> Iterator[list[Node]]:
    """The segments in order, with each eager node alone in between."""
    run: list[Node] = []
    for node in body:
        if run and (node in eager or run[-1] in eager or run[-1] in ends):
            yield run
            run = []
        run.append(node)
    if run:
        yield run


def _defer_draws(segment: Graph) -> None:
    for node in list(filter(operators.draws, segment.nodes)):
        is_method = node.op == "call_method"
        function: Any = getattr(Tensor, str(node.target)) if is_method else node.target
        node.op, node.target = "call_function", rng.outside_graphs(function)


def _take_arguments(segment: Graph) -> None:
    """The generated code drops each value after its last use, which can then free an argument."""
    inputs = segment.find_nodes(op="placeholder")
    for argument in filter(is_call_input, inputs):
        with segment.inserting_after(inputs[-1]):
            owner = segment.call_function(take_ownership, (argument,))
        owner.meta = dict(argument.meta)
        argument.replace_all_uses_with(owner, lambda user: user.target is not take_ownership)
