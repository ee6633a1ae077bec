"""Runs the streaming ops for a captured graph.

The real tensors may differ from the traced ones, so torch runs whatever no plan supports. Dispatch
modes make no difference here, because a checkpoint must save the same tensors when it recomputes.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._ir import Expr, evaluate, is_printable, symbol, symbols
from .._kernels.layout import MAX_REMEMBERED, fits_both_formats, is_channels_last
from .._kernels.stream import MAX_PIXELS, Operand, operand_of, upsampling
from .._ops import IDENTITY, Norm, Source, pointwise, pool
from .._ops.common.formulas import widened
from .._ops.norm_pointwise import INPUT, NormPointwise, NormPointwiseOp
from .._ops.pointwise import Pointwise, PointwiseOp
from .._ops.pool import Pool, Pooling
from .._planning import current_settings
from .._torch_private import is_plain_tensor
from . import routing

MAX_OPERANDS = len(pointwise.NAMES)
OUTPUT = symbol("output")

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_channels_last_image(tensor: Tensor) -> bool:
    """True for images that are channels-last and in no other format. They may be fake."""
    return (
        tensor.dim() == 4
        and tensor.dtype in _FLOATS
        and not fits_both_formats(tensor.shape)
        and is_channels_last(tensor)
    )


def plans_take(images: Tensor, *others: Tensor | None) -> bool:
    if not (_are_plain(images, *others) and is_channels_last_image(images)):
        return False
    return _has_kernel_sizes(images.shape)


def _are_plain(*tensors: Tensor | None) -> bool:
    is_plain = all(each is None or is_plain_tensor(each) for each in tensors)
    return is_plain and routing.route() != "torch operations"


def _has_kernel_sizes(shape: Sequence[int]) -> bool:
    batch, channels, height, width = shape
    return 0 not in shape and batch * max(height * width, channels) <= MAX_PIXELS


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
    expression: Expr, kinds: tuple[_Kind, ...], dtype: torch.dtype, op: str, source: Source | None
) -> Pointwise | None:
    """The expression, with the types of these tensors. `source` is that of the norm in it."""
    data, devices = data_dtype({dtype, *(x.dtype for x in kinds)}), {x.device for x in kinds}
    shapes = [(1,) * (4 - len(each.shape)) + tuple(each.shape) for each in kinds]
    for node in pointwise.loads(expression):
        at = symbols(expression).index(node.args[0]) if node.op is upsampling else None
        if at is None or len(kinds[at].shape) != 4:
            return None
        batch, channels, height, width = kinds[at].shape
        shapes[at] = batch, channels, height * node.attribute.down, width * node.attribute.across
    if not data or len(devices) > 1 or len(kinds) > MAX_OPERANDS or max(map(len, shapes)) > 4:
        return None
    shape = tuple(map(max, zip(*shapes, strict=True)))
    types = []
    for own, kind in zip(shapes, kinds, strict=True):
        is_vector = own[2:] == (1, 1) and own[0] in (1, shape[0]) and own[1] in (1, shape[1])
        if not (is_vector or own == shape):
            return None
        axes: Any = "nchw" if not is_vector else "c" if own[0] == 1 else "nc"
        types.append(Operand("", axes, "data" if kind.dtype == data else "float32"))
    expression, result = pointwise.typed(expression, types), "data" if dtype == data else "float32"
    if fits_both_formats(shape) or pointwise.obstacle(expression, shape, source is not None):
        return None
    if not (is_printable(expression) and all(map(math.prod, shapes)) and _has_kernel_sizes(shape)):
        return None
    fields: dict[str, Any] = {"expression": expression, "result": result}
    if source:
        return NormPointwise(shape, data, kinds[0].device, **fields, source=source)
    return Pointwise(shape, data, kinds[0].device, **fields, op=op)


def _posed(
    expression: Expr, tensors: Sequence[Tensor], dtype: torch.dtype, op: str, source: Source | None
) -> tuple[Pointwise, list[Tensor]] | None:
    """The problem, and the tensors with each vector in the shape that a plan reads."""
    kinds = tuple([_Kind(each.shape, each.dtype, each.device) for each in tensors])
    problem = _problem(expression, kinds, dtype, op, source) if _are_plain(*tensors) else None
    if problem is None:
        return None
    operands, (batch, channels, _, _) = [], problem.shape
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


def apply(
    expression: Expr, tensors: Sequence[Tensor], dtype: torch.dtype, op: str = "pointwise"
) -> Tensor:
    """The expression of the tensors, which are in the order of its symbols, rounded once."""
    if posed := _posed(expression, tensors, dtype, op, None):
        return run(PointwiseOp(posed[0], current_settings()), posed[1])[0]
    values = dict(zip(symbols(expression), map(widened, tensors), strict=True))
    return evaluate(expression, values).to(dtype)


def normalize(
    expression: Expr, tensors: Sequence[Tensor], norm: Norm, dtype: torch.dtype
) -> Tensor:
    """`apply`, with the norm of the first tensor in its place. The norm is this rank's own."""
    posed = _are_plain(norm.weight) and _posed(expression, tensors, dtype, "", norm.source)
    if posed and isinstance(posed[0], NormPointwise):
        op = NormPointwiseOp(posed[0], current_settings(), norm)
        return run(op, (*posed[1], norm.weight, norm.bias))[0]
    normalised = routing.normalize(tensors[0], None, (norm,), IDENTITY)
    return apply(expression, (normalised, *tensors[1:]), dtype)


def saved(expression: Expr, needs_gradient: Sequence[bool]) -> list[Expr]:
    """Those of its symbols, and `OUTPUT`, whose tensors backward reads."""
    own = symbols(expression)
    typed = pointwise.typed(expression, [operand_of(INPUT)] * len(own))
    problem = Pointwise((0, 0, 0, 0), torch.float32, torch.device("cpu"), expression=typed)
    by_name = dict(zip(pointwise.NAMES, own, strict=False), output=OUTPUT)
    return [by_name[name] for name in problem.backward_for(tuple(needs_gradient)).saved]


_pool_problem = lru_cache(MAX_REMEMBERED)(Pool.of)


def _pooled(kind: Any, input: Tensor, pooling: Pooling) -> Tensor | None:
    if plans_take(input):
        problem = _pool_problem(kind, pooling, tuple(input.shape), input.dtype, input.device)
        if min(problem.output_shape) > 0 and problem.max_pixels <= MAX_PIXELS:
            return run(PointwiseOp(problem, current_settings()), (input,))[0]
    return None


def average_pool(input: Tensor, pooling: Pooling) -> Tensor:
    output = _pooled(pool.avg_pool, input, pooling)
    return F.avg_pool2d(input, *pooling) if output is None else output


def max_pool(input: Tensor, pooling: Pooling) -> Tensor:
    size, stride, padding, ceil_mode, _ = pooling
    if (output := _pooled(pool.max_pool, input, pooling)) is None:
        return F.max_pool2d(input, size, stride, padding, ceil_mode=ceil_mode)
    return output
