"""A convolution and its norm as one op. Where no plan takes the operands, they run one by one."""

import math
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.gemm.epilogue import LOW_PART
from .._kernels.gemm.matrices import CHUNK, ELEMENTS, MAX_ROWS, aligned_dense, every
from .._kernels.layout import MAX_REMEMBERED, fits_both_formats
from .._ops import Window, is_channels_last
from .._ops.bias import BiasCopyEpilogue
from .._ops.common import running
from .._ops.common.memo import Memo
from .._ops.common.op import Tensors
from .._ops.conv import choice, heuristic, matmul, rules
from .._ops.conv.dilated import DilatedOp
from .._ops.conv.passes import ConvolutionOp, needs_gradient
from .._ops.conv.subsampling import SubsamplingOp
from .._ops.conv_norm.passes import ConvNormConfig, ConvNormOp, Operands
from .._ops.conv_norm.problem import POINTWISE, Branch
from .._ops.conv_norm.split import SplitResidual
from .._ops.conv_stats import ConvStatsOp
from .._ops.depthwise import DepthwiseOp
from .._ops.lateral import LateralOp
from .._ops.norm.call import Call
from .._ops.norm.outputs import ONE_OUTPUT, TWO_ALIASES
from .._ops.norm_conv import NormConvOp
from .._ops.stem import StemForward, StemOp, is_stem
from .._planning import current_settings
from .._runtime.copy_epilogues import set_copy_epilogue
from .._runtime.side_stream import SideStream
from .._runtime.store import CacheMiss
from .._torch_private import is_ordinary_call, is_plain_tensor
from . import routing


class Source(NamedTuple):
    """A tensor that is kept anyway, and has the input's values from a channel on."""

    tensor: Any = None
    first: int = 0


NO_SOURCE = Source()

# A problem works out its key once, so the same object must serve every call.
_stem_problem = lru_cache(MAX_REMEMBERED)(StemForward)


def as_autocast(*tensors: Tensor | None) -> list[Any]:
    """A convolution's input and parameters, as it would cast them."""
    return _cast(tensors, _autocast_dtype(next(x for x in tensors if x is not None)))


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # Torch is slow to spell a device.
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _cast(tensors: Tensors, dtype: torch.dtype | None) -> list[Any]:
    if dtype is None:
        return list(tensors)
    return [
        x.to(dtype=dtype)
        if x is not None and x.dtype != dtype and x.is_floating_point() and x.itemsize < 8
        else x
        for x in tensors
    ]


