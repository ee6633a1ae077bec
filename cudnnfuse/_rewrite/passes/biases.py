"""Takes a convolution's bias into the norm that follows it, which saves a pass each way."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._api import registered
from ..._ops import running
from ..._torch_private import is_recomputing
from ..dynamo import example
from ..match import calls, effects, spellings
from . import observers, spans, units


def fold_biases(graph: Graph) -> None:
    for node in list(filter(calls.is_call, graph.nodes)):
        call = calls.read(node)
        convolution, norm = call.input, call.norms[0]
        bias = spellings.channel_bias(convolution)
        if (
            bias is not None
            and len(call.norms) == len(convolution.users) == node.args.count(convolution) == 1
            and norm.source != "given"
            and norm.group is None  # the ranks' biases may differ
            and norm.momentum is not None
            # An empty batch leaves the running mean as it is, so the bias must not move it either.
            and not statically_known_true(example(convolution).numel() == 0)
            and not effects.may_update(call.norms, bias)
            and not _statistics_overlap(norm)
            and not units.takes_frozen(node)
            and spans.is_quiet(convolution, node, [bias])
        ):
            spellings.drop_bias(convolution)
            shift: Any = (_cancelled if norm.source == "batch" else _scaled)(node, norm, bias)
            node.args = registered.pack(*call._replace(norms=(norm._replace(bias=shift),)))


def _statistics_overlap(norm: Any) -> bool:
    """`count_bias` runs after both updates, so the variance's must leave the mean alone."""
    return norm.mean is not None and effects.may_overlap(norm.mean, norm.var)


def _computed(node: Node, function: Any, *operands: Any, **settings: Any) -> Node:
    value = function(*map(example, operands), **settings)
    new = spans.call_before(node, function, *operands, value=value)
    new.kwargs = settings
    return new


def _cancelled(node: Node, norm: Any, bias: Node) -> Node:
    """The batch's mean takes the bias out again. It still gets a gradient, and passes on a NaN."""
    if norm.mean is not None:
        observers.observe(node, count_bias, norm.mean, norm.var, bias, norm.momentum)
    if norm.bias is None:
        return _computed(node, torch.mul, bias, 0)
    return _computed(node, torch.add, norm.bias, bias, alpha=0)


def count_bias(mean: Tensor, var: Tensor, bias: Tensor, momentum: float) -> None:
    if not is_recomputing():
        running.writable(mean).add_(bias.detach(), alpha=momentum)
        running.writable(var).add_(bias.detach(), alpha=0)


def _scaled(node: Node, norm: Any, bias: Node) -> Node:
    var, wide = norm.var, torch.promote_types(example(norm.var).dtype, torch.float32)
    if example(var).dtype != wide:
        var = _computed(node, Tensor.to, var, wide)
    invstd = _computed(node, torch.rsqrt, _computed(node, torch.add, var, norm.eps))
    shift = _computed(node, torch.mul, bias, invstd)
    if norm.weight is not None:
        shift = _computed(node, torch.mul, shift, norm.weight)
    return shift if norm.bias is None else _computed(node, torch.add, shift, norm.bias)
