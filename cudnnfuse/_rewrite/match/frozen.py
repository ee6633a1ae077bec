"""Finds norms that are written out as arithmetic on stored vectors, such as `x * scale + shift`.

The arithmetic is multiplied out. If that gives `x w r - mean w r + b`, where r is the inverse root
of a variance and an eps, it becomes torch's batch norm in eval, which the patterns know.
"""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..._ops import Norm
from ..dynamo import example, is_call_input, set_example, stands_for_plain_tensor
from . import effects, patterns

_IS_WRITTEN_OUT = "cudnnfuse_is_written_out"
_IS_WIDENING = "cudnnfuse_is_widening"

_MAX_STEPS = 4  # on the data, as in (x - mean) / deviation * weight + bias
_OPERATIONS: dict[Any, str] = {
    target: name
    for name, function in (("add", operator.add), ("sub", operator.sub), ("mul", operator.mul))
    for target in (name, function, getattr(torch, name))
}
_OPERATIONS |= dict.fromkeys(("div", operator.truediv, torch.div), "div")
_OPERATIONS |= {t: n for n in ("addcmul", "sqrt", "rsqrt") for t in (n, getattr(torch, n))}
_RESHAPES = ("reshape", "view", "unsqueeze", torch.reshape, torch.unsqueeze, "contiguous")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")


class _Root(NamedTuple):
    """`(var + eps) ** (power / 2)`"""

    var: Node
    eps: Any
    power: int


Terms = dict[frozenset[Node | _Root], int]
"""Products of different factors, each with its sign."""


class _NotANormError(Exception):
    pass


class _Expansion:
    """The terms of what is computed from one input, and the nodes that took part."""

    def __init__(self, input: Node, dtype: torch.dtype) -> None:
        self.input, self.nodes = input, set[Node]()
        self._data = example(input)
        self._resolution = torch.finfo(dtype).eps

    def terms(self, node: Any) -> Terms:
        if node is self.input or _is_stored_vector(node, self._data):
            return {frozenset([node]): 1}
        operation, operands = self._step(node)
        if operation in ("sqrt", "rsqrt"):
            return {
                frozenset([_Root(*self._radicand(*operands), 1 if operation == "sqrt" else -1)]): 1
            }
        if not all(_is_per_channel(example(each), example(node)) for each in operands):
            raise _NotANormError
        first, *others = map(self.terms, operands)
        if operation == "same":
            return first
        if operation == "addcmul":
            return _sum(first, _product(*others), 1)
        if operation in ("add", "sub"):
            return _sum(first, others[0], 1 if operation == "add" else -1)
        return _product(first, others[0] if operation == "mul" else _inverse(others[0]))

    def _step(self, node: Any) -> tuple[str, tuple[Any, ...]]:
        value = example(node)
        if not (isinstance(node, Node) and node.op.startswith("call_") and _is_floating(value)):
            raise _NotANormError
        self.nodes.add(node)
        if node.target in _OPERATIONS and not node.kwargs:
            return _OPERATIONS[node.target], node.args
        operand = example(node.args[0]) if node.args else None
        if _is_vector(operand) and _is_vector(value) and self._keeps_values(node, operand):
            return "same", node.args[:1]
        raise _NotANormError

    def _keeps_values(self, node: Node, operand: Any) -> bool:
        """A cast may round the vector, but no more coarsely than the result is rounded anyway."""
        value = example(node)
        if node.target in _CASTS:
            allowed = max(self._resolution, torch.finfo(operand.dtype).eps)
            return bool(value.device == operand.device and torch.finfo(value.dtype).eps <= allowed)
        return (node.target in _RESHAPES or _only_adds_axes(node)) and value.dtype == operand.dtype

    def _radicand(self, node: Any) -> tuple[Node, Any]:
        if _is_stored_vector(node, self._data):
            return node, 0.0
        operation, operands = self._step(node)
        if operation == "same":
            return self._radicand(*operands)
        is_sum = operation == "add" and len(operands) == 2
        for vector, eps in (operands, operands[::-1]) if is_sum else ():
            if isinstance(example(eps), (float, torch.SymFloat)):
                var, none = self._radicand(vector)
                if type(none) is float and not none:
                    return var, eps
        raise _NotANormError


def _is_floating(value: Any) -> bool:
    return stands_for_plain_tensor(value) and value.is_floating_point()


def _long_axes(value: Tensor) -> list[int]:
    return [axis - value.dim() for axis, size in enumerate(value.shape) if str(size) != "1"]


def _is_vector(value: Any) -> bool:
    return _is_floating(value) and len(_long_axes(value)) == 1


def _is_stored_vector(node: Any, data: Tensor) -> bool:
    return (
        isinstance(node, Node)
        and node.op == "placeholder"
        and not is_call_input(node)
        and _is_floating(value := example(node))
        and not value.requires_grad
        and (str(value.shape), value.device) == (str(data.shape[1:2]), data.device)
    )


