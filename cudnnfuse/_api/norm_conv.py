"""Runs a 1x1 convolution with the norm before it, or the next norm's sums, for a captured graph.

The real tensors may differ from the traced ones. If no plan supports them, the steps run unfused.
A function that takes moments returns them after the output, or None if the steps ran unfused.
"""

from functools import lru_cache

from torch import Tensor

from .._autograd import run
from .._kernels.gemm.matrices import CHUNK, ELEMENTS
from .._kernels.layout import MAX_REMEMBERED
from .._ops import IDENTITY, Activation, Norm
from .._ops.conv_norm import POINTWISE
from .._ops.conv_stats import ConvStatsForward, ConvStatsOp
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
from .conv_norm import as_autocast, can_convolve, convolve_as_consumer, is_warm
from .streaming import is_supported

# A problem works out its key once, so the same object must serve every call.
_problem = lru_cache(MAX_REMEMBERED)(NormConvForward)
_stats_problem = lru_cache(MAX_REMEMBERED)(ConvStatsForward)

Result = Tensor | tuple[Tensor, Tensor | None]


def normalize_and_convolve(
    input: Tensor,
    norm: Norm,
    activation: Activation,
    weight: Tensor,
    takes_moments: bool,
    proxies: tuple[Tensor, ...],
) -> Result:
    """`conv2d(activation(norm(input)), weight)`, for a batch norm in training.

    Any proxies are those that `depthwise` has returned with the input.
    """
    (weight,) = as_autocast(weight)
    if not (convolution := _op_for(input, norm, activation, weight, False, takes_moments)):
        activated = routing.normalize(input, None, (norm,), activation)
        return _result(takes_moments, convolve_as_consumer(None, activated, weight, None))
    (problem, is_plain), (input, *_) = describe(Call(input, None, (norm,), activation))
    kind = DeferredSumsOnlyNormOp if proxies else DeferredNormOp
    op = kind(problem, convolution.settings, (norm,), is_plain=is_plain)
    proxy, table = run(op, (*op.operands(input, None), *proxies))
    return _result(takes_moments, *run(convolution, (proxy, weight, input, table.detach(), None)))


def excite_and_convolve(
    squeezed: squeeze_excite.Squeezed | Tensor,
    excitation: Tensor,
    weight: Tensor,
    takes_moments: bool,
) -> Result:
    """`conv2d(squeezed * excitation, weight)`, for an excitation of shape (N, C, 1, 1)."""
    (weight,) = as_autocast(weight)
    if not isinstance(squeezed, Tensor):
        table, _, _, input, _, _ = squeezed.operands
        norm, activation = squeezed.op.norm, squeezed.op.problem.activation
        scale = excitation.flatten(1)
        fits = (scale.shape, scale.dtype) == (input.shape[:2], input.dtype)
        if fits and (convolution := _op_for(input, norm, activation, weight, True, takes_moments)):
            problem = squeeze_excite.excite_problem(squeezed.op.problem, False, IDENTITY, False)
            op = DeferredExciteOp(problem, convolution.settings, norm, False, None)
            (proxy,) = run(op, (scale, None, *squeezed.operands))
            return _result(takes_moments, *run(convolution, (proxy, weight, input, table, scale)))
    excited = squeeze_excite.excite(squeezed, excitation, None, IDENTITY)
    return _result(takes_moments, convolve_as_consumer(None, excited, weight, None))


def convolve_with_moments(proxy: Tensor | None, input: Tensor, weight: Tensor) -> Result:
    """`conv2d(input, weight)`. Given a proxy, it leaves its input's gradient to the op before."""
    input, weight = as_autocast(input, weight)
    if routing.route(input, weight) == "plans" and _fits(input, weight):
        problem = _stats_problem(tuple(input.shape), input.dtype, input.device, filters=len(weight))
        operands = input, weight, None, proxy, None
        if is_warm(op := ConvStatsOp(problem, operands, current_settings())):
            return _result(True, *run(op, operands))
    return convolve_as_consumer(proxy, input, weight, None), None


def _result(takes_moments: bool, output: Tensor, moments: Tensor | None = None) -> Result:
    if not takes_moments:
        return output
    return output, None if moments is None else moments.detach()


def _fits(input: Tensor, weight: Tensor) -> bool:
    filters = len(weight)
    return (
        is_supported(input)
        and can_convolve(input, weight, None, POINTWISE._replace(filters=filters))
        and input.dtype in ELEMENTS
        and input.shape[1] % CHUNK == filters % CHUNK == 0
    )


def _op_for(
    input: Tensor,
    norm: Norm,
    activation: Activation,
    weight: Tensor,
    excitation: bool,
    takes_moments: bool,
) -> NormConvOp | None:
    if routing.route(input, weight, norm.weight, norm.bias) != "plans" or not _fits(input, weight):
        return None
    data = tuple(input.shape), input.dtype, input.device
    flags = {"excitation": excitation, "takes_moments": takes_moments}
    problem = _problem(*data, filters=len(weight), activation=activation, **flags)
    op = NormConvOp(problem, current_settings(), norm)
    return op if is_warm(op) else None
