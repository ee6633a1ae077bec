"""One row of a manifest, checked and turned into the problems that it stands for.

Each family of ops has a module that lists its `KEYS`, and in `READERS` a function for each op,
which takes its keys from the table and returns the forward and the backward problem.
"""

import math
from typing import Any

import torch

from .._formats.spelling import (
    MAX_ELEMENTS,
    parse_boolean,
    parse_direction,
    parse_dtype,
    parse_integer,
    parse_is_channels_last,
    parse_sizes,
    require,
    words,
)
from .._formats.table import REQUIRED, Table
from .._kernels.layout import fits_both_formats
from .._planning.problem import VECTOR_BYTES, Problem
from . import convolution_rows, norm_rows, streaming_rows
from .table import Data

_FAMILIES = (norm_rows, convolution_rows, streaming_rows)
_READERS = {op: read for family in _FAMILIES for op, read in family.READERS.items()}
_ROW_KEYS = words(
    "key",
    *("op", "direction", "shape", "dtype", "memory_format", "alignment", "pitched"),
    *(key for family in _FAMILIES for key in family.KEYS),
)
_OPS = words("op", *_READERS)


def problems_of(row: object, device: torch.device) -> list[Problem[Any]]:
    table = Table(row, _ROW_KEYS)
    op = table.take("op", _OPS, "batch_norm_act")
    direction = table.take(
        "direction", parse_direction, "forward" if op == "resnet_unit" else "both"
    )
    problems = _READERS[op](table, op, direction, _take_data(table, op, device))
    table.check_all_taken(f"this {op}")
    return [problem for problem in problems if direction in ("both", problem.direction)]


def _take_data(table: Table, op: str, device: torch.device) -> Data:
    shape, dtype = table.take("shape", _parse_shape), table.take("dtype", parse_dtype)
    is_both_formats = fits_both_formats(shape)
    channels_last = is_both_formats | table.take(
        "memory_format", parse_is_channels_last, True if is_both_formats else REQUIRED
    )
    alignment = table.take("alignment", parse_integer, VECTOR_BYTES)
    require(
        alignment in (2, 4, 8, 16) and alignment >= dtype.itemsize,
        f"alignment must be 2, 4, 8 or 16 bytes, and at least an element's size; got {alignment}",
    )
    reads_slices = channels_last and shape[1] > 1 and op not in ("bn_finalize", "resnet_unit")
    pitched = reads_slices and table.take("pitched", parse_boolean, False)
    return Data(shape, dtype, device, channels_last, alignment, pitched)


def _parse_shape(value: object) -> tuple[int, ...]:
    shape = parse_sizes(value)
    require(
        2 <= len(shape) <= 5, f"expected 2 to 5 sizes, batch and channels first, got {len(shape)}"
    )
    require(math.prod(shape) <= MAX_ELEMENTS, f"{list(shape)} has more than 2**40 elements")
    return shape
