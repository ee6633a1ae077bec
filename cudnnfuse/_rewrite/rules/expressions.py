"""Puts a norm inside a streaming expression, where its own kernel cannot give the result's dtype.

That is so for a layer scale under autocast, whose fp32 factor promotes everything after it.
"""

import operator
from dataclasses import replace

from torch.fx import Node

from ... import _ir
from ..._api import streaming
from ..dynamo import example
from ..ir import effects, nodes, ops
from . import scales
from .driver import refuse_for, require
from .parameters import is_per_channel
from .streaming import check_saved


def fuse_promoting_scale(node: Node, op: ops.Normalize) -> Node | None:
    found = nodes.sole_reader(node, ops.Pointwise)
    is_plain = op.is_bare and op.is_batch_norm_and_activation
    if (
        not (found and is_plain and nodes.has_fixed_channels(node))
        or op.norms[0].site.is_written_out
    ):
        return None
    if found[1].name != "mul" or example(found[0]).dtype == example(node).dtype:
        return None
    return extend(node, ops.NormExpression(op.input, op.norms, formula=_ir.symbol("x")))


def extend(node: Node, op: ops.NormExpression) -> Node | None:
    """Takes a further scale, an add or an activation."""
    readers = scales.value_readers(node)
    if len(readers) != 1 or not (longer := _with_step(node, op, reader := readers[0])):
        return None
    tensors = op.input, *longer.others
    dtypes = {example(each).dtype for each in (reader, *tensors)}
    require(
        nodes.is_image(reader) and streaming.data_dtype(dtypes),
        f"`{nodes.name(reader)}` changes the memory format, or brings in a third dtype",
    )
    require(
        len(tensors) <= streaming.MAX_OPERANDS and _ir.is_printable(longer.formula),
        "the expression is too long",
    )
    require(
        nodes.needs_gradient(node) == nodes.needs_gradient(reader),
        f"only the other operand of `{nodes.name(reader)}` needs a gradient",
    )
    is_hidden = effects.overwritten(reader) is node or not effects.has_visible_write(reader)
    require(is_hidden, "the add writes into a tensor that others can see")
    require(
        not any(effects.may_update(op, each) for each in longer.others),
        f"`{nodes.name(reader)}` may read the statistics that the norm updates",
    )
    refuse_for(effects.obstacle(node, reader, effects.of(node)))
    # Stock's backward saves the norm's input and the factors too.
    check_saved(reader, longer.formula, tensors, filter(nodes.is_image, longer.others))
    scales.release_metadata([node], op.input)
    return nodes.rewrite(reader, longer, [node])


def _with_step(node: Node, op: ops.NormExpression, reader: Node) -> ops.NormExpression | None:
    if activate := nodes.match(reader, ops.Activate):
        return replace(op, formula=activate.activation(op.formula))
    other: ops.Scalar
    if (add := nodes.match(reader, ops.Add)) and nodes.is_image(add.other(node)):
        step, other = operator.add, add.other(node)
        fits = other is not node and nodes.have_one_shape(add.other(node), node)
    elif factor := scales.factor_of(reader, node):
        step, other = operator.truediv if factor.divides else operator.mul, factor.value
        is_mask = isinstance(other, Node) and scales.is_mask(other, node)
        fits = is_per_channel(other, node) or (is_mask and example(other).is_floating_point())
    else:
        return None
    others = (*op.others, other) if isinstance(other, Node) else op.others
    operand = _ir.symbol(f"operand{len(others)}") if isinstance(other, Node) else other
    return replace(op, formula=step(op.formula, operand), others=others) if fits else None
