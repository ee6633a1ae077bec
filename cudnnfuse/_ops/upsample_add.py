"""A sum of feature maps of several resolutions, as in HRNet and feature pyramids."""

from functools import lru_cache, reduce

from .._ir import Expr, symbol
from .._ir.activations import Activation
from .._ir.operators import add
from .._kernels.layout import MAX_REMEMBERED
from .resize import Upsampling

MAX_TERMS = 4


@lru_cache(MAX_REMEMBERED)
def upsample_add(
    upsamplings: tuple[Upsampling, ...],
    sources: tuple[tuple[int, ...], ...],
    activation: Activation,
) -> Expr:
    """`sources` has the sides of each term before it is upsampled."""
    pairs = enumerate(zip(upsamplings, sources, strict=True))
    terms = (own.load(symbol(f"term{at}"), source) for at, (own, source) in pairs)
    return activation(reduce(add, terms))
