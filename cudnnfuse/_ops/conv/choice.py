"""Which passes of a bare convolution run as plans of ours. The others are left to torch's call.

A call from Python costs the host more than torch's, and cuDNN's heuristics give both the same
engine. So "auto" takes a plan only where tuning has found a faster engine, or where sizes change
and torch would spend most of its time on planning.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, fits_both_formats, gap_of
from ..._planning import Settings, prepare, tuned
from ..._planning.scopes import Scopes
from ..._runtime.cuda.driver import is_nvidia
from ..common.epilogue import Window
from . import heuristic
from .bare import BareConvolution, Dgrad, Flags, Fprop, Run, Wgrad, layout_of

MAX_ELEMENTS = 2**31 - 1  # Torch splits the batch of a larger tensor.
DTYPES = torch.float16, torch.bfloat16, torch.float32

listings: Scopes[list[BareConvolution]] = Scopes()
"""Each open list collects every pass that could be tuned."""

_fields = lru_cache(MAX_REMEMBERED)(Window.fields)


def may_plan(
    shape: tuple[int, ...], device: torch.device, window: Window, settings: Settings
) -> bool:
    """A quick test, which is all that an untuned job pays for."""
    if listings.open:
        return True
    if settings.backend != "auto":
        return _is_asked_for(settings)
    if not (known := tuned.cudnn_choices(BareConvolution.op, device).get(shape)):
        return False
    return settings.tuned and any(x["convolution"] == _fields(window) for x in known.values())


def _is_asked_for(settings: Settings) -> bool:
    """False under `cudnn.benchmark`, where torch's search beats the heuristics' engine."""
    return settings.backend == "cudnn" and not torch.backends.cudnn.benchmark


def forward_plan(window: Window, settings: Settings, input: Tensor, weight: Tensor) -> Run | None:
    """The function that runs fprop as a plan, or None if torch's call should run it."""
    if stored := _stored_plan(Fprop, window, settings, input, weight):
        return stored
    passes = _heuristic_passes(window, settings, input, weight)
    return passes.fprop if passes else None


def backward_plans(
    window: Window,
    settings: Settings,
    input: Tensor,
    weight: Tensor,
    grad: Tensor,
    needs: Sequence[bool],
) -> tuple[Run | None, Run | None]:
    """The same for dgrad and wgrad, where `needs` asks for their gradients."""
    dgrad = wgrad = None
    if may_plan(input.shape, input.device, window, settings):
        dgrad = _stored_plan(Dgrad, window, settings, input, weight, grad) if needs[0] else None
        wgrad = _stored_plan(Wgrad, window, settings, input, weight, grad) if needs[1] else None
    if passes := _heuristic_passes(window, settings, input, weight):
        problem = passes.problem
        kind = problem.output_shape, problem.dtype, problem.device
        if (grad.shape, grad.dtype, grad.device) == kind:
            dgrad, wgrad = dgrad or passes.dgrad, wgrad or passes.wgrad
    return dgrad if needs[0] else None, wgrad if needs[1] else None


def _stored_plan(
    kind: type[BareConvolution],
    window: Window,
    settings: Settings,
    input: Tensor,
    weight: Tensor,
    grad: Tensor | None = None,
) -> Run | None:
    """The planner's plan for this pass, if it is tuned or the cudnn backend was asked for."""
    if not may_plan(input.shape, device := input.device, window, settings):
        return None
    if not (torch.backends.cudnn.enabled and is_nvidia(device)):
        return None
    tensors = (input, weight) if grad is None else (input, weight, grad)
    problem = _problem(kind, window, Flags.now(input.dtype), *map(_Kind.of, tensors))
    if problem is None:
        return None
    for listing in listings.open:
        listing.append(problem)
    if settings.backend == "auto" and settings.tuned:
        known = tuned.cudnn_choices(problem.op, device).get(problem.shape, ())
        is_ours = problem.stored_key in known
    else:
        is_ours = _is_asked_for(settings)
    return prepare(problem, settings).run if is_ours else None


def _heuristic_passes(
    window: Window, settings: Settings, input: Tensor, weight: Tensor
) -> heuristic.HeuristicConvolution | None:
    if not heuristic.is_wanted(settings):
        return None
    return _passes_for(  # Plain tuples are several times as quick to make as `_Kind`.
        window,
        Flags.now(dtype := input.dtype),
        (input.shape, input.stride(), dtype, input.device),
        (weight.shape, weight.stride(), weight.dtype, weight.device),
    )


@lru_cache(MAX_REMEMBERED)
def _passes_for(
    window: Window, flags: Flags, input: tuple[Any, ...], weight: tuple[Any, ...]
) -> heuristic.HeuristicConvolution | None:
    problem = _problem(Fprop, window, flags, _Kind(*input), _Kind(*weight))
    if not (isinstance(problem, Fprop) and problem.channels_last):
        return None
    is_served = heuristic.may_serve(problem.shape, problem.device, window)
    return heuristic.HeuristicConvolution(problem) if is_served else None


def convolve(window: Window, settings: Settings, input: Tensor, weight: Tensor) -> Tensor:
    """Not differentiable."""
    return (forward_plan(window, settings, input, weight) or window.convolve)(input, weight)


class _Kind(NamedTuple):
    """All that a plan depends on in a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Kind":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def has_format(self, channels_last: bool) -> bool:
        """The strides of size-1 axes must match too, because torch picks a format by them."""
        gap = gap_of(self.shape, self.strides, channels_last) or 0
        return self.strides == layout_of(self.shape, channels_last, gap).strides


@lru_cache(MAX_REMEMBERED)
def _problem(
    kind: type[BareConvolution],
    window: Window,
    flags: Flags,
    input: _Kind,
    weight: _Kind,
    *grads: _Kind,
) -> BareConvolution | None:
    """None if the tensors do not fit together, or if torch's result might have other strides."""
    shape = tuple(input.shape)
    if len(shape) != len(window.size) + 2 or 0 in shape or fits_both_formats(shape):
        return None
    channels_last = input.has_format(channels_last=True)
    if not (channels_last or all(x.has_format(channels_last=False) for x in (input, weight))):
        return None
    problem = kind(
        shape, input.dtype, input.device, channels_last, window=window, **flags._asdict()
    )
    is_served = (
        input.dtype in DTYPES
        and all((x.dtype, x.device) == (input.dtype, input.device) for x in (weight, *grads))
        and weight.shape == problem.weight_shape
        and shape[1] % window.groups == window.filters % window.groups == 0
        and min(problem.output_shape) > 0
        and all(grad.shape == problem.output_shape for grad in grads)
        and all(math.prod(x.shape) <= MAX_ELEMENTS for x in problem.layouts.values())
    )
    return problem if is_served else None
