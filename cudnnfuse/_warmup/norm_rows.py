"""The rows of the norm, whole and in stages."""

import math
from typing import Any

from .._formats.spelling import (
    InputError,
    parse_boolean,
    parse_dtype,
    parse_integer,
    parse_padding,
    parse_pair,
    require,
    shown,
    words,
)
from .._formats.table import Table
from .._ir.activations import PRELU
from .._kernels.norm.structs import MAX_SHIFTS
from .._ops import IDENTITY, Epilogue, Window
from .._ops.common.epilogue import MAX_WINDOW_PIXELS
from .._ops.finalize import FinalizeBackward, FinalizeForward
from .._ops.norm.problem import MAX_EXTRA_OUTPUTS, MAX_SPLITS, NormForward, Shift
from .._ops.stats import StatsBackward, StatsForward
from .._planning import Problem
from .table import STATISTICS, WINDOW_KEYS, Data, check_window, take_activation

KEYS = (
    *("statistics", "stage", "sample_scale", "residual", "residual_position"),
    *("activation", "slope", "max_pool", "outputs", "concat", "input_activation", "input_slope"),
    *("num_groups", "sample_affine", "shifts"),
)

_PER_SAMPLE_OPS = "group_norm_act", "instance_norm_act"
_POSITIONS = words("position", "before_activation", "before_norm", "after_activation")
_OUTPUTS = words("output", "full", "slice", "pool_input")
_PRELU = words("activation", "prelu")
_RESIDUALS = {
    "batch_norm_act": words("residual", "none", "plain", "batch", "running"),
    "scale_bias_add_relu": words("residual", "none", "plain", "given"),
    **dict.fromkeys(_PER_SAMPLE_OPS, words("residual", "none", "plain", "batch")),
}
_SHIFT_KEYS = words("key", "axes", "dtype")
_AXES = words("axes", "c", "nc")
_STAGES = words("stage", "whole", "sums", "apply")


