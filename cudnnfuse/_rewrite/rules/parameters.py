"""Folds per-channel arithmetic next to a norm into its parameters, which saves a pass each way."""

import math
import operator
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._ops.common import running
from ..._torch_private import is_recomputing
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from . import convolutions
from .activations import activation_after
from .driver import refuse_for, require
from .epilogues import can_grow, check_move, has_layout_of

_SCALINGS = {"mul": operator.mul, "div": operator.truediv}
_SHIFTS = {"add": operator.add, "sub": operator.sub}


def fold_affine_step(node: Node, op: ops.Normalize) -> Node | None:
    """Takes a scale or a shift for each channel after the norm, such as a layer scale.

    After a group or instance norm it may also differ between the samples.
    """
    found = nodes.sole_reader(node, ops.Pointwise)
    if not (found and op.is_affine and can_grow(op)):
        return None
    reader, step = found
    if not (step.name in _SCALINGS or (step.name in _SHIFTS and op.is_bare)):
        return None
    may_swap = step.name in ("mul", "add") and not step.in_place
    data, factor = step.args[::-1] if may_swap and step.args[1] is node else step.args
    is_per_sample = op.norms[0].num_groups > 0 and _is_per_sample_and_channel(factor, node)
    if data is not node or factor is node or not (is_per_sample or is_per_channel(factor, node)):
        return None
    # A step that starts a written-out activation belongs to that activation, and is not folded.
    if (written := activation_after(node)) and not nodes.match(written.last, ops.Activate):
        return None
    if step.name in _SCALINGS:
        # SyncBatchNorm all-reduces gradients that include the scale but not the weight. Folding
        # the scale into the weight would be wrong if it differed between ranks.
        require(
            not op.is_synchronised, "a scale for each channel is not fused with a SyncBatchNorm"
        )
        number = example(factor)
        if isinstance(number, (int, float)):  # An infinite weight and bias would cancel to NaN.
            is_finite = math.isfinite(number) and (number != 0 or step.name == "mul")
            require(is_finite, "the scale is not finite")
        else:
            require(step.name == "mul", "the divisor is a tensor, which may hold a zero")
    require(has_layout_of(reader, op.input), f"`{step.name}` changes the memory format")
    check_move(node, op, reader)
    if isinstance(factor, Node):
        # Backward would save the norm's input, which stock's does not.
        is_saved = nodes.needs_gradient(node) or not nodes.needs_gradient(reader)
        require(is_saved, f"only the other operand of `{step.name}` needs a gradient")
        require(not effects.may_update(op, factor), f"`{step.name}` may read the norm's statistics")
    norm, value = op.norms[0], example(op.input)
    dtype = torch.promote_types(value.dtype, torch.float32)
    args = step.name, factor, norm.weight, norm.bias, value.shape[1], dtype, value.device
    folded = nodes.compute(reader, folded_parameters, *args)
    weight, bias = nodes.split(folded, example(folded))
    norms = (norm._replace(weight=weight, bias=bias),)
    return nodes.rewrite(reader, replace(op, norms=norms), [node])


def is_per_channel(operand: ops.Scalar, data: Node) -> bool:
    """True for a real number, and for a tensor with one value or one for each channel."""
    vector, value = example(operand), example(data)
    if type(value.shape[1]) is not int or not stands_for_plain_tensor(vector):
        return type(value.shape[1]) is int and type(vector) in (int, float)
    sizes = [1] * (value.dim() - vector.dim()) + list(vector.shape)
    return (
        vector.is_floating_point()
        and (vector.device, len(sizes)) == (value.device, value.dim())
        and all(type(size) is int for size in sizes)
        and sizes[1] in (1, value.shape[1])
        and math.prod(sizes) == sizes[1]
    )


