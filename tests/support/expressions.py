"""Random expressions, each with the same computation written in torch's own operations."""

import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cudnnfuse import _ir
from cudnnfuse._ir.activations import BY_NAME
from tests.support.oracle import stock_activation


class Drawn(NamedTuple):
    expression: _ir.Expr
    stock: object  # a function of a dict from symbols to tensors


def _same(function):
    return function, function


def _positive(x):
    return x * x + 0.5


UNARY = [
    *((own, lambda x, name=name: stock_activation(x, name)) for name, own in BY_NAME.items()),
    *map(_same, (operator.neg, abs, lambda x: 0.25 - x * 1.5, lambda x: 2 / _positive(x))),
    (_ir.erf, torch.erf),
    (lambda x: _ir.exp(-abs(x)), lambda x: (-abs(x)).exp()),
    (lambda x: _ir.expm1(-abs(x)), lambda x: (-abs(x)).expm1()),
    (lambda x: _ir.log(_positive(x)), lambda x: _positive(x).log()),
    (lambda x: _ir.log1p(x * x), lambda x: (x * x).log1p()),
    (lambda x: _ir.sqrt(_positive(x)), lambda x: _positive(x).sqrt()),
    (lambda x: _ir.rsqrt(_positive(x)), lambda x: _positive(x).rsqrt()),
    (
        lambda x: _ir.clamp(x, -0.3, 0.7),
        lambda x: x.where((x >= -0.3) & (x <= 0.7), x.detach().clamp(-0.3, 0.7)),
    ),
]
BINARY = [
    *map(_same, (operator.add, operator.sub, operator.mul, lambda a, b: a / _positive(b))),
    (lambda a, b: _ir.fma(a, b, a), lambda a, b: a * b + a),
    (lambda a, b: _ir.where(a > 0.1, a, b), lambda a, b: torch.where(a > 0.1, a, b)),
    (
        lambda a, b: BY_NAME["leaky_relu"](a, b),
        lambda a, b: F.relu(a) - b * F.relu(-a),
    ),
]


def draw(random, leaves):
    """An expression that reads each of the leaves, which are `Drawn` too, at least once."""
    pending = [*leaves, random.choice(leaves)]
    random.shuffle(pending)
    while True:
        if random.random() < 0.5:
            pending.append(_applied(random.choice(UNARY), pending.pop()))
        if len(pending) == 1:
            return pending[0]
        pending.insert(0, _applied(random.choice(BINARY), pending.pop(), pending.pop()))


def leaf(symbol):
    return Drawn(symbol, lambda tensors: tensors[symbol])


def _applied(forms, *args):
    own, stock = forms
    return Drawn(
        own(*(arg.expression for arg in args)),
        lambda tensors: stock(*(arg.stock(tensors) for arg in args)),
    )
