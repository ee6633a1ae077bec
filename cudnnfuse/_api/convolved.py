"""A convolution and its norm as one op. Where no plan takes the operands, they run one by one."""

import math
import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.gemm.matrices import ELEMENTS, MAX_ROWS, every
from .._kernels.layout import fits_both_formats
from .._ops import Window, is_channels_last, running
from .._ops.bias import BiasCopyEpilogue
from .._ops.conv.passes import ConvolutionOp
from .._ops.conv.subsampling import SubsamplingOp
from .._ops.conv_norm.halves import Carried, Halves
from .._ops.conv_norm.passes import Operands, Unit, UnitOp
from .._ops.conv_norm.problem import POINTWISE, Branch
from .._ops.epilogue import Steps
from .._ops.lateral import LateralOp
from .._ops.stem.passes import StemOp
from .._ops.stem.problem import StemForward, is_stem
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
    """If not, torch says best what is wrong."""
    parameters = (weight,) if bias is None else (weight, bias)
    return (
        input.dim() == 4
        and all((t.dtype, t.device) == (input.dtype, input.device) for t in parameters)
        and (bias is None or bias.shape == (window.filters,))
        and weight.shape == (window.filters, input.shape[1] / window.groups, *window.size)
        and min(window.output_shape(tuple(input.shape))[1:]) > 0
    )


def convolve_and_normalize(unit: Unit, operands: Operands) -> tuple[Any, ...]:
    """The unit's outputs. With a follower, then that one's input, and the tap or None.

    A unit that `carries` may give a `Carried` as its second, which only a unit's residual can be.
    """
    carried = operands.residual if isinstance(operands.residual, Carried) else None
    own = operands._replace(residual=carried.stand_in) if carried else operands
    if not (planned := _planned(unit, own, carried and carried.halves)):
        return _step_by_step(unit, own._replace(residual=carried.whole()) if carried else own)
    op, tensors = planned
    outputs: tuple[Any, ...] = run(op, tensors)
    if unit.carries:
        narrow, stand_in, *tap, remainder = outputs
        outputs = narrow, Carried(stand_in, Halves(narrow, remainder)), *tap
    if op.follower_shape:
        return *outputs[:-1], outputs[0], outputs[-1]
    return outputs if operands.follower is None else (*outputs, outputs[0], None)


def _planned(unit: Unit, operands: Operands, halves: Halves | None) -> tuple[UnitOp, Any] | None:
    vectors = [vector for branch in operands.branches for vector in branch.norm[1:5]]
    if routing.route(*operands.flat(), *vectors) != "plans":
        return None
    branches = tuple(
        Branch._make((*as_autocast(*each[:3]), each.norm)) for each in operands.branches
    )
    if not all(_takes(unit, branch) for branch in branches):
        return None
    input = branches[0].input
    shape = unit.window.output_shape(tuple(input.shape))
    if not _fit_together(unit, operands._replace(branches=branches), shape):
        return None
    scale, follower = operands.sample_scale, operands.follower
    if follower is not None:
        follower = as_autocast(follower)[0]
        is_usable = (follower.shape[1:], follower.dtype) == ((shape[1], 1, 1), unit.dtype)
        follower = follower if is_usable and follower.device == input.device else None
    scale = None if scale is None else scale.float().flatten().contiguous()
    operands = Operands(branches, operands.residual, scale, operands.tap, follower)
    op = (LateralOp if unit.enlarges > 1 else UnitOp)(unit, operands, current_settings(), halves)
    # The unit only reads the follower's weight. As an operand, that weight would make autograd run
    # the unit's backward whenever its own gradient is asked for.
    return (op, operands._replace(follower=None).flat()) if _is_warm(op) else None


def _is_warm(op: UnitOp | StemOp) -> bool:
    try:
        op.prepare()
    except CacheMiss as miss:  # a manifest from another GPU has only the plans of the single steps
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


