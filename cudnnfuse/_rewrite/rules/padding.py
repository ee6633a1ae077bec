"""Pads channels with zeros, to the shapes that cuDNN has fast kernels for."""

from dataclasses import replace

import torch
from torch.fx import Node

from ..._api import convert, padding
from ..._ir.activations import ROWS
from ..._kernels.gemm.matrices import CHUNK, ELEMENTS
from ..._kernels.layout import empty_channels_last
from ..._kernels.stream import PaddedGroups
from ..._ops.conv import rules as limits
from ..dynamo import decisive_sizes, example, fake_mode_of, set_example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from .convolutions import convolves
from .driver import require


def pad_groups(node: Node, op: ops.Convolution) -> None:
    """The norms on both sides write and read the wider groups. Other neighbours get a copy."""
    if not (op.window and op.window.groups > 1 and _is_paddable(node, op)):
        return
    width = example(op.weight).shape[1]
    wide = limits.fast_group_width(width, op.window.size)
    if wide and op.window.filters == op.window.groups * width:
        require(_pays(op.input), "the feature maps are too small")
        groups = PaddedGroups(width, wide)
        sides = _pad_output_of_norm(node, op, groups), _pad_input_of_norm(node, groups)
        args = op.input, op.weight, op.bias, op.window, groups, *sides
        nodes.rewrite(node, ops.Call(padding.convolve_in_padded_groups, args))


def _pad_output_of_norm(node: Node, op: ops.Convolution, groups: PaddedGroups) -> bool:
    norm = _as_padded_norm(op.input, example(node).dtype)
    if not (norm and len(op.input.users) == 1 and convolves(node, op.input)):
        return False
    nodes.rewrite(op.input, replace(norm, padded_output=groups))
    _widen_example(op.input, groups.padded_channels(example(op.input).shape[1]))
    return True


def _pad_input_of_norm(node: Node, groups: PaddedGroups) -> bool:
    if not (found := nodes.sole_reader(node, ops.FusedNorm)):
        return False
    reader, later = found
    norm = later if isinstance(later, ops.Squeeze) else _as_padded_norm(reader, example(node).dtype)
    if not (norm and norm.input is node and norm.operands().count(node) == 1):
        return False
    nodes.rewrite(reader, replace(norm, padded_input=groups))
    _widen_example(node, groups.padded_channels(example(node).shape[1]))
    return True


def _as_padded_norm(node: Node, dtype: torch.dtype) -> ops.PaddedNorm | None:
    """The node's op, if it is a batch norm in that dtype with at most an activation."""
    op = nodes.match(node, ops.Normalize)
    if not (op and op.is_batch_norm_and_activation):
        return nodes.match(node, ops.PaddedNorm)
    fits = nodes.is_image(op.input) and example(op.input).dtype == example(node).dtype == dtype
    return ops.PaddedNorm(op.input, op.norms, activation=op.activation) if fits else None


def pad_channels(node: Node, op: ops.Normalize) -> None:
    """For a norm between two convolutions. The first gets zero filters and the second zero
    channels, so no feature map is copied."""
    earlier, found = (
        nodes.match(op.input, ops.Convolution),
        nodes.sole_reader(node, ops.Convolution),
    )
    if not (
        earlier and found and op.is_batch_norm_and_activation and nodes.has_fixed_channels(node)
    ):
        return
    (reader, later), channels, norm = found, example(node).shape[1], op.norms[0]
    extra = -channels % CHUNK
    pairs = (op.input, earlier), (reader, later)
    if not extra or not all(_is_paddable(*pair) and _is_dense(pair[1]) for pair in pairs):
        return
    is_alone = len(op.input.users) == op.operands().count(op.input) == 1 and convolves(reader, node)
    require(is_alone, "the convolution's result has another reader")
    require(earlier.bias is None, "the convolution has kept its bias")
    require(channels > CHUNK and _pays(node), "the feature maps are too small")
    # The padding has no variance, and its activation is multiplied by zero.
    is_finite = isinstance(norm.eps, float) and norm.eps > 0 and op.activation.name in ROWS
    require(is_finite, "the norm or its activation may not be finite at zero")
    is_shared = bool(norm.statistics) and effects.may_overlap(*norm.statistics)
    require(not is_shared, "the running statistics share memory")
    weight = nodes.compute(op.input, padding.padded_filters, earlier.weight, extra, 0)
    window = earlier.window and earlier.window._replace(filters=channels + extra)
    nodes.update(op.input, weight=weight, window=window)
    nodes.update(node, padding=extra)
    nodes.update(
        reader, weight=nodes.compute(reader, padding.padded_filters, later.weight, 0, extra)
    )
    for each in (op.input, node):
        _widen_example(each, channels + extra)


def _is_paddable(node: Node, op: ops.Convolution) -> bool:
    return (
        op.function in (convert.conv1d, torch.conv2d, torch.conv3d)
        and not (op.is_inlined or op.proxy or op.saved_slice)
        and example(node).dtype in ELEMENTS
        and example(node).dim() == example(op.weight).dim()
        and all(stands_for_plain_tensor(example(each)) for each in op.parameters)
        and all(type(size) is int for size in example(op.weight).shape)
        and nodes.is_image(node)
        and nodes.is_image(op.input)
    )


def _is_dense(op: ops.Convolution) -> bool:
    return bool(op.settings.get("groups", 1) == 1)


def _pays(node: Node) -> bool:
    return limits.padding_pays(example(node), decisive_sizes(example(node).shape))


def _widen_example(node: Node, channels: int) -> None:
    old = example(node)
    with fake_mode_of(node):
        new = empty_channels_last((old.shape[0], channels, *old.shape[2:]), old.dtype, old.device)
    set_example(node, new.requires_grad_(old.requires_grad))
