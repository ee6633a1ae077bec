"""Which fused calls become units, and with which convolutions."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...._api import registered
from ...._kernels.gemm.matrices import CHUNK, ELEMENTS
from ...._kernels.layout import fits_both_formats
from ...._ops import IDENTITY, Window, is_channels_last
from ...._ops.conv import rules
from ...._ops.conv_norm import is_pointwise
from ...dynamo import decisive_sizes, example, stands_for_plain_tensor
from ...match import calls, effects, frozen, readers, spellings
from ...match.calls import Call
from .. import spans


class Convolution(NamedTuple):
    node: Node
    input: Node
    weight: Node
    bias: Node | None
    window: Window

    @classmethod
    def of(cls, node: Node) -> "Convolution | None":
        operands = spellings.convolution(node)
        return operands and cls(node, *operands)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = example(self.node).dtype
        return dtype


class Found(NamedTuple):
    """A call, and the convolution before each of its norms."""

    call: Call
    convolutions: list[Convolution]
    is_private: bool  # nobody can change, hook or keep its result
    enlarges: int = 1  # its residual

    @property
    def is_frozen(self) -> bool:
        return self.call.norms[0].source != "batch"

    @property
    def is_one_product(self) -> bool:
        """Two convolutions share their sums. A frozen shortcut may be a unit of its own instead."""
        if len(self.convolutions) == 1 or not self.is_frozen:
            return len(self.convolutions) == 2
        (first, second), device = self.convolutions, example(self.convolutions[0].node).device
        depths = [example(each.weight).shape[1] for each in self.convolutions]
        return (
            all(is_pointwise(each.window) for each in self.convolutions)
            and (first.window.stride, second.bias) == ((1, 1), None)
            and all(rules.product_pays(device, depth, rules.MAX_SHARED_DEPTH) for depth in depths)
        )


def takes_frozen(node: Node) -> bool:
    return calls.read(node).norms[0].source == "running" and find(node) is not None


def value_of(node: Node) -> Tensor:
    return next(effects.tensors_in(example(node)))


def names_of(node: Node) -> list[Node]:
    """By which a fused call's result is read."""
    return list(node.users) if node.target is registered.FUSED_NORM_TWICE else [node]


def readers_of(node: Node) -> list[Node]:
    return sorted({user for name in names_of(node) for user in name.users})


def find(node: Node) -> Found | None:
    call = calls.read(node)
    if call.pool or call.post_add or call.slopes or call.is_synchronised:
        return None
    if call.input is call.residual:
        return None
    inputs: Any = (call.input, call.residual)[: len(call.norms)]
    convolutions: list[Any] = [convolution_before(input, node) for input in inputs]
    if not (all(convolutions) and is_image(value_of(node))):
        return None
    if effects.updates(call.norms, [x for each in convolutions for x in each.node.all_input_nodes]):
        return None
    unit, sources = (
        Found(call, convolutions, readers.is_only_read(node)),
        {norm.source for norm in call.norms},
    )
    is_taken = {"batch": _is_gram, "running": _is_frozen}.get(sources.pop())
    return unit if is_taken and not sources and is_taken(node, unit) else None


def is_image(value: Tensor) -> bool:
    return value.dim() == 4 and is_channels_last(value) and not fits_both_formats(value.shape)


def convolution_before(input: Node, call: Node) -> Convolution | None:
    """If only the call reads it, and it may wait for the call."""
    source = frozen.before_widening(input)
    convolution = Convolution.of(source) if len(input.users) == len(source.users) == 1 else None
    if convolution is None or convolution.dtype not in ELEMENTS:
        return None
    operands = [each for each in convolution[1:4] if isinstance(each, Node)]
    is_taken = (
        all(stands_for_plain_tensor(example(each)) for each in operands)
        and example(input).dtype in (convolution.dtype, torch.float32)
        and is_image(example(source))
        and is_image(example(convolution.input))
        and convolution.window.filters % CHUNK == 0
        and spans.is_quiet(source, call, operands)
    )
    return convolution if is_taken else None


def _is_gram(node: Node, unit: Found) -> bool:
    call, first = unit.call, unit.convolutions[0]
    batch, filters, *sides = decisive_sizes(value_of(node).shape)
    channels = [example(each.weight).shape[1] for each in unit.convolutions]
    return (
        all(is_pointwise(each.window) and each.bias is None for each in unit.convolutions)
        and first.window.stride == (1, 1)
        and rules.can_run_gram(call.activation, bool(call.residual or call.sample_scale))
        and rules.gram_pays(value_of(node).device, batch * math.prod(sides), channels, filters)
    )


def _is_frozen(node: Node, unit: Found) -> bool:
    call, result = unit.call, value_of(node)
    vectors: list[Any] = [vector for norm in call.norms for vector in (norm.weight, norm.bias)]
    has_mask = call.activation == IDENTITY or call.activation.row.passes is not None
    inputs: Any = (call.input, call.residual)[: len(call.norms)]
    is_widened = {frozen.before_widening(input) is not input for input in inputs}
    return (
        rules.has_products(result.device)
        and len(is_widened) == 1
        and call.sample_scale is None
        and not (result.requires_grad and any(x and example(x).requires_grad for x in vectors))
        and (has_mask or not result.requires_grad)
        and (True in is_widened or not any(map(_is_served_by_a_norm, readers_of(node))))
    )


def _is_served_by_a_norm(reader: Node) -> bool:
    """A fused call saves these a pass, and a unit would not."""
    return bool(
        spellings.concatenated(reader)
        or spellings.max_pool(reader)
        or spellings.channel_split(reader)
    )
