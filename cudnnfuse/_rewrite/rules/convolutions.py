"""Fuses convolutions with the norms after them, and serves the rest. See docs/fusions.md."""

import math
from dataclasses import fields

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._api import conv_norm, convert
from ..._kernels.gemm.matrices import CHUNK, ELEMENTS
from ..._ops import IDENTITY, Activation, Window, is_channels_last
from ..._ops.conv import rules as limits
from ..._ops.conv_norm import is_pointwise
from ..._ops.lateral import FACTOR
from ..._ops.stem import is_stem
from ..._runtime.cuda.driver import is_nvidia
from ..dynamo import decisive_sizes, example, stands_for_plain_tensor, usual
from ..ir import effects, nodes, ops
from ..ir.nodes import needs_gradient
from ..lift.spellings import window_of_sequences, window_of_volumes
from .casts import grouped_cast, unconverted
from .driver import Refusal, refuse_for, require


def window_of(convolution: Node) -> Window:
    window = nodes.op_of(convolution, ops.Convolution).window
    assert window is not None
    return window


def channel_bias(node: Node) -> Node | None:
    """The bias of a convolution of any kind, if it adds one value to each index of axis 1."""
    op = nodes.match(node, ops.Convolution)
    if not (op and op.bias and stands_for_plain_tensor(bias := example(op.bias))):
        return None
    is_batched = example(node).dim() == example(op.weight).dim() and bias.dim() == 1
    fits = is_batched and statically_known_true(bias.shape[0] == example(node).shape[1])
    return op.bias if fits else None


def convolves(reader: Node, input: Node) -> bool:
    """True if the reader is a convolution of the input, which is none of its parameters."""
    op = nodes.match(reader, ops.Convolution)
    return op is not None and op.input is input and input not in op.parameters


def dtype_read_by_convolutions(node: Node) -> torch.dtype | None:
    """The dtype to which the node's readers cast it, if they are all convolutions and agree."""
    dtypes = {example(user).dtype if convolves(user, node) else None for user in node.users}
    return dtypes.pop() if len(dtypes) == 1 else None


def before_upcast(node: Node) -> Node:
    upcast = nodes.match(node, ops.Upcast)
    return upcast.input if upcast else node


def has_mask(activation: Activation) -> bool:
    """True if the activation's gradient needs at most one bit for each element."""
    return activation == IDENTITY or activation.row.passes is not None


def fuse_stem(node: Node, op: ops.Convolution) -> None:
    # The stem's kernel reads any layout, and casts as it reads.
    input = unconverted(op.input) if len(op.input.users) == 1 else op.input
    images, output = example(input), example(node)
    if not (op.window and stands_for_plain_tensor(images) and output.dtype in ELEMENTS):
        return
    if is_stem(usual(images.shape[1]), op.window) and is_channels_last(output):
        require(op.bias is None, "the convolution has a bias")
        require(not images.requires_grad, "the images need a gradient")
        pays = limits.stem_pays(output.device, decisive_sizes(images.shape))
        require(pays, "it pays only for a large batch, from compute capability 8.0")
        if input is not op.input:
            refuse_for(effects.obstacle(op.input, node, effects.reading(input)))
        call = ops.Call(conv_norm.stem, (input, op.weight, op.window))
        nodes.rewrite(node, call, {op.input} - {input})


def fuse_with_norm(node: Node, op: ops.Normalize) -> None:
    if not (convolutions := _convolutions_for(node, op)):
        return
    fused = {each.name: getattr(op, each.name) for each in fields(ops.FusedNorm)}
    fused["input"] = convolutions[0]
    if convolutions[1:] and (op.norms[0].source == "batch" or _can_share_gemm(*convolutions)):
        fused["residual"] = convolutions[1]
    elif convolutions[1:]:  # A frozen shortcut becomes an op of its own.
        fused["norms"], shortcut = op.norms[:1], ops.ConvNorm(convolutions[1], op.norms[1:])
        fused["residual"] = nodes.insert(node, shortcut, example(op.residual))
        _inline(convolutions[1], fused["residual"])
    nodes.rewrite(node, ops.ConvNorm(**fused), set(op.normalised) - set(convolutions))
    for convolution in nodes.op_of(node, ops.ConvNorm).normalised:
        _inline(convolution, node)


def _inline(convolution: Node, fused: Node) -> None:
    fused.prepend(nodes.update(convolution, is_inlined=True))


def can_fuse_with_norm(node: Node, op: ops.Normalize) -> bool:
    try:
        return bool(_convolutions_for(node, op))
    except Refusal:
        return False


