"""The rows of the ops that hold a convolution."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._formats.spelling import (
    parse_boolean,
    parse_integer,
    parse_padding,
    parse_pair,
    require,
    words,
)
from .._formats.table import Table
from .._kernels.gemm.matrices import CHUNK, ELEMENTS, MAX_ROWS
from .._ops import IDENTITY, Window
from .._ops.conv.problem import ConvForward
from .._ops.conv.rules import MAX_GRAM_CHANNELS, MAX_GRAM_FILTERS
from .._ops.conv_norm.problem import UnitBackward, UnitForward, is_pointwise
from .._ops.gram.problem import GramForward
from .._ops.stem.problem import CHANNELS, MAX_SIZES, StemForward, is_stem
from .._planning import Problem
from .._planning.problem import VECTOR_BYTES
from .table import WINDOW_KEYS, Data, check_window, take_activation

KEYS = (
    *("convolution", "filters", "projection", "outputs", "mask", "first", "second", "spread"),
    *("follower", "recomputes", "gated", "channel_scale", "second_scale", "wide"),
)

_WIDTHS = words("width", "none", "narrow", "wide", plain="narrow")
_OUTPUTS = words("outputs", "narrow", "wide", "both", "halves")
_RESIDUALS = words("width", "none", "narrow", "wide", "halves", plain="narrow")


def _take_convolution(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    require(direction == "forward", "resnet_unit has a forward plan only")
    window = table.take("convolution", _parse_convolution)
    check_window(window, data.shape)
    return [ConvForward(*data, window=window)]


def _check_matrix(op: str, data: Data) -> None:
    require(
        len(data.shape) == 4 and data.channels_last and data.dtype in ELEMENTS,
        f"{op} needs channels_last images in bfloat16 or float16",
    )
    require(
        (data.alignment, data.pitched) == (VECTOR_BYTES, False),
        f"alignment and pitched do not apply to {op}",
    )
    rows = data.shape[0] * math.prod(data.shape[2:])
    require(rows <= MAX_ROWS, f"{op} takes fewer than 2**31 pixels")


def _parse_columns(value: object) -> int:
    count = parse_integer(value)
    require(count % CHUNK == 0, f"expected a multiple of {CHUNK}, got {count}")
    return count


def _parse_width(value: object, parse: Callable[[object], str] = _WIDTHS) -> Any:
    return None if (width := parse(value)) == "none" else width


def _take_gram(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_matrix(op, data)
    forward = GramForward(*data, filters=table.take("filters", _parse_columns))
    require(data.shape[1] % CHUNK == 0, f"gram needs a multiple of {CHUNK} channels")
    require(
        forward.channels <= MAX_GRAM_CHANNELS and forward.filters <= MAX_GRAM_FILTERS,
        f"gram takes up to {MAX_GRAM_CHANNELS} channels and {MAX_GRAM_FILTERS} filters",
    )
    require(forward.per_channel > 1, "a norm in training needs more than one pixel")
    return [forward, forward.backward()]


def _take_stem(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_matrix(op, data)
    window = table.take("convolution", _parse_convolution)
    check_window(window, data.shape)
    require(
        is_stem(data.shape[1], window),
        f"a stem has stride 2 and a size up to {MAX_SIZES[2, 2]}, or stride 1 and a size up to "
        f"{MAX_SIZES[1, 1]}; up to {CHANNELS} channels, a multiple of {CHUNK} filters, and no "
        "dilation or groups",
    )
    forward = StemForward(*data, window=window, wide=table.take("wide", parse_boolean, False))
    require(math.prod(forward.packed_shape[:3]) <= MAX_ROWS, "a stem takes fewer than 2**31 pixels")
    return [forward, forward.backward()]


def _take_unit(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    """A row is for one direction, since backward's plan depends on who reads the result."""
    require(direction != "both", f"{op} needs a direction, forward or backward")
    _check_matrix(op, data)
    steps: dict[str, Any] = {"activation": take_activation(table)}
    steps["sample_scale"] = table.take("sample_scale", parse_boolean, False)
    return [(_take_forward if direction == "forward" else _take_backward)(table, data, steps)]


def _take_forward(table: Table, data: Data, steps: dict[str, Any]) -> Problem[Any]:
    window = table.take("convolution", _parse_convolution)
    check_window(window, data.shape)
    require(window.filters % CHUNK == 0, f"the filters must be a multiple of {CHUNK}")
    outputs: Any = table.take("outputs", _OUTPUTS, "narrow")
    problem = UnitForward(
        *data,
        **steps,
        window=window,
        projection=table.take("projection", _parse_columns, 0),
        residual=table.take("residual", partial(_parse_width, parse=_RESIDUALS), None),
        spread=table.take("spread", parse_integer, 1),
        outputs=outputs,
        mask=table.take("mask", parse_boolean, False),
    )
    has_halves = "halves" in (problem.residual, problem.outputs)
    require(not has_halves or data.dtype == torch.bfloat16, "halves need the dtype bfloat16")
    require(not problem.mask or problem.activation.row.passes, "that activation has no mask")
    require(
        problem.spread == 1
        or (
            problem.residual and not any(side % problem.spread for side in problem.output_shape[2:])
        ),
        "spread needs a residual, and must divide the output's height and width",
    )
    is_product = is_pointwise(window) and window.stride == (1, 1) and not data.shape[1] % CHUNK
    require(
        not problem.projection or (is_product and not problem.residual),
        f"a projection needs a 1x1 convolution of stride 1 on a multiple of {CHUNK} channels, "
        "and no residual",
    )
    return problem


def _take_backward(table: Table, data: Data, steps: dict[str, Any]) -> Problem[Any]:
    require(data.shape[1] % CHUNK == 0, f"the channels must be a multiple of {CHUNK}")
    problem = UnitBackward(
        *data,
        **steps,
        first=table.take("first", parse_boolean, False),
        second=table.take("second", _parse_width, None),
        spread=table.take("spread", parse_integer, 1),
        follower=table.take("follower", _parse_columns, 0),
        recomputes=table.take("recomputes", _parse_columns, 0),
        gated=table.take("gated", _parse_width, None),
        channel_scale=table.take("channel_scale", parse_boolean, False),
        second_scale=table.take("second_scale", parse_boolean, False),
    )
    require(
        not problem.second_scale or (problem.channel_scale and problem.gated == "narrow"),
        "second_scale needs channel_scale, and gated must be narrow",
    )
    require(
        problem.first or problem.second or problem.follower,
        "no gradient comes in: give first, second or follower",
    )
    require(problem.gated or problem.is_scaled, "no gradient goes out: give gated, or a scale")
    require(problem.second or problem.spread == 1, "spread needs a second gradient")
    require(
        bool(problem.recomputes) == (problem.activation != IDENTITY and not problem.has_mask),
        "recomputes goes with an activation that has no mask, and with no other",
    )
    require(
        not problem.recomputes or not (problem.follower or problem.is_scaled),
        "recomputes goes with no follower and no scale",
    )
    return problem


def _parse_convolution(value: object) -> Window:
    table = Table(value, WINDOW_KEYS)
    return Window(
        table.take("size", parse_pair),
        table.take("stride", parse_pair, (1, 1)),
        table.take("padding", parse_padding, (0, 0)),
        table.take("dilation", parse_pair, (1, 1)),
        table.take("filters", parse_integer),
        table.take("groups", parse_integer, 1),
    )


READERS = {
    "resnet_unit": _take_convolution,
    "gram": _take_gram,
    "stem": _take_stem,
    "conv_norm_act": _take_unit,
}
