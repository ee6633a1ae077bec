"""Rules for the streaming ops, which hold no norm. Each ends in one `ops.Call`."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import _ir
from ..._api import squeeze_excite, streaming
from ..._ops import IDENTITY, RELU
from ..._ops.common.epilogue import MAX_WINDOW_PLACES
from ..._ops.gated_activation import gated_activation
from ..._ops.pool import MAX_AVERAGED_PIXELS, Pooling
from ..._ops.upsample_add import MAX_TERMS, upsample_add
from ..dynamo import example, set_example
from ..ir import effects, nodes, ops
from .activations import activation_after
from .convolutions import channel_bias, dtype_read_by_convolutions, is_large
from .driver import refuse_for, require
from .parameters import is_per_channel


def expression_call(
    formula: _ir.Expr, tensors: Sequence[Node], dtype: torch.dtype, name: str = "pointwise"
) -> ops.Call:
    """The op for an expression. The tensors are in the order of its symbols."""

    def call(*tensors: Tensor) -> Tensor:  # FX's generated code cannot hold an Expr.
        return streaming.apply(formula, tensors, dtype, name)

    call.__name__ = name
    return ops.Call(call, tuple(tensors))


def saved_by(formula: _ir.Expr, tensors: Sequence[Node]) -> set[Node]:
    """Those of the tensors that the expression's backward reads."""
    saved = streaming.saved(formula, list(map(nodes.needs_gradient, tensors)))
    return {x for x, symbol in zip(tensors, _ir.symbols(formula), strict=True) if symbol in saved}


def check_saved(
    node: Node, formula: _ir.Expr, tensors: Sequence[Node], unsaved: Iterable[Node]
) -> None:
    """Refuse if backward would read a tensor that stock's does not, and that may be changed."""
    if nodes.needs_gradient(node):
        needed = saved_by(formula, tensors).intersection(unsaved)
        require(
            not any(effects.may_change_after(node, each) for each in needed),
            f"backward of `{nodes.name(node)}` would need a tensor that may yet be changed",
        )


def fuse_bias_and_activation(node: Node, op: ops.Convolution | ops.Add) -> None:
    """A convolution's bias, or a vector that is added, and the activation after it."""
    input, bias = op.args if isinstance(op, ops.Add) else (node, channel_bias(node))
    if not (bias and is_large(node) and (found := activation_after(node))):
        return
    if isinstance(op, ops.Add):
        input, bias = (input, bias) if nodes.are_alike(input, node) else (bias, input)
        is_vector = nodes.yields_tensors(bias) and is_per_channel(bias, node)
        if not (is_vector and nodes.are_alike(input, node) and nodes.is_image(input)):
            return
    last, norm = found.last, nodes.sole_reader(found.last, ops.Normalize)
    if norm and norm[1].input is last:  # That norm applies the activation as it loads its input.
        return
    require(
        nodes.are_alike(last, node) and nodes.is_image(last), "the activation changes the dtype"
    )
    require(not effects.has_visible_write(node), "the add writes into a tensor that others can see")
    refuse_for(effects.obstacle(node, last, effects.reading(input, bias)))
    formula = found.activation(_ir.symbol("x") + _ir.symbol("bias"))
    if input is node:
        nodes.update(node, bias=None)
    else:
        check_saved(last, formula, (input, bias), [input])
    is_saved = nodes.needs_gradient(last) and bias in saved_by(formula, (input, bias))
    vector = nodes.compute(last, as_channels, bias, is_saved)
    call = expression_call(formula, (input, vector), example(last).dtype)
    nodes.rewrite(last, call, {node, *found.nodes} - {input})


def as_channels(bias: Tensor, is_saved: bool) -> Tensor:
    """Stock's backward does not save a bias, so the program may change it. Ours saves a copy."""
    return (bias.clone() if is_saved else bias).reshape(-1, 1, 1)


def fuse_gated_activation(node: Node, op: ops.Pointwise) -> None:
    """A product of two images, of which one or both have just been activated."""
    factors = [each for each in op.args if isinstance(each, Node)]
    if not (op.name == "mul" and len(set(factors)) == 2 and is_large(node)):
        return
    steps = {x: own for x in factors if (own := nodes.match(x, ops.Activate)) and len(x.users) == 1}
    images = [steps[x].args[0] if x in steps else x for x in factors]
    if not (steps and all(nodes.is_image(x) and nodes.are_alike(x, node) for x in images)):
        return
    require(
        not any(map(effects.has_visible_write, (node, *steps))),
        "a step overwrites a tensor that others can see",
    )
    for step, own in steps.items():
        refuse_for(effects.obstacle(step, node, effects.reading(*own.args)))
    formula = gated_activation(*(steps[x].activation if x in steps else IDENTITY for x in factors))
    check_saved(node, formula, images, [own.args[0] for own in steps.values()])
    nodes.rewrite(node, expression_call(formula, images, example(node).dtype), steps)


def fuse_max_pool(node: Node, op: ops.MaxPool) -> None:
    if nodes.has_fixed_channels(op.input):
        require(op.window.dilation == (1, 1), "the pool is dilated")
        _check_pool(node, op.input, op.window.size, MAX_WINDOW_PLACES)
        pooling = Pooling(op.window.size, op.window.stride, op.window.padding, op.ceil_mode)
        nodes.rewrite(node, ops.Call(streaming.max_pool, (op.input, pooling)))


