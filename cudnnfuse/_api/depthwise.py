"""Runs a depthwise convolution and the norm before it for a captured graph.

The real tensors may differ from the traced ones. If no plan supports them, the steps run unfused.
"""

from functools import lru_cache
from typing import Any

from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED, fits_both_formats
from .._kernels.structs import ELEMENTS
from .._ops import Activation, Norm, Window, is_channels_last
from .._ops.depthwise import DepthwiseForward, DepthwiseOp, SumsOnlyNormOp, has_kernel_sizes
from .._ops.norm.call import Call, describe
from .._planning import current_settings
from . import routing
from .conv_norm import as_autocast, can_convolve, is_warm

# A problem works out its key once, so the same object must serve every call.
_problem = lru_cache(MAX_REMEMBERED)(DepthwiseForward)


def depthwise(
    input: Tensor,
    norm: Norm | None,
    activation: Activation,
    weight: Tensor,
    window: Window,
    takes_moments: bool,
    output_activation: Activation | None = None,
) -> Any:
    """The convolution of `activation(norm(input))`. Sequences count as images of height 1.

    With `takes_moments` it also returns the output's moments, or None if the steps ran unfused.
    Given the activation of the norm after it, it then returns the proxies for that norm, if any.
    """
    is_sequence = input.dim() == 3
    if is_sequence:
        input, weight = input.unsqueeze(2), weight.unsqueeze(2)
    after = takes_moments, output_activation
    output, moments, *proxies = _on_images(input, norm, activation, weight, window, *after)
    if is_sequence:
        output.squeeze_(2)  # A view would make autograd copy for any later in-place operation.
    if output_activation:
        return output, moments, tuple(proxies)
    return (output, moments) if takes_moments else output


def _on_images(
    input: Tensor,
    norm: Norm | None,
    activation: Activation,
    weight: Tensor,
    window: Window,
    takes_moments: bool,
    output_activation: Activation | None,
) -> tuple[Any, ...]:
    parameters = (None, None) if norm is None else (norm.weight, norm.bias)
    if routing.route(input, weight, *parameters) == "plans" and _fits(input, window):
        (weight,) = as_autocast(weight)
        source = None if norm is None else norm.source
        load = {"source": source, "activation": activation, "takes_moments": takes_moments}
        problem = _problem(tuple(input.shape), input.dtype, input.device, window=window, **load)
        op = DepthwiseOp(problem, current_settings(), norm, output_activation)
        if can_convolve(input, weight, None, window) and is_warm(op):
            output, *others = run(op, (input, weight, *parameters))
            return output, others[0].detach() if others else None, *others[1:]
    if norm is None:
        return window.convolve(activation.apply(input), weight), None
    return window.convolve(routing.normalize(input, None, (norm,), activation), weight), None


def normalize_output(
    input: Tensor, norm: Norm, activation: Activation, proxies: tuple[Tensor, ...]
) -> Any:
    """`activation(norm(input))`, where `depthwise` has returned the input and the proxies."""
    if not proxies or routing.route(input, norm.weight, norm.bias) != "plans":
        return routing.normalize(input, None, (norm,), activation)
    (problem, is_plain), (input, *_) = describe(Call(input, None, (norm,), activation))
    op = SumsOnlyNormOp(problem, current_settings(), (norm,), is_plain=is_plain)
    return run(op, (*op.operands(input, None), *proxies))[0]


def _fits(input: Tensor, window: Window) -> bool:
    is_image = input.dim() == 4 and input.dtype in ELEMENTS and is_channels_last(input)
    return is_image and _has_sizes(input.shape, window)


@lru_cache(MAX_REMEMBERED)
def _has_sizes(shape: tuple[int, ...], window: Window) -> bool:
    has_one_format = not (fits_both_formats(shape) or fits_both_formats(window.output_shape(shape)))
    return has_one_format and 0 not in shape and has_kernel_sizes(shape)
