"""Rules that add a convolution's bias in a streaming pass, which also sums its gradient.

Torch adds a bias in a pass of its own, and reads the whole gradient again to sum it.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ... import _ir
from ..._api import streaming
from ..dynamo import example
from ..ir import effects, nodes, ops
from . import scales
from .activations import activation_after
from .casts import grouped_cast
from .convolutions import channel_bias, is_large
from .driver import refuse_for, require
from .parameters import is_per_channel
from .streaming import check_saved, expression_call, saved_by

_X, _Y, _BIAS = map(_ir.symbol, ("x", "y", "bias"))
BIASED = _X + _BIAS


def _uncast(bias: Node) -> Node:
    """The model's own tensor. A grouped cast has another dtype inside a capture than outside."""
    casts = grouped_cast(bias)
    return nodes.facts(casts).op.operands()[nodes.op_of(bias, ops.Result).index] if casts else bias


def movable_bias(convolution: Node, reader: Node) -> Node | None:
    """The convolution's bias, if its only reader may add that instead."""
    op, bias = nodes.match(convolution, ops.Convolution), channel_bias(convolution)
    if not (op and bias and len(convolution.users) == 1) or op.is_inlined or op.proxy:
        return None
    return None if effects.obstacle(convolution, reader, effects.reading(bias)) else bias


def take_bias(convolution: Node) -> Node:
    """Leaves the convolution without its bias, and returns that."""
    bias = nodes.op_of(convolution, ops.Convolution).bias
    assert bias is not None
    nodes.update(convolution, bias=None)
    return _uncast(bias)


def as_channels(rank: int, is_saved: bool, *biases: Tensor) -> Tensor:
    """Their sum. Stock's backward does not save a bias, so the program may change it."""
    total = biases[0].clone() if is_saved and not biases[1:] else reduce(torch.add, biases)
    return total.reshape(-1, *[1] * (rank - 2))


def _vector(last: Node, formula: _ir.Expr, images: list[Node], biases: list[Node]) -> Node:
    is_saved = nodes.needs_gradient(last) and biases[0] in saved_by(formula, [*images, biases[0]])
    return nodes.compute(last, as_channels, example(last).dim(), is_saved, *biases)


def fuse_bias_and_activation(node: Node, op: ops.Convolution | ops.Add) -> None:
    """A convolution's bias, or a vector that is added, and the activation after it."""
    input, bias = op.args if isinstance(op, ops.Add) else (node, channel_bias(node))
    if not (bias and is_large(node) and (found := activation_after(node))):
        return
    if isinstance(op, ops.Add):
        input, bias = (input, bias) if nodes.are_alike(input, node) else (bias, input)
        is_vector = nodes.yields_tensors(bias) and is_per_channel(bias, node)
        if not (is_vector and nodes.are_alike(input, node) and nodes.is_image(input)):
            return
    last, norm = found.last, nodes.sole_reader(found.last, ops.Normalize)
    if norm and norm[1].input is last:  # That norm applies the activation as it loads its input.
        return
    require(
        nodes.are_alike(last, node) and nodes.is_image(last), "the activation changes the dtype"
    )
    require(not effects.has_visible_write(node), "the add writes into a tensor that others can see")
    refuse_for(effects.obstacle(node, last, effects.reading(input, bias)))
    formula = found.activation(BIASED)
    if input is node:
        bias = take_bias(node)
    else:
        check_saved(last, formula, (input, bias), [input])
    vector = _vector(last, formula, [input], [bias])
    call = expression_call(formula, (input, vector), example(last).dtype)
    nodes.rewrite(last, call, {node, *found.nodes} - {input})


class ResidualAdd(NamedTuple):
    """A sum of two images and their convolutions' biases, then any scale and any activation."""

    formula: _ir.Expr  # of the images, and the sum of any biases
    steps: list[Node]
    images: list[Node]
    convolutions: list[Node]

    @property
    def last(self) -> Node:
        return self.steps[-1]

    def take_operands(self) -> list[Node]:
        """Those of the formula. The convolutions are left without their biases."""
        if biases := list(map(take_bias, self.convolutions)):
            return [*self.images, _vector(self.last, self.formula, self.images, biases)]
        return self.images


def fuse_residual_add(node: Node, add: ops.Add) -> None:
    if _biased_terms(node, add) and (found := residual_add(node, add)):
        call = expression_call(found.formula, found.take_operands(), example(node).dtype)
        nodes.rewrite(found.last, call, found.steps)


def _biased_terms(node: Node, add: ops.Add) -> list[Node]:
    return [each for each in add.args if movable_bias(each, node) and is_large(each)]


def residual_add(node: Node, add: ops.Add) -> ResidualAdd | None:
    images, convolutions = list(add.args), _biased_terms(node, add)
    if not (convolutions or is_large(node)) or images[0] is images[1]:
        return None
    if not all(
        nodes.is_image(each) and nodes.have_one_shape(each, node) for each in (*images, node)
    ):
        return None
    dtypes = {example(each).dtype for each in (*images, node)}
    require(streaming.data_dtype(dtypes), "the operands' dtypes do not go together")
    require(not effects.has_visible_write(node), "the add writes into a tensor that others can see")
    operands = images + [bias for each in convolutions if (bias := channel_bias(each))]
    return ResidualAdd(*_longest_ending(node, operands), images, convolutions)


def _longest_ending(add: Node, operands: list[Node]) -> tuple[_ir.Expr, list[Node]]:
    """The formula, and the nodes from the add on that it computes."""

    def can_reach(last: Node) -> bool:
        is_alike = nodes.are_alike(last, add) and nodes.is_image(last)
        return is_alike and not effects.obstacle(add, last, effects.reading(*operands))

    formula, steps = _X + _Y + _BIAS if operands[2:] else _X + _Y, [add]
    factor = scales.factor_of(reader := next(iter(add.users), add), add)
    number = factor.value if factor and isinstance(factor.value, int | float) else 0
    if factor and number and math.isfinite(number) and len(add.users) == 1 and can_reach(reader):
        steps.append(reader)
        if number != 1:  # Otherwise backward hands on the gradient as it is.
            formula = formula / number if factor.divides else formula * number
    if (found := activation_after(steps[-1])) and can_reach(found.last):
        longer = found.activation(formula)
        saved = saved_by(longer, operands[:3]) - set(operands[2:])
        # Stock's backward saves the sum, and neither of its terms.
        may_change = any(effects.may_change_after(found.last, each) for each in saved)
        if not (may_change and nodes.needs_gradient(found.last)):
            return longer, steps + found.nodes
    return formula, steps


def fuse_lone_bias(node: Node, op: ops.Convolution) -> None:
    """A 2-D convolution with a window has a backward of our own, which does this itself."""
    if op.window is None and channel_bias(node) and is_large(node):
        add_bias_after(node)


def add_bias_after(node: Node) -> tuple[Node, tuple[Node, Node]]:
    """Moves a convolution's bias into a node of its own. Returns that node, and its operands."""
    readers = list(node.users)
    vector = nodes.compute(node, as_channels, example(node).dim(), False, take_bias(node))
    call = expression_call(BIASED, (node, vector), example(node).dtype)
    total = nodes.insert(node.next, call, example(node), nodes.memory([node]))
    for reader in readers:
        nodes.redirect(reader, node, total)
    return total, (node, vector)
