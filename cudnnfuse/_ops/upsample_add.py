"""A sum of feature maps of several resolutions, as in HRNet and feature pyramids."""

from functools import cache, reduce

from .._ir import Expr, symbol
from .._ir.activations import Activation
from .._ir.operators import add
from .._kernels.stream import upsample

MAX_TERMS = 4


@cache
def upsample_add(scale_factors: tuple[tuple[int, int], ...], activation: Activation) -> Expr:
    terms = (upsample(symbol(f"term{at}"), *own) for at, own in enumerate(scale_factors))
    return activation(reduce(add, terms))
