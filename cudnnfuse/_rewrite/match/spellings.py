"""The many ways in which a graph says batch norm, or one of the operations around it."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._ir.activations import ROWS
from ..._ops import Activation, Norm, Window
from ..._ops.conv.widened import wide_convolution
from ..._ops.pointwise import SCALE_FACTORS as FACTORS
from ..dynamo import example, is_call_input, stands_for_plain_tensor
from .calls import is_call

_RUNNING = ("running_mean", "running_var")
_BATCH_NORMS: dict[Any, tuple[str, ...]] = {
    F.batch_norm: ("input", *_RUNNING, "weight", "bias", "training", "momentum", "eps"),
    torch.batch_norm: ("input", "weight", "bias", *_RUNNING, "training", "momentum", "eps"),
}

_CONVOLUTIONS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d, wide_convolution),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
)

# Methods appear in a graph by name.
_ADDS = (operator.add, torch.add, "add")
_ADDS_IN_PLACE = (operator.iadd, "add_")
_PRODUCTS = (operator.mul, torch.mul, torch.multiply, "mul", "multiply")
_PRODUCTS_IN_PLACE = (operator.imul, "mul_", "multiply_")
_QUOTIENTS = (
    operator.truediv,
    torch.div,
    torch.divide,
    torch.true_divide,
    "div",
    "divide",
    "true_divide",
)
_QUOTIENTS_IN_PLACE = (operator.itruediv, "div_", "divide_", "true_divide_")

# Torch's built-in functions accept these in place of their own keywords.
_NUMPY_KEYWORDS = {
    **dict.fromkeys(("x", "a", "x1"), "input"),
    **{"x2": "other", "axis": "dim", "keepdims": "keepdim"},
}

_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
_SPLITS = (torch.chunk, torch.split, torch.tensor_split, "chunk", "split", "tensor_split")
_CHANNEL_AXES = (1, -3)  # of an image

_ALWAYS_IN_PLACE = (
    *_ADDS_IN_PLACE,
    *_PRODUCTS_IN_PLACE,
    *_QUOTIENTS_IN_PLACE,
    F.hardtanh_,
    *(target for row in ROWS.values() for target in row.in_place),
)
_INPLACE_POSITIONS: dict[Any, int] = {
    function: function.__code__.co_varnames.index("inplace")
    for function in (F.hardtanh, *(row.function for row in ROWS.values()))
    if isinstance(function, FunctionType) and "inplace" in function.__code__.co_varnames
}


_DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout),
)
_UPDATE_STATE = (
    *(*_BATCH_NORMS, torch.native_batch_norm, F.instance_norm, torch.instance_norm),
    *(F.embedding, F.embedding_bag, torch.fused_moving_avg_obs_fake_quant),
)
_COPY_IF_NEEDED = (
    *(torch.reshape, torch.flatten, torch.ravel, torch.as_tensor, torch.asarray),
    *("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "type", "type_as"),
    *("float", "double", "half", "bfloat16"),
)


def _target(node: Node) -> Any:
    return node.target if node.op in ("call_function", "call_method") else None


def keywords(node: Node) -> dict[str, Any]:
    """The node's keyword arguments, under torch's own names."""
    return {_NUMPY_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}


def _arguments(node: Node, names: Sequence[str], **defaults: Any) -> dict[str, Any]:
    return {**defaults, **dict(zip(names, node.args, strict=False)), **keywords(node)}


def name(node: Node) -> str:
    """As a user would call the node's operation."""
    return "batch_norm" if is_call(node) else getattr(node.target, "__name__", str(node.target))


def is_batch_norm(node: Node) -> bool:
    return _target(node) in _BATCH_NORMS


def is_frozen_deviation(node: Node) -> bool:
    """True for the root that a norm written out by hand takes of its stored variance."""
    return _target(node) in (torch.rsqrt, "rsqrt", torch.sqrt, "sqrt") and _is_stored(node, 4)


def _is_stored(node: Node, steps: int) -> bool:
    """True if the node follows from modules' constant tensors alone, in so many steps."""
    if node.op == "placeholder":
        return not is_call_input(node) and not getattr(example(node), "requires_grad", False)
    operands = node.all_input_nodes
    return bool(steps and operands) and all(_is_stored(each, steps - 1) for each in operands)


