"""The pointwise operators. A gradient rule takes the result's gradient, then the arguments."""

import math
import operator
from typing import Any

import torch

from .expr import Expr, Operator


def _arithmetic(name: str, infix: str, gradient: Any, function: Any = None) -> Operator:
    function = function or getattr(operator, name)
    return Operator(name, function, f"{{}} {infix} {{}}", name, gradient, infix=infix)


def _comparison(name: str, infix: str) -> Operator:
    forms = getattr(operator, name), f"{{}} {infix} {{}}", f"cmp_{name}"
    return Operator(name, *forms, is_boolean=True, infix=infix)


def _logical(name: str, infix: str, cpp: str) -> Operator:
    function = getattr(torch, f"logical_{name}")
    return Operator(name, function, cpp, f"logical_{name}", is_boolean=True, infix=infix)


def _unary(name: str, cpp: str, gradient: Any, has_cudnn_node: bool = True) -> Operator:
    cudnn = name if has_cudnn_node else None
    return Operator(name, getattr(torch, name), cpp, cudnn, lambda g, x: [gradient(g, x)])


def _quotient_rule(grad: Expr, a: Expr, b: Expr) -> list[Expr]:
    return [grad / b, -grad * (a / b / b)]


add = _arithmetic("add", "+", lambda g, a, b: (g, g))
sub = _arithmetic("sub", "-", lambda g, a, b: (g, -g))
mul = _arithmetic("mul", "*", lambda g, a, b: (g * b, g * a))
div = _arithmetic("div", "/", _quotient_rule, operator.truediv)
neg = Operator("neg", operator.neg, "-({})", "neg", lambda g, x: [-g], infix="-")

# Two kernels that must agree bit for bit cannot leave the contraction of a * b + c to the compiler.
fma = Operator(
    "fma",
    cpp="fmaf({}, {}, {})",
    gradient=lambda g, a, b, c: (g * b, g * a, g),
    definition=lambda a, b, c: a * b + c,
)

# This takes two instructions, and gives 0 for a divisor beyond 2**126.
fast_div = Operator("fast_div", operator.truediv, "__fdividef({}, {})", None, _quotient_rule)

lt, le, gt, ge = map(_comparison, ("lt", "le", "gt", "ge"), ("<", "<=", ">", ">="))
eq = _comparison("eq", "==")
logical_and = _logical("and", "&", "{} && {}")
logical_or = _logical("or", "|", "{} || {}")
logical_not = _logical("not", "~", "!{}")

# The gradient is selected and not multiplied, so an infinite one on the other side gives 0.
where: Operator = Operator(
    "where",
    torch.where,
    "{} ? {} : {}",
    lambda graph, condition, a, b: graph.binary_select(a, b, condition),
    lambda g, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
)

# NaN comes through, and the gradient passes at the bounds. Not every torch passes it there, so
# `lift` uses this operator only where the installed one does.
clamp = Operator(
    "clamp",
    gradient=lambda g, x, low, high: (where((x >= low) & (x <= high), g, 0), None, None),
    definition=lambda x, low, high: where(x < low, low, where(x > high, high, x)),
)

absolute = _unary("abs", "fabsf({})", lambda g, x: g * where(x > 0, 1, where(x < 0, -1, 0)))
exp: Operator = _unary("exp", "__expf({})", lambda g, x: g * exp(x))
expm1 = _unary("expm1", "expm1f({})", lambda g, x: g * exp(x), has_cudnn_node=False)
log = _unary("log", "logf({})", lambda g, x: g / x)
log1p = _unary("log1p", "log1pf({})", lambda g, x: g / (x + 1), has_cudnn_node=False)
sqrt: Operator = _unary("sqrt", "sqrtf({})", lambda g, x: g / (2 * sqrt(x)))
rsqrt: Operator = _unary("rsqrt", "rsqrtf({})", lambda g, x: -0.5 * g * (rsqrt(x) / x))
erf = _unary("erf", "erff({})", lambda g, x: g * (2 / math.sqrt(math.pi) * exp(-(x * x))))
tanh: Operator = _unary("tanh", "tanhf({})", lambda g, x: g * (1 - tanh(x) * tanh(x)))
sigmoid: Operator = _unary(
    "sigmoid",
    "logistic({})",
    lambda g, x: g * (sigmoid(x) * (1 - sigmoid(x))),
)
