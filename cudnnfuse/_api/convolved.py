"""A convolution and its norm as one op. Where no plan takes the operands, they run one by one."""

import math
import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.gemm.matrices import CHUNK, ELEMENTS, MAX_ROWS, aligned_dense, every
from .._kernels.layout import fits_both_formats
from .._ops import Window, is_channels_last, running
from .._ops.bias import BiasCopyEpilogue
from .._ops.conv import rules
from .._ops.conv.passes import ConvolutionOp, needs_gradient
from .._ops.conv.subsampling import SubsamplingOp
from .._ops.conv_norm.passes import ConvNormOp, Operands, Unit
from .._ops.conv_norm.problem import POINTWISE, Branch
from .._ops.conv_norm.split import SplitResidual
from .._ops.epilogue import Steps
from .._ops.lateral import LateralOp
from .._ops.operands import VECTOR_NAMES
from .._ops.stem import StemForward, StemOp, is_stem
from .._planning import current_settings
from .._runtime.copy_epilogues import set_copy_epilogue
from .._runtime.side_stream import SideStream
from .._runtime.store import CacheMiss
from . import joins, routing


class Source(NamedTuple):
    """A tensor that is kept anyway, and has the input's values from a channel on."""

    tensor: Any = None
    first: int = 0


NO_SOURCE = Source()


def as_autocast(*tensors: Tensor | None) -> list[Any]:
    """A convolution's input and parameters, as it would cast them."""
    kind = next(tensor for tensor in tensors if tensor is not None).device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x
        for x in tensors
    ]


