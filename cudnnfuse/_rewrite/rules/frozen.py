"""Finds norms that are written out as arithmetic on stored vectors, such as `x * scale + shift`.

The arithmetic is multiplied out. If that gives `x w r - mean w r + b`, where r is the inverse root
of a variance plus an eps, it is a batch norm in eval.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..dynamo import (
    calling_module_id,
    example,
    is_call_input,
    set_example,
    stands_for_plain_tensor,
)
from ..ir import effects, nodes, ops
from .convolution_outputs import reads_in
from .convolutions import before_upcast
from .driver import refuse_for, require
from .norms import reason_to_leave

_MAX_STEPS = 4  # on the data, as in (x - mean) / deviation * weight + bias
_OPERATIONS = ("add", "sub", "mul", "div", "addcmul", "sqrt", "rsqrt")


class _Root(NamedTuple):
    """`(var + eps) ** (power / 2)`"""

    var: Node
    eps: Any
    power: int


Terms = dict[frozenset[Node | _Root], int]
"""A polynomial: each term is a product of different factors, and has a sign."""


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
        op, value = nodes.match(node, ops.Op), example(node)
        if not (op and _is_floating(value)):
            raise _NotANormError
        self.nodes.add(node)
        if arithmetic := _arithmetic(node):
            return arithmetic.name, arithmetic.args
        if isinstance(op, (ops.Reshape, ops.Cast)):
            operand = example(op.input)
            if _is_vector(operand) and _is_vector(value) and self._keeps_values(value, operand):
                return "same", (op.input,)
        raise _NotANormError

    def _keeps_values(self, value: Tensor, operand: Tensor) -> bool:
        """A cast may round the vector, but no more coarsely than the result is rounded anyway."""
        allowed = max(self._resolution, torch.finfo(operand.dtype).eps)
        return value.device == operand.device and torch.finfo(value.dtype).eps <= allowed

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


def _arithmetic(node: Node) -> ops.Pointwise | None:
    op = nodes.match(node, ops.Pointwise)
    return op if op and op.name in _OPERATIONS and not op.in_place else None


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


def _norm_of(terms: Terms, input: Node, site: ops.Site) -> ops.NormOperands:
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
    return ops.NormOperands(site, "running", weight, bias, means[0], roots[0].var, eps=roots[0].eps)


def fuse_written_out_norm(node: Node, _: ops.Pointwise) -> None:
    input: Node | None = node
    for _step in range(_MAX_STEPS):
        if not ((input := input and _data_operand(input)) and _is_floating(example(node))):
            return
        expansion = _Expansion(input, example(node).dtype)
        site = ops.Site(calling_module_id(node), is_written_out=True)
        try:
            norm = _norm_of(expansion.terms(node), input, site)
        except _NotANormError:
            continue
        return _rewrite(node, ops.Normalize(input, (norm,)), expansion.nodes)


def _data_operand(node: Node) -> Node | None:
    if not _arithmetic(node):
        return None
    data = [each for each in node.all_input_nodes if not _is_vector(example(each))]
    is_data = len(data) == 1 and _is_floating(value := example(data[0])) and value.dim() > 1
    return data[0] if is_data and len(node.all_input_nodes) > 1 else None


def _rewrite(node: Node, op: ops.Normalize, arithmetic: set[Node]) -> None:
    input, dtype = op.input, example(node).dtype
    data, is_upcast = nodes.as_dtype(input, dtype), dtype != example(input).dtype
    is_alone = all(arithmetic.issuperset(each.users) for each in arithmetic - {node})
    require(is_alone, "a value in the middle has another reader")
    require(nodes.have_one_shape(input, node), "the arithmetic broadcasts its input")
    refuse_for(effects.obstacle(min(arithmetic), node, effects.reading(*op.operands())))
    refuse_for(reason_to_leave(data, op.norms[0].as_norm(example)))
    if nodes.needs_gradient(node) and not is_upcast:  # The arithmetic does not save its input.
        require(not effects.may_change_after(node, input), "its input may yet be changed")
    if is_upcast:
        input = nodes.insert(node, ops.Upcast(input, dtype), data)
    nodes.rewrite(node, ops.Normalize(input, op.norms), arithmetic)


def finish_written_out_norm(node: Node, op: ops.Normalize) -> None:
    """Adapts a written-out norm that has not been fused with a convolution."""
    source = before_upcast(op.input)
    if nodes.needs_gradient(node):
        # Its weight is a buffer, which DDP overwrites at every call, so backward gets a copy.
        norms = tuple(
            norm._replace(weight=nodes.compute(node, torch.clone, norm.weight))
            if norm.weight and norm.site.is_written_out
            else norm
            for norm in op.norms
        )
        nodes.update(node, norms=norms)
    elif source is not op.input and op.residual is None and not op.has_steps:
        # Convolutions would round an fp32 result again, so it can stay in their dtype.
        dtype = example(source).dtype
        if all(reads_in(dtype, reader, node) for reader in node.users):
            set_example(node, nodes.as_dtype(node, dtype))
            nodes.update(node, input=source)
            nodes.erase([op.input])
