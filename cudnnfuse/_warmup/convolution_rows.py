"""The rows of the ops that hold a convolution."""

from typing import Any

from .._ops import Window
from .._ops.conv.problem import ConvForward
from .._planning import Problem
from .spelling import parse_integer
from .table import WINDOW_KEYS, Data, Table, check_window, parse_padding, parse_pair, require

KEYS = ("convolution",)


def _take_sums(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    require(direction == "forward", "resnet_unit has a forward plan only")
    window = table.take("convolution", _parse_convolution)
    check_window(window, data.shape)
    return [ConvForward(*data, window=window)]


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


READERS = {"resnet_unit": _take_sums}