def fuse_average_pool(node: Node, op: ops.AveragePool) -> None:
    if nodes.is_image(op.input):
        _check_pool(node, op.input, op.window.size, MAX_AVERAGED_PIXELS)
        nodes.rewrite(node, ops.Call(streaming.average_pool, (op.input, op.window)))


def _check_pool(node: Node, input: Node, size: tuple[int, int], max_pixels: int) -> None:
    require(math.prod(size) <= max_pixels, f"the window has more than {max_pixels} pixels")
    require(example(node).dtype == example(input).dtype, "the pool changes the dtype")


def fuse_global_average_pool(node: Node, op: ops.Unary) -> None:
    """Torch still computes it, but in a form whose gradient is channels-last."""
    mean = spatial_mean(node, op.input)
    if mean and nodes.needs_gradient(op.input) and (layout := mean_layout(mean[-1], op.input)):
        if mean[1:]:
            refuse_for(effects.obstacle(node, mean[-1], effects.reading(op.input)))
        nodes.rewrite(
            mean[-1], ops.Call(squeeze_excite.global_average_pool, (op.input, layout)), mean
        )


def spatial_mean(node: Node, images: Node) -> list[Node]:
    """The nodes, from this reader of the images on, that take the mean over each feature map."""
    op = nodes.facts(node).op
    if not (isinstance(op, (ops.Mean, ops.AveragePool, ops.Reshape)) and nodes.is_image(images)):
        return []
    batch, channels, *sides = example(images).shape
    if isinstance(op, ops.AveragePool):
        covers = all(map(statically_known_true, map(operator.eq, op.window.size, sides)))
        return [node] if covers and op.window.padding == (0, 0) else []
    if isinstance(op, ops.Mean):
        if op.axes == {2, 3}:
            return [node]
        is_halfway = op.axes in ({2}, {3})
    else:
        is_halfway = nodes.has_shape(node, (batch, channels, math.prod(sides)))
    if not (is_halfway and (second := nodes.sole_reader(node, ops.Mean))):
        return []
    rest = {at for at, size in enumerate(example(node).shape) if at > 1 and str(size) != "1"}
    return [node, second[0]] if len(rest) == 1 and second[1].axes == rest else []


def mean_layout(mean: Node, images: Node) -> squeeze_excite.MeanLayout | None:
    value = example(mean)
    if value.dtype != example(images).dtype or value.dim() == 3:
        return None
    if value.dim() == 2:
        return "flat"
    return "contiguous" if str(value.stride(3)) == "1" else "channels_last"


class _Sum(NamedTuple):
    terms: list[ops.Upsample]  # with factors of 1 for those that are not upsampled
    inner: list[Node]  # the adds and upsamplings before its last node


def fuse_upsample_add(node: Node, op: ops.Pointwise) -> None:
    """A sum of images of several resolutions, and its ReLU, as in HRNet and feature pyramids."""

    def can_wait(step: Node) -> bool:
        moved = effects.reading(*step.all_input_nodes)
        return not (effects.has_visible_write(step) or effects.obstacle(step, node, moved))

    has_relu = isinstance(op, ops.Activate) and op.activation == RELU
    # Most sums hold no upsampling, which is cheaper to see than whether their steps can wait.
    if not (_sum_at(node, has_relu, lambda step: True) and nodes.has_fixed_channels(node)):
        return
    found = _sum_at(node, has_relu, can_wait)
    require(found, "an operand or a mode may change between the steps of the sum")
    assert found is not None
    require(not effects.has_visible_write(node), "the sum overwrites a tensor that others can see")
    images = tuple(term.input for term in found.terms)
    dtype = dtype_read_by_convolutions(node) or example(node).dtype
    require(all(map(nodes.has_fixed_channels, images)), "a term is not channels-last")
    dtypes = {dtype, *(example(each).dtype for each in images)}
    require(streaming.data_dtype(dtypes), "the terms' dtypes do not go together")
    set_example(node, nodes.as_dtype(node, dtype))
    formula = upsample_add(tuple(x.factors for x in found.terms), RELU if has_relu else IDENTITY)
    nodes.rewrite(node, expression_call(formula, images, dtype, "upsample_add"), found.inner)


def _sum_at(end: Node, has_relu: bool, can_wait: Callable[[Node], bool]) -> _Sum | None:
    def addends(node: Node) -> list[Node]:
        add = nodes.match(node, ops.Add)
        return list(add.args) if add and nodes.have_one_shape(*add.args) else []

    def is_inner(node: Node) -> bool:
        return len(node.users) == 1 and can_wait(node)

    last = end.all_input_nodes[0] if has_relu else end
    if not (parts := addends(last)) or (has_relu and not is_inner(last)):
        return None
    inner = [last]
    while len(parts) < MAX_TERMS and parts.count(first := parts[0]) == 1:
        if not (addends(first) and is_inner(first)):
            break
        parts[:1] = addends(first)
        inner.append(first)
    upsampled = {x: op for x in parts if (op := nodes.match(x, ops.Upsample)) and is_inner(x)}
    terms = [upsampled.get(part, ops.Upsample(part, (1, 1))) for part in parts]
    return _Sum(terms, [*upsampled, *inner]) if upsampled else None
