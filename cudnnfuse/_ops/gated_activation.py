"""A product of two activated feature maps, as in gated linear units and gated convolutions."""

from functools import cache

from .._ir import Expr, symbol
from .._ir.activations import Activation


@cache
def gated_activation(first: Activation, second: Activation) -> Expr:
    return first(symbol("first")) * second(symbol("second"))