def can_convolve(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> bool:
    """False if the operands do not fit together. Torch's convolution then raises the error."""
    parameters = (weight,) if bias is None else (weight, bias)
    return (
        input.dim() == 4
        and all((t.dtype, t.device) == (input.dtype, input.device) for t in parameters)
        and (bias is None or bias.shape == (window.filters,))
        and weight.shape == (window.filters, input.shape[1] / window.groups, *window.size)
        and min(window.output_shape(tuple(input.shape))[1:]) > 0
    )


def convolve_and_normalize(unit: Unit, operands: Operands) -> tuple[Any, ...]:
    """The unit's outputs. With a consumer convolution, then its input, and its proxy or None.

    If the unit `carries`, its second output may be a `SplitResidual`, for a later call's residual.
    """
    if (checked := _checked(unit, operands)) is None:
        return _step_by_step(unit, operands)
    op = (LateralOp if unit.enlarges > 1 else ConvNormOp)(unit, checked, current_settings())
    if not _is_warm(op):
        return _step_by_step(unit, operands)
    outputs: tuple[Any, ...] = run(op, checked.differentiable())
    if unit.carries:
        high, proxy, *others, low = outputs
        outputs = high, SplitResidual(proxy, high, low), *others
    if op.consumer_filters:
        return *outputs[:-1], outputs[0], outputs[-1]
    return outputs if operands.follower is None else (*outputs, outputs[0], None)


def _checked(unit: Unit, operands: Operands) -> Operands | None:
    """The operands as the op takes them, or None. An unusable consumer or buffer is dropped."""
    scale, slopes, buffer = operands.sample_scale, operands.slopes, operands.concat_buffer
    norms = tuple(branch.norm for branch in operands.branches)
    vectors = [getattr(norm, field) for norm in norms for field in VECTOR_NAMES]
    tensors = operands.differentiable()
    if routing.route(*tensors, *vectors, scale, operands.follower, buffer) != "plans":
        return None
    branches = tuple(
        Branch._make((*as_autocast(input, weight, bias), norm))
        for input, weight, bias, norm in operands.branches
    )
    if not all(_takes(unit, branch) for branch in branches):
        return None
    if len(norms) == 2 and running.share_memory(norms):
        return None
    device, shape = branches[0].input.device, unit.window.output_shape(branches[0].input.shape)
    recomputes = slopes is not None or (
        not rules.can_run_gram(unit.activation, True) and any(map(needs_gradient, tensors))
    )
    if not _fit_together(unit, operands, shape, recomputes):
        return None
    consumer = (
        None if operands.follower is None or recomputes else as_autocast(operands.follower)[0]
    )
    if consumer is not None and _kind(consumer) != ((shape[1], 1, 1), unit.dtype, device):
        consumer = None
    # A consumer saves its input, which must therefore not lie in a buffer that may be overwritten.
    if buffer is not None and (
        operands.follower is not None or not _holds(buffer, unit, shape, device)
    ):
        buffer = None
    return operands._replace(
        branches=branches,
        sample_scale=None if scale is None else scale.float().flatten().contiguous(),
        follower=consumer,
        slopes=None if slopes is None else slopes.flatten().expand(shape[1]).float().contiguous(),
        concat_buffer=buffer,
    )


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape[1:], tensor.dtype, tensor.device


def _holds(buffer: Tensor, unit: Unit, shape: tuple[int, ...], device: torch.device) -> bool:
    """True if the kernel can write the first output to its slice of the buffer."""
    channels = buffer.shape[1]
    return (
        (len(buffer), *_kind(buffer)) == (shape[0], (channels, *shape[2:]), unit.dtype, device)
        and aligned_dense(buffer) is buffer
        and channels % CHUNK == unit.concat_offset % CHUNK == 0
        and 0 <= unit.concat_offset <= channels - shape[1]
        and unit.narrow
        and not unit.carries
    )


def _is_warm(op: ConvNormOp | StemOp) -> bool:
    try:
        op.prepare()
    except CacheMiss as miss:  # a manifest from another GPU may list only the separate ops
        warnings.warn(f"A convolution and its norm run apart: {miss}", stacklevel=1)
        return False
    return True


def _takes(unit: Unit, branch: Branch) -> bool:
    input, weight, bias, _ = branch
    return (
        can_convolve(input, weight, bias, unit.window)
        and input.dtype == unit.dtype
        and is_channels_last(input)
        and not fits_both_formats(unit.window.output_shape(tuple(input.shape)))
        and 0 < len(input) * math.prod(input.shape[2:]) <= MAX_ROWS
    )


def _fit_together(unit: Unit, operands: Operands, shape: tuple[int, ...], recomputes: bool) -> bool:
    """`recomputes` says that backward computes the activation's input again, from one branch."""
    (first, *others), addend, scale = operands.branches, operands.addend, operands.sample_scale
    device, slopes = first.input.device, operands.slopes
    adds_first = operands.residual is not None or bool(others)
    if (recomputes and (adds_first or scale is not None)) or (
        adds_first and operands.post_add is not None
    ):
        return False
    return (
        all(
            (other.device, len(other), other.shape[2:]) == (device, shape[0], shape[2:])
            for other, *_ in others
        )
        and (
            addend is None
            or (
                (*addend.shape[:2], *(side * unit.enlarges for side in addend.shape[2:])) == shape
                and addend.dtype in (unit.dtype, torch.float32 if unit.is_widened else unit.dtype)
                and addend.device == device
            )
        )
        and (scale is None or (scale.numel(), scale.device) == (shape[0], device))
        and (slopes is None or (slopes.numel() in (1, shape[1]) and slopes.device == device))
    )


def _step_by_step(unit: Unit, operands: Operands) -> tuple[Any, ...]:
    residual, has_consumer = operands.residual, operands.follower is not None
    residual = residual.joined() if isinstance(residual, SplitResidual) else residual
    convolved = [unit.window.convolve(x, weight, bias) for x, weight, bias, _ in operands.branches]
    input, residual, *_ = *(x.float() if unit.is_widened else x for x in convolved), residual
    norms = tuple(branch.norm for branch in operands.branches)
    twin = unit.narrow + bool(unit.second) + (has_consumer and not unit.is_widened) > 1
    call = input, residual, norms, unit.activation, None, twin, False
    steps = Steps(operands.sample_scale, operands.post_add, operands.slopes)
    if unit.enlarges > 1:
        first = second = input + F.interpolate(residual, scale_factor=unit.enlarges)
    else:
        has_steps = any(each is not None for each in steps)
        results = joins.normalize(*call, steps) if has_steps else routing.normalize(*call)
        first, second = results if twin else (results, results)
    first = first.to(unit.dtype) if unit.is_widened and unit.narrow else first
    outputs = [first] * unit.narrow + [every((unit.spread,) * 2, second)] * bool(unit.second)
    if not has_consumer:
        return tuple(outputs)
    return *outputs, first if unit.second or unit.is_widened else second, None


def subsampled(stride: tuple[int, int], images: Tensor) -> Tensor:
    """The input of a strided shortcut, for a branch whose convolution has no stride."""
    if stride == (1, 1) or routing.route(images) != "plans":
        return every(stride, images)
    return run(SubsamplingOp(stride, images.shape), (images,))[0]


def follow(proxy: Tensor | None, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 consumer convolution, which leaves its input's gradient to the op before it."""
    if proxy is None:
        return torch.conv2d(input, weight, bias)
    return _convolve(input, weight, bias, POINTWISE._replace(filters=proxy.shape[1]), proxy=proxy)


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
    if plans_bias or source.tensor is not None or (SideStream.of(input) and not is_cached):
        return _convolve(input, weight, bias, window, plans_bias, source)
    return window.convolve(input, weight, bias)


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
            operands = input, weight, bias, proxy, kept
            return run(ConvolutionOp(window, operands, plans_bias, current_settings()), operands)[0]
    return window.convolve(input, weight, bias)


def stem(images: Tensor, weight: Tensor, window: Window) -> Tensor:
    """`torch.conv2d` with a channels-last result. The kernels cast the images as they read."""
    if routing.route(images, weight) == "plans" and images.dim() == 4:
        seen, weight = as_autocast(images[:0], weight)
        shape, is_float32 = tuple(images.shape), images.dtype == torch.float32
        problem = StemForward(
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
            and _is_warm(op)
        ):
            return run(op, (images, weight))[0]
    return window.convolve(images, weight)
