"""Runs dense layers and squeeze-and-excitation for a captured graph.

A graph has only predicted its operands. Where no plan takes them, the steps run one by one.
"""

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED, new_tensor
from .._ops import Activation, Norm
from .._ops.dense_layer import DenseLayer, DenseLayerOp
from .._ops.squeeze_excite import Excite, ExciteOp, Squeeze, SqueezeOp
from .._planning import current_settings
from .._planning.problem import VECTOR_BYTES
from . import routing
from .streaming import plans_take

MeanLayout = Literal["flat", "contiguous", "channels_last"]
"""(N, C), or (N, C, 1, 1) with the strides of either format."""

# A problem works out its passes once, so the same object must serve every call.
_dense_layer, _squeeze, _excite = map(lru_cache(MAX_REMEMBERED), (DenseLayer, Squeeze, Excite))


class Block(NamedTuple):
    """A dense block so far. Only its next layer may see these tensors."""

    joined: Tensor
    moments: Tensor | None = None
    buffer: Tensor | None = None  # None once the block runs on plain concatenations


def dense_layer(
    block: Block | None,
    feature: Tensor,
    norm: Norm,
    activation: Activation,
    capacity: int,
    prepends: bool,
) -> tuple[Tensor, Block]:
    """`activation(norm(cat([*earlier features, feature], 1)))`, or with the feature in front.

    `capacity` is the number of channels that the block's last layer reads.
    """
    if not (plans_take(feature, norm.weight) and _has_room(block, feature, capacity)):
        pieces = [feature] if block is None else [block.joined, feature]
        joined = torch.cat(pieces[::-1] if prepends else pieces, 1)
        return routing.normalize(joined, None, (norm,), activation), Block(joined)
    batch, added, *sides = feature.shape
    channels = added + (0 if block is None else block.joined.shape[1])
    alignment = math.gcd(VECTOR_BYTES, capacity * feature.itemsize)
    layout = (batch, channels, *sides), feature.dtype, feature.device, True, alignment
    problem = _dense_layer(
        *layout, source=norm.source, activation=activation, added=added, prepends=prepends
    )
    earlier, moments, buffer = block or (None, None, new_tensor(problem, (batch, capacity, *sides)))
    assert buffer is not None
    # With a version of its own: what earlier layers have saved does not change.
    room = buffer.narrow(1, capacity - channels if prepends else 0, channels).data
    op = DenseLayerOp(problem, current_settings(), norm, room)
    output, *links = run(op, (earlier, moments, feature, norm.weight, norm.bias))
    if not (feature.requires_grad or (earlier is not None and earlier.requires_grad)):
        links = [link.detach() for link in links]  # they do not depend on the parameters
    return output, Block(links[0], links[1] if norm.source == "batch" else None, buffer)


def _has_room(block: Block | None, feature: Tensor, capacity: int) -> bool:
    if block is None:
        return feature.shape[1] <= capacity
    joined = block.joined
    return (
        block.buffer is not None
        and joined.shape[1] + feature.shape[1] <= capacity
        and (len(joined), joined.shape[2:]) == (len(feature), feature.shape[2:])
        and (joined.dtype, joined.device) == (feature.dtype, feature.device)
    )


class Squeezed(NamedTuple):
    """Stands for a norm's activation. Only one excitation may see it."""

    op: SqueezeOp
    operands: tuple[Any, ...]


def squeeze(
    input: Tensor, norm: Norm, activation: Activation, layout: MeanLayout
) -> tuple[Tensor, Squeezed | Tensor]:
    """The mean over each map of `activation(norm(input))`, and what `excite` needs of that."""
    if not plans_take(input, norm.weight):
        activated = routing.normalize(input, None, (norm,), activation)
        return _laid_out(activated.mean((2, 3)), layout), activated
    data = tuple(input.shape), input.dtype, input.device
    op = SqueezeOp(
        _squeeze(*data, source=norm.source, activation=activation), current_settings(), norm
    )
    operands = input, norm.weight, norm.bias
    means, link, averages, table = run(op, operands)
    return _laid_out(means, layout), Squeezed(op, (table.detach(), link, averages, *operands))


def _laid_out(means: Tensor, layout: MeanLayout) -> Tensor:
    if layout == "channels_last":
        return means.view(len(means), 1, 1, means.shape[1]).permute(0, 3, 1, 2)
    return means if layout == "flat" else means.view(*means.shape, 1, 1)


def excite(
    squeezed: Squeezed | Tensor,
    gate: Tensor,
    residual: Tensor | None,
    outer: Activation,
    twin: bool = False,
    concat_buffer: Tensor | None = None,
    concat_offset: int = 0,
) -> Any:
    """`outer(the squeezed activation * gate + residual)`, for a gate of shape (N, C, 1, 1).

    With `twin` it returns two aliases of that. Given a concatenation's buffer, it writes to the
    slice that starts at `concat_offset` if it can.
    """
    if isinstance(squeezed, Tensor):
        product = squeezed * gate
        output = outer.apply(product if residual is None else product + residual)
        return (output, output) if twin else output
    earlier, first = squeezed.op, squeezed.op.problem
    out = None if concat_buffer is None else _slice_for(first, concat_buffer, concat_offset)
    problem = _excite(
        *(first.shape, first.dtype, first.device),
        activation=first.activation,
        adds=residual is not None,
        outer=outer,
        concat=out is not None,
    )
    op = ExciteOp(problem, earlier.settings, earlier.norm, twin, out)
    outputs = run(op, (gate.flatten(1), residual, *squeezed.operands))
    return outputs if twin else outputs[0]


def _slice_for(problem: Squeeze, buffer: Tensor, offset: int) -> Tensor | None:
    """None unless it has the problem's shape, and its rows start on the boundary of a vector."""
    # It is no view to autograd, so each slice of the buffer has its own history and version.
    own = buffer[:, offset : offset + problem.channels].data
    lanes = math.gcd(VECTOR_BYTES // own.itemsize, problem.channels)
    fits = (own.shape, own.dtype, own.device) == (problem.shape, problem.dtype, problem.device)
    return own if fits and offset % lanes == buffer.shape[1] % lanes == 0 else None


def scaled_gate(gate: Tensor, scale: Tensor) -> Tensor:
    return (gate * scale).to(gate.dtype)


def global_average_pool(input: Tensor, layout: MeanLayout) -> Tensor:
    """Spelled so that the input's gradient is channels-last. Torch's own must be transposed."""
    return _laid_out(input.permute(0, 2, 3, 1).mean((1, 2)), layout)