def takes_any_rate(node: Node) -> bool:
    """True if the node's momentum or probability has no bearing on its result's layout."""
    return _target(node) in (*_BATCH_NORMS, *_DROPOUTS, "bernoulli_", torch.bernoulli)


def may_return_operand(node: Node) -> bool:
    """True if the node can hand back its first operand's memory, whatever the trace saw."""
    if _target(node) in _DROPOUTS:
        given = _arguments(node, ("input", "p", "training"))
        is_on = given.get("training", given.get("train"))
        return not (is_on is True and type(given.get("p")) is float and given["p"] > 0)
    operands = node.all_input_nodes if _target(node) in _COPY_IF_NEEDED else []
    return bool(operands) and getattr(example(node), "dtype", 0) == getattr(
        example(operands[0]), "dtype", 1
    )


def is_dropout_off(dropout: Node) -> bool:
    """True if the dropout is known to return its operand unchanged."""
    given = _arguments(dropout, ("input", "p", "training"))
    return bool(given.get("training", given.get("train")) is False or given.get("p") == 0)


def drops_in_place(node: Node) -> bool:
    """True for a dropout that may write into its operand."""
    given = _arguments(node, ("input", "p", "training", "inplace"))
    return _target(node) in _DROPOUTS and bool(given.get("inplace")) and not is_dropout_off(node)


def is_own_function(node: Node) -> bool:
    """True for a call of one of cudnnfuse's functions, which only a pass puts into a graph."""
    return (getattr(node.target, "__module__", None) or "").startswith("cudnnfuse.")


def updated_state(node: Node) -> list[Node]:
    """The operands that one of torch's functions may write to, though it does not return them."""
    if _target(node) not in _UPDATE_STATE:
        return []
    data = _arguments(node, ("input",)).get("input")
    return [each for each in node.all_input_nodes if each is not data]


def is_norm(node: Node) -> bool:
    """Fused or not. One makes a graph worth keeping, if only to replay it."""
    return is_call(node) or is_batch_norm(node) or is_frozen_deviation(node)


def batch_norm(node: Node) -> tuple[Node, Norm]:
    """The input and the norm, with nodes in place of tensors."""
    given = _arguments(node, _BATCH_NORMS[node.target], momentum=0.1, eps=1e-5)
    vectors: Any = [given.get(name) for name in ("weight", "bias", *_RUNNING)]
    norm = Norm("batch" if given.get("training") else "running", *vectors)
    return given["input"], norm._replace(momentum=given["momentum"], eps=given["eps"])


def incremented(node: Node) -> Node | None:
    """The tensor to which the node adds one in place."""
    operands = node.args if _target(node) in _ADDS_IN_PLACE and not node.kwargs else ()
    if len(operands) == 2 and type(operands[1]) is int and operands[1] == 1:
        return operands[0] if isinstance(operands[0], Node) else None
    return None


def addends(node: Node) -> tuple[Node, Node] | None:
    if _target(node) not in (*_ADDS, *_ADDS_IN_PLACE):
        return None
    given = _arguments(node, ("input", "other", "deprecated"))
    left, right = given.pop("input"), given.pop("other")
    is_plain_sum = (
        given in ({}, {"alpha": 1}) and isinstance(left, Node) and isinstance(right, Node)
    )
    return (left, right) if is_plain_sum else None


def added_to_zero(node: Node) -> Node | None:
    """As in `sum(branches)`, or for a branch that a block lacks."""
    if _target(node) not in (*_ADDS, *_ADDS_IN_PLACE) or node.kwargs or len(node.args) != 2:
        return None
    zeros = [each for each in node.args if type(each) is int and each == 0]
    return node.all_input_nodes[0] if len(zeros) == 1 and node.all_input_nodes else None


def are_alike(left: Node, right: Node) -> bool:
    """True if their sum needs no broadcast and no promotion."""
    return have_one_shape(left, right) and example(left).dtype == example(right).dtype


