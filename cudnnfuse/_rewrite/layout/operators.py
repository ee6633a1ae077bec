"""The operators that may read another layout than stock's. Any other gets stock's strides.

A test runs each of these on the GPU, in both layouts, against fp64.
"""

import enum
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._ops.conv import rules as limits
from ..._ops.pool import MAX_AVERAGED_PIXELS
from ..dynamo import example, stands_for_plain_tensor, usual
from ..ir import effects, nodes, ops
from ..lift import spellings
from ..lift.mutation import may_return_operand
from ..replay.operators import name_of


class Kind(enum.Enum):
    CONVOLUTION = enum.auto()
    POINTWISE = enum.auto()  # its result has the layout of its operands
    FEATURE_MAP = enum.auto()  # it has a channels-last form, whose result is channels-last
    VIEW = enum.auto()  # it computes nothing, and may share its operand's memory
    ANY_STRIDES = enum.auto()  # its result is the same whatever its operands' strides


def _ranks(*names: str) -> list[str]:
    return [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]


SOFTMAXES = ("softmax", "log_softmax")
NAMES = {
    # A dropout of whole channels draws one number for each, so the layout changes no draw.
    Kind.POINTWISE: ("sin", "cos", "maximum", "minimum", "clone", *_ranks("dropout")),
    Kind.FEATURE_MAP: (
        *_ranks("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool"),
        *("batch_norm", "group_norm", "instance_norm", "interpolate", "pad", "cat", "concat"),
        *("mean", "sum", "amax", "max", "var", "std", *SOFTMAXES),
    ),
    Kind.VIEW: (
        *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous"),
        *("squeeze", "unsqueeze", "transpose", "permute", "movedim", "expand", "expand_as"),
        *("chunk", "split", "narrow", "detach"),
    ),
    Kind.ANY_STRIDES: ("linear", "layer_norm"),
}
_KINDS = {name: kind for kind, names in NAMES.items() for name in names}


def kind_of(node: Node) -> Kind | None:
    op = nodes.facts(node).op
    if not node.op.startswith("call_") or effects.has_hidden_effects(node) or "out" in node.kwargs:
        return None
    if isinstance(op, ops.Metadata):
        return Kind.ANY_STRIDES
    if not (nodes.yields_tensors(node) and _has_plain_tensors(node)):
        return None
    if isinstance(op, ops.Convolution):
        return Kind.CONVOLUTION if _is_faster_channels_last(node, op) else None
    if isinstance(op, ops.Pointwise):
        return Kind.POINTWISE
    if isinstance(op, ops.NormOp):
        return Kind.FEATURE_MAP
    name = name_of(node)
    asks_for_format = any(isinstance(each, torch.memory_format) for each in _arguments(node))
    if spellings.asks_for_in_place(node) or spellings.drops_in_place(node):
        return None
    if asks_for_format and name != "contiguous":
        return None
    if isinstance(op, ops.Cast | ops.IdleDropout | ops.PRelu):
        return Kind.VIEW if may_return_operand(node) else Kind.POINTWISE
    if name == "getitem":
        return Kind.VIEW if _is_basic_index(node.args[1]) else None
    if name == "view" and not isinstance(op, ops.Reshape):  # It reads the bits as another dtype.
        return None
    if name.startswith("avg_pool") and not _is_safe_average(node):
        return None
    return _KINDS.get(name) if _is_torch_s(node) else None


def _arguments(node: Node) -> tuple[Any, ...]:
    return *node.args, *node.kwargs.values()


def _is_torch_s(node: Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    return node.op == "call_method" or not module.startswith("torch._ops")


def _has_plain_tensors(node: Node) -> bool:
    """Scalars aside, they must lie on one device."""
    tensors = list(nodes.tensors_in(list(map(example, (node, *node.all_input_nodes)))))
    devices = {each.device for each in tensors if each.dim()}
    return (
        len(devices) == 1
        and limits.chooses_layouts(*devices)
        and all(
            stands_for_plain_tensor(each)
            and each.layout == torch.strided
            and not each.is_complex()
            and usual(each.numel())
            for each in tensors
        )
    )


def _is_faster_channels_last(node: Node, op: ops.Convolution) -> bool:
    output: Tensor = example(node)
    is_batched = output.dim() == example(op.weight).dim()
    window = example(op.weight).shape[2:] if op.settings.get("groups", 1) != 1 else ()
    return is_batched and limits.channels_last_pays(output, list(map(usual, window)))


def _is_basic_index(index: object) -> bool:
    parts = map(example, index if isinstance(index, tuple) else (index,))
    return all(type(x) in (slice, int, torch.SymInt) or x is None or x is ... for x in parts)


def _is_safe_average(node: Node) -> bool:
    """Torch 2.11's gradient is wrong for channels-last data with padding, but ours is not."""
    padding = spellings.arguments(node, "input", "kernel_size", "stride", "padding").get("padding")
    if not any(padding if isinstance(padding, list | tuple) else [padding]):
        return True
    pool = nodes.match(node, ops.AveragePool)
    return (
        pool is not None
        and math.prod(pool.window.size) <= MAX_AVERAGED_PIXELS
        and example(node).dim() == len(pool.window.size) + 2
        and example(node).dtype == example(pool.input).dtype
    )
