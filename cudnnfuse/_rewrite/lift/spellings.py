"""The many ways in which a captured graph spells each op. A method appears there by its name."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._api import registered
from ..._ir.activations import ROWS
from ..._kernels.stream import RANKS
from ..._ops import Activation, Window
from ..._ops.pool import Pooling
from ..._ops.resize import LINEAR_MODES, PADDINGS, SCALE_FACTORS, Upsampling
from ..dynamo import calling_module_id, example, expression, is_call_input, usual
from ..ir import nodes, ops
from .formulas import FORMULAS, OTHER_NAMES

BATCH_NORMS: dict[Any, tuple[str, ...]] = {
    F.batch_norm: ("input", "mean", "var", "weight", "bias", "training", "momentum", "eps"),
    torch.batch_norm: ("input", "weight", "bias", "mean", "var", "training", "momentum", "eps"),
}
SAMPLE_NORMS: dict[Any, tuple[str, ...]] = {
    F.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    torch.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    F.instance_norm: (*BATCH_NORMS[F.batch_norm][:5], "use_input_stats", "momentum", "eps"),
    torch.instance_norm: (*BATCH_NORMS[torch.batch_norm][:5], "use_input_stats", "momentum", "eps"),
}
API_NORMS = {
    registered.FUSED_NORM: registered.unpack,
    registered.FUSED_GROUP_NORM: registered.unpack_group_norm,
}
DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout),
)
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
MAKERS: dict[Any, Callable[..., Tensor]] = {
    f"new_{name}": getattr(torch, name) for name in ("empty", "zeros", "ones", "full")
}

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_ASSIGNMENTS = (
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow),
    operator.setitem,
)
_IN_PLACE_VIEWS = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "resize_as_", "detach_"),
)
_SYNONYMS = {  # Torch's built-in functions also accept NumPy's keywords.
    **dict.fromkeys(("x", "a", "x1"), "input"),
    **{"x2": "other", "axis": "dim", "keepdims": "keepdim"},
    **{"running_mean": "mean", "running_var": "var"},
}


def _spelled(*names: str) -> list[Any]:
    """The functions, methods and operators of these names, in place or not."""
    methods = [*names, *(f"{name}_" for name in names)]
    homes = [(owner, name) for owner in (torch, F) for name in methods]
    homes += [(operator, prefix + name) for name in names for prefix in ("", "i")]
    return [*methods, *(getattr(*home) for home in homes if hasattr(*home))]


_POINTWISE = {
    target: name for name in FORMULAS for target in _spelled(name, *OTHER_NAMES.get(name, ()))
}
del _POINTWISE["where"]  # The method takes its arguments in another order than the function.
_signature = cache(inspect.signature)
_NEUTRAL_SETTINGS = ("alpha", 1), ("value", 1), ("rounding_mode", None)


def read(node: Node) -> ops.Op:
    """What the node computes."""
    if node.op == "output":
        return ops.Output()
    target = F.pad if _is_built_in_pad(node.target) else node.target
    reader = _READERS.get(target) if node.op in ("call_function", "call_method") else None
    return (reader(node) if reader and "out" not in node.kwargs else None) or ops.Unknown()


def _is_built_in_pad(target: Any) -> bool:
    """Dynamo traces into `F.pad`, and records the function with no public name that it calls."""
    is_torchs = inspect.isbuiltin(target) and (target.__module__ or "").startswith("torch.")
    return is_torchs and target.__name__ == "pad"


def arguments(node: Node, *names: str, **defaults: Any) -> dict[str, Any]:
    """The node's arguments by name. Positional ones beyond the names go by their position."""
    positional = {str(at): each for at, each in enumerate(node.args) if at >= len(names)}
    keywords = {_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    return defaults | dict(zip(names, node.args, strict=False)) | positional | keywords


def asks_for_in_place(node: Node) -> bool:
    is_named = nodes.name(node).endswith("_") or node.target in _ASSIGNMENTS
    return is_named or bool(node.kwargs.get("inplace"))


def reshapes_in_place(node: Node) -> bool:
    """True for a call such as `squeeze_`. It changes the example that earlier nodes share with it,
    so the graph no longer shows what those compute."""
    return node.op.startswith("call_") and nodes.name(node).partition(".")[0] in _IN_PLACE_VIEWS


def is_norm(node: Node) -> bool:
    """True for a norm of any kind, lifted or not. One makes a graph worth keeping, if only to
    replay it."""
    is_call = node.target in (*BATCH_NORMS, *SAMPLE_NORMS, *API_NORMS)
    return is_call or bool(nodes.match(node, ops.NormOp)) or is_stored_deviation(node)


def is_stored_deviation(node: Node) -> bool:
    """True for the root that a written-out norm takes of its stored variance."""
    return node.target in (torch.rsqrt, "rsqrt", torch.sqrt, "sqrt") and _is_stored(node, 4)


def _is_stored(node: Node, steps: int) -> bool:
    """True if the node follows from modules' constant tensors alone, in that many steps."""
    if node.op == "placeholder":
        return not is_call_input(node) and not nodes.needs_gradient(node)
    operands = node.all_input_nodes
    return bool(steps and operands) and all(_is_stored(each, steps - 1) for each in operands)


def takes_any_rate(node: Node) -> bool:
    """True if the node's momentum or probability has no bearing on its result's layout."""
    return node.target in (*BATCH_NORMS, *DROPOUTS, "bernoulli_", torch.bernoulli)


def dropout_settings(node: Node) -> tuple[object, object]:
    """The probability, and whether it is training."""
    given = arguments(node, "input", "p", "training")
    return given.get("p"), given.get("training", given.get("train"))


def is_idle_dropout(node: Node) -> bool:
    rate, is_training = dropout_settings(node)
    return is_training is False or rate == 0


def drops_in_place(node: Node) -> bool:
    """True for a dropout that may write into its operand."""
    asks = arguments(node, "input", "p", "training", "inplace").get("inplace")
    return node.target in DROPOUTS and bool(asks) and not is_idle_dropout(node)


def _pair(setting: int | Sequence[int]) -> tuple[int, int]:
    return (setting, setting) if isinstance(setting, int) else (setting[0], setting[-1])


def _for_each(setting: Any, axes: int) -> Any:
    """A tuple, from a setting that may have one value for all axes."""
    values = tuple(setting) if isinstance(setting, (list, tuple)) else (setting,)
    return values * axes if len(values) == 1 else values


def _are_integers(values: Sequence[Any]) -> bool:
    """Each may be a node, if that stands for one."""
    return all(type(example(each)) in (int, torch.SymInt) for each in values)


def _is_channel_axis(axis: object, images: Tensor) -> bool:
    return images.dim() in RANKS and axis in (1, 1 - images.dim())


def _input(node: Node) -> Any:
    return arguments(node, "input").get("input")


def _is_in_place(node: Node) -> bool:
    is_same = example(_input(node)) is example(node)
    return nodes.yields_tensors(node) and (is_same or asks_for_in_place(node))


def _pointwise(node: Node) -> ops.Op | None:
    name = _POINTWISE[node.target]
    keywords = {
        _SYNONYMS.get(key, key): value
        for key, value in node.kwargs.items()
        if (key, value) not in _NEUTRAL_SETTINGS
    }
    try:
        given = _signature(FORMULAS[name]).bind(*node.args, **keywords)
    except TypeError:
        return None
    given.apply_defaults()
    if name == "hardtanh" and given.args[1:3] == (0, 6):
        return ops.Activate("relu6", given.args[:1], _is_in_place(node), Activation("relu6"))
    is_add = name == "add" and all(isinstance(each, Node) for each in given.args)
    return (ops.Add if is_add else ops.Pointwise)(name, given.args, _is_in_place(node))


def _activation(node: Node) -> ops.Op | None:
    for name, row in ROWS.items():
        if node.target in (row.function, *row.aliases, *row.in_place) and all(
            node.kwargs.get(key, "none") == value for key, value in row.settings.items()
        ):
            given = arguments(node, "input", *[row.slope_name] * (row.slope is not None), "inplace")
            is_known = given.keys() <= {"input", row.slope_name, "inplace", *row.settings}
            if not is_known or len(node.all_input_nodes) > 1:
                return None
            activation = Activation(name, float(given.get(row.slope_name, row.slope or 0)))
            return ops.Activate(name, (_input(node),), _is_in_place(node), activation)
    return None


def _prelu(node: Node) -> ops.Op | None:
    given = arguments(node, "input", "weight")
    return None if given["input"] is given["weight"] else ops.PRelu(given["input"], given["weight"])


def norms_of(node: Node) -> tuple[ops.NormOperands, ...]:
    """The norms in a captured call of one of torch's norms, or of cudnnfuse's own functions."""
    calls: list[dict[str, Any]]
    if unpack := API_NORMS.get(node.target):
        calls = [norm._asdict() | {"group": None} for norm in unpack(node.args)[2]]
    elif node.target in SAMPLE_NORMS:
        given = arguments(node, *SAMPLE_NORMS[node.target], momentum=0.1, eps=1e-5)
        groups = given.get("num_groups", example(given["input"]).shape[1])
        own = {"source": "batch", "num_groups": groups}
        calls = [given | (own if given.get("use_input_stats", True) else {"source": "running"})]
    elif node.target in BATCH_NORMS:
        given = arguments(node, *BATCH_NORMS[node.target], momentum=0.1, eps=1e-5)
        calls = [given | {"source": "batch" if given.get("training") else "running"}]
    else:
        return ()
    names = ops.NormOperands._fields[1:]
    return tuple(
        ops.NormOperands(
            ops.Site(calling_module_id(node)), **{x: each[x] for x in names if x in each}
        )
        for each in calls
    )


def _torch_norm(node: Node) -> ops.Op | None:
    norms = norms_of(node)
    return ops.TorchNorm(_input(node), norms) if type(norms[0].num_groups) is int else None


def _convolution(node: Node) -> ops.Op | None:
    names = ("padding", "dilation", "groups")
    if node.target in _TRANSPOSED:
        names = ("padding", "output_padding", "groups", "dilation")  # type: ignore[assignment]
    settings = arguments(node, "input", "weight", "bias", "stride", *names)
    input, weight, bias = (settings.pop(name, None) for name in ("input", "weight", "bias"))
    is_2d = node.target is torch.conv2d and example(node).dim() == example(weight).dim() == 4
    window = _window(example(weight), **settings) if is_2d else None
    assert callable(node.target)
    return ops.Convolution(input, weight, bias, node.target, settings, window)


def window_of_sequences(op: ops.Convolution) -> Window | None:
    """A 1-D convolution's, as that of a 2-D one of height 1."""
    settings = {"stride": 1, "padding": 0, "dilation": 1} | op.settings
    if any(isinstance(setting, (Node, str)) for setting in settings.values()):
        return None
    for name, along_height in ("stride", 1), ("padding", 0), ("dilation", 1):
        settings[name] = along_height, *_for_each(settings[name], 1)
    return _window(example(op.weight).unsqueeze(2), **settings)


def window_of_volumes(op: ops.Convolution) -> Window | None:
    return _window(example(op.weight), **op.settings)


def _window(
    weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Window | None:
    """None unless all of a convolution's settings are constant numbers."""
    if any(isinstance(setting, (Node, str)) for setting in (stride, padding, dilation)):
        return None
    size, stride, padding, dilation = (
        _for_each(each, weight.dim() - 2) for each in (weight.shape[2:], stride, padding, dilation)
    )
    window = Window(size, stride, padding, dilation, weight.shape[0], groups)
    numbers = *size, *stride, *padding, *dilation, window.filters, groups
    return window if all(type(number) is int for number in numbers) else None


def _pooled_axes(node: Node) -> int:
    """As its name says, or 0 for a pool of one sample with no batch axis."""
    axes = example(_input(node)).dim() - 2
    return axes if nodes.name(node).endswith(f"{axes}d") and len(node.all_input_nodes) == 1 else 0


def _pool_window(given: dict[str, Any], axes: int) -> list[Any]:
    size = given["kernel_size"]
    return [
        _for_each(x, axes) for x in (size, given.get("stride") or size, given.get("padding", 0))
    ]


def _max_pool(node: Node) -> ops.Op | None:
    names = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    given = arguments(node, *names, dilation=1)
    if given.get("return_indices") or not (axes := _pooled_axes(node)):
        return None
    size, stride, padding = _pool_window(given, axes)
    window = Window(size, stride, padding, _for_each(given["dilation"], axes))
    return ops.MaxPool(given["input"], window, bool(given.get("ceil_mode")))


def _average_pool(node: Node) -> ops.Op | None:
    names = ("input", "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")
    given = arguments(node, *names, "divisor_override", ceil_mode=False, count_include_pad=True)
    if given.get("divisor_override") or not (axes := _pooled_axes(node)):
        return None
    size, stride, padding = _pool_window(given, axes)
    flags = bool(given["ceil_mode"]), bool(given["count_include_pad"])
    return ops.AveragePool(given["input"], Pooling(size, stride, padding, *flags))


def _adaptive_pool(node: Node) -> ops.Op | None:
    value = example(node)
    if not (_pooled_axes(node) and isinstance(value, Tensor)):
        return None
    if any(str(side) != "1" for side in value.shape[2:]):
        return None
    input, axes = _input(node), frozenset(range(2, value.dim()))
    return ops.Max(input, axes, "last_nan") if "max" in nodes.name(node) else ops.Mean(input, axes)


def _reduction(node: Node) -> ops.Op | None:
    given = arguments(node, "input", "dim", "keepdim", dim=None, keepdim=False)
    axes = given["dim"] if isinstance(given["dim"], (list, tuple)) else [given["dim"]]
    rank = example(given["input"]).dim()
    if len(given) > 3 or not rank or any(type(axis) is not int for axis in axes):
        return None
    input, reduced, name = given["input"], frozenset(axis % rank for axis in axes), nodes.name(node)
    if name == "mean":
        return ops.Mean(input, reduced)
    return ops.Max(input, reduced, "all" if name == "amax" else "first")


def _cat(node: Node) -> ops.Op | None:
    given = arguments(node, "tensors", "dim")
    inputs, value = given["tensors"], example(node)
    if not (isinstance(inputs, (list, tuple)) and _is_channel_axis(given.get("dim"), value)):
        return None
    # Torch skips an empty vector among the inputs.
    return ops.Cat(tuple(inputs)) if all(example(x).dim() == value.dim() for x in inputs) else None


def _split(node: Node) -> ops.Op | None:
    axis, parts = arguments(node, "input", "sizes", "dim").get("dim"), example(node)
    if not (parts and _is_channel_axis(axis, parts[0])):
        return None
    input, counts = node.all_input_nodes[0], [part.shape[1] for part in parts]
    is_known = all(type(count) is int and count for count in counts)
    if not (is_known and statically_known_true(sum(counts) == example(input).shape[1])):
        return None
    return ops.ChannelSplit(input, tuple(zip(accumulate(counts, initial=0), counts, strict=False)))


def _getitem(node: Node) -> ops.Op | None:
    input, index = node.args
    if not isinstance(input, Node) or len(node.all_input_nodes) > 1:
        return None
    if not isinstance(value := example(input), Tensor):
        return ops.Item(input, index) if type(index) is int else None
    parts = index if isinstance(index, tuple) else (index,)
    are_whole = [each in (..., slice(None)) for each in parts]
    is_sliced = value.dim() in RANKS and parts[:1] == (slice(None),) and all(are_whole[2:])
    if is_sliced and parts[1:] and isinstance(parts[1], slice) and type(value.shape[1]) is int:
        picked = range(value.shape[1])[parts[1]]
        is_span = picked and picked.step == 1
        return ops.ChannelSlice(input, (picked.start, len(picked))) if is_span else None
    only_adds_axes = all(each in (None, ..., slice(None)) for each in parts)
    return ops.Reshape(input) if only_adds_axes else None


def _interpolate(node: Node) -> ops.Op | None:
    names = "input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
    given = arguments(node, *names, "antialias", mode="nearest")
    input, large = given["input"], example(node)
    size, scales = (
        None if (setting := given.get(name)) is None else _for_each(setting, large.dim() - 2)
        for name in ("size", "scale_factor")
    )
    if is_shape := isinstance(example(given.get("size")), torch.Size):
        size = given["size"] if isinstance(given["size"], Node) else size
    # Every mode but the cubic one just repeats a single pixel.
    has_one_pixel = all(str(side) == "1" for side in example(input).shape[2:])
    if given["mode"] in LINEAR_MODES or (size and has_one_pixel and given["mode"] != "bicubic"):
        are_known = is_shape or (
            _are_integers(size) if size else all(type(x) in (int, float) for x in scales or ())
        )
        flags = [given.get(name) for name in (*names[-2:], "antialias")]
        if not are_known or flags[-1] or any(isinstance(each, Node) for each in flags):
            return None
        scales = scales and tuple(map(float, scales))
        return ops.Interpolate(input, Upsampling(scales, size, True, *map(bool, flags[:2])))
    if given["mode"] not in ("nearest", "nearest-exact") or large.dim() not in RANKS:
        return None
    sides = list(zip(example(input).shape[2:], large.shape[2:], strict=True))
    factors = tuple(
        next((n for n in SCALE_FACTORS if statically_known_true(after == n * before)), 0)
        for before, after in sides
    )
    may_change = any(type(expression(side)) is not int for pair in sides for side in pair)
    has_size = is_shape or (size and _are_integers(size))
    if may_change and has_size and 0 in factors and given["mode"] == "nearest":
        # A pyramid rounds each level's sides up, so they double for some sizes and not for others.
        factors = tuple(math.ceil(usual(after) / max(usual(before), 1)) for before, after in sides)
        is_served = set(factors) <= set(SCALE_FACTORS) and math.prod(factors) > 1
        return ops.Upsample(input, factors, size) if is_served else None
    # Any other scale moves the pixels, even where the size comes out the same.
    is_whole = scales in (None, factors) and math.prod(factors) > 1
    return ops.Upsample(input, factors) if is_whole else None


def _pad(node: Node) -> ops.Op | None:
    given = arguments(node, "input", "pad", "mode", "value", mode="constant", value=None)
    margins, value = given["pad"], 0 if given["value"] is None else given["value"]
    is_spatial = isinstance(margins, (list, tuple)) and len(margins) <= 2 * example(node).dim() - 4
    is_known = given["mode"] in PADDINGS and type(value) in (int, float)
    if not (is_spatial and is_known and _are_integers(margins)):
        return None
    return ops.Pad(given["input"], tuple(margins), given["mode"], float(value))


def _reshape(node: Node) -> ops.Op | None:
    keeps_dtype = example(node).dtype == example(_input(node)).dtype
    return ops.Reshape(_input(node)) if keeps_dtype else None


def _metadata(node: Node) -> ops.Op | None:
    tensors = list(filter(nodes.yields_tensors, node.all_input_nodes))
    is_other_attribute = node.target is getattr and str(node.args[1]) != "shape"
    return None if is_other_attribute or len(tensors) != 1 else ops.Metadata(tensors[0])


_TARGETS: dict[Callable[[Node], ops.Op | None], Sequence[Any]] = {
    _pointwise: list(_POINTWISE),
    _activation: [x for row in ROWS.values() for x in (row.function, *row.aliases, *row.in_place)],
    _prelu: (torch.prelu, "prelu"),
    _torch_norm: (*BATCH_NORMS, *SAMPLE_NORMS),
    _convolution: (*_CONVOLUTIONS, *_TRANSPOSED),
    _max_pool: [getattr(home, f"max_pool{axes}d") for home in (F, torch) for axes in (1, 2, 3)],
    _average_pool: (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    _adaptive_pool: [
        getattr(F, f"adaptive_{kind}_pool{axes}d") for kind in ("avg", "max") for axes in (1, 2, 3)
    ],
    _reduction: (torch.mean, "mean", torch.max, "max", torch.amax, "amax"),
    _cat: (torch.cat, torch.concat, torch.concatenate),
    _split: (torch.chunk, torch.split, torch.tensor_split, "chunk", "split", "tensor_split"),
    _getitem: (operator.getitem,),
    _interpolate: (F.interpolate,),
    _pad: (F.pad,),
    _reshape: (
        *(torch.flatten, torch.reshape, torch.unsqueeze),
        *("flatten", "reshape", "unsqueeze", "view", "contiguous"),
    ),
    _metadata: ("size", getattr, *MAKERS),
    lambda node: ops.Cast(_input(node)): CASTS,
    lambda node: ops.Expand(_input(node)): (
        *(torch.broadcast_to, "broadcast_to", "expand", "expand_as"),
    ),
    lambda node: ops.IdleDropout(_input(node)) if is_idle_dropout(node) else None: DROPOUTS,
}
_READERS = {target: reader for reader, targets in _TARGETS.items() for target in targets}
