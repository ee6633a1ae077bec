"""The rows of the norm, whole and in stages."""

import math
from typing import Any

from .._ops import Epilogue, Window
from .._ops.epilogue.description import MAX_WINDOW_PLACES
from .._ops.finalize.problem import FinalizeBackward, FinalizeForward
from .._ops.norm.problem import NormForward
from .._ops.stats.problem import StatsBackward, StatsForward
from .._planning import Problem
from .spelling import words
from .table import (
    WINDOW_KEYS,
    Data,
    Table,
    check_window,
    parse_boolean,
    parse_padding,
    parse_pair,
    require,
    take_activation,
)

KEYS = ("activation", "slope", "statistics", "residual", "max_pool", "stage", "two_gradients")

_STATISTICS = words("statistics", "batch", "running")
_RESIDUALS = {
    "batch_norm_act": words("residual", "none", "plain", "batch", "running"),
    "scale_bias_add_relu": words("residual", "none", "plain", "given"),
}
_STAGES = words("stage", "whole", "sums", "apply")


def _take_stats(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    return [StatsForward(*data), StatsBackward(*data)]


def _take_finalize(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    forward = FinalizeForward(*data[:3])
    require(
        forward.shape == (1, forward.channels) and forward.dtype == forward.compute_dtype,
        "bn_finalize needs the shape [1, channels] and the dtype float32 or float64",
    )
    return [forward, FinalizeBackward(*data[:3])]


def _take_norm(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    """Refuses what no call can ask for."""
    source: Any = (
        table.take("statistics", _STATISTICS, "batch") if op == "batch_norm_act" else "given"
    )
    residual: Any = table.take("residual", lambda value: _parse_residual(op, value), "none")
    activation, pool = take_activation(table), table.take("max_pool", _parse_max_pool, None)
    epilogue = Epilogue(None if residual == "none" else residual, activation, pool)
    stage: Any = table.take("stage", _STAGES, "whole")
    forward = NormForward(*data, source=source, epilogue=epilogue, stage=stage)
    two_gradients = table.take("two_gradients", parse_boolean, False)
    if two_gradients:
        require(direction != "forward", "two_gradients does not apply to a forward pass")
    if stage == "sums":
        require(direction == "backward", "stage 'sums' needs direction 'backward'")
    if "batch" in forward.sources and stage == "whole":
        require(forward.per_channel > 1, "batch statistics need more than 1 value per channel")
    if pool:
        check_window(pool, forward.shape)
        require(
            forward.channels_last and not epilogue.residual and stage == "whole",
            "max_pool needs channels_last, no residual and the stage 'whole'",
        )
    return [forward, forward.backward(two_gradients).replace(stage=stage)]


def _parse_residual(op: str, value: object) -> str:
    if isinstance(value, bool):
        return "plain" if value else "none"
    return _RESIDUALS[op](value)


def _parse_max_pool(value: object) -> Window:
    table = Table(value, WINDOW_KEYS)
    size = table.take("size", parse_pair)
    stride = table.take("stride", parse_pair, size)
    padding = table.take("padding", parse_padding, (0, 0))
    table.check_all_taken("a max-pool")
    require(math.prod(size) <= MAX_WINDOW_PLACES, f"size has over {MAX_WINDOW_PLACES} places")
    require(
        all(2 * margin <= side for margin, side in zip(padding, size, strict=True)),
        "padding is more than half the size",
    )
    return Window(size, stride, padding)


READERS = {
    "batch_norm_act": _take_norm,
    "scale_bias_add_relu": _take_norm,
    "bn_stats": _take_stats,
    "bn_finalize": _take_finalize,
}
