"""The bias's two passes. Each leaves to torch what no plan takes, or no warm-up has stored."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, fits_both_formats
from ..._planning import Settings, prepare_if_allowed
from ..._planning.problem import VECTOR_BYTES
from ..formulas import per_channel
from ..maps.problem import MAX_ROWS
from .problem import BiasBackward, BiasForward


@lru_cache(MAX_REMEMBERED)
def _problem(kind: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    problem = kind(tuple(shape), dtype, device)
    return problem if 0 < problem.per_channel <= MAX_ROWS and not fits_both_formats(shape) else None


def _plan(kind: Any, maps: Tensor, settings: Settings) -> Any:
    problem = _problem(kind, maps.shape, maps.dtype, maps.device)
    return problem and not maps.data_ptr() % VECTOR_BYTES and prepare_if_allowed(problem, settings)


def _are_rows(maps: Tensor) -> bool:
    return maps.is_contiguous(memory_format=torch.channels_last)


def add(maps: Tensor, bias: Tensor, settings: Settings, out: Tensor) -> Tensor:
    """`out` is the maps, or new and laid out as they are."""
    if _are_rows(maps) and (plan := _plan(BiasForward, maps, settings)):
        plan.run(maps, bias.contiguous(), out)
        return out
    return torch.add(maps, per_channel(bias, maps), out=out)


def gradient(
    grad: Tensor, settings: Settings, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output's gradient channels-last, and the bias's; without a plan, as it is, and None.

    Given a new `out`, the first is that.
    """
    is_served = (_are_rows(grad) or grad.is_contiguous()) and (out is None or _are_rows(out))
    if plan := is_served and _plan(BiasBackward, grad, settings):
        return plan.run(grad, out)  # type: ignore[no-any-return]
    return grad if out is None else out.copy_(grad), None
