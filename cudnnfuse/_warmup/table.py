"""The values that the rows of several ops hold."""

from typing import NamedTuple

import torch

from .._formats.spelling import parse_number, require, words
from .._formats.table import Table
from .._ir.activations import BY_NAME
from .._ops import IDENTITY, Activation, Window

WINDOW_KEYS = words("key", "size", "stride", "padding", "dilation", "filters", "groups")
_ACTIVATIONS = words("activation", "none", *BY_NAME, identity="none", swish="silu")


class Data(NamedTuple):
    """The fields that all problems have."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    channels_last: bool
    alignment: int
    pitched: bool


def take_activation(table: Table) -> Activation:
    activation = BY_NAME.get(table.take("activation", _ACTIVATIONS, "relu"), IDENTITY)
    if activation.row.slope is None:
        return activation
    return activation._replace(slope=table.take("slope", parse_number, activation.slope))


def check_window(window: Window, shape: tuple[int, ...]) -> None:
    require(len(shape) == 4, "a max_pool or a convolution needs a shape of rank 4")
    require(min(window.output_shape(shape)) > 0, "the window is larger than the padded input")
    require(
        shape[1] % window.groups == window.filters % window.groups == 0,
        "groups must divide the channels and the filters",
    )
