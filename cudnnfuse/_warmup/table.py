"""A table of a manifest, and the values that the rows of several ops hold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch

from .._ops import IDENTITY, Activation, Window
from .._ops.epilogue.activations import BY_NAME
from .spelling import InputError, Vocabulary, parse_sizes, shown, words

T = TypeVar("T")

WINDOW_KEYS = words("key", "size", "stride", "padding", "dilation", "filters", "groups")
_ACTIVATIONS = words("activation", "none", *BY_NAME, identity="none", swish="silu")
_BOOLEANS = Vocabulary("truth value", {"true": True, "false": False}, yes="true", no="false")
REQUIRED: Any = object()


class Table:
    """A TOML table whose keys are taken one by one, so that none is silently ignored."""

    def __init__(self, table: object, keys: Vocabulary[str]) -> None:
        if not isinstance(table, dict):
            raise InputError(f"expected a table of keys, got {shown(table)}")
        self._values: dict[str, object] = {}
        for spelling, value in table.items():
            if (key := keys(spelling)) in self._values:
                raise InputError(f"{key} is given twice, once as {shown(spelling)}")
            self._values[key] = value

    def take(self, key: str, parse: Callable[[object], T], default: T = REQUIRED) -> T:
        if key not in self._values:
            if default is REQUIRED:
                raise InputError(f"{key} is missing")
            return default
        try:
            return parse(self._values.pop(key))
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def check_all_taken(self, owner: str) -> None:
        if self._values:
            raise InputError(f"{next(iter(self._values))} does not apply to {owner}")


class Data(NamedTuple):
    """The fields that all problems have."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    channels_last: bool
    alignment: int
    pitched: bool


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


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


def parse_boolean(value: object) -> bool:
    return value if isinstance(value, bool) else _BOOLEANS(value)


def parse_number(value: object) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(cast(str, value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    require(math.isfinite(number), f"expected a finite number, got {shown(value)}")
    return number


def parse_pair(value: object, least: int = 1) -> tuple[int, int]:
    sizes = parse_sizes(value, least)
    require(len(sizes) in (1, 2), f"expected a size, or a height and a width, got {shown(value)}")
    return sizes[0], sizes[-1]


def parse_padding(value: object) -> tuple[int, int]:
    return parse_pair(value, least=0)
