"""What a captured graph calls for dense blocks, squeeze-and-excitation and average pools.

A graph has only predicted its operands. Where no plan takes them, the steps run one by one.
Dispatch modes make no difference: a checkpoint must save the same tensors when it recomputes.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.layout import fits_both_formats, new_tensor
from .._ops import Activation, Norm, is_channels_last
from .._ops.average import passes as average
from .._ops.average.problem import Averaging
from .._ops.dense import passes as dense
from .._ops.excite import passes as excitation
from .._ops.maps.problem import MAX_ROWS
from .._ops.squeeze import passes as squeezing
from .._planning import current_settings
from .._planning.problem import VECTOR_BYTES
from .._torch_private import is_plain_tensor
from . import routing

MeanLayout = Literal["flat", "contiguous", "channels_last"]
"""(N, C), or (N, C, 1, 1) with the strides of either format."""

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def are_maps(tensor: Tensor) -> bool:
    """True for images that are channels-last and nothing else. They may be fake."""
    return (
        tensor.dim() == 4
        and tensor.dtype in _FLOATS
        and not fits_both_formats(tensor.shape)
        and is_channels_last(tensor)
    )


def _plans_take(tensor: Tensor, weight: Tensor | None = None) -> bool:
    if routing.route(tensor, weight) == "torch operations" or not is_plain_tensor(tensor):
        return False
    if not (are_maps(tensor) and tensor.numel()):
        return False
    batch, channels, height, width = tensor.shape
    return batch * max(height * width, channels) <= MAX_ROWS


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
    if not (_plans_take(feature, norm.weight) and _has_room(block, feature, capacity)):
        pieces = [feature] if block is None else [block.joined, feature]
        joined = torch.cat(pieces[::-1] if prepends else pieces, 1)
        return routing.normalize(joined, None, (norm,), activation), Block(joined)
    batch, added, *sides = feature.shape
    channels = added + (0 if block is None else block.joined.shape[1])
    alignment = math.gcd(VECTOR_BYTES, capacity * feature.itemsize)
    layout = (batch, channels, *sides), feature.dtype, feature.device, alignment
    problem = dense.problem_of(*layout, norm.source, activation, added, prepends)
    earlier, moments, buffer = block or (None, None, new_tensor(problem, (batch, capacity, *sides)))
    assert buffer is not None
    # With a version of its own: what earlier layers have saved does not change.
    room = buffer.narrow(1, capacity - channels if prepends else 0, channels).data
    op = dense.DenseOp(problem, current_settings(), norm, room)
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

    op: squeezing.SqueezeOp
    operands: tuple[Any, ...]


def squeeze(
    input: Tensor, norm: Norm, activation: Activation, layout: MeanLayout
) -> tuple[Tensor, Squeezed | Tensor]:
    """The mean over each map of `activation(norm(input))`, and what `excite` needs of that."""
    if not _plans_take(input, norm.weight):
        activated = routing.normalize(input, None, (norm,), activation)
        return _laid_out(activated.mean((2, 3)), layout), activated
    facts = tuple(input.shape), input.dtype, input.device, norm.source, activation
    op = squeezing.SqueezeOp(squeezing.problem_of(*facts), current_settings(), norm)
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
) -> Any:
    """`outer(the squeezed activation * gate + residual)`, for a gate of shape (N, C, 1, 1).

    With `twin` it returns two aliases of that.
    """
    if isinstance(squeezed, Tensor):
        product = squeezed * gate
        output = outer.apply(product if residual is None else product + residual)
        return (output, output) if twin else output
    earlier = squeezed.op
    problem = excitation.problem_of(earlier.problem, residual is not None, outer)
    op = excitation.ExciteOp(problem, earlier.settings, earlier.norm, twin)
    outputs = run(op, (gate.flatten(1), residual, *squeezed.operands))
    return outputs if twin else outputs[0]


def scaled_gate(gate: Tensor, scale: Tensor) -> Tensor:
    return (gate * scale).to(gate.dtype)


def global_average_pool(input: Tensor, layout: MeanLayout) -> Tensor:
    """Spelled so that the input's gradient is channels-last. Torch's own must be transposed."""
    return _laid_out(input.permute(0, 2, 3, 1).mean((1, 2)), layout)


def average_pool(input: Tensor, window: Averaging) -> Tensor:
    if _plans_take(input):
        problem = average.problem_of(tuple(input.shape), input.dtype, input.device, window)
        if min(problem.output_shape) > 0:
            return run(average.AverageOp(problem, current_settings()), (input,))[0]
    return F.avg_pool2d(input, *window)


PURE = excite, scaled_gate, global_average_pool, average_pool
"""Those that only read their operands, and return new tensors."""
