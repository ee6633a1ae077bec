"""Fuses a depthwise convolution with the norm before it, and with parts of the norm after it."""

from torch.fx import Node

from ..._api import convert
from ..._kernels.structs import ELEMENTS
from ..._ops import IDENTITY, Window
from ..._ops.conv import rules as limits
from ..._ops.depthwise import is_depthwise
from ..dynamo import decisive_sizes, example, set_example, stands_for_plain_tensor
from ..ir import nodes, ops
from ..lift.spellings import window_of_sequences
from .driver import require
from .loads import check_sole_reader, take_norm


def fuse_depthwise(node: Node, op: ops.Convolution) -> None:
    if not (window := _window(op)) or not nodes.has_fixed_channels(op.input):
        return
    input, output = example(op.input), example(node)
    if not (is_depthwise(input.shape[1], window) and nodes.is_image(node)):
        return
    if output.dtype not in ELEMENTS or not stands_for_plain_tensor(example(op.weight)):
        return
    require(op.bias is None, "the convolution has kept its bias")
    require(input.dtype == output.dtype, "autocast casts the convolution's input")
    pays = limits.launch_pays(input, decisive_sizes(input.shape))
    require(pays, "the feature maps are too small, or the GPU is too old")
    nodes.rewrite(node, ops.Depthwise(op.input, (), weight=op.weight, window=window))


def _window(op: ops.Convolution) -> Window | None:
    return window_of_sequences(op) if op.function is convert.conv1d else op.window


def load_norm(node: Node, op: ops.Depthwise) -> None:
    """The convolution applies the norm before it, and that norm's activation, as it loads."""
    earlier = nodes.match(op.input, ops.Normalize)
    if earlier and earlier.is_batch_norm_and_activation and not op.norms:
        take_norm(node, op)


def load_activation(node: Node, op: ops.Depthwise) -> None:
    """After the Gram route. Its backward then needs no pass of its own for the activation."""
    earlier = nodes.match(op.input, ops.ConvNorm)
    if not earlier or op.norms or op.activation != IDENTITY:
        return
    is_plain = earlier.residual is None and not earlier.has_steps
    if is_plain and earlier.norms[0].source == "batch" and earlier.activation != IDENTITY:
        check_sole_reader(op)
        nodes.update(op.input, activation=IDENTITY)
        nodes.update(node, activation=earlier.activation)


def take_gradient(node: Node, op: ops.Depthwise) -> None:
    """The convolution's backward computes the gradient of the norm after it, as it loads."""
    if not (op.takes_moments and nodes.needs_gradient(node)):
        return
    output = min(node.users, key=lambda result: nodes.op_of(result, ops.Result).index)
    if not (found := nodes.sole_reader(output, ops.FusedNorm)):
        return
    (reader, later), like = found, example(output)
    is_plain = isinstance(later, ops.Normalize) and later.is_batch_norm_and_activation
    if not (is_plain or type(later) is ops.NormConv) or like.dim() != 4:
        return
    shape, has_load = decisive_sizes(like.shape), bool(op.norms) or not op.activation.row.selects
    if limits.later_norm_pays(like, shape, op.window, later.activation, has_load):
        set_example(nodes.update(node, output_activation=later.activation), (*example(node), ()))
        nodes.update(reader, proxies=nodes.insert(output.next, ops.Result(node, 2)))
