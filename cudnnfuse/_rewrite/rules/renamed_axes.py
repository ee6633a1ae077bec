"""Moves a view from between a norm and its add or activation to after them, so that they fuse.

Such views only rename axes, as in `bn(x.flatten(0, 1)).reshape_as(x)` and in
`bn(x.transpose(1, 2)).transpose(1, 2)`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..dynamo import example, set_example, storage_id
from ..ir import effects, nodes, ops
from .driver import refuse_for, require

_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "unflatten", "flatten")
_PERMUTATIONS = ("transpose", "permute", "movedim")


def sink_view(node: Node, op: ops.TorchNorm) -> None:
    value = node
    while (view := _renaming_after(value)) and (step := _step_after(view)):
        _swap(value, view, step, op.input)
        value = step
        if not nodes.match(step, ops.Add):  # Only an add can be followed by more of the pattern.
            return


def _renaming_after(value: Node) -> Node | None:
    view = next(iter(value.users)) if len(value.users) == 1 else None
    if view is None or nodes.name(view) not in (*_RESHAPES, *_PERMUTATIONS):
        return None
    own, source = example(view), example(value)
    is_view = view.all_input_nodes[0] is value and storage_id(own) == storage_id(source)
    keeps_order = nodes.name(view) in _PERMUTATIONS or source.is_contiguous()
    return view if is_view and keeps_order and own.dtype == source.dtype else None


def _step_after(view: Node) -> Node | None:
    found = nodes.sole_reader(view, ops.Pointwise)
    if found is None or not isinstance(found[1], ops.Activate | ops.Add):
        return None
    step, operands = found[0], found[1].args
    is_alike = all(
        nodes.are_alike(each, view) and str(example(each).stride()) == str(example(view).stride())
        for each in (step, *operands)
    )
    return step if is_alike and operands.count(view) == 1 else None


def _swap(value: Node, view: Node, step: Node, input: Node) -> None:
    """`step(view(value), other)` becomes `view(step(value, other with the norm's axes))`."""
    last = step
    while len(last.users) == 1 and effects.overwritten(*last.users) is last:
        (last,) = last.users
    require(effects.is_only_read(last), "the result would become a view, which others can see")
    require(effects.overwritten(step) in (None, view), "the add overwrites its other operand")
    refuse_for(effects.obstacle(view, step, effects.reading()))
    readers, stock = list(step.users), example(step)
    for other in set(step.all_input_nodes) - {view}:
        nodes.redirect(step, other, _with_axes_of(value, view, other, step, input))
    nodes.redirect(step, view, value)
    with torch.set_grad_enabled(stock.requires_grad):
        renamed = stock.as_strided(example(value).shape, example(value).stride())
    set_example(step, example(value) if effects.overwritten(step) else renamed)
    step.append(view)
    nodes.redirect(view, value, step)
    set_example(view, stock)
    own, aliases = nodes.facts(view), nodes.facts(step).aliases
    own.aliases, own.effects = aliases, own.effects._replace(exposes=aliases)
    for reader in readers:
        nodes.redirect(reader, step, view)


def _with_axes_of(value: Node, view: Node, other: Node, step: Node, input: Node) -> Node:
    """The view's inverse, applied to the add's other operand."""
    call: tuple[Any, ...] = Tensor.reshape_as, other, input
    if nodes.name(view) in _PERMUTATIONS:
        strides = list(map(str, zip(example(view).shape, example(view).stride(), strict=True)))
        own = list(map(str, zip(example(value).shape, example(value).stride(), strict=True)))
        require(len(set(own)) == len(own), "two axes cannot be told apart")
        call = torch.permute, other, tuple(map(strides.index, own))
    inverse = nodes.compute(step, *call)
    own_facts, aliases = nodes.facts(inverse), nodes.facts(other).aliases
    own_facts.aliases, own_facts.effects = aliases, own_facts.effects._replace(exposes=aliases)
    return inverse
