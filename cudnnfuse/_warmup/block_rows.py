"""The rows of dense blocks, squeeze-and-excitation and average pools."""

import math
from typing import Any

from .._formats.spelling import (
    parse_boolean,
    parse_integer,
    parse_padding,
    parse_pair,
    require,
    words,
)
from .._formats.table import Table
from .._kernels.layout import fits_both_formats
from .._ops import IDENTITY, Activation
from .._ops.average.problem import MAX_PLACES, AverageForward, Averaging
from .._ops.dense.problem import DenseForward
from .._ops.excite.problem import ExciteForward
from .._ops.maps.problem import MAX_ROWS
from .._ops.squeeze.problem import SqueezeForward
from .._planning import Problem
from .table import Data, take_activation

KEYS = ("added", "prepends", "after_gate", "window")

_STATISTICS = words("statistics", "batch", "running")
_RESIDUALS = words("residual", "none", "plain")
_AFTER_GATE_KEYS = words("key", "residual", "activation", "slope")
_WINDOW_KEYS = words("key", *Averaging._fields)


def _check_maps(op: str, data: Data) -> None:
    shape = data.shape
    require(
        len(shape) == 4 and data.channels_last and not fits_both_formats(shape),
        f"{op} needs channels_last images of several channels and pixels",
    )
    require(not data.pitched, f"pitched does not apply to {op}, whose plans all read slices")
    require(
        shape[0] * max(shape[1], shape[2] * shape[3]) <= MAX_ROWS,
        f"{op} takes fewer than 2**31 pixels, and channels of samples",
    )


def _take_norm(table: Table, op: str, data: Data) -> dict[str, Any]:
    _check_maps(op, data)
    source = table.take("statistics", _STATISTICS, "batch")
    return {"source": source, "activation": take_activation(table)}


def _take_dense(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    norm, added = _take_norm(table, op, data), table.take("added", parse_integer)
    require(added <= data.shape[1], f"added is {added}, of only {data.shape[1]} channels")
    prepends = table.take("prepends", parse_boolean, False)
    forward = DenseForward(*data, **norm, added=added, prepends=prepends)
    return [forward, forward.backward]


def _take_squeeze(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    forward = SqueezeForward(*data, **_take_norm(table, op, data))
    return [forward, forward.backward]


def _take_excite(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_maps(op, data)
    adds, outer = table.take("after_gate", _parse_after_gate, (False, IDENTITY))
    forward = ExciteForward(*data, activation=take_activation(table), adds=adds, outer=outer)
    return [forward, forward.backward]


def _parse_after_gate(value: object) -> tuple[bool, Activation]:
    table = Table(value, _AFTER_GATE_KEYS)
    steps = table.take("residual", _RESIDUALS, "none") == "plain", take_activation(table)
    table.check_all_taken("what follows a gate")
    return steps


def _take_average(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_maps(op, data)
    forward = AverageForward(*data, window=table.take("window", _parse_window))
    require(min(forward.output_shape) > 0, "the window is larger than the padded input")
    return [forward, forward.backward]


def _parse_window(value: object) -> Averaging:
    table = Table(value, _WINDOW_KEYS)
    size = table.take("size", parse_pair)
    window = Averaging(
        size,
        table.take("stride", parse_pair, size),
        table.take("padding", parse_padding, (0, 0)),
        table.take("ceil_mode", parse_boolean, False),
        table.take("count_include_pad", parse_boolean, True),
    )
    require(math.prod(size) <= MAX_PLACES, f"size has over {MAX_PLACES} places")
    require(
        all(2 * margin <= side for margin, side in zip(window.padding, size, strict=True)),
        "padding is more than half the size",
    )
    return window


READERS = {
    "dense_layer": _take_dense,
    "squeeze": _take_squeeze,
    "excite": _take_excite,
    "avg_pool": _take_average,
}