def _is_per_channel(operand: Any, result: Tensor) -> bool:
    """False for a vector that meets the data along another axis than its channels."""
    if not _is_floating(operand):
        return False
    is_whole = str(operand.shape) == str(result.shape)
    is_on_channels = operand.dim() <= result.dim() and _long_axes(operand) == [1 - result.dim()]
    return is_whole or is_on_channels or (_is_vector(operand) and _is_vector(result))


def _only_adds_axes(node: Node) -> bool:
    index: Any = node.args[1] if node.target is operator.getitem else [0]
    return all(
        each in (None, ..., slice(None)) for each in (index if type(index) is tuple else [index])
    )


def _sum(left: Terms, right: Terms, sign: int) -> Terms:
    if left.keys() & right.keys():
        raise _NotANormError
    return left | {factors: sign * own for factors, own in right.items()}


def _product(left: Terms, right: Terms) -> Terms:
    terms = {a | b: left[a] * right[b] for a in left for b in right if not a & b}
    if len(terms) != len(left) * len(right):
        raise _NotANormError
    return terms


def _inverse(terms: Terms) -> Terms:
    (factors, sign), *others = terms.items()
    root, *more = factors
    if others or more or not isinstance(root, _Root):
        raise _NotANormError
    return {frozenset([root._replace(power=-root.power)]): sign}


def _norm_of(terms: Terms, input: Node) -> Norm:
    scale = next((factors - {input} for factors in terms if input in factors), frozenset())
    roots = [factor for factor in scale if isinstance(factor, _Root)]
    weights: list[Any] = [factor for factor in scale if isinstance(factor, Node)]
    means: list[Any] = [x for factors in terms if terms[factors] < 0 for x in factors - scale]
    biases: list[Any] = [x for factors in terms if len(factors) == 1 for x in factors]
    expected = {scale | {input}: 1, scale | set(means): -1} | {frozenset([x]): 1 for x in biases}
    is_norm = (
        terms == expected
        and [root.power for root in roots] == [-1]
        and (len(means), len(weights[1:]), len(biases[1:])) == (1, 0, 0)
        and all(isinstance(x, Node) and x is not input for x in means + biases)
    )
    if not is_norm:
        raise _NotANormError
    weight, bias = (next(iter(each), None) for each in (weights, biases))
    return Norm("running", weight, bias, means[0], roots[0].var, eps=roots[0].eps)  # type: ignore[arg-type]


def spell_as_batch_norms(graph: Graph) -> None:
    """Longest first, or `(x - mean) * scale + bias` would end ahead of its bias."""
    effects.note_hidden_aliases(graph)
    for node in reversed(list(graph.nodes)):
        input: Node | None = node if node.users else None  # an erased node has none
        for _ in range(_MAX_STEPS):
            if not (input := input and _data_operand(input)) or _respell(node, input):
                break


def _data_operand(node: Node) -> Node | None:
    if not node.op.startswith("call_") or node.target not in _OPERATIONS:
        return None
    data = [each for each in node.all_input_nodes if not _is_vector(example(each))]
    is_data = len(data) == 1 and _is_floating(value := example(data[0])) and value.dim() > 1
    return data[0] if is_data and len(node.all_input_nodes) > 1 else None


def _respell(last: Node, input: Node) -> bool:
    if not _is_floating(result := example(last)):
        return False
    expansion = _Expansion(input, result.dtype)
    try:
        norm = _norm_of(expansion.terms(last), input)
    except _NotANormError:
        return False
    data = example(input).to(result.dtype)
    is_widened = data.dtype != example(input).dtype
    if (
        not _stand_alone(expansion.nodes, last)
        or str(data.shape) != str(result.shape)
        or patterns.reason_to_leave(data, Norm(*map(example, norm)))
        # The arithmetic's backward does not need its input.
        or (result.requires_grad and not is_widened and effects.may_change_after(last, input))
    ):
        return False
    graph = last.graph
    with graph.inserting_before(last):
        if is_widened:
            input = graph.call_method("to", (input, result.dtype))
            input.meta = {**last.meta, _IS_WIDENING: True}
            set_example(input, data)
        vectors = norm.mean, norm.var, norm.weight, norm.bias
        respelled = graph.call_function(F.batch_norm, (input, *vectors, False, 0.0, norm.eps))
    respelled.meta = last.meta
    norm.var.meta[_IS_WRITTEN_OUT] = True  # type: ignore[union-attr]
    last.replace_all_uses_with(respelled)
    for node in sorted(expansion.nodes, reverse=True):
        graph.erase_node(node)
    return True


def _stand_alone(nodes: set[Node], last: Node) -> bool:
    """True if nobody else reads their values, and nothing between them can change an operand."""
    node = min(nodes)
    while node is not last:
        is_number = isinstance(example(node), (int, float, torch.SymInt, torch.SymFloat))
        if not (nodes.issuperset(node.users) if node in nodes else is_number):
            return False
        node = node.next
    return True


def is_written_out(norm: Norm) -> bool:
    return isinstance(norm.var, Node) and _IS_WRITTEN_OUT in norm.var.meta


def before_widening(node: Node) -> Node:
    """The norm's real input, if its arithmetic had a wider dtype."""
    return node.all_input_nodes[0] if _IS_WIDENING in node.meta else node
