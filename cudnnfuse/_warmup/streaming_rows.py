"""The rows of the streaming ops."""

import math
from functools import partial
from typing import Any

from .. import _ir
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
from .._kernels.layout import fits_both_formats
from .._kernels.stream import (
    MAX_PIXELS,
    RANKS,
    Operand,
    PaddedGroups,
    Precision,
    StreamProblem,
    geometry_of,
)
from .._ops import IDENTITY, Activation, pointwise, pool
from .._ops.bias import Bias
from .._ops.common.epilogue import MAX_WINDOW_PIXELS
from .._ops.concat_slice import MAX_GRADIENTS, ConcatSlice
from .._ops.conv.dilated import TAPS, DilatedConv
from .._ops.dense_layer import DenseLayer
from .._ops.global_max import MAX_MAP_PIXELS, GlobalMax, NormMax
from .._ops.lateral import Lateral
from .._ops.norm_pointwise import NormPointwise
from .._ops.pad_groups import PadGroups
from .._ops.padded_norm import PaddedNorm
from .._ops.pool import Pool, Pooling
from .._ops.squeeze_excite import Excite, Squeeze
from .._planning import Problem
from .table import STATISTICS, Data, take_activation

KEYS = (
    *("computes", "operands", "result", "incoming_gradients", "constants", "dense_copy"),
    *("added", "prepends", "after_gate", "window", "ceil_mode", "ties", "group_width"),
    *("padded_input", "padded_output", "dilation"),
)

_RESIDUALS = words("residual", "none", "plain")
_AXES = words("axes", "nchw", "nc", "c")
_SYMBOLS = {name: _ir.symbol(name) for name in pointwise.NAMES}
_NAMES = words("operand", *_SYMBOLS)
_KINDS: dict[str, type[pointwise.Pointwise]] = {
    "cat": ConcatSlice,
    "lateral": Lateral,
    "norm_pointwise": NormPointwise,
}


def _take_expression(table: Table, op: str, data: Data) -> StreamProblem:
    def parse_precision(value: object) -> Precision:
        dtype = parse_dtype(value)
        is_wider = data.dtype.itemsize == 2 and dtype.itemsize == 4
        require(dtype == data.dtype or is_wider, "expected the row's dtype, or a wider float32")
        return "float32" if is_wider else "data"

    def parse_type(value: object, keys: tuple[str, ...] = ("axes", "dtype")) -> Operand:
        own = Table(value, words("key", *keys))
        axes: Any = own.take("axes", _AXES, "nchw")
        return Operand("", axes, own.take("dtype", parse_precision, "data"))

    expression = table.take("computes", _parse_expression)
    names = list(map(repr, _ir.symbols(expression)))
    require(names == list(_SYMBOLS)[: len(names)], "name the operands a, b, c ... as they appear")
    operands = table.take("operands", partial(Table, keys=_NAMES), Table({}))
    types = [operands.take(name, parse_type, parse_type({})) for name in names]
    operands.check_all_taken("the expression")
    expression = pointwise.typed(expression, types)
    obstacle = pointwise.obstacle(expression, data.shape, op == "norm_pointwise")
    require(obstacle is None, str(obstacle))
    result = table.take("result", partial(parse_type, keys=("dtype",)), parse_type({})).precision
    most = MAX_GRADIENTS if op == "cat" else 2
    incoming: Any = table.take(
        "incoming_gradients", partial(_parse_list, parse_precision, most), ()
    )
    is_gathered = any(map(geometry_of, pointwise.loads(expression)))
    require(not (is_gathered and incoming[1:]), "an interpolation or a padding takes one gradient")
    fields: dict[str, Any] = {
        "result": result,
        "incoming": () if incoming == (result,) else incoming,
        "constants": table.take("constants", partial(_parse_list, _NAMES, len(names)), ()),
        **(_take_source(table) if op == "norm_pointwise" else {}),
    }
    if op == "cat":
        fields["dense_copy"] = table.take("dense_copy", parse_boolean, False)
    return _KINDS.get(op, pointwise.Pointwise)(*data, op=op, expression=expression, **fields)


