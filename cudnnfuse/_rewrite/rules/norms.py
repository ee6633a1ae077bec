"""Replaces torch's batch norms by fused ones, and drops the no-ops that would end a pattern."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from ..._api.functional import check_call
from ..._kernels.layout import is_sliced
from ..._ops import Norm, is_channels_last
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from .driver import refuse_for, require

NOT_PLAIN = "an operand is a tensor subclass, is being transformed, or has a data-dependent size"


def fuse_batch_norm(node: Node, op: ops.BatchNorm) -> None:
    """Also takes in the increment of the counter, which a module makes just before the norm."""
    input, (norm,) = op.input, op.norms
    learned = [each for each in (input, norm.weight, norm.bias) if each is not None]
    require(all(stands_for_plain_tensor(example(x)) for x in learned + norm.statistics), NOT_PLAIN)
    require(
        not effects.updates(op, learned),
        "its input, weight or bias shares memory with the statistics that it updates",
    )
    is_laid_out = nodes.facts(node).is_laid_out
    refuse_for(reason_to_leave(example(input), norm.as_norm(example), is_laid_out))
    increment = _increment_before(node) if norm.source == "batch" else None
    if increment is not None:
        norm = norm._replace(counter=effects.overwritten(increment))
        nodes.erase([increment])
    # cuDNN's norm saves a copy of a slice, so a program may go on to change the slice itself.
    saves_slice = nodes.needs_gradient(node) and is_sliced(example(input))
    if saves_slice and effects.may_change_after(node, input):
        input = nodes.compute(node, torch.clone, input)
    nodes.rewrite(node, ops.Normalize(input, (norm,)))


def reason_to_leave(input: Tensor, norm: Norm, has_free_strides: bool = False) -> str | None:
    try:
        check_call(input, None, (norm,))
    except (TypeError, ValueError) as error:
        return str(error)
    if not has_free_strides and _may_change_strides(input):
        return "its input is transposed, or a sliced sequence, and fusing could change the strides"
    return None


def _may_change_strides(input: Tensor) -> bool:
    """Torch's output is channels-last only for images whose strides fall in exactly that order."""
    if input.is_contiguous() or input.dim() < 4:
        return not input.is_contiguous()
    ordered = input.movedim(1, -1)
    strides = [step for size, step in zip(ordered.shape, ordered.stride(), strict=True) if size > 1]
    return is_channels_last(input) and not all(map(operator.ge, strides, strides[1:]))


def _increment_before(norm: Node) -> Node | None:
    node = norm.prev
    # Dynamo reads sizes and dynamic floats right where they are first needed.
    numbers = torch.SymInt, torch.SymFloat, float
    while node.op.startswith("call_") and isinstance(example(node), numbers):
        node = node.prev
    if node.users or not (effects.overwritten(node) and _adds_integer(node, 1)):
        return None
    counter = example(effects.overwritten(node))
    expected = 0, torch.int64, example(norm).device
    is_plain = stands_for_plain_tensor(counter)
    return node if is_plain and (counter.dim(), counter.dtype, counter.device) == expected else None


def _adds_integer(node: Node, number: int) -> bool:
    op = nodes.match(node, ops.Pointwise)
    return bool(op and op.name == "add" and any(type(x) is int and x == number for x in op.args))


def drop_added_zero(node: Node, op: ops.Pointwise) -> None:
    """Python's `sum` starts from zero.

    Only a bare norm or an add may come before. Any other op may save its result for backward, and
    the sum protects that from later writes.
    """
    if _adds_integer(node, 0):
        (operand,) = op.operands()
        norm = nodes.match(operand, ops.Normalize)
        if (norm and norm.is_bare) or nodes.match(operand, ops.Add):
            _bypass(node, operand)


def drop_idle_dropout(node: Node, op: ops.IdleDropout) -> None:
    _bypass(node, op.input)


def _bypass(node: Node, operand: Node) -> None:
    """Give the node's readers its operand, if they could not tell the difference."""
    value, result = example(operand), example(node)
    if (
        stands_for_plain_tensor(value)
        and effects.is_private(operand)
        and value.is_floating_point()
        and value.requires_grad == result.requires_grad
        and str(value.stride()) == str(result.stride())
    ):
        nodes.replace_uses(node, operand)
