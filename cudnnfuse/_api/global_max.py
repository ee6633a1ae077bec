"""Runs a maximum over each feature map for a captured graph.

The real tensors may differ from the traced ones. If no plan supports them, torch takes the maximum.
"""

import math
from functools import lru_cache

import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED
from .._kernels.stream import Ties
from .._ops import Activation, Norm
from .._ops.global_max import MAX_MAP_PIXELS, GlobalMax, GlobalMaxOp, NormMax, NormMaxOp
from .._planning import current_settings
from . import routing
from .squeeze_excite import MeanLayout, laid_out
from .streaming import is_supported

# A problem works out its passes once, so the same object must serve every call.
_global_max, _norm_max = map(lru_cache(MAX_REMEMBERED), (GlobalMax, NormMax))


def _is_supported(input: Tensor, weight: Tensor | None = None) -> bool:
    return is_supported(input, weight) and math.prod(input.shape[2:]) <= MAX_MAP_PIXELS


def global_max(input: Tensor, ties: Ties, layout: MeanLayout) -> Tensor:
    if _is_supported(input):
        problem = _global_max(tuple(input.shape), input.dtype, input.device, ties=ties)
        (maxima,) = run(GlobalMaxOp(problem, current_settings()), (input,))
    elif ties == "last_nan":
        maxima = F.adaptive_max_pool1d(input.flatten(2), 1).squeeze(2)
    else:
        maxima = input.flatten(2).amax(2) if ties == "all" else input.flatten(2).max(2).values
    if ties == "all" and layout != "flat" and maxima.requires_grad:  # Backward has saved them.
        maxima = maxima.clone()
    return laid_out(maxima, layout, input.dim())


def normalize_and_max(
    input: Tensor, norm: Norm, activation: Activation, ties: Ties, layout: MeanLayout
) -> Tensor:
    """`global_max` of `activation(norm(input))`."""
    if not _is_supported(input, norm.weight):
        return global_max(routing.normalize(input, None, (norm,), activation), ties, layout)
    data = tuple(input.shape), input.dtype, input.device
    problem = _norm_max(*data, source=norm.source, activation=activation, ties=ties)
    (maxima,) = run(NormMaxOp(problem, current_settings(), norm), (input, norm.weight, norm.bias))
    return laid_out(maxima, layout, input.dim())
