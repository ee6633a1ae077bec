"""Rules for group and instance norms alone. They share all other rules with batch norm."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..._kernels.norm.structs import MAX_SHIFTS
from ..._ops import is_channels_last
from ..dynamo import example, set_example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from .biases import movable_bias, take_bias
from .convolutions import convolves
from .driver import require

_VIEWS = ("transpose", "permute", "movedim")


def _narrow_input(node: Node, op: ops.Normalize) -> Node | None:
    """The 16-bit tensor that is widened for this norm alone, by autocast or by the program."""
    cast = nodes.match(op.input, ops.Upcast) or nodes.match(op.input, ops.Cast)
    if not (cast and op.norms[0].num_groups and len(op.input.users) == 1):
        return None
    narrow, wide = example(cast.input), example(op.input)
    is_widened = narrow.is_floating_point() and (narrow.itemsize, wide.dtype) == (2, torch.float32)
    is_alike = narrow.device == wide.device and is_channels_last(narrow) == is_channels_last(wide)
    can_wait = not effects.obstacle(op.input, node, effects.reading(cast.input))
    is_plain = not (op.residual or op.pool or op.has_steps)
    return cast.input if is_widened and is_alike and can_wait and is_plain else None


def _on_narrow_input(node: Node, op: ops.Normalize, input: Node) -> ops.Normalize:
    """Stock's backward saves the widened copy, so the program may go on to change the input."""
    if nodes.needs_gradient(node) and effects.may_change_after(node, input):
        input = nodes.compute(node, torch.clone, input)
    return replace(op, input=input)


def drop_casts(node: Node, op: ops.Normalize) -> None:
    """`norm(x.float()).to(x.dtype)`. The kernels compute in fp32 and round once anyway."""
    found, input = nodes.sole_reader(node, ops.Cast), _narrow_input(node, op)
    if found and input and found[1].input is node and nodes.are_alike(found[0], input):
        require(
            str(example(found[0]).stride()) == str(example(node).stride())
            and nodes.needs_gradient(found[0]) == nodes.needs_gradient(node),
            "the cast changes the memory format, or is made in another grad mode",
        )
        _narrow(node, op, input)
        nodes.replace_uses(found[0], node)


def keep_narrow(node: Node, op: ops.Normalize) -> None:
    """Autocast runs a group norm in fp32. Convolutions and linear layers would round it again."""
    if input := _narrow_input(node, op):
        views = _views_before_casts(node, example(input).dtype)
        require(views is not None, "autocast makes its result fp32, and a reader needs that")
        for view in views or ():
            set_example(view, nodes.as_dtype(view, example(input).dtype))
        _narrow(node, op, input)


def _narrow(node: Node, op: ops.Normalize, input: Node) -> None:
    set_example(node, nodes.as_dtype(node, example(input).dtype))
    nodes.rewrite(node, _on_narrow_input(node, op, input), [op.input])


def _views_before_casts(node: Node, dtype: torch.dtype) -> list[Node] | None:
    """The views through which it is read. None unless each reader would cast it to the dtype."""
    views, pending = list[Node](), [node]
    while pending:
        value = pending.pop()
        for reader in value.users:
            op, is_first = nodes.facts(reader).op, reader.all_input_nodes[0] is value
            conversion = nodes.match(reader, ops.Convert)
            is_linear = reader.target is F.linear and reader.args[:1] == (value,)
            if convolves(reader, value) or is_linear or (conversion and conversion.dtype):
                if example(reader).dtype != dtype or op.operands().count(value) > 1:
                    return None
            elif is_first and (isinstance(op, ops.Reshape) or nodes.name(reader) in _VIEWS):
                views.append(reader)
                pending.append(reader)
            elif isinstance(op, ops.Cat):  # It takes the widest dtype among its inputs.
                pending.append(reader)
            elif not (isinstance(op, ops.Metadata) and reader.target in ("size", getattr)):
                return None
    return views


def take_shifts(node: Node, op: ops.Normalize) -> Node | None:
    """What is added for each channel, or each sample and channel, only moves that one's mean."""
    norm, input = op.norms[0], op.input
    if not norm.num_groups or len(norm.shifts) >= MAX_SHIFTS or op.operands().count(input) > 1:
        return None
    if bias := movable_bias(input, node):
        require(not effects.may_update(op, bias), "the norm updates the convolution's bias")
        return _with_shift(node, op, take_bias(input))
    add = nodes.match(input, ops.Add) if len(input.users) == 1 else None
    for data, vector in (add.args, add.args[::-1]) if add else ():
        if _is_shift(vector, data) and nodes.are_alike(data, input):
            _check_add(node, op, data, vector)
            # A second derivative follows the shift's history, which a later write would extend.
            if nodes.needs_gradient(vector) and effects.may_change_after(node, vector):
                vector = nodes.compute(node, torch.clone, vector)
            shift = nodes.compute(node, _as_shift, vector, example(input).dim())
            _with_shift(node, replace(op, input=data), shift)
            nodes.erase([input])
            return node
    return None


def _is_shift(vector: Node, data: Node) -> bool:
    own, value = example(vector), example(data)
    if not (stands_for_plain_tensor(own) and stands_for_plain_tensor(value)):
        return False
    ones = [1] * (value.dim() - 2)
    shapes = (*value.shape[:2], *ones), (1, value.shape[1], *ones), (value.shape[1], *ones)
    fits = any(nodes.has_shape(vector, shape) for shape in shapes)
    return fits and bool(ones) and own.is_floating_point() and own.device == value.device


def _check_add(node: Node, op: ops.Normalize, data: Node, vector: Node) -> None:
    total = op.input
    require(
        str(example(data).stride()) == str(example(total).stride()) and data is not vector,
        "the add before the norm changes the memory format",
    )
    require(not effects.has_visible_write(total), "the add writes into a tensor that others see")
    require(not effects.updates(op, [data, vector]), "the norm updates an operand of the add")
    require(
        not effects.obstacle(total, node, effects.reading(data, vector))
        and not (nodes.needs_gradient(node) and _may_change(node, data, total)),
        "an operand of the add before the norm may be changed",
    )


def _may_change(node: Node, data: Node, total: Node) -> bool:
    """Backward saves the add's operand, where stock's saves the sum."""
    return effects.overwritten(total) is not data and effects.may_change_after(node, data)


def _as_shift(vector: Tensor, rank: int) -> Tensor:
    is_per_sample = vector.dim() == rank and len(vector) > 1
    return vector.flatten(1) if is_per_sample else vector.flatten()


def _with_shift(node: Node, op: ops.Normalize, shift: Node) -> Node:
    first, *others = op.norms
    norms = first._replace(shifts=(*first.shifts, shift)), *others
    return nodes.rewrite(node, replace(op, norms=norms))


def take_biases_of_sum(node: Node, op: ops.Normalize) -> None:
    """The biases of the convolutions that meet in the add before the norm. The sum gets them."""
    for each in (op.input, op.addend) if op.addend and op.addend is not op.input else ():
        own = nodes.op_of(node, ops.Normalize)
        has_room = own.norms[0].num_groups and len(own.norms[0].shifts) < MAX_SHIFTS
        if has_room and (bias := movable_bias(each, node)) and not effects.may_update(own, bias):
            _with_shift(node, own, take_bias(each))
