"""Runs the streaming ops for a captured graph.

The real tensors may differ from the traced ones, so torch runs whatever no plan supports. Dispatch
modes make no difference here, because a checkpoint must save the same tensors when it recomputes.
"""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._ir import Expr, evaluate, is_printable, symbol, symbols
from .._kernels.layout import MAX_REMEMBERED, as_dense, fits_both_formats, is_channels_last
from .._kernels.stream import MAX_PIXELS, RANKS, Operand, geometry_of, operand_of, upsampling
from .._ops import IDENTITY, Activation, Norm, Source, pointwise, pool, resize
from .._ops.common.formulas import widened
from .._ops.concat_slice import ConcatSliceOp, slice_problem
from .._ops.norm_pointwise import INPUT, NormPointwise, NormPointwiseOp
from .._ops.pointwise import Pointwise, PointwiseOp
from .._ops.pool import Pool, Pooling
from .._ops.resize import Padding, PadMode, Upsampling
from .._ops.upsample_add import upsample_add
from .._planning import current_settings
from .._torch_private import is_plain_tensor, reshaped
from . import routing

MAX_OPERANDS = len(pointwise.NAMES)
OUTPUT = symbol("output")

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_channels_last_image(tensor: Tensor) -> bool:
    """True for sequences, images or volumes that are channels-last and in no other format.

    They may be fake.
    """
    return (
        tensor.dim() in RANKS
        and tensor.dtype in _FLOATS
        and not fits_both_formats(tensor.shape)
        and is_channels_last(tensor)
    )


def is_supported(images: Tensor, *others: Tensor | None) -> bool:
    if not (_are_plain(images, *others) and is_channels_last_image(images)):
        return False
    return _has_kernel_sizes(images.shape)


def _are_plain(*tensors: Tensor | None) -> bool:
    is_plain = all(each is None or is_plain_tensor(each) for each in tensors)
    return is_plain and routing.route() != "torch operations"


def _has_kernel_sizes(shape: Sequence[int]) -> bool:
    batch, channels, *sides = shape
    return 0 not in shape and batch * max(math.prod(sides), channels) <= MAX_PIXELS


def data_dtype(dtypes: set[torch.dtype]) -> torch.dtype | None:
    """The one dtype, or the 16-bit one that is mixed with fp32."""
    smallest, *others = sorted(dtypes, key=lambda dtype: dtype.itemsize)
    return smallest if smallest in _FLOATS and others in ([], [torch.float32]) else None