def _parse_expression(value: object) -> _ir.Expr:
    require(isinstance(value, str), f"expected an expression as text, got {shown(value)}")
    try:
        return _ir.parse(str(value), _SYMBOLS)
    except ValueError as error:
        raise InputError(str(error)) from None


def _parse_list(parse: Any, most: int, value: object) -> tuple[Any, ...]:
    if not (isinstance(value, list) and len(value) <= most):
        raise InputError(f"expected a list of up to {most} values, got {shown(value)}")
    return tuple(map(parse, value))


def _take_source(table: Table) -> dict[str, Any]:
    return {"source": table.take("statistics", STATISTICS, "batch")}


def _take_dense_layer(table: Table, op: str, data: Data) -> StreamProblem:
    activation, added = take_activation(table), table.take("added", parse_integer)
    require(added <= data.shape[1], f"added is {added}, of only {data.shape[1]} channels")
    prepends = table.take("prepends", parse_boolean, False)
    return DenseLayer(
        *data, **_take_source(table), activation=activation, added=added, prepends=prepends
    )


def _take_pad_groups(table: Table, op: str, data: Data) -> StreamProblem:
    width = table.take("group_width", parse_integer)
    require(width < data.shape[1], f"group_width is {width}, and {data.shape[1]} with its padding")
    return PadGroups(*data, width=width)


