"""Moves a run of nodes into a module of its own, for replay and for Inductor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node


class Subgraph(NamedTuple):
    module: GraphModule
    inputs: list[Node]  # these and the outputs are nodes of the original graph
    outputs: list[Node]


def extract(module: GraphModule, nodes: Sequence[Node]) -> Subgraph:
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
    return Subgraph(GraphModule(module, graph), inputs, outputs)


def add_call(
    graph: Graph, function: Callable[..., Any], part: Subgraph, values: dict[Node, Node]
) -> None:
    """Add a call of a subgraph to a new graph. `values` maps the original's nodes to the new."""

    def subgraph(*inputs: Any) -> Any:  # Generated code can call only what has a name.
        return function(*inputs)

    call = graph.call_function(subgraph, tuple(values[node] for node in part.inputs))
    for index, node in enumerate(part.outputs):
        values[node] = graph.call_function(operator.getitem, (call, index))
