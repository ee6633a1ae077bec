"""Writes expressions as C++ statements on floats."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from .expr import CONSTANT, Expr


class Statements:
    """Straight-line code that computes each distinct node once."""

    def __init__(self, inputs: Mapping[Expr, str]) -> None:
        """`inputs` has the C++ for each symbol, and for any other node that is already known."""
        self.lines: list[str] = []
        self._known = dict(inputs)

    def value(self, node: Expr) -> str:
        """The C++ for the node's value. Any statements that it needs are appended to `lines`."""
        if node.op is CONSTANT:
            return _literal(node.attribute)
        if node not in self._known:
            if node.op.cpp is None:
                return self.value(node.definition)
            self.define(node, node.op.cpp.format(*map(self.value, node.args)))
        return self._known[node]

    def define(self, node: Expr, code: str) -> None:
        self._known[node] = name = f"t{len(self.lines)}"
        self.lines.append(f"const {'bool' if node.op.is_boolean else 'float'} {name} = {code};")


def _literal(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return f"{single!s}f" if math.isfinite(single) else f"__uint_as_float({single.view('u4')}u)"


def block(head: str, lines: Iterable[str], end: str = "") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}" + end]


def method(signature: str, inputs: Mapping[Expr, str], result: Expr) -> list[str]:
    """A static device function that returns the expression."""
    code = Statements(inputs)
    value = code.value(result)
    return block(f"static DEVICE {signature}", [*code.lines, f"return {value};"])
