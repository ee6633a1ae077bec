"""Cuts a graph into segments that are replayed one by one, each as an autograd node of its own.

One node hands over all its gradients at once. That would hide from a result the gradient that
reaches it through another, and keep DDP's all-reduce waiting for the end of backward. A graph is
also cut at each operator that a CUDA graph may not hold, which then runs eagerly between segments.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from ..._autograd import has_other_ranks
from ..dynamo import example
from ..match import calls, effects
from . import cuts, operators, rng

MAX_SEGMENTS = 8
SEGMENTS_ACROSS_RANKS = 4

_ENDS_SEGMENT = "cudnnfuse_ends_segment"
_IS_EAGER = "cudnnfuse_is_eager"
_DRAWS = "cudnnfuse_draws"


def ends_segment(node: Node) -> bool:
    return _ENDS_SEGMENT in node.meta


def has_draws(graph: Graph) -> bool:
    return any(_DRAWS in node.meta or operators.draws(node) for node in graph.nodes)


def hand_over_end(node: Node, heir: Node) -> None:
    """If a segment ends with the node, let it end with the heir."""
    if node.meta.pop(_ENDS_SEGMENT, False):
        heir.meta[_ENDS_SEGMENT] = True


def mark_segments(graph: Graph) -> None:
    for node in cuts.with_mode_switches(graph, cuts.eager_nodes(graph)):
        node.meta[_ENDS_SEGMENT] = node.meta[_IS_EAGER] = True
    for node in (
        *cuts.ends_at_results(graph),
        *(_ends_for_overlap(graph) if has_other_ranks() else ()),
    ):
        node.meta[_ENDS_SEGMENT] = True


def _ends_for_overlap(graph: Graph) -> Iterator[Node]:
    """After fused calls, at even shares of the parameters, where what crosses can be copied."""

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
        if node.users and effects.yields_tensors(node):
            alive.add(node)
        is_due = share and count < SEGMENTS_ACROSS_RANKS and passed >= count * share
        if is_due and _is_fused_result(node) and _can_cross(alive) and node.next.op != "output":
            count = max(count + 1, int(passed / share) + 1)
            yield node


def _is_twin(node: Node) -> bool:
    return node.target is operator.getitem and calls.is_call(node.all_input_nodes[0])


def _is_fused_result(node: Node) -> bool:
    return calls.is_call(node) or _is_twin(node)


def _can_cross(nodes: set[Node]) -> bool:
    return all(
        isinstance(example(node), Tensor)
        and all(effects.only_reads(user, node) for user in node.users if user.op != "output")
        and (_is_fused_result(node) or not effects.may_alias(node.all_input_nodes, [node]))
        for node in nodes
    )


def in_segments(module: GraphModule, wrap: Callable[[GraphModule], Any]) -> GraphModule:
    """A graph that runs the host's arithmetic and the eager nodes, and calls `wrap(segment)`."""
    outer, on_host = Graph(), cuts.host_numbers(module.graph)
    values: dict[Node, Node] = {}
    body: list[Node] = []
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr") or node in on_host:
            values[node] = outer.node_copy(node, values.__getitem__)
        elif node.op != "output":
            body.append(node)
    eager = _with_adjacent_aliases(body)
    for nodes in _runs(body, eager):
        if nodes[0] in eager:
            values[nodes[0]] = outer.node_copy(nodes[0], values.__getitem__)
            continue
        segment, inputs, outputs = _extracted(module, nodes)
        call = outer.call_function(_named(wrap(segment)), tuple(values[node] for node in inputs))
        for index, node in enumerate(outputs):
            values[node] = outer.call_function(operator.getitem, (call, index))
    outer.node_copy(module.graph.output_node(), values.__getitem__)
    return GraphModule(module, outer)


def _with_adjacent_aliases(body: list[Node]) -> set[Node]:
    """The eager nodes, with the views just before them and the views and writes just after.

    A segment that returned a view or wrote to an argument could not be replayed at all.
    """

    def aliases(node: Node, operands: Iterable[Node]) -> bool:
        return operators.is_torch_call(node) and effects.may_alias([node], operands)

    eager = {node for node in body if _IS_EAGER in node.meta}
    for node in body:
        if node.prev in eager and aliases(node, eager.intersection(node.all_input_nodes)):
            eager.add(node)
    for node in reversed(body):
        if node.next in eager and not eager.isdisjoint(node.users):
            viewed = [each for each in node.all_input_nodes if example(each) is not example(node)]
            if aliases(node, viewed) and not _is_fused_output(node):
                eager.add(node)
    return eager


def _is_fused_output(node: Node) -> bool:
    """It must stay with its call, since a segment cannot return a tuple."""
    is_item = node.target is operator.getitem and type(node.args[1]) is int
    return is_item and not operators.is_torch_call(node.all_input_nodes[0])


def _runs(body: list[Node], eager: set[Node]) -> Iterator[list[Node]]:
    """The segments in order, with each eager node alone in between."""
    run: list[Node] = []
    for node in body:
        if run and (node in eager or run[-1] in eager or ends_segment(run[-1])):
            yield run
            run = []
        run.append(node)
    if run:
        yield run


def _extracted(
    module: GraphModule, nodes: list[Node]
) -> tuple[GraphModule, list[Node], list[Node]]:
    graph, inside = Graph(), set(nodes)
    operands = (operand for node in nodes for operand in node.all_input_nodes)
    inputs = [operand for operand in dict.fromkeys(operands) if operand not in inside]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    values = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in values.items():
        placeholder.meta = dict(node.meta)
    for node in nodes:
        values[node] = copy = graph.node_copy(node, values.__getitem__)
        if operators.draws(node):
            function: Any = (
                getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
            )
            copy.op, copy.target = "call_function", rng.outside_graphs(function)
            copy.meta[_DRAWS] = True
    graph.output(tuple(values[node] for node in outputs))
    return GraphModule(module, graph), inputs, outputs


def _named(call: Callable[..., Any]) -> Callable[..., Sequence[Any]]:
    def segment(*inputs: Any) -> Any:  # generated code can call only what has a name
        return call(*inputs)

    return segment
