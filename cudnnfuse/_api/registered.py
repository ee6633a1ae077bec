"""The ops as tracers and dispatch modes see them. Eager calls avoid these, which cost more.

An operator that is differentiated may not mutate, so each call is a pure one followed by a small
one that moves the running statistics. To TorchDynamo a whole call is one composite node, where the
rewrite can recognise and extend it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.library import REVISION, Registered
from .._ops import Activation, Norm, Window, running
from .._ops.epilogue import Steps
from .._ops.norm.joined import NO_OUTLETS, JoinedOp, joined_problem, step_vectors
from .._ops.norm.passes import NormOp, traced_problem
from .._ops.norm.traced import PureNorm
from .._ops.stats.passes import PureStats, StatsOp
from .._planning import current_settings
from .._torch_private import group_named, is_recomputing

_NORMALIZE = Registered("normalize", PureNorm, first_saved=1)
_MOMENTS = Registered("moments", PureStats, first_saved=2)


def fused_norm(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None = None,
    twin: bool = False,
) -> Any:
    problem = traced_problem(input, residual is not None, norms, activation, pool)
    op = NormOp(problem, current_settings(), norms, twin)
    pure, tensors = PureNorm.of(op, input, residual)
    outputs, results = _NORMALIZE.run(op, op.operands(input, residual), pure, tensors)
    _count_batches(norms, results[2], input)
    return outputs if twin else outputs[0]


def joined_norm(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    steps: Steps,
) -> tuple[Tensor, ...]:
    """The output and, with a pool, its input. It saves what `joins.normalize` does."""
    plain = traced_problem(input, residual is not None, norms, activation, pool)
    problem = joined_problem(plain, plain.epilogue.with_steps(steps), NO_OUTLETS, 0)
    op, vectors = JoinedOp(problem, current_settings(), norms), step_vectors(steps, input)
    addend = residual if steps.post_add is None else steps.post_add
    pure, tensors = PureNorm.of(op, input, addend)
    operands = *op.operands(input, addend), *vectors, None
    outputs, results = _NORMALIZE.run(op, operands, pure, (*tensors, *vectors))
    _count_batches(norms, results[2], input)
    return outputs


def _count_batches(norms: tuple[Norm, ...], statistics: Tensor, input: Tensor) -> None:
    for norm, own in zip(norms, statistics.unbind(), strict=True):
        if norm.source == "batch":
            mean, var = own.unbind()
            count_batch(norm, mean, var, norm.group is not None or bool(input.numel() == 0))


def moments(input: Tensor) -> tuple[Tensor, ...]:
    pure = PureStats.of(input)
    return _MOMENTS.run(StatsOp(input, current_settings(), *pure), (input,), pure, (input,))[0]


def count_batch(norm: Norm, mean: Tensor, unbiased_var: Tensor, may_be_empty: bool) -> None:
    if norm.mean is not None or norm.counter is not None:
        batch = mean.detach(), unbiased_var.detach(), may_be_empty
        update_running(norm.mean, norm.var, norm.counter, *batch, norm.momentum)


@torch.library.custom_op(
    "cudnnfuse::update_running", mutates_args=("running_mean", "running_var", "counter")
)
def update_running(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    mean: Tensor,
    unbiased_var: Tensor,
    may_be_empty: bool,
    momentum: float | None,
) -> None:
    if not is_recomputing():  # tested here, since a tracer would test only once
        norm = Norm("batch", None, None, running_mean, running_var, counter, momentum)
        running.check_buffers(norm, len(mean), mean.device)
        running.commit(norm, mean, unbiased_var, may_be_empty)


_NORM = (
    "str {0}source, Tensor? {0}weight, Tensor? {0}bias, Tensor({0}m!)? {0}mean, "
    "Tensor({0}v!)? {0}var, Tensor({0}c!)? {0}counter, float? {0}momentum, float {0}eps, "
    "str {0}group"
)
_ARGUMENTS = (
    "Tensor input, Tensor? residual, str activation, float slope, int[] pool, "
    f"{_NORM.format('')}, {_NORM.format('residual_')}, "
    "Tensor? sample_scale, Tensor? post_add, Tensor? slopes"
)
_NO_NORM = ("", None, None, None, None, None, None, 0.0, "")


def pack(
    input: Any,
    residual: Any,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    sample_scale: Any = None,
    post_add: Any = None,
    slopes: Any = None,
) -> tuple[Any, ...]:
    """The ops' arguments. Graph nodes may stand in for tensors."""
    window = [] if pool is None else [*pool.size, *pool.stride, *pool.padding]
    second = _pack_norm(norms[1]) if len(norms) == 2 else _NO_NORM
    name, slope = activation
    steps = sample_scale, post_add, slopes
    return input, residual, name, slope, window, *_pack_norm(norms[0]), *second, *steps


def _pack_norm(norm: Norm) -> tuple[Any, ...]:
    source, weight, bias, mean, var, counter, momentum, eps, _, group = norm
    name = "" if group is None else group.group_name
    return source, weight, bias, mean, var, counter, momentum, eps, name


def unpack(
    arguments: Sequence[Any],
) -> tuple[Any, Any, tuple[Norm, ...], Activation, Window | None]:
    input, residual, name, slope, window, *rest = arguments[: -len(Steps._fields)]
    norms = tuple(
        Norm(*fields)._replace(group=group_named(group) if group else None)
        for *fields, group in (rest[: len(_NO_NORM)], rest[len(_NO_NORM) :])
        if fields[0]
    )
    pairs = list(zip(window[::2], window[1::2], strict=True))
    pool = Window(pairs[0], pairs[1], pairs[2]) if pairs else None
    return input, residual, norms, Activation(name, slope), pool


def unpack_steps(arguments: Sequence[Any]) -> Steps:
    return Steps(*arguments[-len(Steps._fields) :])


def _run_packed(*arguments: Any, twin: bool = False) -> Any:
    steps = unpack_steps(arguments)
    if all(operand is None for operand in steps):
        return fused_norm(*unpack(arguments), twin=twin)
    (output,) = joined_norm(*unpack(arguments), steps)
    return (output, output) if twin else output


_library = torch.library.Library("cudnnfuse", "FRAGMENT")


def _define(name: str, signature: str, function: Callable[..., Any]) -> Any:
    name = f"{name}_{REVISION}"
    _library.define(name + signature)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.cudnnfuse, name).default


FUSED_NORM = _define("fused_norm", f"({_ARGUMENTS}) -> Tensor", _run_packed)
FUSED_NORM_TWICE = _define(
    "fused_norm_twice",
    f"({_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda *arguments: _run_packed(*arguments, twin=True),
)
BN_STATS = _define("bn_stats", "(Tensor input) -> (Tensor, Tensor)", moments)
