"""Cuts a graph into pieces that are replayed one by one, each as an autograd node of its own.

One node hands over all its gradients at once. That would hide from a result the gradient that
reaches it through another, and keep DDP's all-reduce waiting for the end of backward.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from ..._autograd import has_other_ranks
from .. import dynamo
from ..dynamo import example
from ..match import calls, effects

MAX_PIECES = 8
PIECES_ACROSS_RANKS = 4

_ENDS_PIECE = "cudnnfuse_ends_piece"


def ends_piece(node: Node) -> bool:
    return _ENDS_PIECE in node.meta


def hand_over_end(node: Node, heir: Node) -> None:
    """If a piece ends with the node, let it end with the heir."""
    if node.meta.pop(_ENDS_PIECE, False):
        heir.meta[_ENDS_PIECE] = True


def mark_pieces(graph: Graph) -> None:
    for node in (*ends_at_results(graph), *(_ends_for_overlap(graph) if has_other_ranks() else ())):
        node.meta[_ENDS_PIECE] = True


def _needs_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in effects.tensors_in(example(node)))


def ends_at_results(graph: Graph) -> list[Node]:
    """Cut wherever a result of the present piece is about to feed a gradient back."""
    results, made, ends = set(graph.output_node().all_input_nodes), set[Node](), []
    for node in graph.nodes:
        if node.op.startswith("call_") and _needs_gradient(node):
            if not made.isdisjoint(node.all_input_nodes):
                made = set()
                ends.append(node.prev)
            if node in results:
                made.add(node)
    return ends


def _ends_for_overlap(graph: Graph) -> Iterator[Node]:
    """After fused calls, at even shares of the parameters, where what crosses can be copied."""

    def parameter_bytes(node: Node) -> int:
        value = example(node)
        return value.nbytes if isinstance(value, nn.Parameter) and value.requires_grad else 0

    share = sum(map(parameter_bytes, graph.find_nodes(op="placeholder"))) / PIECES_ACROSS_RANKS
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
        is_due = share and count < PIECES_ACROSS_RANKS and passed >= count * share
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


def host_numbers(graph: Graph) -> set[Node]:
    """Sizes, counters and rates that come in, and what is computed from them alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_number = dynamo.is_wrapped_number(node) or not effects.yields_tensors(node)
        else:
            is_number = found.issuperset(node.all_input_nodes or [node])
            is_number &= node.op != "output" and not effects.yields_tensors(node)
        if is_number:
            found.add(node)
    return found


def in_pieces(module: GraphModule, wrap: Callable[[GraphModule], Any]) -> GraphModule:
    """A graph that does the host's arithmetic, and calls `wrap(piece)` for all else."""
    outer, on_host = Graph(), host_numbers(module.graph)
    values: dict[Node, Node] = {}
    runs: list[list[Node]] = [[]]
    for node in module.graph.nodes:
        if node.op == "placeholder" or node in on_host:
            values[node] = outer.node_copy(node, values.__getitem__)
        elif node.op != "output":
            runs[-1].append(node)
            runs += [[]] * ends_piece(node)
    for nodes in filter(None, runs):
        piece, inputs, outputs = _extracted(module, nodes)
        call = outer.call_function(_named(wrap(piece)), tuple(values[node] for node in inputs))
        for index, node in enumerate(outputs):
            values[node] = outer.call_function(operator.getitem, (call, index))
    outer.node_copy(module.graph.output_node(), values.__getitem__)
    return GraphModule(module, outer)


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
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[node] for node in outputs))
    return GraphModule(module, graph), inputs, outputs


def _named(call: Callable[..., Any]) -> Callable[..., Sequence[Any]]:
    def piece(*inputs: Any) -> Any:  # generated code can call only what has a name
        return call(*inputs)

    return piece
