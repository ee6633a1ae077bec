"""Sends a checked call to the plans, to registered ops for a tracer, or to torch operations."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._autograd import run
from .._kernels.layout import fits_both_formats
from .._ops import IDENTITY, Activation, Norm, Window, is_channels_last, running
from .._ops.epilogue.description import MAX_WINDOW_PLACES
from .._ops.norm import reference
from .._ops.norm.call import Call, describe, has_outside_moments, recall
from .._ops.norm.joined import ONCE, TWICE
from .._ops.norm.passes import NormOp
from .._ops.norm.problem import Extras
from .._ops.op import Tensors
from .._planning import current_settings
from .._torch_private import (
    has_dispatch_mode,
    is_exporting,
    is_jit_tracing,
    is_ordinary_call,
    is_plain_tensor,
    is_transforming,
)
from . import registered

Route = Literal["plans", "registered ops", "torch operations"]

_BATCH_THEN_RUNNING = "batch", "running"


def route(*tensors: Tensor | None) -> Route:
    """How the call must run for any tracer to follow it."""
    if is_exporting() or is_transforming():  # first, since a compiled `jvp` needs torch operations
        return "torch operations"
    if is_dynamo_compiling():
        return "registered ops"
    if is_jit_tracing():
        return "torch operations"
    if has_dispatch_mode():
        return "registered ops"
    for tensor in tensors:
        if tensor is not None and not is_plain_tensor(tensor):
            return "torch operations"
    return "plans"


def normalize(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None = None,
    twin: bool = False,
    undisturbed: bool = False,
    input_activation: Activation = IDENTITY,
) -> Any:
    """`run_norm` for a call with one output, or with two aliases of it if `twin` is set."""
    outlets = TWICE if twin else ONCE
    # Most calls are like an earlier one that `run_norm` sent to the plans, and can skip its tests.
    is_ordinary = not is_dynamo_compiling() and input_activation is IDENTITY and is_ordinary_call()
    known = recall(input, residual, norms, activation, pool) if is_ordinary else None
    if known and known[0].sources != _BATCH_THEN_RUNNING:
        op = NormOp(known[0], current_settings(), norms, outlets, undisturbed, known[1])
        outputs = _run_plans(op, input, residual)
    else:
        call = Call(
            input, residual, norms, activation, pool, outlets, undisturbed, input_activation
        )
        outputs = run_norm(call)
    return outputs if twin else outputs[0]


def run_norm(call: Call) -> tuple[Tensor, ...]:
    """The call's outputs. Torch operations do whatever steps the plans cannot take."""
    input, residual, norms, outlets = call.input, call.residual, call.norms, call.outlets
    chosen = route(
        input, residual, norms[0].weight, norms[-1].weight, call.sample_scale, call.slopes
    )
    if call.input_activation != IDENTITY and not _can_activate_input(call, chosen):
        activated = call.input_activation.apply(input).to(input.dtype)
        return run_norm(call._replace(input=activated, input_activation=IDENTITY))
    if residual is not None and residual.dtype != input.dtype:
        wide_input, wide_residual = promoted(input, residual)
        output = _full_size(call._replace(input=wide_input, residual=wide_residual)).to(input.dtype)
    elif not _can_write_outputs(call):
        output = _full_size(call)
    elif chosen == "torch operations":
        scale, slopes, _ = call.extra_operands()
        output = reference.composite(call.epilogue, input, residual, norms, Extras(scale, slopes))
    elif chosen == "registered ops":
        return registered.run_norm(call)
    elif (norms[0].source, norms[-1].source) == _BATCH_THEN_RUNNING and running.share_memory(norms):
        assert residual is not None  # the second norm must read the buffers that the first updates
        first = _full_size(call._replace(residual=None, norms=norms[:1], activation=IDENTITY))
        output = normalize(residual, first, norms[1:], call.activation)
    else:
        return run_norm_on_plans(call)
    return outlets.from_output(output, call.pool)


def run_norm_on_plans(call: Call) -> tuple[Tensor, ...]:
    """For a call that the plans can take whole."""
    plain, is_plain, input, residual = describe(
        call.input, call.residual, call.norms, call.activation, call.pool
    )
    op = NormOp(
        call.problem(plain),
        current_settings(),
        call.norms,
        call.outlets,
        call.undisturbed,
        is_plain,
    )
    return _run_plans(op, input, residual, call.extra_operands())


def _run_plans(
    op: NormOp, input: Tensor, residual: Tensor | None, extras: Tensors = ()
) -> tuple[Tensor, ...]:
    outputs = run(op, op.operands(input, residual, extras))
    if op.problem.keeps_strides and input.stride(1) == 1 < input.stride(2):
        return tuple([output.as_strided(input.shape, input.stride()) for output in outputs])
    return outputs


def _full_size(call: Call) -> Tensor:
    """The one result before any pool. Torch's code goes on to use it, and may overwrite it."""
    return run_norm(call._replace(pool=None, outlets=ONCE, undisturbed=False, concat_buffer=None))[
        0
    ]


def _can_activate_input(call: Call, chosen: Route) -> bool:
    input, residual = call.input, call.residual
    return not (
        chosen == "torch operations"
        or is_dynamo_compiling()
        or has_outside_moments(call.norms)
        or (residual is not None and residual.dtype != input.dtype)
        or (input.dim() > 3 and fits_both_formats(input.shape))  # the activation picks the strides
    )


def _can_write_outputs(call: Call) -> bool:
    """A captured graph has only predicted the memory format, and may not know the sizes."""
    input, pool, outlets, buffer = call.input, call.pool, call.outlets, call.concat_buffer
    if pool is not None and (
        call.epilogue.has_steps
        or not can_fuse_pool(input, call.residual, call.norms[0], pool)
        or (outlets.pool_input and not pool.tiles(input.shape))
    ):
        return False
    if not (outlets.readers or outlets.pool_input or outlets.place is not None):
        return True
    if fits_both_formats(input.shape) or not (input.numel() and is_channels_last(input)):
        return False
    return buffer is None or (buffer.shape, buffer.dtype, buffer.device) == (
        (len(input), buffer.shape[1], *input.shape[2:]),
        input.dtype,
        input.device,
    )


def promoted(input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Both in a dtype that holds them exactly, so that the result is still rounded once."""
    wide = torch.promote_types(input.dtype, residual.dtype)
    return input.to(wide), residual.to(wide)


def can_fuse_pool(input: Tensor, residual: Tensor | None, norm: Norm, pool: Window) -> bool:
    return (
        residual is None
        and norm.group is None
        and norm.moments is None
        and input.dim() == 4
        and input.numel() > 0
        and pool.dilation == (1, 1)
        and pool.size[0] * pool.size[1] <= MAX_WINDOW_PLACES
        and is_channels_last(input)
        and all(side > 0 for side in pool.output_shape(input.shape))
    )