def _take_stats(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    return [StatsForward(*data), StatsBackward(*data)]


def _take_finalize(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    forward = FinalizeForward(data.shape, data.dtype, data.device)
    require(
        forward.shape == (1, forward.channels) and forward.dtype == forward.compute_dtype,
        "bn_finalize needs the shape [1, channels] and the dtype float32 or float64",
    )
    return [forward, FinalizeBackward(**forward.values())]


def _take_norm(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    """Refuses what no call can ask for."""
    source: Any = "given" if op == "scale_bias_add_relu" else "batch"
    if op == "batch_norm_act":
        source = table.take("statistics", STATISTICS, source)
    position = table.take("residual_position", _POSITIONS, "before_activation")
    epilogue = _take_epilogue(table, op, position)
    outputs = table.take("outputs", _parse_outputs, ["full"])
    stage: Any = "whole" if op in _PER_SAMPLE_OPS else table.take("stage", _STAGES, "whole")
    forward = NormForward(
        *data,
        source=source,
        epilogue=epilogue,
        stage=stage,
        input_activation=take_activation(table, "input_", "none"),
        pre_add=position == "before_norm",
        extra_outputs=len(outputs) - outputs.count("full") if "full" in outputs else 0,
        splits=0 if "full" in outputs else len(outputs),
        concat=table.take("concat", parse_boolean, False),
    )
    if op in _PER_SAMPLE_OPS:
        forward = _take_per_sample(table, op, forward)
    backward = forward.backward(outputs == ["full", "full"]).replace(stage=stage)
    require(
        backward.outputs == outputs
        and outputs != ["slice"]
        and forward.extra_outputs <= MAX_EXTRA_OUTPUTS,
        f"outputs must be 'full' once or twice; 'full' and up to {MAX_EXTRA_OUTPUTS} of "
        f"'slice', or of 'pool_input' with a max_pool; or 2 to {MAX_SPLITS} of 'slice'",
    )
    _check_norm(forward, direction)
    _check_outputs(forward, direction)
    return [forward, backward]


def _take_per_sample(table: Table, op: str, problem: NormForward) -> NormForward:
    channels = problem.channels
    groups = table.take("num_groups", parse_integer) if op == "group_norm_act" else channels
    require(channels % groups == 0, f"num_groups must divide the {channels} channels, got {groups}")
    no_shifts: tuple[Shift, ...] = ()
    return problem.replace(
        num_groups=groups,
        sample_affine=table.take("sample_affine", parse_boolean, False),
        shifts=table.take("shifts", lambda value: _parse_shifts(value, problem), no_shifts),
    )


def _parse_shifts(value: object, problem: NormForward) -> tuple[Shift, ...]:
    if not (isinstance(value, list) and len(value) <= MAX_SHIFTS):
        raise InputError(f"expected a list of up to {MAX_SHIFTS} tables, got {shown(value)}")
    shifts = []
    for each in value:
        table = Table(each, _SHIFT_KEYS)
        dtype = table.take("dtype", parse_dtype, problem.compute_dtype)
        require(
            dtype in (problem.dtype, problem.compute_dtype),
            f"dtype must be that of the data, or {problem.compute_dtype}",
        )
        shifts.append(Shift(table.take("axes", _AXES) == "nc", dtype != problem.compute_dtype))
    return tuple(shifts)


def _take_epilogue(table: Table, op: str, position: str) -> Epilogue:
    residual: Any = table.take("residual", lambda value: _parse_residual(op, value), "none")
    if position != "before_activation":
        require(residual == "plain", f"residual_position {position!r} needs a plain residual")
        residual = "none"
    is_prelu = table.peek("activation", _PRELU.get, None) and table.take("activation", _PRELU)
    return Epilogue(
        residual=None if residual == "none" else residual,
        activation=PRELU if is_prelu else take_activation(table),
        pool=table.take("max_pool", parse_max_pool, None),
        sample_scale=table.take("sample_scale", parse_boolean, False),
        post_add=position == "after_activation",
        learned_slope=bool(is_prelu),
    )


def _check_norm(problem: NormForward, direction: str) -> None:
    epilogue, is_whole = problem.epilogue, problem.stage == "whole"
    if problem.stage == "sums":
        require(direction == "backward", "stage 'sums' needs direction 'backward'")
    if "batch" in problem.sources and is_whole and not problem.num_groups:
        require(problem.per_channel > 1, "batch statistics need more than 1 value per channel")
    if problem.has_extras and direction != "forward":
        require(is_whole, "a backward pass in stages takes only a residual and an activation")
    if epilogue.pool:
        check_window(epilogue.pool, problem.shape)
        require(
            problem.channels_last and is_whole and not (epilogue.residual or epilogue.has_steps),
            "max_pool needs channels_last, the stage 'whole', and no residual, scale or prelu",
        )
    if problem.input_activation != IDENTITY:
        require(
            is_whole and not problem.pre_add,
            "input_activation needs the stage 'whole', and no add before the norm",
        )
    if epilogue.learned_slope:
        require(len(problem.sources) == 1, "prelu does not go with a residual that has a norm")
    if problem.pre_add:
        is_alone = (
            epilogue == Epilogue(activation=epilogue.activation) and not problem.extra_outputs
        )
        require(
            is_alone and is_whole and problem.source != "given" and not problem.concat,
            "an add before the norm needs a whole norm, with at most an activation after it",
        )


def _check_outputs(problem: NormForward, direction: str) -> None:
    pool = problem.epilogue.pool
    if problem.concat:
        require(problem.pitched and direction != "backward", "concat needs a pitched forward pass")
    if problem.extra_outputs or problem.splits:
        require(problem.channels_last, "these outputs need channels_last")
    if problem.extra_outputs:
        require(
            problem.extra_outputs == 1 or direction == "backward", "forward writes up to 2 outputs"
        )
        require(
            not pool or pool.tiles(problem.shape), "for pool_input, windows must tile the image"
        )
    if problem.splits:
        lanes = math.gcd(problem.channels, problem.alignment // problem.dtype.itemsize)
        require(
            problem.splits * lanes <= problem.channels,
            "each slice must be at least as wide as the alignment",
        )
        require(
            not (problem.epilogue.adds or problem.pre_add or pool or problem.concat),
            "outputs that are all slices go with no residual, max_pool or concat",
        )


def _parse_outputs(value: object) -> list[str]:
    if not (isinstance(value, list) and 0 < len(value) <= MAX_SPLITS):
        raise InputError(f"expected a list of 1 to {MAX_SPLITS} outputs, got {shown(value)}")
    return list(map(_OUTPUTS, value))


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
    require(math.prod(size) <= MAX_WINDOW_PIXELS, f"size has over {MAX_WINDOW_PIXELS} pixels")
    require(
        all(2 * margin <= side for margin, side in zip(padding, size, strict=True)),
        "padding is more than half the size",
    )
    return Window(size, stride, padding)


READERS = {
    "batch_norm_act": _take_norm,
    **dict.fromkeys(_PER_SAMPLE_OPS, _take_norm),
    "scale_bias_add_relu": _take_norm,
    "bn_stats": _take_stats,
    "bn_finalize": _take_finalize,
}
