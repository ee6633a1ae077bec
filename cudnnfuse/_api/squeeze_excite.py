"""Runs squeeze-and-excitation for a captured graph.

The real tensors may differ from the traced ones. If no plan supports them, the steps run unfused.
"""

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED
from .._kernels.stream import PaddedGroups
from .._kernels.stream.groups import unpadded_shape
from .._ops import Activation, Norm
from .._ops.squeeze_excite import Excite, ExciteOp, Squeeze, SqueezeOp
from .._planning import current_settings
from .._planning.problem import VECTOR_BYTES
from .._torch_private import reshaped
from . import routing
from .streaming import is_supported

MeanLayout = Literal["flat", "contiguous", "channels_last"]
"""(N, C), or (N, C, 1, ...) of the input's rank with the strides of either format."""

# A problem works out its passes once, so the same object must serve every call.
_squeeze, _excite = lru_cache(MAX_REMEMBERED)(Squeeze), lru_cache(MAX_REMEMBERED)(Excite)


class Squeezed(NamedTuple):
    """Stands for a norm's activation. Only one excitation may see it."""

    op: SqueezeOp
    operands: tuple[Any, ...]


def squeeze(
    input: Tensor,
    norm: Norm,
    activation: Activation,
    layout: MeanLayout,
    groups: PaddedGroups | None = None,
) -> tuple[Tensor, Squeezed | Tensor]:
    """The spatial mean of `activation(norm(input))`, and what `excite` needs of that.

    With `groups`, the input's channels are padded, and those of the results are not.
    """
    if not is_supported(input, norm.weight):
        input = groups.unpadded(input) if groups else input
        activated = routing.normalize(input, None, (norm,), activation)
        return laid_out(
            activated.mean(tuple(range(2, input.dim()))), layout, input.dim()
        ), activated
    data = unpadded_shape(input, groups), input.dtype, input.device
    problem = _squeeze(*data, source=norm.source, activation=activation, padded_input=groups)
    op = SqueezeOp(problem, current_settings(), norm)
    operands = input, norm.weight, norm.bias
    means, proxy, averages, table = run(op, operands)
    squeezed = Squeezed(op, (table.detach(), proxy, averages, *operands))
    return laid_out(means, layout, input.dim()), squeezed


def laid_out(vectors: Tensor, layout: MeanLayout, rank: int) -> Tensor:
    """From the shape (N, C). No backward may have saved the vectors."""
    (batch, channels), ones = vectors.shape, [1] * (rank - 2)
    if layout == "channels_last":
        return reshaped(vectors, batch, *ones, channels).transpose_(-1, 1)
    return vectors if layout == "flat" else reshaped(vectors, batch, channels, *ones)


def excite(
    squeezed: Squeezed | Tensor,
    excitation: Tensor,
    residual: Tensor | None,
    outer: Activation,
    two_aliases: bool = False,
    concat_buffer: Tensor | None = None,
    concat_offset: int = 0,
) -> Any:
    """`outer(squeezed * excitation + residual)`, for an excitation of shape (N, C, 1, ...).

    With `two_aliases` it returns that twice. Given a concatenation's buffer, it writes to the
    slice that starts at `concat_offset` if it can.
    """
    if isinstance(squeezed, Tensor):
        product = squeezed * excitation
        output = outer.apply(product if residual is None else product + residual)
        return (output, output) if two_aliases else output
    earlier, first = squeezed.op, squeezed.op.problem
    out = None if concat_buffer is None else _slice_for(first, concat_buffer, concat_offset)
    problem = excite_problem(first, residual is not None, outer, out is not None)
    op = ExciteOp(problem, earlier.settings, earlier.norm, two_aliases, out)
    outputs = run(op, (excitation.flatten(1), residual, *squeezed.operands))
    return outputs if two_aliases else outputs[0]


def excite_problem(first: Squeeze, adds: bool, outer: Activation, concat: bool) -> Excite:
    data = first.shape, first.dtype, first.device
    load = {"activation": first.activation, "padded_input": first.padded_input}
    return _excite(*data, **load, adds=adds, outer=outer, concat=concat)


def _slice_for(problem: Squeeze, buffer: Tensor, offset: int) -> Tensor | None:
    """None unless it has the problem's shape, and its rows start on the boundary of a vector."""
    # `.data` hides the view from autograd, so each slice has its own history and version counter.
    own = buffer[:, offset : offset + problem.channels].data
    lanes = math.gcd(VECTOR_BYTES // own.itemsize, problem.channels)
    fits = (own.shape, own.dtype, own.device) == (problem.shape, problem.dtype, problem.device)
    return own if fits and offset % lanes == buffer.shape[1] % lanes == 0 else None


def scaled_excitation(excitation: Tensor, scale: Tensor) -> Tensor:
    return (excitation * scale).to(excitation.dtype)


def global_average_pool(input: Tensor, layout: MeanLayout) -> Tensor:
    """Spelled so that the input's gradient is channels-last. Torch's own must be transposed."""
    means = input.movedim(1, -1).mean(tuple(range(1, input.dim() - 1)))
    return laid_out(means, layout, input.dim())