def have_one_shape(left: Node, right: Node) -> bool:
    first, second = example(left), example(right)
    return (
        stands_for_plain_tensor(first)
        and stands_for_plain_tensor(second)
        and (first.device, first.dim()) == (second.device, second.dim())
        and all(map(statically_known_true, map(operator.eq, first.shape, second.shape)))
    )


def factor(node: Node, value: Node) -> tuple[Callable[..., Any], Any] | None:
    """`torch.mul` or `torch.div`, and the other operand, if that is what the node does to value."""
    is_product = _target(node) in (*_PRODUCTS, *_PRODUCTS_IN_PLACE)
    if not (is_product or _target(node) in (*_QUOTIENTS, *_QUOTIENTS_IN_PLACE)):
        return None
    given = _arguments(node, ("input", "other"))
    left, right = given.pop("input", None), given.pop("other", None)
    if is_product and right is value and overwritten(node) is None:
        left, right = right, left
    if left is not value or right is value or any(each is not None for each in given.values()):
        return None
    return torch.mul if is_product else torch.div, right


def learned_slopes(node: Node, value: Node) -> Node | None:
    """The weight of a PReLU of that value."""
    if _target(node) not in (torch.prelu, "prelu"):
        return None
    given = _arguments(node, ("input", "weight"))
    return given["weight"] if given["input"] is value and given["weight"] is not value else None


def activation(node: Node) -> Activation | None:
    target = _target(node)
    if "out" in node.kwargs:
        return None
    if target in (F.hardtanh, F.hardtanh_):
        given = _arguments(node, ("input", "min_val", "max_val"))
        is_relu6 = (given.get("min_val"), given.get("max_val")) == (0, 6)
        return Activation("relu6") if is_relu6 else None
    for name, row in ROWS.items():
        if target in (row.function, *row.aliases, *row.in_place) and all(
            node.kwargs.get(key, "none") == value for key, value in row.settings.items()
        ):
            if row.slope is None:
                return Activation(name)
            slope = _arguments(node, ("input", "negative_slope")).get("negative_slope", row.slope)
            return None if isinstance(slope, Node) else Activation(name, float(slope))
    return None


def overwritten(node: Node) -> Node | None:
    """The operand that arithmetic or an activation writes into, and returns."""
    target = _target(node)
    position = _INPLACE_POSITIONS.get(target)
    asks = position is not None and (
        node.kwargs.get("inplace") or node.args[position : position + 1] == (True,)
    )
    if not (asks or target in _ALWAYS_IN_PLACE):
        return None
    operand = node.args[0] if node.args else keywords(node).get("input")
    return operand if isinstance(operand, Node) else None


def max_pool(node: Node) -> Window | None:
    found = any_max_pool(node)
    return found[0] if found and not found[1] else None


def any_max_pool(node: Node) -> tuple[Window, bool] | None:
    """The window, and whether the output's size is rounded up."""
    if _target(node) not in (F.max_pool2d, torch.max_pool2d) or len(node.all_input_nodes) > 1:
        return None
    names = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    given = _arguments(node, names, padding=0, dilation=1)
    if given.get("return_indices"):
        return None
    size = given["kernel_size"]
    stride = given.get("stride") or size
    window = Window(_pair(size), _pair(stride), _pair(given["padding"]), _pair(given["dilation"]))
    return window, bool(given.get("ceil_mode"))


def concatenated(node: Node) -> list[Node]:
    """The images whose channels the node joins. Empty for another node."""
    if _target(node) not in _CONCATENATIONS or "out" in node.kwargs:
        return []
    given = _arguments(node, ("tensors", "dim"))
    is_on_channels = given.get("dim") in _CHANNEL_AXES
    is_listed = isinstance(given["tensors"], (list, tuple))
    return (
        list(given["tensors"]) if is_on_channels and is_listed and example(node).dim() == 4 else []
    )


def channel_split(node: Node) -> list[tuple[int, int]]:
    """The first channel and the count of each piece, if the node cuts an image's channels up."""
    if (
        _target(node) not in _SPLITS
        or _arguments(node, ("input", "sizes", "dim")).get("dim") not in _CHANNEL_AXES
        or example(node)[0].dim() != 4
    ):
        return []
    counts = [piece.shape[1] for piece in example(node)]
    is_known = all(type(count) is int and count for count in counts)
    is_partition = is_known and sum(counts) == example(node.all_input_nodes[0]).shape[1]
    return list(zip(accumulate(counts, initial=0), counts, strict=False)) if is_partition else []


