"""The rows of the norm, whole and in stages."""

import math
from typing import Any

from .._ops import Epilogue, Window
from .._ops.epilogue import PRELU
from .._ops.epilogue.description import MAX_WINDOW_PLACES
from .._ops.finalize.problem import FinalizeBackward, FinalizeForward
from .._ops.norm.problem import MOST_PARTS, MOST_PIECES, NormForward
from .._ops.stats.problem import StatsBackward, StatsForward
from .._planning import Problem
from .spelling import parse_integer, words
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

KEYS = (
    "activation",
    "slope",
    "statistics",
    "residual",
    "max_pool",
    "stage",
    "two_gradients",
    "sample_scale",
    "post_add",
    "learned_slope",
    "adds_first",
    "pieces",
    "parts",
    "cat",
)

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
    activation, pool = take_activation(table), table.take("max_pool", parse_max_pool, None)
    steps = [table.take(key, parse_boolean, False) for key in Epilogue._fields[3:]]
    epilogue = Epilogue(None if residual == "none" else residual, activation, pool, *steps)
    pieces, cat = table.take("pieces", _parse_pieces, 0), table.take("cat", parse_boolean, False)
    stage: Any = table.take("stage", _STAGES, "whole")
    forward = NormForward(
        *data, source=source, epilogue=epilogue, stage=stage, pieces=pieces, cat=cat
    )
    adds_first = table.take("adds_first", parse_boolean, False)
    forward = forward.replace(adds_first=adds_first, parts=table.take("parts", parse_integer, 0))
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
    _check_joins(forward, direction, two_gradients)
    return [forward, forward.backward(two_gradients).replace(stage=stage)]


def _check_joins(problem: NormForward, direction: str, two_gradients: bool) -> None:
    epilogue, pool, has_one_norm = (
        problem.epilogue,
        problem.epilogue.pool,
        len(problem.sources) == 1,
    )
    if problem.has_extras:
        is_whole = problem.stage == "whole" or direction == "forward"
        require(is_whole, "a backward pass in stages takes no pieces and no further steps")
    require(not (pool and epilogue.has_steps), "max_pool takes no further steps")
    require(not (epilogue.post_add and epilogue.residual), "post_add needs no residual")
    if epilogue.learned_slope:
        is_prelu = epilogue.activation == PRELU and has_one_norm
        require(is_prelu, "learned_slope needs one norm, and leaky_relu with a slope of 0")
    if problem.adds_first:
        is_alone = epilogue == Epilogue(activation=epilogue.activation) and not problem.pieces
        require(
            is_alone and problem.stage == "whole" and problem.source != "given" and not problem.cat,
            "adds_first needs a whole batch norm, with at most an activation after it",
        )
    if problem.parts:
        vectors = problem.channels // math.gcd(
            problem.channels, problem.alignment // problem.dtype.itemsize
        )
        require(
            1 < problem.parts <= min(MOST_PARTS, vectors),
            f"parts must be from 2 to {MOST_PARTS}, each at least as wide as the alignment",
        )
        others = epilogue.adds, pool, problem.pieces, problem.adds_first, problem.cat, two_gradients
        require(
            problem.channels_last and not any(others),
            "parts need channels_last, and no add, pool, pieces, cat or two_gradients",
        )
    if problem.cat:
        require(problem.pitched and direction != "backward", "cat needs a pitched forward pass")
    if problem.pieces:
        require(
            problem.channels_last and not two_gradients,
            "pieces need channels_last, and replace two_gradients",
        )
        require(problem.pieces == 1 or direction == "backward", "a forward pass writes one piece")
        require(not pool or pool.tiles(problem.shape), "with pieces, max_pool must tile the image")


def _parse_pieces(value: object) -> int:
    count = parse_integer(value, 0)
    require(count <= MOST_PIECES, f"expected at most {MOST_PIECES}, got {count}")
    return count


def _parse_residual(op: str, value: object) -> str:
    if isinstance(value, bool):
        return "plain" if value else "none"
    return _RESIDUALS[op](value)


def parse_max_pool(value: object) -> Window:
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
