"""Runs the layers of a dense block for a captured graph.

The real tensors may differ from the traced ones. If no plan supports them, the steps run unfused.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED, new_tensor
from .._ops import Activation, Norm
from .._ops.dense_layer import DenseLayer, DenseLayerOp
from .._planning import current_settings
from .._planning.problem import VECTOR_BYTES
from . import routing
from .streaming import is_supported

# A problem works out its passes once, so the same object must serve every call.
_dense_layer = lru_cache(MAX_REMEMBERED)(DenseLayer)


class DenseBlock(NamedTuple):
    """A dense block so far. Only its next layer may see these tensors."""

    concatenated: Tensor
    moments: Tensor | None = None
    buffer: Tensor | None = None  # None once the block runs on plain concatenations


def add_layer(
    block: DenseBlock | None,
    feature: Tensor,
    norm: Norm,
    activation: Activation,
    capacity: int,
    prepends: bool,
) -> tuple[Tensor, DenseBlock]:
    """`activation(norm(cat([*earlier features, feature], 1)))`, or with the feature in front.

    `capacity` is the number of channels that the block's last layer reads.
    """
    if not (is_supported(feature, norm.weight) and _fits_buffer(block, feature, capacity)):
        features = [feature] if block is None else [block.concatenated, feature]
        concatenated = torch.cat(features[::-1] if prepends else features, 1)
        return routing.normalize(concatenated, None, (norm,), activation), DenseBlock(concatenated)
    batch, added, *sides = feature.shape
    channels = added + (0 if block is None else block.concatenated.shape[1])
    alignment = math.gcd(VECTOR_BYTES, capacity * feature.itemsize)
    layout = (batch, channels, *sides), feature.dtype, feature.device, True, alignment
    problem = _dense_layer(
        *layout, source=norm.source, activation=activation, added=added, prepends=prepends
    )
    earlier, moments, buffer = block or (None, None, new_tensor(problem, (batch, capacity, *sides)))
    assert buffer is not None
    # `.data` gives the slice its own version counter, so writing it does not invalidate the slices
    # that earlier layers saved for backward.
    concat_slice = buffer.narrow(1, capacity - channels if prepends else 0, channels).data
    op = DenseLayerOp(problem, current_settings(), norm, concat_slice)
    output, *carried = run(op, (earlier, moments, feature, norm.weight, norm.bias))
    if not (feature.requires_grad or (earlier is not None and earlier.requires_grad)):
        carried = [link.detach() for link in carried]  # they do not depend on the parameters
    return output, DenseBlock(carried[0], carried[1] if norm.source == "batch" else None, buffer)


def _fits_buffer(block: DenseBlock | None, feature: Tensor, capacity: int) -> bool:
    if block is None:
        return feature.shape[1] <= capacity
    concatenated = block.concatenated
    return (
        block.buffer is not None
        and concatenated.shape[1] + feature.shape[1] <= capacity
        and (len(concatenated), concatenated.shape[2:]) == (len(feature), feature.shape[2:])
        and (concatenated.dtype, concatenated.device) == (feature.dtype, feature.device)
    )
