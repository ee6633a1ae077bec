"""The rows of the ops that hold a convolution."""

import math
from functools import partial
from typing import Any

import torch

from .._formats.spelling import (
    InputError,
    parse_boolean,
    parse_dtype,
    parse_integer,
    parse_sizes,
    require,
    shown,
    words,
)
from .._formats.table import Table
from .._ir.activations import PRELU
from .._kernels.depthwise.launch import MAX_SIZE, MAX_STRIDE
from .._kernels.gemm.epilogue import LOW_PART
from .._kernels.gemm.matrices import CHUNK, ELEMENTS, MAX_ROWS
from .._ops import Window, depthwise
from .._ops.conv.bare import Dgrad, Fprop, Wgrad
from .._ops.conv.choice import DTYPES, MAX_ELEMENTS
from .._ops.conv.problem import ConvForward
from .._ops.conv.rules import MAX_GRAM_CHANNELS, MAX_GRAM_FILTERS
from .._ops.conv_norm.problem import ConvNormBackward, ConvNormForward, is_pointwise
from .._ops.conv_stats import ConvStatsForward
from .._ops.gram import GramForward
from .._ops.norm_conv import NormConvForward
from .._ops.stem import MAX_CHANNELS, MAX_SIZES, StemForward, is_stem
from .._planning import Problem
from .._planning.problem import VECTOR_BYTES
from .table import STATISTICS, WINDOW_KEYS, Data, check_window, take_activation

KEYS = (
    *("convolution", "filters", "input_dtype", "shortcut_channels", "upsample", "saves"),
    *("gradients", "gradient_stride", "consumer_filters", "input_channels", "frozen_norms"),
    *("preactivation_gradient", "summed_gradient", "output_statistics", "excitation"),
    *("gradient_of", "tf32", "deterministic", "output_activation", "output_slope"),
)

_SPLIT = words("dtype", "split_float32")
_PRELU = words("activation", "prelu")
_POSITIONS = words("position", "before_activation", "after_activation")
_SAVED = words("tensor", "mask", "convolution")
_OPERANDS = words("operand", "input", "weight")