def _convolutions_for(node: Node, op: ops.Normalize) -> list[Node]:
    """The convolution before each norm. Empty unless the GEMM kernels serve their kind."""
    convolutions = [before_upcast(input) for input in op.normalised]
    if any(norm.num_groups for norm in op.norms):
        return []
    if not (all(map(_is_served, convolutions)) and nodes.is_image(node)):
        return []
    require(not (op.pool or op.is_synchronised), "the norm is synchronised, or has a max-pool")
    for input in op.normalised:
        _check_inlining(input, node, op)
    operands = [each for convolution in convolutions for each in convolution.all_input_nodes]
    require(not effects.updates(op, operands), "the norm updates an operand of the convolution")
    sources = {norm.source for norm in op.norms}
    require(sources in ({"batch"}, {"running"}), "the norms are not all in training or all frozen")
    (_check_gram if sources == {"batch"} else _check_frozen)(node, op, convolutions)
    return convolutions


def _is_served(node: Node) -> bool:
    op = nodes.match(node, ops.Convolution)
    return (
        op is not None
        and op.window is not None
        and example(node).dtype in ELEMENTS
        and limits.has_gemm_kernels(example(node).device)
        and all(stands_for_plain_tensor(example(each)) for each in op.parameters)
        and nodes.is_image(node)
        and nodes.is_image(op.input)
    )


def _check_inlining(input: Node, reader: Node, op: ops.Op) -> None:
    """Refuse unless the convolution that gives this input may run inside its reader."""
    convolution = before_upcast(input)
    require(
        len(input.users) == len(convolution.users) == op.operands().count(input) == 1,
        "the convolution's result has another reader",
    )
    is_kept = example(input).dtype in (example(convolution).dtype, torch.float32)
    require(is_kept, "the norm computes in neither the convolution's dtype nor fp32")
    require(window_of(convolution).filters % CHUNK == 0, f"the filters are no multiple of {CHUNK}")
    moved = effects.reading(*convolution.all_input_nodes)
    refuse_for(effects.obstacle(convolution, reader, moved))


def _input_channels(convolution: Node) -> int:
    channels: int = example(nodes.op_of(convolution, ops.Convolution).weight).shape[1]
    return channels


def _check_gram(node: Node, op: ops.Normalize, convolutions: list[Node]) -> None:
    windows = list(map(window_of, convolutions))
    require(
        all(map(is_pointwise, windows)) and windows[0].stride == (1, 1),
        "in training, only a 1x1 convolution of stride 1 is fused",
    )
    has_bias = any(nodes.op_of(each, ops.Convolution).bias for each in convolutions)
    require(not has_bias, "the convolution has kept its bias")
    require(
        limits.can_run_gram(op.activation, bool(op.residual or op.sample_scale), bool(op.slopes)),
        "a PReLU or a smooth activation follows an add or a scale",
    )
    # A GEMM can write its parts into a concatenation, but only the norm can write them apart.
    parts = [x for each in node.users if nodes.match(each, ops.ChannelSplit) for x in each.users]
    are_concatenated = all(any(nodes.match(x, ops.Cat) for x in part.users) for part in parts)
    require(are_concatenated, "on its own, the norm saves a reader's pass")
    batch, filters, *sides = decisive_sizes(example(node).shape)
    channels = list(map(_input_channels, convolutions))
    pays = limits.gram_pays(example(node).device, batch * math.prod(sides), channels, filters)
    require(pays, "the Gram route does not pay for these sizes on this GPU")


def _check_frozen(node: Node, op: ops.Normalize, convolutions: list[Node]) -> None:
    are_upcast = {input not in convolutions for input in op.normalised}
    require(len(are_upcast) == 1, "only one of two norms computes in fp32")
    require(op.sample_scale is None, "a frozen norm has a scale for each sample")
    require(not (op.slopes and op.residual), "a PReLU follows an add")
    if needs_gradient(node):
        learns = any(needs_gradient(x) for norm in op.norms for x in (norm.weight, norm.bias))
        require(not learns, "the parameters of a norm in eval need gradients")
        require(has_mask(op.activation), "a smooth activation needs a gradient")
    require(
        are_upcast == {True}
        or not any(_is_served_by_a_norm(x, convolutions[0]) for x in node.users),
        "on its own, the norm saves a reader's pass",
    )


def _is_served_by_a_norm(reader: Node, convolution: Node) -> bool:
    op = nodes.facts(reader).op
    if isinstance(op, ops.Cat):  # A GEMM can fill its slice too, if that starts on a whole vector.
        widths = [example(each).shape[1] for each in op.inputs]
        is_aligned = all(type(width) is int and width % CHUNK == 0 for width in widths)
        return not (is_aligned and _is_gemm(convolution, limits.MAX_K))
    return isinstance(op, ops.ChannelSplit) or (isinstance(op, ops.MaxPool) and not op.ceil_mode)


def _is_gemm(convolution: Node, max_k: int) -> bool:
    device, k_size = example(convolution).device, _input_channels(convolution)
    return is_pointwise(window_of(convolution)) and limits.gemm_pays(device, k_size, max_k)


