"""Adds expressions to a cuDNN graph as pointwise nodes."""

from collections.abc import Mapping

from .._runtime import Refusal
from .._runtime.cudnn.builder import Builder, Node
from .expr import CONSTANT, Expr, nodes, substitute


def _with_native_nodes(root: Expr) -> Expr:
    """The expression, with the definition in place of each operator that cuDNN lacks."""
    for node in reversed(nodes(root)):
        if node.args and node.op.cudnn is None:
            if node.op.definition is None:
                raise Refusal(f"it has no node for {node.op.name}")
            return _with_native_nodes(substitute(root, {node: node.definition}))
    return root


def constants(*roots: Expr) -> dict[str, float]:
    """The scalars that each execution must be given. Raises a Refusal if cuDNN lacks a node."""
    leaves = nodes(*map(_with_native_nodes, roots))
    return {repr(node): node.attribute for node in leaves if node.op is CONSTANT}


def add_nodes(builder: Builder, root: Expr, inputs: Mapping[Expr, Node]) -> Node:
    """`inputs` has the graph's tensor for each symbol, and for any other node already there."""
    known, boolean = dict(inputs), builder.cudnn.data_type.BOOLEAN

    def tensor_of(node: Expr) -> Node:
        if node not in known:
            known[node] = added(node)
        return known[node]

    def added(node: Expr) -> Node:
        method = node.op.cudnn
        if node.op is CONSTANT:
            return builder.scalar(repr(node))
        if method is None:
            return tensor_of(node.definition)
        if callable(method):
            # cuDNN's node for a named function takes its parameters, such as a slope, as numbers.
            count = -1 if node.op.definition and node.args[-1].op is CONSTANT else len(node.args)
            numbers = (arg.attribute for arg in node.args[count:])
            return method(builder.graph, *map(tensor_of, node.args[:count]), *numbers)
        is_logical = all(arg.op.is_boolean for arg in node.args)
        settings = {"compute_data_type": boolean} if is_logical else {}
        result = getattr(builder.graph, method)(*map(tensor_of, node.args), **settings)
        return result.set_data_type(boolean) if node.op.is_boolean and node is not root else result

    return tensor_of(root)