def _take_dilated_conv(table: Table, op: str, data: Data) -> StreamProblem:
    sizes, (batch, _, *sides) = table.take("dilation", parse_sizes), data.shape
    require(len(sides) == 2, f"{op} needs a shape of rank 4")
    require(len(sizes) in (1, 2), "dilation needs a size, or a height and a width")
    require(TAPS * batch * math.prod(sides) <= MAX_PIXELS, f"{op} takes fewer than 2**31 taps")
    return DilatedConv(*data, dilation=sizes * (2 // len(sizes)))


def _take_groups(table: Table, data: Data, *keys: str) -> dict[str, Any]:
    def parse(value: object) -> PaddedGroups:
        own = Table(value, words("key", *PaddedGroups._fields))
        width, padded = (own.take(key, parse_integer) for key in PaddedGroups._fields)
        require(data.shape[1] % width == 0, f"a width of {width} does not divide the channels")
        require(
            width < padded <= 2 * width, "padded_width must be above width, and at most twice it"
        )
        return PaddedGroups(width, padded)

    return {key: table.take(key, parse, None) for key in keys}


def _take_padded_norm(table: Table, op: str, data: Data) -> StreamProblem:
    groups = _take_groups(table, data, "padded_input", "padded_output")
    require(any(groups.values()), f"{op} needs padded_input or padded_output")
    return PaddedNorm(*data, **(_take_source(table) | groups), activation=take_activation(table))


def _take_squeeze(table: Table, op: str, data: Data) -> StreamProblem:
    groups = _take_groups(table, data, "padded_input")
    return Squeeze(*data, **(_take_source(table) | groups), activation=take_activation(table))


def _take_excite(table: Table, op: str, data: Data) -> StreamProblem:
    adds, outer = table.take("after_gate", _parse_after_gate, (False, IDENTITY))
    concat = table.take("concat", parse_boolean, False)
    load = {"activation": take_activation(table), **_take_groups(table, data, "padded_input")}
    return Excite(*data, **load, adds=adds, outer=outer, concat=concat)


def _parse_after_gate(value: object) -> tuple[bool, Activation]:
    table = Table(value, words("key", "residual", "activation", "slope"))
    steps = table.take("residual", _RESIDUALS, "none") == "plain", take_activation(table)
    table.check_all_taken("what follows a gate")
    return steps


def _take_global_max(table: Table, op: str, data: Data) -> StreamProblem:
    require(math.prod(data.shape[2:]) <= MAX_MAP_PIXELS, f"{op} takes maps of up to 2**24 pixels")
    choices = ("first", "last_nan", *["all"] * (op == "global_max"))
    ties: Any = table.take("ties", words("rule for ties", *choices), "first")
    if op == "global_max":
        return GlobalMax(*data, ties=ties)
    return NormMax(*data, **_take_source(table), activation=take_activation(table), ties=ties)


def _take_pool(table: Table, op: str, data: Data) -> StreamProblem:
    axes = len(data.shape) - 2
    if op == "avg_pool":
        parse = partial(_parse_pooling, axes, Pooling._fields, pool.MAX_AVERAGED_PIXELS)
        problem = Pool.of(pool.avg_pool, table.take("window", parse), *data)
    else:
        parse = partial(_parse_pooling, axes, ("size", "stride", "padding"), MAX_WINDOW_PIXELS)
        pooling = table.take("max_pool", parse)
        ceil_mode = table.take("ceil_mode", parse_boolean, False)
        problem = Pool.of(pool.max_pool, pooling._replace(ceil_mode=ceil_mode), *data)
    require(min(problem.output_shape) > 0, "the window is larger than the padded input")
    require(problem.max_pixels <= MAX_PIXELS, f"{op} takes fewer than 2**31 pixels")
    return problem


def _parse_pooling(axes: int, keys: tuple[str, ...], max_pixels: int, value: object) -> Pooling:
    def for_each_axis(value: object, least: int = 1) -> tuple[int, ...]:
        sizes = parse_sizes(value, least)
        require(len(sizes) in (1, axes), f"expected a size, or one for each of {axes} axes")
        return sizes * (axes // len(sizes))

    table = Table(value, words("key", *keys))
    size = table.take("size", for_each_axis)
    pooling = Pooling(
        size,
        table.take("stride", for_each_axis, size),
        table.take("padding", partial(for_each_axis, least=0), (0,) * axes),
        table.take("ceil_mode", parse_boolean, False),
        table.take("count_include_pad", parse_boolean, True),
    )
    require(math.prod(size) <= max_pixels, f"size has over {max_pixels} pixels")
    require(
        all(2 * margin <= side for margin, side in zip(pooling.padding, size, strict=True)),
        "padding is more than half the size",
    )
    return pooling


def _read(take: Any, table: Table, op: str, direction: str, data: Data) -> list[Problem[Any]]:
    shape = data.shape
    is_image = len(shape) in RANKS and data.channels_last
    require(is_image, f"{op} needs channels_last images, of rank 3 to 5")
    require(not data.pitched, f"pitched does not apply to {op}, whose plans all read slices")
    require(math.prod(shape) // shape[1] <= MAX_PIXELS, f"{op} takes fewer than 2**31 pixels")
    problem = take(table, op, data)
    has_one_format = not fits_both_formats(shape)
    if isinstance(problem, pointwise.Pointwise):
        has_one_format = op == "cat" or pointwise.has_one_format(problem.expression, shape)
    require(has_one_format, f"{op} needs channels_last images of several channels and pixels")
    if op == "lateral":
        require(direction != "forward", "a lateral's forward is a conv_norm_act")
        return [problem.backward]
    only_backward = {"incoming": (), "constants": ()} if take is _take_expression else {}
    only_forward = {"dense_copy": False} if op == "cat" else {}
    return [problem.replace(**only_backward), problem.replace(**only_forward).backward]


_TAKE = {
    **dict.fromkeys(("pointwise", "cat", "upsample_add", *_KINDS), _take_expression),
    "bias": lambda table, op, data: Bias(*data),
    "avg_pool": _take_pool,
    "max_pool": _take_pool,
    "dense_layer": _take_dense_layer,
    "pad_groups": _take_pad_groups,
    "dilated_conv": _take_dilated_conv,
    "padded_norm": _take_padded_norm,
    "squeeze": _take_squeeze,
    "excite": _take_excite,
    "global_max": _take_global_max,
    "norm_max": _take_global_max,
}
READERS = {op: partial(_read, take) for op, take in _TAKE.items()}
