"""Torch's pointwise functions as expressions, apart from the declared activations.

Each has the parameters of torch's function, and gives None for arguments that no expression covers.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch

from ... import _ir
from ..._ir import Expr, where
from ..._ir.activations import relu6


def _clamp(input: Expr, min: Any = None, max: Any = None) -> Expr | None:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    are_numbers = not (isinstance(low, Expr) or isinstance(high, Expr))
    if not (are_numbers and low < high):
        return None
    if _clamp_has_gradient_at_bounds():
        return _ir.clamp(input, low, high)
    capped = input if max is None else where(input >= max, max, input)
    return capped if min is None else where(input <= min, min, capped)


@cache
def _clamp_has_gradient_at_bounds() -> bool:
    """Versions of torch differ in this. Calling the node directly starts no autograd threads."""
    with torch.inference_mode(False), torch.enable_grad():
        clamped = torch.zeros((), device="cpu", requires_grad=True).clamp(min=0)
        backward: Any = clamped.grad_fn
        return bool(backward(torch.ones_like(clamped)))


def _hardtanh(input: Expr, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Expr:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _softplus(input: Expr, beta: Any = 1.0, threshold: Any = 20.0) -> Expr:
    scaled = input if beta == 1 else input * beta
    # The inner select keeps the exponential finite, or its gradient would be NaN.
    smooth = _ir.log1p(_ir.exp(where(scaled > threshold, 0, scaled)))
    return where(scaled > threshold, input, smooth if beta == 1 else smooth / beta)


def _pow(input: Expr, exponent: Any) -> Expr | None:
    return reduce(operator.mul, [input] * int(exponent)) if exponent in (2, 3, 4) else None


def _unary(function: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda input: function(input)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Expr]:
    return lambda input, other: function(input, other)


_UNARY = ("erf", "exp", "expm1", "log", "log1p", "rsqrt", "sqrt")
FORMULAS: dict[str, Callable[..., Expr | None]] = {
    **{name: _unary(getattr(_ir, name)) for name in _UNARY},
    **{name: _unary(getattr(operator, name)) for name in ("abs", "neg")},
    **{name: _binary(getattr(operator, name)) for name in ("add", "sub", "mul")},
    **{name: _binary(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "div": _binary(operator.truediv),
    "addcmul": lambda input, tensor1, tensor2: input + tensor1 * tensor2,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "hardsigmoid": lambda input, inplace=False: relu6(input + 3) / 6,
    "hardtanh": _hardtanh,
    "pow": _pow,
    "softplus": _softplus,
    "square": lambda input: input * input,
    "where": lambda condition, input, other: where(condition, input, other),
}
OTHER_NAMES = {
    "sub": ("subtract",),
    "mul": ("multiply",),
    "div": ("divide", "true_divide", "truediv"),
    "clamp": ("clip",),
}
