"""Folds per-channel arithmetic next to a norm into its parameters, which saves a pass each way."""

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._ops import running
from ..._torch_private import is_recomputing
from ..dynamo import example
from ..ir import effects, nodes, ops
from . import convolutions
from .driver import refuse_for, require


def fold_bias(node: Node, op: ops.Normalize) -> None:
    """Takes the bias of the convolution before the norm."""
    convolution, norm = op.input, op.norms[0]
    bias = convolutions.channel_bias(convolution)
    if bias is None or norm.source == "given":
        return
    if norm.source == "running" and convolutions.can_fuse_with_norm(node, op):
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
    if norm.source == "running":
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