def _is_per_sample_and_channel(operand: ops.Scalar, data: Node) -> bool:
    vector, value = example(operand), example(data)
    return (
        isinstance(operand, Node)
        and stands_for_plain_tensor(vector)
        and vector.is_floating_point()
        and (vector.device, type(value.shape[1])) == (value.device, int)
        and value.dim() > 2
        and nodes.has_shape(operand, (*value.shape[:2], *[1] * (value.dim() - 2)))
    )


def folded_parameters(
    step: str,
    factor: Tensor | float,
    weight: Tensor | None,
    bias: Tensor | None,
    channels: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, ...]:
    """The norm's weight and bias after the step. They are copies, which backward may save."""
    weight = (
        torch.ones(channels, dtype=dtype, device=device) if weight is None else weight.to(dtype)
    )
    bias = torch.zeros_like(weight) if bias is None else bias.to(dtype)
    if isinstance(factor, Tensor):
        is_per_sample = factor.numel() > channels
        factor = factor.flatten(1) if is_per_sample else factor.reshape(-1)
        weight, bias = (x.expand(factor.shape) if is_per_sample else x for x in (weight, bias))
    if step in _SHIFTS:
        return torch.stack([weight, _SHIFTS[step](bias, factor).to(dtype)]).unbind()
    return torch.unbind(_SCALINGS[step](torch.stack([weight, bias]), factor).to(dtype))


def fold_bias(node: Node, op: ops.FusedNorm) -> None:
    """Takes the bias of the convolution before the norm."""
    convolution, norm = op.input, op.norms[0]
    bias = convolutions.channel_bias(convolution)
    if bias is None or norm.source == "given" or norm.num_groups:
        return
    is_frozen = norm.source == "running"
    if is_frozen and isinstance(op, ops.Normalize) and convolutions.can_fuse_with_norm(node, op):
        return  # The convolution's epilogue will add the bias.
    is_alone = len(convolution.users) == op.operands().count(convolution) == 1
    require(is_alone, "the convolution's result has another reader")
    require(len(op.norms) == 1, "two norms meet in an add")
    require(norm.group is None, "the ranks' biases may differ")
    require(norm.momentum is not None, "the norm has momentum=None")
    # An empty batch leaves the running mean as it is, so the bias must not move it either.
    require(not statically_known_true(example(convolution).numel() == 0), "the batch is empty")
    # `count_bias` runs after both updates, so the variance's must leave the mean alone.
    is_shared = bool(norm.statistics) and effects.may_overlap(*norm.statistics)
    require(
        not (is_shared or effects.may_update(op, bias)),
        "the running statistics share memory with each other or with the bias",
    )
    refuse_for(effects.obstacle(convolution, node, effects.reading(bias)))
    nodes.update(convolution, bias=None)
    if is_frozen:
        shift = nodes.compute(node, scaled_bias, bias, norm.bias, norm.weight, norm.var, norm.eps)
    else:
        shift = nodes.compute(node, cancelled_bias, bias, norm.bias)
        if statistics := tuple(norm.statistics):
            count = ops.Call(count_bias, (*statistics, bias, norm.momentum), writes=statistics)
            nodes.insert(node.next, count)
    nodes.update(node, norms=(norm._replace(bias=shift),))


def cancelled_bias(bias: Tensor, shift: Tensor | None) -> Tensor:
    """The batch's mean takes the bias out again. It still gets a gradient, and passes on a NaN."""
    return bias * 0 if shift is None else torch.add(shift, bias, alpha=0)


def count_bias(mean: Tensor, var: Tensor, bias: Tensor, momentum: float) -> None:
    if not is_recomputing():
        running.writable(mean).add_(bias.detach(), alpha=momentum)
        running.writable(var).add_(bias.detach(), alpha=0)


def scaled_bias(
    bias: Tensor, shift: Tensor | None, weight: Tensor | None, var: Tensor, eps: float
) -> Tensor:
    bias = bias * (var.to(torch.promote_types(var.dtype, torch.float32)) + eps).rsqrt()
    bias = bias if weight is None else bias * weight
    return bias if shift is None else bias + shift
