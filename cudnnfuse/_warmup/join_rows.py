"""The rows of a concatenation's pieces, biases, max-pools, and sums of several resolutions."""

import math
from typing import Any

from .._formats.spelling import InputError, parse_boolean, parse_pair, require, shown, words
from .._formats.table import Table
from .._kernels.layout import fits_both_formats
from .._ops import IDENTITY, RELU
from .._ops.bias.problem import BiasBackward, BiasForward
from .._ops.levels.problem import MOST_TERMS, LevelsForward, Term
from .._ops.maps.problem import MAX_ROWS
from .._ops.maximum.problem import MaximumForward
from .._ops.piece.problem import FACTORS, PieceBackward, PieceForward
from .._planning import Problem
from .norm_rows import parse_max_pool
from .table import Data, take_activation

KEYS = ("upsample", "adds_bias", "ceil_mode", "terms", "wide")

_TERM_KEYS = words("key", "upsample", "wide")


def _take_piece(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    factors = table.take("upsample", _parse_factors, (1, 1))
    require(len(data.shape) == 4 and data.channels_last, "cat needs channels_last images")
    adds_bias = table.take("adds_bias", parse_boolean, False)
    require(not adds_bias or factors == (1, 1), "adds_bias does not go with upsample")
    forward = PieceForward(*data, factors=factors, adds_bias=adds_bias)
    _check_pixels(forward)
    return [forward, PieceBackward(**forward.values())]


def _take_bias(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_maps(op, data)
    _check_pixels(forward := BiasForward(*data))
    return [forward, BiasBackward(*data)]


def _take_maximum(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_maps(op, data)
    window = table.take("max_pool", parse_max_pool)
    ceil_mode = table.take("ceil_mode", parse_boolean, False)
    forward = MaximumForward(*data, window=window, ceil_mode=ceil_mode)
    require(min(forward.output_shape) > 0, "the window is larger than the padded input")
    _check_pixels(forward)
    return [forward, forward.backward]


def _check_pixels(problem: Problem[Any]) -> None:
    most = max(problem.numel, math.prod(problem.output_shape)) // problem.channels
    require(most <= MAX_ROWS, f"{problem.op} takes fewer than 2**31 pixels")


def _check_maps(op: str, data: Data) -> None:
    is_image = len(data.shape) == 4 and not fits_both_formats(data.shape)
    require(is_image and data.channels_last, f"{op} needs channels_last images")
    require(not data.pitched, f"pitched does not apply to {op}")


def _parse_factors(value: object) -> tuple[int, int]:
    factors = parse_pair(value)
    require(set(factors) <= set(FACTORS), f"each factor must be one of {FACTORS}")
    return factors


def _take_levels(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_maps(op, data)
    terms, activation = table.take("terms", _parse_terms), take_activation(table)
    require(activation in (IDENTITY, RELU), f"{op} takes relu, or no activation")
    wide = table.take("wide", parse_boolean, False)
    forward = LevelsForward(*data, terms=terms, relu=activation == RELU, wide=wide)
    _check_pixels(forward)
    height, width = data.shape[2:]
    require(
        all(height % term.down == width % term.across == 0 for term in terms),
        "each term's factors must divide the height and the width",
    )
    has_wide = wide or any(term.wide for term in terms)
    require(not has_wide or data.dtype.itemsize == 2, "wide needs a dtype of 16 bits")
    if direction == "backward":
        return list(map(forward.backward, terms))
    return [forward, *forward.backwards.values()]


def _parse_terms(value: object) -> tuple[Term, ...]:
    if not (isinstance(value, list) and 0 < len(value) <= MOST_TERMS):
        raise InputError(f"expected a list of 1 to {MOST_TERMS} tables, got {shown(value)}")
    return tuple(map(_parse_term, value))


def _parse_term(value: object) -> Term:
    table = Table(value, _TERM_KEYS)
    factors = table.take("upsample", _parse_factors, (1, 1))
    term = Term(*factors, table.take("wide", parse_boolean, False))
    table.check_all_taken("a term")
    return term


READERS = {
    "cat": _take_piece,
    "bias": _take_bias,
    "max_pool": _take_maximum,
    "upsample_add": _take_levels,
}
