"""Version-1 rows of the streaming ops that are now expressions."""

from typing import Any

from ..spelling import (
    InputError,
    parse_boolean,
    parse_dtype,
    parse_pair,
    parse_sizes,
    require,
    shown,
    words,
)
from ..table import Table

_WIDTHS = words("width", "narrow", "wide")
_ACTIVATIONS = words("activation", "none", "relu", identity="none")
_FLOAT32 = {"dtype": "float32"}


def _upsampled(name: str, factors: tuple[int, int]) -> str:
    return name if factors == (1, 1) else "upsample({}, down={}, across={})".format(name, *factors)


def _cat(row: Table, direction: str) -> list[dict[str, Any]]:
    """Its shape was that of the input, and is now that of the slice."""
    shape, factors = row.take("shape", parse_sizes), row.take("upsample", parse_pair, (1, 1))
    require(len(shape) == 4, "cat needs channels_last images")
    row.take("pitched", parse_boolean, False)
    keys: dict[str, Any] = {
        "shape": [*shape[:2], shape[2] * factors[0], shape[3] * factors[1]],
        "computes": _upsampled("a", factors),
    }
    if row.take("adds_bias", parse_boolean, False):
        require(factors == (1, 1), "adds_bias does not go with upsample")
        bias = {"axes": "c", "dtype": "float32" if _is_16_bit(row) else row.peek("dtype", str)}
        keys |= {"computes": "a + b", "operands": {"b": bias}}
    return [keys]


def _is_16_bit(row: Table) -> bool:
    return row.peek("dtype", parse_dtype).itemsize == 2


def _upsample_add(row: Table, direction: str) -> list[dict[str, Any]]:
    terms = dict(zip("abcd", map(Table, row.take("terms", _list_of(4))), strict=False))
    total = " + ".join(
        _upsampled(name, term.take("upsample", parse_pair, (1, 1))) for name, term in terms.items()
    )
    is_relu = row.take("activation", _ACTIVATIONS, "relu") == "relu"
    keys = {
        "computes": f"relu({total})" if is_relu else total,
        "operands": {x: _FLOAT32 for x in terms if terms[x].take("wide", parse_boolean, False)},
        "result": _FLOAT32 if row.take("wide", parse_boolean, False) else {},
    }
    for term in terms.values():
        term.check_all_taken("a term")
    # Backward had a row for each term. It is now one plan, which only the forward's row describes.
    return [keys | {"direction": "both" if direction == "forward" else direction}]


def _lateral(row: Table, direction: str) -> list[dict[str, Any]]:
    dtypes = {"narrow": row.peek("dtype", str), "wide": "float32"}
    incoming = [dtypes[_WIDTHS(each)] for each in row.take("gradients", _list_of(2))]
    operands = {"b": {"axes": "c"}, "c": {"dtype": dtypes[row.take("coarser", _WIDTHS)]}}
    computes = f"a + b + {_upsampled('c', (2, 2))}"
    return [{"computes": computes, "operands": operands, "incoming_gradients": incoming}]


def _list_of(most: int) -> Any:
    def parse(value: object) -> list[object]:
        if not (isinstance(value, list) and 0 < len(value) <= most):
            raise InputError(f"expected a list of 1 to {most} values, got {shown(value)}")
        return value

    return parse


MIGRATIONS = {"cat": _cat, "upsample_add": _upsample_add, "lateral": _lateral}
