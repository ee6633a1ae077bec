"""Expression trees, from which come a kernel's C++, gradient, torch reference and cuDNN nodes."""

from .autodiff import function, gradients
from .expr import Expr, Operator, constant, nodes, substitute, symbol, symbols
from .interpreter import evaluate
from .operators import (
    clamp,
    erf,
    exp,
    expm1,
    fast_div,
    fma,
    log,
    log1p,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from .text import MAX_CHARACTERS, is_printable, parse, words

__all__ = [
    "MAX_CHARACTERS",
    "Expr",
    "Operator",
    "clamp",
    "constant",
    "erf",
    "evaluate",
    "exp",
    "expm1",
    "fast_div",
    "fma",
    "function",
    "gradients",
    "is_printable",
    "log",
    "log1p",
    "nodes",
    "parse",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "substitute",
    "symbol",
    "symbols",
    "tanh",
    "where",
    "words",
]