def _can_share_gemm(first: Node, second: Node) -> bool:
    """True if the convolutions before two frozen norms can add up in one accumulator."""
    return (
        window_of(first).stride == (1, 1)
        and nodes.op_of(second, ops.Convolution).bias is None
        and all(_is_gemm(each, limits.MAX_SHORTCUT_K) for each in (first, second))
    )


def fuse_lateral(node: Node, add: ops.Add) -> None:
    """A convolution that is added to a pyramid's coarser level. Its norm does nothing."""
    for convolution, coarse in (add.args, add.args[::-1]):
        upsampling = nodes.match(coarse, ops.Upsample) if len(coarse.users) == 1 else None
        if not (upsampling and _is_served(convolution)) or add.in_place:
            continue
        require(upsampling.factors == (FACTOR, FACTOR), f"the upsampling is not by {FACTOR}")
        is_alike = nodes.have_one_shape(convolution, coarse) and nodes.is_image(node)
        require(is_alike, "the levels differ in shape or memory format")
        dtype, own = example(node).dtype, example(convolution).dtype
        require(
            dtype in (own, torch.float32) and example(upsampling.input).dtype in (own, dtype),
            "the levels' dtypes do not go together",
        )
        _check_inlining(convolution, node, add)
        refuse_for(effects.obstacle(coarse, node, effects.reading(upsampling.input)))
        norm = ops.NormOperands(ops.Site(None), "given")
        fused = ops.ConvNorm(convolution, (norm,), upsampling.input, residual_upsampling=FACTOR)
        _inline(convolution, nodes.rewrite(node, fused, [coarse]))
        return


def bias_in_copy(node: Node, op: ops.Convolution) -> None:
    """The copy of a large result out of a CUDA graph adds the bias."""
    if _plans_bias(node, op) and [user.op for user in node.users] == ["output"]:
        value = example(node)
        if usual(value.numel()) * value.itemsize >= limits.MIN_COPY_EPILOGUE_BYTES:
            args = op.input, op.weight, op.bias, op.window, _saved_slice(node, op)
            nodes.rewrite(node, ops.Call(conv_norm.convolve_last, args))


def replace_lone(node: Node, op: ops.Convolution) -> None:
    """Gives a convolution with no norm a backward of our own, where that gains anything."""
    if op.window is None or op.is_inlined:
        return
    operands = op.input, op.weight, op.bias
    plans_bias, source = _plans_bias(node, op), _saved_slice(node, op)
    if op.proxy:
        nodes.rewrite(node, ops.Call(conv_norm.convolve_as_consumer, (op.proxy, *operands)))
    elif plans_bias or source.tensor or _may_run_dilated(node, op) or grouped_cast(op.weight):
        args = *operands, op.window, plans_bias, source
        nodes.rewrite(node, ops.Call(conv_norm.convolve, args))


def _may_run_dilated(node: Node, op: ops.Convolution) -> bool:
    """Whether it does depends on the images' size, and is decided at run time."""
    output, channels = example(node), usual(example(op.weight).shape[1])
    is_served = output.dtype in ELEMENTS and nodes.is_image(op.input)
    return is_served and limits.may_run_dilated(output.device, window_of(node), channels)


def offer_plans(node: Node, op: ops.Convolution) -> None:
    """Whether a pass has a plan is known only at run time, since a job may tune after tracing."""
    output, operands = example(node), (op.input, op.weight, op.bias)
    is_batched = output.dim() == example(op.weight).dim()
    if op.is_inlined or not (is_batched and is_nvidia(output.device)):
        return
    if op.function in (torch.conv1d, convert.conv1d):
        if window := window_of_sequences(op):
            args = *operands, window, op.function is convert.conv1d
            nodes.rewrite(node, ops.Call(conv_norm.convolve_sequences, args))
    elif window := window_of_volumes(op) if op.function is torch.conv3d else op.window:
        nodes.rewrite(node, ops.Call(conv_norm.convolve_if_planned, (*operands, window)))


def _plans_bias(node: Node, op: ops.Convolution) -> bool:
    is_plain = op.window is not None and op.window.groups == 1 and not (op.is_inlined or op.proxy)
    return is_plain and op.bias is not None and is_large(node)


def _saved_slice(node: Node, op: ops.Convolution) -> conv_norm.Source:
    saves_input = needs_gradient(node) and needs_gradient(op.weight)
    if op.saved_slice and saves_input and is_large(op.input):
        return conv_norm.Source(*op.saved_slice)
    return conv_norm.NO_SOURCE


def is_large(node: Node) -> bool:
    """True for images on which a pass of ours saves more than its launch costs the host."""
    value = example(node)
    return nodes.has_fixed_channels(node) and limits.pass_pays(value, list(map(usual, value.shape)))
