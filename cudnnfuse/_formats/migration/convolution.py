"""Version-1 rows of the ops that hold a convolution."""

from typing import Any

from ..spelling import parse_boolean, parse_dtype, parse_integer, require, words
from ..table import Table

RENAMED_KNOBS = {"product": "gemm"}

_WIDTHS = words("width", "none", "narrow", "wide", plain="narrow")
_RESIDUALS = words("width", "none", "narrow", "wide", "halves", plain="narrow")
_OUTPUTS = words("outputs", "narrow", "wide", "both", "halves")


def _stem(row: Table, direction: str) -> list[dict[str, Any]]:
    return [{"input_dtype": "float32"} if row.take("wide", parse_boolean, False) else {}]


def _conv_norm(row: Table, direction: str) -> list[dict[str, Any]]:
    own = str(row.peek("dtype", parse_dtype)).removeprefix("torch.")
    dtypes = {"none": None, "narrow": own, "wide": "float32", "halves": "split_float32"}
    spread = row.take("spread", parse_integer, 1)
    keys = _forward(row, dtypes) if direction == "forward" else _backward(row, dtypes, spread)
    keys["upsample" if direction == "forward" else "gradient_stride"] = spread > 1 and spread
    return [{key: value for key, value in keys.items() if value}]


def _forward(row: Table, dtypes: dict[str, Any]) -> dict[str, Any]:
    widths = {
        "narrow": [],
        "wide": ["wide"],
        "both": ["narrow", "wide"],
        "halves": ["narrow", "halves"],
    }
    return {
        "shortcut_channels": row.take("projection", parse_integer, 0),
        "residual": dtypes[row.take("residual", _RESIDUALS, "none")],
        "outputs": [dtypes[width] for width in widths[row.take("outputs", _OUTPUTS, "narrow")]],
        "saves": row.take("mask", parse_boolean, False) and "mask",
    }


def _backward(row: Table, dtypes: dict[str, Any], spread: int) -> dict[str, Any]:
    first = row.take("first", parse_boolean, False) and dtypes["narrow"]
    second = dtypes[row.take("second", _WIDTHS, "none")]
    scales = [row.take(key, parse_boolean, False) for key in ("channel_scale", "second_scale")]
    require(second or spread == 1, "spread needs a second gradient")
    require(scales != [False, True], "second_scale needs channel_scale")
    return {
        "gradients": [dtype for dtype in (first, second) if dtype],
        "consumer_filters": row.take("follower", parse_integer, 0),
        "input_channels": row.take("recomputes", parse_integer, 0),
        "frozen_norms": sum(scales),
        "preactivation_gradient": dtypes[row.take("gated", _WIDTHS, "none")],
    }


MIGRATIONS = {"stem": _stem, "conv_norm_act": _conv_norm}
