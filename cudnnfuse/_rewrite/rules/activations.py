"""Finds the activation that is applied to a value, be it one call or written out."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from ... import _ir
from ..._ir import Expr
from ..._ir.activations import RELU, Activation, X
from ..dynamo import example
from ..ir import effects, nodes, ops
from ..lift.formulas import FORMULAS

_MAX_STEPS = 24


class FoundActivation(NamedTuple):
    activation: Activation
    nodes: list[Node]  # those that compute it, in order

    @property
    def last(self) -> Node:
        return self.nodes[-1]


def activation_after(value: Node) -> FoundActivation | None:
    """The activation that is the only reader of the value.

    A declared one is taken as it is, because its kernels may have a cheaper gradient. Otherwise it
    is the longest nonlinear function of the value and of constant numbers.
    """
    if found := nodes.sole_reader(value, ops.Activate):
        return FoundActivation(found[1].activation, [found[0]])
    for formula, steps in reversed(list(_formulas_after(value))):
        if not _is_affine(formula) and (activation := Activation.of(formula)):
            # Our ReLU saves its output for backward, as torch's does. Stock does not save the
            # output of a written-out one, so keep the formula if that output may be overwritten.
            last = steps[-1]
            is_saved = activation == RELU and nodes.needs_gradient(last)
            if is_saved and effects.may_change_after(last, last):
                activation = Activation(repr(formula))
            return FoundActivation(activation, steps)
    return None


def activation_before(node: Node) -> tuple[Node, FoundActivation] | None:
    """The activation whose result the node is, and its input."""
    if op := nodes.match(node, ops.Activate):
        return op.args[0], FoundActivation(op.activation, [node])
    input = node
    for _ in range(_MAX_STEPS):
        if not nodes.match(input, ops.Pointwise):
            break
        input = min(filter(nodes.yields_tensors, input.all_input_nodes))
        if (found := activation_after(input)) and found.last is node:
            return input, found
    return None


def _formulas_after(value: Node) -> Iterator[tuple[Expr, list[Node]]]:
    """Ever longer runs of pointwise nodes, of which only the last has readers outside the run."""
    formulas, readers = {value: X}, set(value.users)
    while readers and len(formulas) <= _MAX_STEPS:
        readers.remove(node := min(readers))
        if (formula := _formula_of(node, formulas)) is None:
            return
        if example(node).dtype != (torch.bool if formula.op.is_boolean else example(value).dtype):
            return
        formulas[node] = formula
        if not (readers or formula.op.is_boolean):
            yield formula, list(formulas)[1:]
        readers.update(node.users)


def _formula_of(node: Node, known: dict[Node, Expr]) -> Expr | None:
    op = nodes.match(node, ops.Pointwise)
    if op is None or not known.keys() >= set(node.all_input_nodes):
        return None
    if (target := effects.overwritten(node)) and max(target.users) is not node:
        return None  # A later reader would see the new values under the old name.
    args = [known[each] if isinstance(each, Node) else each for each in op.args]
    are_conditions = [isinstance(each, Expr) and each.op.is_boolean for each in args]
    are_real = all(isinstance(each, (Expr, int, float, type(None))) for each in args)
    if not are_real or are_conditions != [op.name == "where", *[False] * len(args[1:])]:
        return None
    if isinstance(op, ops.Activate):
        return op.activation(known[op.args[0]])
    return FORMULAS[op.name](*args)


def _is_affine(formula: Expr) -> bool:
    """An affine step costs less when it is folded into the norm's parameters."""
    (slope,) = _ir.gradients(formula, _ir.constant(1), [X])
    return X not in _ir.symbols(slope)
