"""Replaces torch's norms by fused ones, and drops the no-ops that would end a pattern."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from ..._api.functional import check_call
from ..._kernels.layout import (
    fits_both_formats,
    has_odd_size_1_stride,
    is_dense_channels_last,
    is_sliced,
)
from ..._ops import Norm, is_channels_last
from ..._ops.convert import channels_last, strides_in
from ..dynamo import example, stands_for_plain_tensor, usual
from ..ir import effects, nodes, ops
from ..lift import spellings
from .driver import refuse_for, require

NOT_PLAIN = "an operand is a tensor subclass, is being transformed, or has a data-dependent size"
UPDATES_AN_OPERAND = "its input, weight or bias shares memory with the statistics that it updates"
MIXED_DTYPES = "its operands' dtypes do not go together"


def _check_operands(node: Node, op: ops.TorchNorm) -> None:
    input, (norm,) = op.input, op.norms
    learned = [each for each in (input, norm.weight, norm.bias) if each is not None]
    require(all(stands_for_plain_tensor(example(x)) for x in learned + norm.statistics), NOT_PLAIN)
    require(not effects.updates(op, learned), UPDATES_AN_OPERAND)
    is_laid_out = nodes.facts(node).is_laid_out
    refuse_for(reason_to_leave(example(input), norm.as_norm(example), is_laid_out))


def fuse_batch_norm(node: Node, op: ops.TorchNorm) -> None:
    """Also takes in the increment of the counter, which a module makes just before the norm."""
    if node.target not in spellings.BATCH_NORMS:
        return
    _check_operands(node, op)
    input, (norm,) = op.input, op.norms
    require(not mixes_dtypes(example(input), norm.as_norm(example)), MIXED_DTYPES)
    increment = _increment_before(node) if norm.source == "batch" else None
    if increment is not None:
        norm = norm._replace(counter=effects.overwritten(increment))
        nodes.erase([increment])
    # Where cuDNN's norm saves a copy of its input, a program may go on to change the input itself.
    needs_copy = nodes.needs_gradient(node) and _is_slice_or_transposed_sequence(example(input))
    if needs_copy and effects.may_change_after(node, input):
        input = nodes.compute(node, torch.clone, input)
    nodes.rewrite(node, ops.Normalize(input, (norm,)))


def _is_slice_or_transposed_sequence(input: Tensor) -> bool:
    """Our plans read these channels-last tensors in place, where torch copies them for cuDNN."""
    is_transposed = input.dim() == 3 and is_channels_last(input) and not input.is_contiguous()
    return is_transposed or is_sliced(input)


def fuse_sample_norm(node: Node, op: ops.TorchNorm) -> Node | None:
    """A group or an instance norm."""
    if node.target not in spellings.SAMPLE_NORMS:
        return None
    _check_operands(node, op)
    input, value, result = op.input, example(op.input), example(node)
    (norm,) = op.norms
    # Autocast widens 16-bit operands for these norms, but nothing makes fp64 go with another dtype.
    operands = filter(None, (input, norm.weight, norm.bias))
    require(len({example(x).dtype == torch.float64 for x in operands}) == 1, MIXED_DTYPES)
    is_last = is_channels_last(value) and not fits_both_formats(value.shape)
    own = strides_in(channels_last(value.dim()) if is_last else (*range(value.dim()),), value.shape)
    require(
        nodes.facts(node).is_laid_out or list(map(usual, own)) == list(map(usual, result.stride())),
        "torch's result has another memory format than its input",
    )
    if result.dtype != value.dtype:
        input = nodes.insert(
            node, ops.Upcast(input, result.dtype), nodes.as_dtype(input, result.dtype)
        )
    elif (
        not value.is_contiguous()
        and nodes.needs_gradient(node)
        and effects.may_change_after(node, input)
    ):
        input = nodes.compute(node, torch.clone, input)  # Torch saves a contiguous copy.
    if norm.weight and nodes.needs_gradient(node) and "instance" in nodes.name(node):
        # Torch saves a copy of this weight, so an optimiser may step it before backward.
        norm = norm._replace(weight=nodes.compute(node, torch.clone, norm.weight))
    return nodes.rewrite(node, ops.Normalize(input, (norm,)))


def reason_to_leave(input: Tensor, norm: Norm, has_free_strides: bool = False) -> str | None:
    try:
        check_call(input, None, (norm,))
    except (TypeError, ValueError) as error:
        return str(error)
    is_in_doubt = _may_change_strides if norm.num_groups else may_change_batch_norm_strides
    if not has_free_strides and is_in_doubt(input):
        return "its input is transposed, or a sliced sequence, and fusing could change the strides"
    return None


def mixes_dtypes(input: Tensor, norm: Norm) -> bool:
    """True where torch's batch norm may raise. Our plans would take any mix."""
    allowed = (input.dtype,) if input.dtype == torch.float64 else (input.dtype, torch.float32)
    return any(each is not None and each.dtype not in allowed for each in norm[1:5])


def _may_change_strides(input: Tensor) -> bool:
    """Torch's output is channels-last only for images whose strides fall in exactly that order."""
    if input.dim() >= 4 and is_dense_channels_last(input):
        return False  # With symbolic sizes, this is far quicker to find than what follows.
    if input.is_contiguous() or input.dim() < 4:
        return not input.is_contiguous()
    axes = 0, *range(2, input.dim()), 1  # A view of symbolic sizes would take milliseconds.
    strides = [input.stride(axis) for axis in axes if input.shape[axis] > 1]
    return is_channels_last(input) and not all(map(operator.ge, strides, strides[1:]))


def may_change_batch_norm_strides(input: Tensor) -> bool:
    """True if stock's result on a GPU may have other strides than ours.

    Torch's own kernel keeps the input's order of axes. For cuDNN, torch makes a contiguous copy
    unless all strides are in channels-last order, even those of the axes of size 1.
    """
    if input.is_contiguous():
        return False
    if _may_change_strides(input):
        return True
    if not is_channels_last(input):
        steps = [step for size, step in zip(input.shape, input.stride(), strict=True) if size > 1]
        return not all(map(operator.ge, steps, [*steps[1:], 1]))
    return has_odd_size_1_stride(input.shape, input.stride())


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


def drop_neutral_step(node: Node, op: ops.Pointwise) -> None:
    """Python's `sum` starts from zero, and many blocks divide by a scale that is 1.

    Only a bare norm or an add may come before. Any other op may save its result for backward, and
    the step protects that from later writes.
    """
    is_one = op.name in ("mul", "div") and type(op.args[1]) in (int, float) and op.args[1] == 1
    if is_one or _adds_integer(node, 0):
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