def can_convolve(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> bool:
    """False if the operands do not fit together. Torch's convolution then raises the error.

    Also false for complex data, which torch's convolution splits into real convolutions.
    """
    kind = input.dtype, input.device
    return (
        input.is_floating_point()
        and (weight.dtype, weight.device) == kind
        and (bias is None or (bias.dtype, bias.device, bias.shape) == (*kind, (window.filters,)))
        and _shapes_fit(input.shape, weight.shape, window)
    )


@lru_cache(MAX_REMEMBERED)
def _shapes_fit(input: torch.Size, weight: torch.Size, window: Window) -> bool:
    return (
        len(input) == len(window.size) + 2
        and weight == (window.filters, input[1] / window.groups, *window.size)
        and min(window.output_shape(input)[1:]) > 0
    )


def convolve_and_normalize(
    config: ConvNormConfig, operands: Operands, known: Memo[ConvNormOp] | None = None
) -> tuple[Any, ...]:
    """The config's outputs. With a consumer convolution, then its input, and its proxy or None.

    An output of the dtype LOW_PART is fp32, and may be a `SplitResidual`. A caller that keeps
    `known` for all its calls with this config has each kind of operands checked only once.
    """
    if (op := _op_for(config, operands, known)) is None or not is_warm(op):
        return _step_by_step(config, operands)
    outputs: tuple[Any, ...] = run(op, op.operands.differentiable())
    if LOW_PART in config.outputs:
        high, proxy, *others, low = outputs
        outputs = high, SplitResidual(proxy, high, low), *others
    if op.consumer_filters:
        return *outputs[:-1], outputs[0], outputs[-1]
    return outputs if operands.consumer_weight is None else (*outputs, outputs[0], None)


def _op_for(
    config: ConvNormConfig, operands: Operands, known: Memo[ConvNormOp] | None
) -> ConvNormOp | None:
    branches, tensors = operands.branches, operands.tensors()
    dtype = _autocast_dtype(branches[0].input)
    needs = [None if x is None else x.requires_grad for x in tensors]
    is_split = type(operands.residual) is SplitResidual
    key = branches[0].input.shape, dtype, torch.is_grad_enabled(), is_split, *needs
    buffer = (operands.concat_buffer,)
    known = known if known and is_ordinary_call() else None
    op = known.get(key, buffer, tensors) if known else None
    if op is None and routing.route(*tensors, operands.concat_buffer) != "plans":
        return None
    if len(branches) == 2 and running.share_memory((branches[0].norm, branches[1].norm)):
        return None
    operands = _as_autocast(operands, dtype)
    if op is None:
        if (checked := _checked(config, operands)) is None:
            return None
        op = (LateralOp if config.upsample > 1 else ConvNormOp)(config, checked)
        if known and checked is operands:
            known.put(key, buffer, tensors, op)
        operands = checked
    return op.on(_with_vectors(config, operands), current_settings())


def _as_autocast(operands: Operands, dtype: torch.dtype | None) -> Operands:
    branches = [Branch._make((*_cast(each[:3], dtype), each.norm)) for each in operands.branches]
    (consumer,) = _cast((operands.consumer_weight,), dtype)
    return operands._replace(branches=tuple(branches), consumer_weight=consumer)


def _with_vectors(config: ConvNormConfig, operands: Operands) -> Operands:
    """With the scale and the slopes as plans take them."""
    scale, slopes, filters = operands.sample_scale, operands.slopes, config.window.filters
    if scale is None and slopes is None:
        return operands
    return operands._replace(
        sample_scale=None if scale is None else scale.float().flatten().contiguous(),
        slopes=None if slopes is None else slopes.flatten().expand(filters).float().contiguous(),
    )


def _checked(config: ConvNormConfig, operands: Operands) -> Operands | None:
    """The operands, less any unusable consumer or buffer. None if the op cannot take them."""
    scale, slopes, consumer = operands.sample_scale, operands.slopes, operands.consumer_weight
    branches, buffer, tensors = operands.branches, operands.concat_buffer, operands.differentiable()
    # Without a mask, backward computes the activation's input again, from one convolution alone.
    has_mask = rules.can_run_gram(config.activation, True, slopes is not None)
    recomputes = not has_mask and (slopes is not None or any(map(needs_gradient, tensors)))
    adds_first = operands.residual is not None or len(branches) == 2
    if (
        not all(_takes(config, branch) for branch in branches)
        or not _fit_together(config, operands)
        or (adds_first and operands.post_add is not None)
        or (recomputes and (adds_first or scale is not None))
    ):
        return None
    filters, device = config.window.filters, branches[0].input.device
    # A consumer saves its input, which must therefore not lie in a buffer that may be overwritten.
    if consumer is not None or (
        buffer is not None and not _holds(buffer, config, branches[0].input)
    ):
        buffer = None
    if consumer is not None:
        usable = (filters, 1, 1), config.dtype, device
        if recomputes or (consumer.shape[1:], consumer.dtype, consumer.device) != usable:
            consumer = None
    if consumer is operands.consumer_weight and buffer is operands.concat_buffer:
        return operands
    return operands._replace(consumer_weight=consumer, concat_buffer=buffer)


def _holds(buffer: Tensor, config: ConvNormConfig, input: Tensor) -> bool:
    """True if the kernel can write the first output to its slice of the buffer."""
    (batch, filters, *sides), channels = config.window.output_shape(input.shape), buffer.shape[1]
    return (
        (buffer.shape, buffer.device) == ((batch, channels, *sides), input.device)
        and buffer.dtype == config.outputs[0] == config.dtype
        and aligned_dense(buffer) is buffer
        and channels % CHUNK == config.concat_offset % CHUNK == 0
        and 0 <= config.concat_offset <= channels - filters
        and LOW_PART not in config.outputs
    )


def is_warm(op: ConvNormOp | ConvStatsOp | DepthwiseOp | NormConvOp | StemOp) -> bool:
    try:
        op.prepare()
    except CacheMiss as miss:  # a manifest from another GPU may list only the separate ops
        warnings.warn(f"A convolution and its norm run apart: {miss}", stacklevel=1)
        return False
    return True


def _takes(config: ConvNormConfig, branch: Branch) -> bool:
    input, weight, bias, _ = branch
    return (
        can_convolve(input, weight, bias, config.window)
        and input.dtype == config.dtype
        and is_channels_last(input)
        and not fits_both_formats(config.window.output_shape(tuple(input.shape)))
        and 0 < len(input) * math.prod(input.shape[2:]) <= MAX_ROWS
    )


def _fit_together(config: ConvNormConfig, operands: Operands) -> bool:
    """True if the other operands have the shapes, dtypes and device that the input implies."""
    (first, *others), addend = [branch.input for branch in operands.branches], operands.addend
    scale, slopes = operands.sample_scale, operands.slopes
    batch, filters, *sides = config.window.output_shape(first.shape)
    addend_shape = batch, filters, *(side / config.upsample for side in sides)
    dtypes = config.dtype, torch.float32 if config.is_float32 else config.dtype
    return (
        all(x is None or x.device == first.device for x in (*others, addend, scale, slopes))
        and all((len(other), *other.shape[2:]) == (batch, *sides) for other in others)
        and (addend is None or (addend.shape == addend_shape and addend.dtype in dtypes))
        and (scale is None or scale.numel() == batch)
        and (slopes is None or slopes.numel() in (1, filters))
    )


def _step_by_step(config: ConvNormConfig, operands: Operands) -> tuple[Any, ...]:
    residual, has_consumer = operands.residual, operands.consumer_weight is not None
    residual = residual.joined() if isinstance(residual, SplitResidual) else residual
    convolved = [
        convolve_if_planned(x, weight, bias, config.window)
        for x, weight, bias, _ in operands.branches
    ]
    input, residual, *_ = *(x.float() if config.is_float32 else x for x in convolved), residual
    is_shared = len(config.outputs) == 2 or (has_consumer and not config.is_float32)
    if config.upsample > 1:
        # A level whose sides are odd is not quite twice as large as the coarser one.
        results: tuple[Tensor, ...] = (input + F.interpolate(residual, input.shape[2:]),)
    else:
        norms = tuple(branch.norm for branch in operands.branches)
        call = Call(
            input,
            residual,
            norms,
            config.activation,
            None,
            TWO_ALIASES if is_shared else ONE_OUTPUT,
        )
        call = call._replace(sample_scale=operands.sample_scale, slopes=operands.slopes)
        if operands.post_add is not None:
            call = call._replace(residual=operands.post_add, position="after_activation")
        results = routing.run_norm(call)
    first = results[0].to(config.outputs[0]) if config.is_float32 else results[0]
    outputs = (first, every((config.second_stride,) * 2, results[-1]))[: len(config.outputs)]
    if not has_consumer:
        return outputs
    return *outputs, first if config.outputs[1:] or config.is_float32 else results[-1], None


def subsampled(stride: tuple[int, int], images: Tensor) -> Tensor:
    """The input of a strided shortcut, for a branch whose convolution has no stride."""
    if stride == (1, 1) or routing.route(images) != "plans":
        return every(stride, images)
    return run(SubsamplingOp(stride, images.shape), (images,))[0]


def convolve_as_consumer(
    proxy: Tensor | None, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """A 1x1 consumer convolution, which leaves its input's gradient to the op before it."""
    window = POINTWISE._replace(filters=len(weight) if proxy is None else proxy.shape[1])
    if proxy is None:
        return convolve_if_planned(input, weight, bias, window)
    return _convolve(input, weight, bias, window, proxy=proxy)


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    plans_bias: bool,
    source: Source,
) -> Tensor:
    """`torch.conv2d`. See `ConvolutionOp`, which costs the host more than torch's own node."""
    is_cached = input.requires_grad and input.is_leaf  # autocast shares its cast among readers
    is_ours = plans_bias or source.tensor is not None or rules.dilated_pays(input, window)
    if is_ours or (SideStream.of(input) and not is_cached):
        return _convolve(input, weight, bias, window, plans_bias, source)
    return convolve_if_planned(input, weight, bias, window)


def convolve_if_planned(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """`torch.conv2d` or `torch.conv3d`, with torch's own node unless a pass may have a plan."""
    if not is_plain_tensor(input):  # Under a tracer, sizes may be symbolic and have no hash.
        return window.convolve(input, weight, bias)
    shape, device, settings = input.shape, input.device, current_settings()
    if choice.may_plan(shape, device, window, settings):
        return _convolve(input, weight, bias, window)
    is_wanted = heuristic.is_wanted(settings) and is_channels_last(input)
    if not (is_wanted and heuristic.may_serve(shape, device, window)):
        return window.convolve(input, weight, bias)
    is_rare = heuristic.count_call(shape, window) < heuristic.CALLS_TO_REPAY_PLANNING
    if is_rare or (input.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _convolve(input, weight, bias, window)
    # With the same casts as above, the change of node changes no bit.
    return window.convolve(*as_autocast(input, weight, bias))


def convolve_sequences(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, is_laid_out: bool
) -> Tensor:
    """A 1-D convolution, as a 2-D one of height 1. Torch's own makes its input contiguous."""
    if not is_laid_out:
        (batch, channels, length), (_, stride, padding, dilation, _, groups) = input.shape, window
        data = (batch, channels, 1, length), input.device
        if not (is_plain_tensor(input) and choice.may_plan(*data, window, current_settings())):
            return torch.conv1d(input, weight, bias, stride[1], padding[1], dilation[1], groups)
        input = input.contiguous()
    return convolve_if_planned(input.unsqueeze(2), weight.unsqueeze(2), bias, window).squeeze_(2)


def convolve_last(
    input: Tensor, weight: Tensor, bias: Tensor, window: Window, source: Source
) -> Tensor:
    """`convolve`, for a large result that nothing else in the region reads."""
    if not SideStream.of(input):
        return _convolve(input, weight, bias, window, True, source)
    output, (bias,) = _convolve(input, weight, None, window, False, source), as_autocast(bias)
    epilogue = BiasCopyEpilogue(bias, current_settings())
    (result,) = run(epilogue, (output, bias))
    set_copy_epilogue(epilogue, result)
    return result


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    plans_bias: bool = False,
    source: Source = NO_SOURCE,
    proxy: Tensor | None = None,
) -> Tensor:
    if routing.route(input, weight, bias, source.tensor) == "plans":
        input, weight, bias = as_autocast(input, weight, bias)
        if can_convolve(input, weight, bias, window):
            (whole, first), kept = source, None
            if whole is not None and whole.dtype == input.dtype:
                kept = whole.narrow(1, first, input.shape[1])
            operands, settings = (input, weight, bias, proxy, kept), current_settings()
            is_gemm = rules.dilated_pays(input, window) and matmul.serves(input, window, settings)
            kind = DilatedOp if is_gemm else ConvolutionOp
            return run(kind(window, operands, plans_bias, settings), operands)[0]
    return window.convolve(input, weight, bias)


def stem(images: Tensor, weight: Tensor, window: Window) -> Tensor:
    """`torch.conv2d` with a channels-last result. The kernels cast the images as they read."""
    if routing.route(images, weight) == "plans" and images.dim() == 4:
        seen, weight = as_autocast(images[:0], weight)
        shape, is_float32 = tuple(images.shape), images.dtype == torch.float32
        problem = _stem_problem(
            shape, weight.dtype, images.device, window=window, is_float32=is_float32
        )
        op = StemOp(problem, current_settings())
        if (
            can_convolve(seen, weight, None, window)
            and is_stem(problem.channels, window)
            and weight.dtype in ELEMENTS
            and (is_float32 or images.dtype == weight.dtype)
            and not images.requires_grad
            and 0 < math.prod(problem.padded_shape[:3]) <= MAX_ROWS
            and is_warm(op)
        ):
            return run(op, (images, weight))[0]
    return window.convolve(images, weight)