def _fit_together(unit: Unit, operands: Operands, shape: tuple[int, ...]) -> bool:
    (first, *others), residual, scale = operands[:3]
    device, norms = first.input.device, tuple(branch.norm for branch in operands.branches)
    dtypes = unit.dtype, torch.float32 if unit.is_widened else unit.dtype
    return (
        all(
            (other.device, len(other), other.shape[2:]) == (device, shape[0], shape[2:])
            for other, *_ in others
        )
        and (
            residual is None
            or (
                (*residual.shape[:2], *(side * unit.enlarges for side in residual.shape[2:]))
                == shape
                and residual.dtype in dtypes
                and residual.device == device
            )
        )
        and (scale is None or (scale.numel(), scale.device) == (shape[0], device))
        and not (others and running.share_memory(norms))
    )


def _step_by_step(unit: Unit, operands: Operands) -> tuple[Any, ...]:
    branches, residual, scale, _, follower = operands
    convolved = [unit.window.convolve(*branch[:3]) for branch in branches]
    input, residual, *_ = *(x.float() if unit.is_widened else x for x in convolved), residual
    norms = tuple(branch.norm for branch in branches)
    twin = unit.narrow + bool(unit.second) + (follower is not None and not unit.is_widened) > 1
    call = input, residual, norms, unit.activation, None, twin, False
    if unit.enlarges > 1:
        first = second = input + F.interpolate(residual, scale_factor=unit.enlarges)
    else:
        results = (
            routing.normalize(*call) if scale is None else joins.normalize(*call, Steps(scale))
        )
        first, second = results if twin else (results, results)
    first = first.to(unit.dtype) if unit.is_widened and unit.narrow else first
    outputs = [first] * unit.narrow + [every((unit.spread,) * 2, second)] * bool(unit.second)
    if follower is None:
        return tuple(outputs)
    return *outputs, first if unit.second or unit.is_widened else second, None


def subsampled(stride: tuple[int, int], images: Tensor) -> Tensor:
    """The input of a strided shortcut, for a branch whose convolution has no stride."""
    if stride == (1, 1) or routing.route(images) != "plans":
        return every(stride, images)
    return run(SubsamplingOp(stride, images.shape), (images,))[0]


def follow(tap: Tensor | None, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution of a unit's result, which leaves its input's gradient to that unit."""
    if tap is None:
        return torch.conv2d(input, weight, bias)
    return _convolve(input, weight, bias, POINTWISE._replace(filters=tap.shape[1]), tap=tap)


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
    maps, (bias,) = _convolve(input, weight, None, window, False, source), as_autocast(bias)
    epilogue = BiasCopyEpilogue(bias, current_settings())
    (result,) = run(epilogue, (maps, bias))
    set_copy_epilogue(epilogue, result)
    return result


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    plans_bias: bool = False,
    source: Source = NO_SOURCE,
    tap: Tensor | None = None,
) -> Tensor:
    if routing.route(input, weight, bias, source.tensor) == "plans":
        input, weight, bias = as_autocast(input, weight, bias)
        if can_convolve(input, weight, bias, window):
            (whole, first), kept = source, None
            if whole is not None and whole.dtype == input.dtype:
                kept = whole.narrow(1, first, input.shape[1])
            operands = input, weight, bias, tap, kept
            return run(ConvolutionOp(window, operands, plans_bias, current_settings()), operands)[0]
    return window.convolve(input, weight, bias)


def stem(images: Tensor, weight: Tensor, window: Window) -> Tensor:
    """`torch.conv2d` with a channels-last result. The kernels cast the images as they read."""
    if routing.route(images, weight) == "plans" and images.dim() == 4:
        seen, weight = as_autocast(images[:0], weight)
        shape, is_wide = tuple(images.shape), images.dtype == torch.float32
        problem = StemForward(shape, weight.dtype, images.device, window=window, wide=is_wide)
        op = StemOp(problem, current_settings())
        if (
            can_convolve(seen, weight, None, window)
            and is_stem(problem.channels, window)
            and weight.dtype in ELEMENTS
            and (is_wide or images.dtype == weight.dtype)
            and not images.requires_grad
            and 0 < math.prod(problem.packed_shape[:3]) <= MAX_ROWS
            and _is_warm(op)
        ):
            return run(op, (images, weight))[0]
    return window.convolve(images, weight)
