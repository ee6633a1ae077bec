"""Version-1 rows of the batch norm."""

from functools import partial
from typing import Any

from ..spelling import parse_boolean, parse_integer, parse_number, require, words
from ..table import Table

RENAMED_KNOBS = {"team_size": "group_size", "guards_l2": "evict_first"}

_NO_RESIDUAL = words("residual", "none")
_LEAKY_RELU = words("activation", "leaky_relu")


def _norm(row: Table, direction: str) -> list[dict[str, Any]]:
    keys = _residual(row) | _outputs(row, direction)
    if row.take("cat", parse_boolean, False):
        keys["concat"] = True
    if row.take("learned_slope", parse_boolean, False):
        activation = row.take("activation", _LEAKY_RELU.get, None), row.take("slope", parse_number)
        require(activation == ("leaky_relu", 0), "learned_slope needs leaky_relu with a slope of 0")
        keys["activation"] = "prelu"
    return [keys]


def _residual(row: Table) -> dict[str, Any]:
    flags = {"adds_first": "before_norm", "post_add": "after_activation"}
    given = [flag for flag in flags if row.take(flag, parse_boolean, False)]
    if not given:
        return {}
    is_absent = row.take("residual", lambda x: x is False or bool(_NO_RESIDUAL.get(x)), True)
    require(is_absent and len(given) == 1, f"{given[0]} goes with no residual and no other add")
    return {"residual": "plain", "residual_position": flags[given[0]]}


def _outputs(row: Table, direction: str) -> dict[str, Any]:
    pieces = row.take("pieces", partial(parse_integer, least=0), 0)
    parts = row.take("parts", parse_integer, 0)
    two_gradients = row.take("two_gradients", parse_boolean, False)
    require(pieces <= 2 and parts <= 4, "there may be up to 2 pieces, or up to 4 parts")
    require(
        bool(pieces) + bool(parts) + two_gradients <= 1,
        "pieces, parts and two_gradients do not go together",
    )
    if two_gradients:
        require(direction != "forward", "two_gradients does not apply to a forward pass")
        return {"outputs": ["full", "full"]}
    if pieces:
        has_pool = row.peek("max_pool", lambda _: True, False)
        return {"outputs": ["full", *["pool_input" if has_pool else "slice"] * pieces]}
    return {"outputs": ["slice"] * parts} if parts else {}


MIGRATIONS = dict.fromkeys(("batch_norm_act", "scale_bias_add_relu"), _norm)
