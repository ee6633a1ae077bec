"""Computes the sizes that a program reads from the graph's own symbolic inputs.

A fixed size is a constant in the graph, but one that changes is read from its tensor. That read
would count as one more user of the tensor, and end the pattern that would not have stored it.
"""

import operator
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .. import dynamo
from ..dynamo import example, set_example
from ..ir.nodes import yields_tensors

_OPERATORS = {  # by the name of sympy's class
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Add": operator.add,
    "Mul": operator.mul,
}
_READS = ("size", "numel", torch.numel, getattr, operator.getitem, torch.Size)


class _Arithmetic:
    """A node, or a number, for each expression of the graph's symbols."""

    def __init__(self, graph: Graph) -> None:
        inputs = (x for x in graph.find_nodes(op="placeholder") if type(example(x)) is torch.SymInt)
        self.known: dict[Any, Any] = {dynamo.expression(example(x)): x for x in inputs}

    def can_compute(self, expression: Any) -> bool:
        if _is_fixed(expression) or expression in self.known:
            return True
        return type(expression).__name__ in _OPERATORS and all(
            map(self.can_compute, expression.args)
        )

    def compute(self, expression: Any, before: Node) -> Any:
        def step(*operands: Any) -> Node:
            function = _OPERATORS[type(expression).__name__]
            with before.graph.inserting_before(before):
                node = before.graph.call_function(function, operands)
            set_example(node, function(*map(example, operands)))
            return node

        if _is_fixed(expression):
            return int(expression)
        if expression not in self.known:
            operands = [self.compute(each, before) for each in expression.args]
            self.known[expression] = reduce(step, operands)
        return self.known[expression]


def _is_fixed(expression: Any) -> bool:
    return isinstance(expression, int) or expression.is_Integer


def detach_from_tensors(graph: Graph) -> None:
    arithmetic = _Arithmetic(graph)
    reads = list(filter(_reads_sizes, graph.nodes))
    for node in reads:
        value = example(node)
        is_shape = isinstance(value, torch.Size)
        expressions = list(map(dynamo.expression, value if is_shape else [value]))
        # Only torch's operators get a constant, or a tuple in place of a `torch.Size`.
        stays_a_node = not (is_shape or _is_fixed(expressions[0]))
        users = [user for user in node.users if stays_a_node or _is_torch_operator(user)]
        if users and all(map(arithmetic.can_compute, expressions)):
            sizes = tuple(arithmetic.compute(each, node) for each in expressions)
            for user in users:
                _replace(user, node, sizes if is_shape else sizes[0])
    for node in reversed(reads):
        if not node.users and node.op != "placeholder":
            graph.erase_node(node)


def _reads_sizes(node: Node) -> bool:
    is_read = node.op == "placeholder" or node.target in _READS
    return is_read and type(example(node)) in (torch.Size, torch.SymInt, int)


def _is_torch_operator(node: Node) -> bool:
    home = getattr(node.target, "__module__", None) or ""
    is_torchs = node.op == "call_method" or home.partition(".")[0] == "torch"
    return is_torchs and yields_tensors(node) and not dynamo.is_checkpoint(node)


def _replace(user: Node, old: Node, new: Any) -> None:
    arguments: Any = map_arg((user.args, user.kwargs), lambda each: new if each is old else each)
    user.args, user.kwargs = arguments
