"""Runs expressions as torch operations, which autograd can differentiate again."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .expr import CONSTANT, Expr


def evaluate(root: Expr, values: Mapping[Expr, Any]) -> Tensor:
    """`values` has numbers, or tensors that broadcast together, for symbols or other nodes."""
    tensors = [value for value in values.values() if isinstance(value, Tensor)]
    like = next((each for each in tensors if each.is_floating_point()), tensors[0])
    result: Tensor = _value_of(root, dict(values), like)
    return result


def _value_of(node: Expr, known: dict[Expr, Any], like: Tensor) -> Any:
    if node not in known:
        if node.op is CONSTANT:
            known[node] = node.attribute
        elif node.op.torch:
            args = (_value_of(arg, known, like) for arg in node.args)
            known[node] = node.op.torch(*args, *node.settings)
        else:
            known[node] = _value_of(node.definition, known, like)
    if isinstance(known[node], float | int):
        known[node] = like.new_full((), known[node])
    return known[node]
