"""Runs a 1x1 convolution and the norm before it for a captured graph.

The real tensors may differ from the traced ones. If no plan supports them, the steps run unfused.
"""

from functools import lru_cache

import torch
from torch import Tensor

from .._autograd import run
from .._kernels.gemm.matrices import CHUNK, ELEMENTS
from .._kernels.layout import MAX_REMEMBERED
from .._ops import IDENTITY, Activation, Norm
from .._ops.conv_norm import POINTWISE
from .._ops.norm.call import Call, describe
from .._ops.norm_conv import (
    DeferredExciteOp,
    DeferredNormOp,
    DeferredSumsOnlyNormOp,
    NormConvForward,
    NormConvOp,
)
from .._planning import current_settings
from . import routing, squeeze_excite
from .conv_norm import as_autocast, can_convolve, is_warm
from .streaming import is_supported

# A problem works out its key once, so the same object must serve every call.
_problem = lru_cache(MAX_REMEMBERED)(NormConvForward)


def normalize_and_convolve(
    input: Tensor, norm: Norm, activation: Activation, weight: Tensor, proxies: tuple[Tensor, ...]
) -> Tensor:
    """`conv2d(activation(norm(input)), weight)`, for a batch norm in training.

    Any proxies are those that `depthwise` has returned with the input.
    """
    (weight,) = as_autocast(weight)
    if not (convolution := _op_for(input, norm, activation, weight, excitation=False)):
        return torch.conv2d(routing.normalize(input, None, (norm,), activation), weight)
    (problem, is_plain), (input, *_) = describe(Call(input, None, (norm,), activation))
    kind = DeferredSumsOnlyNormOp if proxies else DeferredNormOp
    op = kind(problem, convolution.settings, (norm,), is_plain=is_plain)
    proxy, table = run(op, (*op.operands(input, None), *proxies))
    return run(convolution, (proxy, weight, input, table.detach(), None))[0]


def excite_and_convolve(
    squeezed: squeeze_excite.Squeezed | Tensor, excitation: Tensor, weight: Tensor
) -> Tensor:
    """`conv2d(squeezed * excitation, weight)`, for an excitation of shape (N, C, 1, 1)."""
    (weight,) = as_autocast(weight)
    if not isinstance(squeezed, Tensor):
        table, _, _, input, _, _ = squeezed.operands
        norm, activation = squeezed.op.norm, squeezed.op.problem.activation
        scale = excitation.flatten(1)
        fits = (scale.shape, scale.dtype) == (input.shape[:2], input.dtype)
        if fits and (convolution := _op_for(input, norm, activation, weight, excitation=True)):
            problem = squeeze_excite.excite_problem(squeezed.op.problem, False, IDENTITY, False)
            op = DeferredExciteOp(problem, convolution.settings, norm, False, None)
            (proxy,) = run(op, (scale, None, *squeezed.operands))
            return run(convolution, (proxy, weight, input, table, scale))[0]
    return torch.conv2d(squeeze_excite.excite(squeezed, excitation, None, IDENTITY), weight)


def _op_for(
    input: Tensor, norm: Norm, activation: Activation, weight: Tensor, excitation: bool
) -> NormConvOp | None:
    filters = len(weight)
    if not (
        routing.route(input, weight, norm.weight, norm.bias) == "plans"
        and is_supported(input)
        and can_convolve(input, weight, None, POINTWISE._replace(filters=filters))
        and input.dtype in ELEMENTS
        and input.shape[1] % CHUNK == filters % CHUNK == 0
    ):
        return None
    data = tuple(input.shape), input.dtype, input.device
    problem = _problem(*data, filters=filters, activation=activation, excitation=excitation)
    op = NormConvOp(problem, current_settings(), norm)
    return op if is_warm(op) else None