def _take_convolution(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    require(direction == "forward", "resnet_unit has a forward plan only")
    return [ConvForward(*data, window=_take_window(table, data))]


def _take_bare(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    require(
        len(data.shape) in (4, 5) and data.dtype in DTYPES,
        f"{op} needs images or volumes in bfloat16, float16 or float32",
    )
    require(
        (data.alignment, data.pitched) == (VECTOR_BYTES, False),
        f"alignment and pitched do not apply to {op}",
    )
    window = table.take("convolution", partial(_parse_convolution, axes=len(data.shape) - 2))
    check_window(window, data.shape)
    flags: Any = {key: table.take(key, parse_boolean, False) for key in ("tf32", "deterministic")}
    require(data.dtype == torch.float32 or not flags["tf32"], "tf32 needs the dtype float32")
    wanted = table.take("gradient_of", _OPERANDS, None)
    kinds = [Fprop, *(kind for kind in (Dgrad, Wgrad) if wanted in (None, kind.result))]
    problems = [kind(*data, window=window, **flags) for kind in kinds]
    is_small = all(math.prod(x.shape) <= MAX_ELEMENTS for x in problems[0].layouts.values())
    require(is_small, f"{op} takes tensors of fewer than 2**31 elements")
    return list(problems)


def _check_matrix(op: str, data: Data) -> None:
    require(
        len(data.shape) == 4 and data.channels_last and data.dtype in ELEMENTS,
        f"{op} needs channels_last images in bfloat16 or float16",
    )
    require(
        (data.alignment, data.pitched) == (VECTOR_BYTES, False),
        f"alignment and pitched do not apply to {op}",
    )
    rows = data.shape[0] * math.prod(data.shape[2:])
    require(rows <= MAX_ROWS, f"{op} takes fewer than 2**31 pixels")


def _parse_columns(value: object) -> int:
    count = parse_integer(value)
    require(count % CHUNK == 0, f"expected a multiple of {CHUNK}, got {count}")
    return count


def _parse_storage(data: Data, value: object, may_split: bool = False) -> torch.dtype:
    if may_split and _SPLIT.get(value):
        require(data.dtype == torch.bfloat16, "split_float32 needs the dtype bfloat16")
        return LOW_PART
    dtype = parse_dtype(value)
    require(dtype in (data.dtype, torch.float32), "expected the row's own dtype, or float32")
    return dtype


def _parse_storages(data: Data, value: object, may_split: bool = False) -> tuple[torch.dtype, ...]:
    if not (isinstance(value, list) and len(value) <= 2):
        raise InputError(f"expected a list of up to two dtypes, got {shown(value)}")
    return tuple(_parse_storage(data, each, may_split) for each in value)


def _take_gram(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_matrix(op, data)
    forward = GramForward(*data, filters=table.take("filters", _parse_columns))
    require(data.shape[1] % CHUNK == 0, f"gram needs a multiple of {CHUNK} channels")
    require(
        forward.channels <= MAX_GRAM_CHANNELS and forward.filters <= MAX_GRAM_FILTERS,
        f"gram takes up to {MAX_GRAM_CHANNELS} channels and {MAX_GRAM_FILTERS} filters",
    )
    require(forward.per_channel > 1, "a norm in training needs more than one pixel")
    return [forward, forward.backward]


def _take_stem(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_matrix(op, data)
    window = _take_window(table, data)
    require(
        is_stem(data.shape[1], window),
        f"a stem has stride 2 and a size up to {MAX_SIZES[2, 2]}, or stride 1 and a size up to "
        f"{MAX_SIZES[1, 1]}; up to {MAX_CHANNELS} channels, a multiple of {CHUNK} filters, and no "
        "dilation or groups",
    )
    dtype = table.take("input_dtype", partial(_parse_storage, data), data.dtype)
    forward = StemForward(*data, window=window, is_float32=dtype == torch.float32)
    require(math.prod(forward.padded_shape[:3]) <= MAX_ROWS, "a stem takes fewer than 2**31 pixels")
    return [forward, forward.backward]


def _take_depthwise(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    require(
        len(data.shape) == 4 and data.channels_last and data.dtype != torch.float64,
        f"{op} needs channels_last images in bfloat16, float16 or float32",
    )
    require(
        (data.alignment, data.pitched) == (VECTOR_BYTES, False),
        f"alignment and pitched do not apply to {op}",
    )
    window = _take_window(table, data)
    require(
        depthwise.is_depthwise(data.shape[1], window),
        f"{op} needs a group and a filter for each channel, a size up to {MAX_SIZE}, a stride up "
        f"to {MAX_STRIDE} and to the size, less padding than the size, and no dilation",
    )
    require(
        depthwise.has_kernel_sizes(data.shape),
        f"{op} takes fewer than 2**31 pixels",
    )
    forward = depthwise.DepthwiseForward(
        *data,
        window=window,
        source=table.take("statistics", STATISTICS, None),
        activation=take_activation(table, default="none"),
        takes_moments=table.take("output_statistics", parse_boolean, False),
    )
    if direction == "forward" or not table.peek("output_activation", lambda _: True, False):
        return [forward, forward.backward]
    return [forward, forward.backward.replace(output_activation=take_activation(table, "output_"))]


def _take_norm_conv(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    _check_matrix(op, data)
    require(data.shape[1] % CHUNK == 0, f"{op} needs a multiple of {CHUNK} channels")
    forward = NormConvForward(
        *data,
        filters=table.take("filters", _parse_columns),
        activation=take_activation(table),
        excitation=table.take("excitation", parse_boolean, False),
        takes_moments=table.take("output_statistics", parse_boolean, False),
    )
    return [forward, forward.backward]


def _take_conv_stats(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    require(direction == "forward", f"{op} has a forward plan only")
    _check_matrix(op, data)
    require(data.shape[1] % CHUNK == 0, f"{op} needs a multiple of {CHUNK} channels")
    return [ConvStatsForward(*data, filters=table.take("filters", _parse_columns))]


def _take_conv_norm(table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    """A row is for one direction, since backward's plan depends on who reads the result."""
    require(direction != "both", f"{op} needs a direction, forward or backward")
    _check_matrix(op, data)
    is_prelu = table.peek("activation", _PRELU.get, None) and table.take("activation", _PRELU)
    common = {
        "activation": PRELU if is_prelu else take_activation(table),
        "learned_slope": bool(is_prelu),
        **{key: table.take(key, parse_boolean, False) for key in ("sample_scale", "concat")},
    }
    return [(_take_forward if direction == "forward" else _take_backward)(table, data, common)]


def _take_forward(table: Table, data: Data, common: dict[str, Any]) -> Problem[Any]:
    window = _take_window(table, data)
    require(window.filters % CHUNK == 0, f"the filters must be a multiple of {CHUNK}")
    saves: Any = table.take("saves", _SAVED, None)
    problem = ConvNormForward(
        *data,
        **common,
        window=window,
        shortcut_channels=table.take("shortcut_channels", _parse_columns, 0),
        residual=table.take("residual", partial(_parse_storage, data, may_split=True), None),
        post_add=table.take("residual_position", _POSITIONS, None) == "after_activation",
        factor=table.take("upsample", parse_integer, 1),
        outputs=table.take(
            "outputs", partial(_parse_storages, data, may_split=True), (data.dtype,)
        ),
        saves=saves,
    )
    require(
        problem.outputs[:1] == (data.dtype,)
        or (problem.outputs == (torch.float32,) and not problem.concat),
        "the first of the outputs must have the row's dtype, unless it is a lone dense float32",
    )
    require(saves != "mask" or problem.has_mask, "that activation has no mask")
    require(problem.residual or not problem.post_add, "residual_position needs a residual")
    is_divisible = not any(side % problem.factor for side in problem.output_shape[2:])
    require(
        problem.factor == 1 or (problem.residual and is_divisible),
        "upsample needs a residual, and must divide the output's height and width",
    )
    is_gemm = is_pointwise(window) and window.stride == (1, 1) and not data.shape[1] % CHUNK
    has_more = problem.residual or problem.learned_slope or saves == "convolution"
    require(
        not problem.shortcut_channels or (is_gemm and not has_more),
        f"a shortcut needs a 1x1 convolution of stride 1 on a multiple of {CHUNK} channels, "
        "and no residual, prelu or saved convolution",
    )
    return problem


def _take_backward(table: Table, data: Data, common: dict[str, Any]) -> Problem[Any]:
    require(data.shape[1] % CHUNK == 0, f"the channels must be a multiple of {CHUNK}")
    parse_storage = partial(_parse_storage, data)
    problem = ConvNormBackward(
        *data,
        **common,
        gradients=table.take("gradients", partial(_parse_storages, data), ()),
        factor=table.take("gradient_stride", parse_integer, 1),
        consumer_filters=table.take("consumer_filters", _parse_columns, 0),
        input_channels=table.take("input_channels", _parse_columns, 0),
        frozen_norms=table.take("frozen_norms", partial(parse_integer, least=0), 0),
        preactivation_gradient=table.take("preactivation_gradient", parse_storage, None),
        summed_gradient=table.take("summed_gradient", parse_storage, None),
    )
    require(
        problem.gradients or (problem.consumer_filters and problem.factor == 1),
        "no gradient comes in: give gradients, or consumer_filters and no gradient_stride",
    )
    require(
        problem.preactivation_gradient or problem.is_scaled,
        "no gradient goes out: give preactivation_gradient, frozen_norms or sample_scale",
    )
    require(
        not problem.concat
        or (problem.gradients[:1] == (data.dtype,) and problem.incoming[0].layout == "pitched"),
        "concat needs a first gradient of the row's dtype, with no stride",
    )
    has_two = (problem.frozen_norms, problem.preactivation_gradient) == (2, data.dtype)
    require(
        problem.frozen_norms < 2 or (has_two and not problem.needs_preactivation),
        "frozen_norms may be 2 only with a mask, and a preactivation_gradient of the row's dtype",
    )
    require(
        not (problem.consumer_filters if problem.needs_preactivation else problem.input_channels),
        "input_channels is for an activation with no mask, and consumer_filters for any other",
    )
    return problem


def _take_window(table: Table, data: Data) -> Window:
    window = table.take("convolution", _parse_convolution)
    check_window(window, data.shape)
    return window


def _parse_convolution(value: object, axes: int = 2) -> Window:
    def parse(value: object, least: int = 1) -> Any:
        sizes = parse_sizes(value, least)
        each = "a height and a width" if axes == 2 else "a depth, a height and a width"
        require(len(sizes) in (1, axes), f"expected a size, or {each}, got {shown(value)}")
        return sizes * (axes // len(sizes))

    table = Table(value, WINDOW_KEYS)
    return Window(
        table.take("size", parse),
        table.take("stride", parse, parse(1)),
        table.take("padding", partial(parse, least=0), parse(0, least=0)),
        table.take("dilation", parse, parse(1)),
        table.take("filters", parse_integer),
        table.take("groups", parse_integer, 1),
    )


READERS = {
    "resnet_unit": _take_convolution,
    "convolution": _take_bare,
    "gram": _take_gram,
    "stem": _take_stem,
    "depthwise": _take_depthwise,
    "norm_conv": _take_norm_conv,
    "conv_stats": _take_conv_stats,
    "conv_norm_act": _take_conv_norm,
}
