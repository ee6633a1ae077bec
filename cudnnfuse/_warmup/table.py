"""The values that the rows of several ops hold."""

import re
from typing import Any, NamedTuple

import torch

from .._formats.spelling import InputError, parse_number, require, words
from .._formats.table import Table
from .._ir import MAX_CHARACTERS, parse
from .._ir.activations import BY_NAME, X
from .._ops import IDENTITY, Activation, Window

WINDOW_KEYS = words("key", "size", "stride", "padding", "dilation", "filters", "groups")
STATISTICS: Any = words("statistics", "batch", "running")
_ACTIVATIONS = words("activation", "none", *BY_NAME, identity="none", swish="silu")


class Data(NamedTuple):
    """The fields that all problems have."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    channels_last: bool
    alignment: int
    pitched: bool


def take_activation(table: Table, prefix: str = "", default: str = "relu") -> Activation:
    """A name with any slope, or an expression of `x`."""
    if table.peek(f"{prefix}activation", _is_expression, False):
        return table.take(f"{prefix}activation", _parse_expression)
    activation = BY_NAME.get(table.take(f"{prefix}activation", _ACTIVATIONS, default), IDENTITY)
    if activation.row.slope is None:
        return activation
    return activation._replace(slope=table.take(f"{prefix}slope", parse_number, activation.slope))


def _is_expression(value: object) -> bool:
    return isinstance(value, str) and re.search(r"\bx\b", value) is not None


def _parse_expression(text: object) -> Activation:
    try:
        activation = Activation.of(parse(str(text), {"x": X}))
    except ValueError as error:
        raise InputError(str(error)) from None
    if activation is None:
        raise InputError(f"with all its brackets, it has more than {MAX_CHARACTERS} characters")
    return activation


def check_window(window: Window, shape: tuple[int, ...]) -> None:
    require(
        len(shape) == len(window.size) + 2, "a max_pool or a convolution needs a shape of rank 4"
    )
    require(min(window.output_shape(shape)) > 0, "the window is larger than the padded input")
    require(
        shape[1] % window.groups == window.filters % window.groups == 0,
        "groups must divide the channels and the filters",
    )