class _Kind(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@lru_cache(MAX_REMEMBERED)
def _problem(
    expression: Expr,
    kinds: tuple[_Kind, ...],
    dtype: torch.dtype,
    op: str,
    source: Source | None,
    sides: tuple[int, ...],
) -> Pointwise | None:
    """The expression, with the types of these tensors. `source` is that of the norm in it."""
    data, devices = data_dtype({dtype, *(x.dtype for x in kinds)}), {x.device for x in kinds}
    rank = max(len(each.shape) for each in kinds)
    if not data or len(devices) > 1 or len(kinds) > MAX_OPERANDS or rank not in RANKS:
        return None
    shapes = [(1,) * (rank - len(each.shape)) + tuple(each.shape) for each in kinds]
    for node in pointwise.loads(expression):
        at, geometry = symbols(expression).index(node.args[0]), geometry_of(node)
        if len(kinds[at].shape) != rank or not (geometry or node.op is upsampling):
            return None
        batch, channels, *own = kinds[at].shape
        loaded = (
            geometry.target if geometry else map(operator.mul, own, node.attribute.of_rank(rank))
        )
        shapes[at] = batch, channels, *loaded
    shape = tuple(map(max, zip(*shapes, (1, 1, *(sides or [1] * (rank - 2))), strict=True)))
    types = []
    for each, kind in zip(shapes, kinds, strict=True):
        is_vector = set(each[2:]) == {1} and each[0] in (1, shape[0]) and each[1] in (1, shape[1])
        if not (is_vector or each == shape):
            return None
        axes: Any = "nchw" if not is_vector else "c" if each[0] == 1 else "nc"
        types.append(Operand("", axes, "data" if kind.dtype == data else "float32"))
    expression, result = pointwise.typed(expression, types), "data" if dtype == data else "float32"
    if pointwise.obstacle(expression, shape, source is not None):
        return None
    if not pointwise.has_one_format(expression, shape):
        return None
    if not (is_printable(expression) and all(map(math.prod, shapes)) and _has_kernel_sizes(shape)):
        return None
    fields: dict[str, Any] = {"expression": expression, "result": result}
    if source:
        return NormPointwise(shape, data, kinds[0].device, **fields, source=source)
    return Pointwise(shape, data, kinds[0].device, **fields, op=op)


def _problem_and_operands(
    expression: Expr,
    tensors: Sequence[Tensor],
    dtype: torch.dtype,
    op: str,
    source: Source | None = None,
    sides: tuple[int, ...] = (),
) -> tuple[Pointwise, list[Tensor]] | None:
    """Each vector gets the shape that a plan reads. `sides` are needed if no operand has them."""
    kinds = tuple([_Kind(each.shape, each.dtype, each.device) for each in tensors])
    problem = (
        _problem(expression, kinds, dtype, op, source, sides) if _are_plain(*tensors) else None
    )
    if problem is None:
        return None
    operands, (batch, channels) = [], problem.shape[:2]
    for node, tensor in zip(problem.operands, tensors, strict=True):
        axes = operand_of(node).axes
        if axes == "c":
            tensor = tensor.reshape(-1).expand(channels)
        elif axes == "nc":
            tensor = tensor.reshape(batch, -1).expand(batch, channels)
        elif not is_channels_last(tensor):  # torch's result could have another format
            return None
        operands.append(tensor)
    return problem, operands


def _planned(
    expression: Expr,
    tensors: Sequence[Tensor],
    dtype: torch.dtype,
    op: str,
    sides: tuple[int, ...] = (),
) -> Tensor | None:
    if found := _problem_and_operands(expression, tensors, dtype, op, sides=sides):
        problem, operands = found
        return run(PointwiseOp(problem, current_settings()), operands)[0]
    return None


def apply(
    expression: Expr, tensors: Sequence[Tensor], dtype: torch.dtype, op: str = "pointwise"
) -> Tensor:
    """The expression of the tensors, which are in the order of its symbols, rounded once."""
    if (output := _planned(expression, tensors, dtype, op)) is not None:
        return output
    values = dict(zip(symbols(expression), map(widened, tensors), strict=True))
    return evaluate(expression, values).to(dtype)


def into_slice(
    expression: Expr,
    tensors: Sequence[Tensor],
    dtype: torch.dtype,
    buffer: Tensor,
    offset: int,
    are_dense: Sequence[bool],
) -> tuple[Tensor, ...]:
    """`apply`, into a concat buffer from that channel on. `ConcatSliceOp` describes the outputs."""
    if found := _problem_and_operands(expression, tensors, dtype, "pointwise"):
        (whole, operands), channels = found, buffer.shape[1]
        batch, own, *sides = whole.shape
        expected = (batch, channels, *sides), dtype, whole.device
        if (buffer.shape, buffer.dtype, buffer.device) == expected and offset + own <= channels:
            problem = slice_problem(whole, offset, channels, any(are_dense))
            op = ConcatSliceOp(problem, current_settings(), offset, are_dense)
            return run(op, (*operands, buffer))
    return (apply(expression, tensors, dtype),) * (1 + len(are_dense))


def normalize(
    expression: Expr, tensors: Sequence[Tensor], norm: Norm, dtype: torch.dtype
) -> Tensor:
    """`apply`, with the norm of the first tensor in its place. The norm is this rank's own."""
    found = _are_plain(norm.weight) and _problem_and_operands(
        expression, tensors, dtype, "", norm.source
    )
    if found and isinstance(found[0], NormPointwise):
        op = NormPointwiseOp(found[0], current_settings(), norm)
        return run(op, (*found[1], norm.weight, norm.bias))[0]
    normalised = routing.normalize(tensors[0], None, (norm,), IDENTITY)
    return apply(expression, (normalised, *tensors[1:]), dtype)


def upsample_and_add(
    terms: Sequence[Tensor],
    upsamplings: tuple[Upsampling, ...],
    activation: Activation,
    dtype: torch.dtype,
) -> Tensor:
    """The activation of a sum of one or more images, each with its own upsampling."""
    terms, upsamplings = resize.with_whole_factors(terms, upsamplings)
    if upsamplings == (resize.UNCHANGED,):
        return activation.apply(terms[0]).to(dtype)
    sources = tuple([each.shape[2:] for each in terms])
    sides = upsamplings[0].sides(sources[0]) or ()
    if all(map(math.prod, sources)) and all(sides):
        expression = upsample_add(upsamplings, sources, activation)
        op = "upsample_add" if terms[1:] else "pointwise"
        if (output := _planned(expression, terms, dtype, op, sides)) is not None:
            return output
    upsampled = map(Upsampling.in_torch, upsamplings, map(widened, terms))
    return activation.apply(reduce(operator.add, upsampled)).to(dtype)


def interpolate_channels_first(input: Tensor, upsampling: Upsampling, dtype: torch.dtype) -> Tensor:
    """Each feature map is an image of one channel, and so is channels-last too."""
    if not (input.is_contiguous() and input.numel()):
        return upsampling.in_torch(widened(input)).to(dtype)
    maps = input.view(-1, 1, *input.shape[2:])
    output = upsample_and_add([maps], (upsampling,), IDENTITY, dtype)
    return reshaped(output, *input.shape[:2], *output.shape[2:])


@lru_cache(MAX_REMEMBERED)
def _padding(sides: torch.Size, margins: tuple[int, ...], mode: PadMode, value: float) -> Expr:
    return resize.PADDINGS[mode](symbol("x"), attribute=Padding.of(sides, margins, value))


def pad(input: Tensor, margins: tuple[int, ...], mode: PadMode, value: float) -> Tensor:
    """`F.pad` of the spatial axes."""
    output = _planned(
        _padding(input.shape[2:], margins, mode, value), [input], input.dtype, "pointwise"
    )
    return F.pad(input, margins, mode, value or None) if output is None else output


def saved(expression: Expr, needs_gradient: Sequence[bool]) -> list[Expr]:
    """Those of its symbols, and `OUTPUT`, whose tensors backward reads."""
    own = symbols(expression)
    typed = pointwise.typed(expression, [operand_of(INPUT)] * len(own))
    problem = Pointwise((0, 0, 0, 0), torch.float32, torch.device("cpu"), expression=typed)
    by_name = dict(zip(pointwise.NAMES, own, strict=False), output=OUTPUT)
    return [by_name[name] for name in problem.backward_for(tuple(needs_gradient)).saved]


_pool_problem = lru_cache(MAX_REMEMBERED)(Pool.of)


def _pooled(kind: Any, input: Tensor, pooling: Pooling) -> Tensor | None:
    if is_supported(input):
        problem = _pool_problem(kind, pooling, tuple(input.shape), input.dtype, input.device)
        if min(problem.output_shape) > 0 and problem.max_pixels <= MAX_PIXELS:
            return run(PointwiseOp(problem, current_settings()), (input,))[0]
    return None


def average_pool(input: Tensor, pooling: Pooling) -> Tensor:
    output = _pooled(pool.avg_pool, input, pooling)
    if output is not None:
        return output
    if not (any(pooling.padding) and is_channels_last(input)):
        return pool.torch_avg_pool(input, pooling)
    # On a GPU, torch 2.11's gradient is wrong for channels-last data with padding.
    return as_dense(pool.torch_avg_pool(input.contiguous(), pooling), channels_last=True)


def max_pool(input: Tensor, pooling: Pooling) -> Tensor:
    output = _pooled(pool.max_pool, input, pooling)
    return pool.torch_max_pool(input, pooling) if output is None else output
