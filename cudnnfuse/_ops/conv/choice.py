"""Which passes of a bare convolution run as plans of ours. The others are left to torch's call.

A call from Python costs the host more than torch's, and cuDNN's heuristics give both the same
engine. So "auto" takes a plan only where tuning has found a faster engine.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, fits_both_formats, gap_of
from ..._planning import Settings, prepare, tuned
from ..._planning.scopes import Scopes
from ..._runtime.cuda.driver import is_nvidia
from ..common.epilogue import Window
from .bare import BareConvolution, Flags, Fprop, Run, layout_of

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


def plan_for(
    kind: type[BareConvolution],
    window: Window,
    settings: Settings,
    input: Tensor,
    weight: Tensor,
    grad: Tensor | None = None,
) -> Run | None:
    """The function that runs this pass as a plan, or None if torch's call should run it."""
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


def convolve(window: Window, settings: Settings, input: Tensor, weight: Tensor) -> Tensor:
    """Not differentiable."""
    return (plan_for(Fprop, window, settings, input, weight) or window.convolve)(input, weight)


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
