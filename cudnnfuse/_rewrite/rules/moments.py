"""A convolution takes the sums of the batch norm after it as it stores, and saves that a pass."""

from dataclasses import replace

from torch.fx import Node

from ..._api.norm_conv import convolve_with_moments
from ..._ops.conv import rules as limits
from ..._ops.conv_norm import POINTWISE
from ..dynamo import decisive_sizes, example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from .driver import refuse_for


def from_depthwise(node: Node, op: ops.Depthwise) -> None:
    _give_moments(node, replace(op, takes_moments=True))


def from_fused_load(node: Node, op: ops.NormConv | ops.Excite) -> None:
    """For a 1x1 convolution that runs on our GEMM anyway, as it applies the norm before it."""
    if op.weight and not isinstance(op, ops.Depthwise) and _pay(node):
        _give_moments(node, replace(op, takes_moments=True))


def from_bare_convolution(node: Node, op: ops.Convolution) -> None:
    """Our GEMM takes the place of torch's convolution, in forward only."""
    if (
        op.window
        and op.window == POINTWISE._replace(filters=op.window.filters)
        and not (op.bias or op.is_inlined or op.saved_slice)
        and stands_for_plain_tensor(example(op.weight))
        and nodes.has_fixed_channels(op.input)
        and _pay(node)
        and limits.gemm_pays_for_moments(
            example(node).device, example(op.input).shape[1], op.window.filters
        )
    ):
        _give_moments(node, ops.Call(convolve_with_moments, (op.proxy, op.input, op.weight)))


def _pay(node: Node) -> bool:
    output = example(node)
    return nodes.has_fixed_channels(node) and limits.moments_pay(
        output, decisive_sizes(output.shape)
    )


def _give_moments(node: Node, with_moments: ops.Op) -> None:
    """Makes the node compute that op, if its only reader is a norm that can use the moments."""
    if not (found := nodes.sole_reader(node, ops.FusedNorm)):
        return
    reader, later = found
    is_plain = isinstance(later, ops.Normalize) and later.is_batch_norm_and_activation
    if (is_plain or isinstance(later, ops.Squeeze)) and (norm := later.norms[0]).source == "batch":
        refuse_for(effects.obstacle(node, reader, effects.reading(node)))
        output, moments = nodes.split(nodes.rewrite(node, with_moments), [example(node), ()])
        nodes.update(reader, input=output, norms=(norm._replace(moments=moments),))