def channel_slice(node: Node) -> tuple[int, int] | None:
    """The first channel and the count, if the node is `image[:, first:end]`."""
    index = node.args[1] if _target(node) is operator.getitem else None
    if not isinstance(index, tuple) or len(index) < 2 or len(node.all_input_nodes) > 1:
        return None
    batch, channels, *sides = index
    if (
        not isinstance(channels, slice)
        or getattr(example(node.args[0]), "ndim", 0) != 4
        or batch != slice(None)
        or any(side not in (slice(None), ...) for side in sides)
    ):
        return None
    picked = range(example(node.args[0]).shape[1])[channels]
    return (picked.start, len(picked)) if picked and picked.step == 1 else None


def nearest_upsampling(node: Node) -> tuple[Node, tuple[int, int]] | None:
    """The image, and how often each of its pixels is repeated down and across."""
    if _target(node) is not F.interpolate:
        return None
    given = _arguments(node, ("input", "size", "scale_factor", "mode"), mode="nearest")
    small, large, scale = example(given["input"]), example(node), given.get("scale_factor")
    if (
        given["mode"] not in ("nearest", "nearest-exact")
        or not isinstance(large, Tensor)
        or large.dim() != 4
    ):
        return None
    down, across = (
        next(
            (
                n
                for n in FACTORS
                if statically_known_true(large.shape[axis] == n * small.shape[axis])
            ),
            0,
        )
        for axis in (2, 3)
    )
    # Any other scale moves the pixels, even where the size comes out the same.
    is_whole = scale is None or list(
        scale if isinstance(scale, (list, tuple)) else [scale] * 2
    ) == [down, across]
    return (given["input"], (down, across)) if is_whole and down * across > 1 else None


def convolution(node: Node) -> tuple[Node, Node, Node | None, Window] | None:
    """The input, weight, bias and geometry of a 2-D convolution with constant settings."""
    if _target(node) not in (torch.conv2d, wide_convolution):
        return None
    names = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    given = _arguments(node, names, bias=None, stride=1, padding=0, dilation=1, groups=1)
    input, weight, bias, stride, padding, dilation, groups = (given[name] for name in names)
    filters, _, *size = example(weight).shape
    if isinstance(padding, str) or len(size) != 2 or not _is_batched(node):
        return None
    if any(isinstance(setting, Node) for setting in (stride, padding, dilation)):
        return None
    pairs = _pair(size), _pair(stride), _pair(padding), _pair(dilation)
    if not all(type(number) is int for number in (*sum(pairs, ()), filters, groups)):
        return None
    return input, weight, bias, Window(*pairs, filters, groups)


def convolution_parameters(node: Node) -> list[Node]:
    """The weight and any bias of a convolution of any kind. Empty for another node."""
    if _target(node) not in _CONVOLUTIONS:
        return []
    given = _arguments(node, ("input", "weight", "bias"), bias=None)
    return [given[name] for name in ("weight", "bias") if given[name] is not None]


def channel_bias(node: Node) -> Node | None:
    """The bias of a convolution of any kind, if it adds one value to each index of axis 1."""
    biases = convolution_parameters(node)[1:]
    if not (biases and _is_batched(node) and stands_for_plain_tensor(bias := example(biases[0]))):
        return None
    fits = bias.dim() == 1 and statically_known_true(bias.shape[0] == example(node).shape[1])
    return biases[0] if fits else None


def _is_batched(convolution: Node) -> bool:
    """Without a batch axis, a convolution has its channels on axis 0."""
    weight = convolution_parameters(convolution)[0]
    return bool(example(convolution).dim() == example(weight).dim())


def drop_bias(convolution: Node) -> None:
    if len(convolution.args) > 2:
        convolution.update_arg(2, None)
    else:
        convolution.update_kwarg("bias", None)


def _pair(setting: int | Sequence[int]) -> tuple[int, int]:
    return (setting, setting) if isinstance(setting, int) else (setting[0], setting[-1])
