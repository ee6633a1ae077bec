"""The ops as tracers and dispatch modes see them. Eager calls avoid these, which cost more.

An operator that is differentiated may not mutate, so each call is a pure operator followed by one
that updates the running statistics. To TorchDynamo a whole call is one composite node, where the
rewrite can recognise and extend it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._autograd.library import REVISION, Registered
from .._ops import Activation, Norm, Window
from .._ops.common import running
from .._ops.norm.call import Call, traced_problem
from .._ops.norm.outputs import NormOutputs
from .._ops.norm.passes import NormOp
from .._ops.norm.traced import PureNorm
from .._ops.stats import PureStats, StatsOp
from .._planning import current_settings
from .._torch_private import group_named, is_recomputing

_NORMALIZE = Registered("normalize", PureNorm, first_saved=1)
_MOMENTS = Registered("moments", PureStats, first_saved=2)


def run_norm(call: Call) -> tuple[Tensor, ...]:
    """It saves what the plans' route does, since a checkpoint may recompute on either route.

    An operator's results cannot alias, so ranges of channels are views and no buffer is written.
    """
    input, norms, wanted = call.input, call.norms, call.outputs
    if is_dynamo_compiling() and not (call.epilogue.has_steps or wanted.pool_input):
        packed = pack(input, call.residual, norms, call.activation, call.pool)
        if norms[0].num_groups:
            output = FUSED_GROUP_NORM(*packed, norms[0].num_groups, list(norms[0].shifts))
        else:
            output = FUSED_NORM(*packed)
        return wanted.from_output(output, None)
    own = NormOutputs(pool_input=wanted.pool_input, two_aliases=wanted.two_aliases)
    call = call._replace(outputs=own, concat_buffer=None)
    plain = traced_problem(input, call.residual is not None, norms, call.activation, call.pool)
    op = NormOp(call.problem(plain), current_settings(), norms, own)
    operands = op.operands(input, call.residual, call.extra_operands())
    outputs, results = _NORMALIZE.run(op, operands, *PureNorm.of(op, operands))
    for norm, statistics in zip(norms, results[2].unbind(), strict=True):
        if norm.source == "batch":
            mean, var = statistics.unbind()
            count_batch(norm, mean, var, norm.group is not None or bool(input.numel() == 0))
    return wanted.from_output(outputs[0], None) if wanted.spans else outputs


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
    if not is_recomputing():  # tested at run time, since a tracer would test only once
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
    f"{_NORM.format('')}, {_NORM.format('residual_')}"
)
_NO_NORM = ("", None, None, None, None, None, None, 0.0, "")


def pack(
    input: Any, residual: Any, norms: tuple[Norm, ...], activation: Activation, pool: Window | None
) -> tuple[Any, ...]:
    """The arguments of `FUSED_NORM`. Graph nodes may stand in for tensors."""
    window = [] if pool is None else [*pool.size, *pool.stride, *pool.padding]
    second = _pack_norm(norms[1]) if len(norms) == 2 else _NO_NORM
    name, slope = activation
    return input, residual, name, slope, window, *_pack_norm(norms[0]), *second


def _pack_norm(norm: Norm) -> tuple[Any, ...]:
    source, weight, bias, mean, var, counter, momentum, eps, _, group = norm[:10]
    name = "" if group is None else group.group_name
    return source, weight, bias, mean, var, counter, momentum, eps, name


def unpack(
    arguments: Sequence[Any],
) -> tuple[Any, Any, tuple[Norm, ...], Activation, Window | None]:
    input, residual, name, slope, window, *rest = arguments
    norms = tuple(
        Norm(*fields)._replace(group=group_named(group) if group else None)
        for *fields, group in (rest[: len(_NO_NORM)], rest[len(_NO_NORM) :])
        if fields[0]
    )
    pairs = list(zip(window[::2], window[1::2], strict=True))
    pool = Window(pairs[0], pairs[1], pairs[2]) if pairs else None
    return input, residual, norms, Activation(name, slope), pool


def unpack_group_norm(
    arguments: Sequence[Any],
) -> tuple[Any, Any, tuple[Norm, ...], Activation, Window | None]:
    """From the arguments of `FUSED_GROUP_NORM`: those of `FUSED_NORM`, the groups, the shifts."""
    *packed, num_groups, shifts = arguments
    input, residual, norms, activation, pool = unpack(packed)
    first, *rest = (norm._replace(num_groups=int(num_groups)) for norm in norms)
    return input, residual, (first._replace(shifts=tuple(shifts)), *rest), activation, pool


_library = torch.library.Library("cudnnfuse", "FRAGMENT")


def _define(name: str, signature: str, function: Callable[..., Any]) -> Any:
    name = f"{name}_{REVISION}"
    _library.define(name + signature)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.cudnnfuse, name).default


FUSED_NORM = _define(
    "fused_norm", f"({_ARGUMENTS}) -> Tensor", lambda *packed: run_norm(Call(*unpack(packed)))[0]
)
FUSED_GROUP_NORM = _define(
    "fused_group_norm",
    f"({_ARGUMENTS}, SymInt num_groups, Tensor[] shifts) -> Tensor",
    lambda *packed: run_norm(Call(*unpack_group_norm(packed)))[0],
)
BN_STATS = _define("bn_stats", "(Tensor input) -> (Tensor, Tensor)", moments)
