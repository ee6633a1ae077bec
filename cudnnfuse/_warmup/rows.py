"""One row of a manifest, checked and turned into the problems that it stands for."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._api.routing import MAX_WINDOW_PLACES
from .._planning.encoding import NORMALIZING_OPS
from .._problem import IDENTITY, Activation, Problem, Residual, Source, Stage, Window
from .._problem import parse_activation as activation_named
from .._problem.layout import VECTOR_BYTES
from .spelling import (
    MAX_ELEMENTS,
    InputError,
    Vocabulary,
    parse_dtype,
    parse_integer,
    parse_is_channels_last,
    parse_sizes,
    shown,
    words,
)

T = TypeVar("T")

_ROW_KEYS = words(
    "key",
    *("op", "direction", "shape", "dtype", "memory_format", "activation", "slope", "statistics"),
    *("residual", "max_pool", "convolution", "stage", "two_gradients", "alignment"),
)
_WINDOW_KEYS = words("key", "size", "stride", "padding", "dilation", "filters", "groups")
_OPS = words("op", *NORMALIZING_OPS, "bn_stats", "bn_finalize", "resnet_unit")
_DIRECTIONS = words("direction", "both", "forward", "backward", fwd="forward", bwd="backward")
_ACTIVATIONS = words(
    "activation",
    *("none", "relu", "relu6", "leaky_relu", "silu", "hardswish"),
    identity="none",
    swish="silu",
)
_STATISTICS = words("statistics", "batch", "running")
_RESIDUALS = {
    "batch_norm_act": words("residual", "none", "plain", "batch", "running"),
    "scale_bias_add_relu": words("residual", "none", "plain", "given"),
}
_STAGES = words("stage", "whole", "sums", "apply")
_BOOLEANS = Vocabulary("truth value", {"true": True, "false": False}, yes="true", no="false")
_REQUIRED: Any = object()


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

    def take(self, key: str, parse: Callable[[object], T], default: T = _REQUIRED) -> T:
        if key not in self._values:
            if default is _REQUIRED:
                raise InputError(f"{key} is missing")
            return default
        try:
            return parse(self._values.pop(key))
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def check_all_taken(self, owner: str) -> None:
        if self._values:
            raise InputError(f"{next(iter(self._values))} does not apply to {owner}")


def problems_of(row: object, device: torch.device) -> list[Problem]:
    table = Table(row, _ROW_KEYS)
    op = table.take("op", _OPS, "batch_norm_act")
    direction = table.take("direction", _DIRECTIONS, "forward" if op == "resnet_unit" else "both")
    problem = _take_tensor(table, op, device)
    if op in NORMALIZING_OPS:
        problem = _take_fusion(table, problem)
    elif op == "resnet_unit":
        _require(direction == "forward", "resnet_unit has a forward plan only")
        problem = problem._replace(window=table.take("convolution", _parse_convolution))
    table.check_all_taken(f"this {op}")
    _check(problem, direction)

    forward = problem._replace(two_gradients=False)
    backward = problem._replace(direction="backward")
    if op == "bn_stats":
        backward = backward._replace(source="given")
    return {"forward": [forward], "backward": [backward], "both": [forward, backward]}[direction]


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def _take_tensor(table: Table, op: str, device: torch.device) -> Problem:
    shape, dtype = table.take("shape", _parse_shape), table.take("dtype", parse_dtype)
    is_both_formats = shape[1] == 1 or math.prod(shape[2:]) == 1
    channels_last = table.take(
        "memory_format", parse_is_channels_last, True if is_both_formats else _REQUIRED
    )
    alignment = table.take("alignment", parse_integer, VECTOR_BYTES)
    _require(
        alignment in (2, 4, 8, 16) and alignment >= dtype.itemsize,
        f"alignment must be 2, 4, 8 or 16 bytes, and at least an element's size; got {alignment}",
    )
    return Problem(op, "forward", shape, dtype, device, channels_last or is_both_formats, alignment)


def _take_fusion(table: Table, problem: Problem) -> Problem:
    source = "given"
    if problem.op == "batch_norm_act":
        source = table.take("statistics", _STATISTICS, "batch")
    residual = table.take("residual", lambda value: _parse_residual(problem.op, value), "none")
    return problem._replace(
        activation=_take_activation(table),
        source=cast(Source, source),
        residual=None if residual == "none" else cast(Residual, residual),
        window=table.take("max_pool", _parse_max_pool, None),
        stage=cast(Stage, table.take("stage", _STAGES, "whole")),
        two_gradients=table.take("two_gradients", _parse_boolean, False),
    )


def _take_activation(table: Table) -> Activation:
    name = table.take("activation", _ACTIVATIONS, "relu")
    activation = IDENTITY if name == "none" else activation_named(name)
    if name == "leaky_relu":
        return activation._replace(slope=table.take("slope", _parse_number, activation.slope))
    return activation


def _check(problem: Problem, direction: str) -> None:
    """Refuse what no call can ask for."""
    if problem.two_gradients:
        _require(direction != "forward", "two_gradients does not apply to a forward pass")
    if problem.stage == "sums":
        _require(direction == "backward", "stage 'sums' needs direction 'backward'")
    if problem.op == "bn_finalize":
        _require(
            problem.shape == (1, problem.channels) and problem.dtype == problem.compute_dtype,
            "bn_finalize needs the shape [1, channels] and the dtype float32 or float64",
        )
    if problem.op == "batch_norm_act" and "batch" in problem.sources and problem.stage == "whole":
        _require(problem.per_channel > 1, "batch statistics need more than 1 value per channel")
    if window := problem.window:
        _require(len(problem.shape) == 4, "a max_pool or a convolution needs a shape of rank 4")
        _require(min(problem.output_shape) > 0, "the window is larger than the padded input")
        _require(
            problem.channels % window.groups == window.filters % window.groups == 0,
            "groups must divide the channels and the filters",
        )
    if problem.window and problem.op in NORMALIZING_OPS:
        _require(
            problem.channels_last and not problem.residual and problem.stage == "whole",
            "max_pool needs channels_last, no residual and the stage 'whole'",
        )


def _parse_shape(value: object) -> tuple[int, ...]:
    shape = parse_sizes(value)
    _require(
        2 <= len(shape) <= 5, f"expected 2 to 5 sizes, batch and channels first, got {len(shape)}"
    )
    _require(math.prod(shape) <= MAX_ELEMENTS, f"{list(shape)} has more than 2**40 elements")
    return shape


def _parse_residual(op: str, value: object) -> str:
    if isinstance(value, bool):
        return "plain" if value else "none"
    return _RESIDUALS[op](value)


def _parse_boolean(value: object) -> bool:
    return value if isinstance(value, bool) else _BOOLEANS(value)


def _parse_number(value: object) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(cast(str, value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    _require(math.isfinite(number), f"expected a finite number, got {shown(value)}")
    return number


def _parse_pair(value: object, least: int = 1) -> tuple[int, int]:
    sizes = parse_sizes(value, least)
    _require(len(sizes) in (1, 2), f"expected a size, or a height and a width, got {shown(value)}")
    return sizes[0], sizes[-1]


def _parse_padding(value: object) -> tuple[int, int]:
    return _parse_pair(value, least=0)


def _parse_max_pool(value: object) -> Window:
    table = Table(value, _WINDOW_KEYS)
    size = table.take("size", _parse_pair)
    stride = table.take("stride", _parse_pair, size)
    padding = table.take("padding", _parse_padding, (0, 0))
    table.check_all_taken("a max-pool")
    _require(math.prod(size) <= MAX_WINDOW_PLACES, f"size has over {MAX_WINDOW_PLACES} places")
    _require(
        all(2 * margin <= side for margin, side in zip(padding, size, strict=True)),
        "padding is more than half the size",
    )
    return Window(size, stride, padding)


def _parse_convolution(value: object) -> Window:
    table = Table(value, _WINDOW_KEYS)
    return Window(
        table.take("size", _parse_pair),
        table.take("stride", _parse_pair, (1, 1)),
        table.take("padding", _parse_padding, (0, 0)),
        table.take("dilation", _parse_pair, (1, 1)),
        table.take("filters", parse_integer),
        table.take("groups", parse_integer, 1),
    )
