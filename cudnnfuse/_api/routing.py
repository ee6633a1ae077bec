"""Sends a checked call to the plans, to registered ops for a tracer, or to torch operations."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._autograd import run
from .._kernels.layout import fits_both_formats, gap_of
from .._kernels.norm.structs import MAX_SHIFTS
from .._ops import IDENTITY, Activation, Norm, Window, is_channels_last
from .._ops.common import formulas, running
from .._ops.common.epilogue import MAX_WINDOW_PIXELS
from .._ops.norm import reference
from .._ops.norm.call import Call, Description, Position, describe, has_outside_moments, recall
from .._ops.norm.outputs import ONE_OUTPUT, TWO_ALIASES, NormOutputs
from .._ops.norm.passes import NormOp
from .._ops.norm.problem import Extras
from .._planning import current_settings
from .._torch_private import (
    has_dispatch_mode,
    is_exporting,
    is_jit_tracing,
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
    two_aliases: bool = False,
    saves_without_copy: bool = False,
    sample_scale: Tensor | None = None,
    post_add: Tensor | None = None,
    slopes: Tensor | None = None,
    input_activation: Activation = IDENTITY,
    outputs: NormOutputs | None = None,
    concat_buffer: Tensor | None = None,
) -> Any:
    """The result, or a tuple if the call has `two_aliases` or `outputs`.

    `post_add` is added after the activation, and goes with no residual. `Call` describes the rest.
    """
    wanted = outputs or (TWO_ALIASES if two_aliases else ONE_OUTPUT)
    position: Position = "before_activation" if post_add is None else "after_activation"
    addend = residual if post_add is None else post_add
    extras = input_activation, position, sample_scale, slopes, concat_buffer
    call = Call(input, addend, norms, activation, pool, wanted, saves_without_copy, *extras)
    # Most calls are like an earlier one that `run_norm` sent to the plans, and skip its tests.
    is_traced = is_dynamo_compiling() or is_transforming() or has_dispatch_mode()
    known = not is_traced and recall(call)
    if known and known.problem.sources != _BATCH_THEN_RUNNING:
        results = _run_plans(known, call)
    else:
        results = run_norm(call)
    return results if two_aliases or outputs else results[0]


def normalize_sum(
    left: Tensor, right: Tensor, norm: Norm, activation: Activation, two_aliases: bool
) -> tuple[Tensor, Any]:
    """`left + right` plus the norm's shifts, and what the norm makes of that.

    The sum gets only its other consumers' gradient, so nobody may hook it.
    """
    runs_on_plans = route(left, right, norm.weight, *norm.shifts) == "plans" and norm.group is None
    if not (runs_on_plans and _can_shift(norm) and _have_one_format(left, right)):
        total = left + right
        total, norm = _shifted(total, norm)
        return total, normalize(total, None, (norm,), activation, None, two_aliases)
    outputs = TWO_ALIASES if two_aliases else ONE_OUTPUT
    call = Call(left, right, (norm,), activation, None, outputs, position="before_norm")
    total, *results = _run_plans(*describe(call))
    return total, tuple(results) if two_aliases else results[0]


def _can_shift(norm: Norm) -> bool:
    return len(norm.shifts) <= (MAX_SHIFTS if norm.num_groups else 0)


def _shifted(input: Tensor, norm: Norm) -> tuple[Tensor, Norm]:
    """Adds the norm's shifts as a step of its own."""
    if not norm.shifts:
        return input, norm
    return formulas.shifted(input, norm.shifts).to(input.dtype), norm._replace(shifts=())


def _have_one_format(left: Tensor, right: Tensor) -> bool:
    """True if there is no doubt about the memory format that torch would give their sum."""
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    if fits_both_formats(left.shape) or not left.numel():
        return False
    channels_last = is_channels_last(left)
    return all(gap_of(x.shape, x.stride(), channels_last) is not None for x in (left, right))


def run_norm(call: Call) -> tuple[Tensor, ...]:
    """The call's outputs. Torch operations do whatever steps the plans cannot take."""
    input, residual, norms, outputs = call.input, call.residual, call.norms, call.outputs
    first_norm, last_norm = norms[0], norms[-1]
    vectors = first_norm.weight, last_norm.weight, call.sample_scale, call.slopes
    chosen = route(input, residual, *vectors, first_norm.bias, *first_norm.shifts)
    if call.input_activation != IDENTITY and not _can_activate_input(call, chosen):
        activated = call.input_activation.apply(input).to(input.dtype)
        return run_norm(call._replace(input=activated, input_activation=IDENTITY))
    if not _can_shift(first_norm):
        input, first_norm = _shifted(input, first_norm)
        return run_norm(call._replace(input=input, norms=(first_norm, *norms[1:])))
    if len(norms) == 2 and last_norm.shifts:
        assert residual is not None
        residual, last_norm = _shifted(residual, last_norm)
        return run_norm(call._replace(residual=residual, norms=(first_norm, last_norm)))
    if first_norm.num_groups != last_norm.num_groups:  # one launch serves one kind of norm
        assert residual is not None
        residual = normalize(residual, None, norms[1:], IDENTITY)
        return run_norm(call._replace(residual=residual, norms=norms[:1]))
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
        return _run_plans(*describe(call))
    return outputs.from_output(output, call.pool)


def _run_plans(description: Description, call: Call) -> tuple[Tensor, ...]:
    """For a call that the plans can take whole."""
    (problem, is_plain), input = description, call.input
    options = call.outputs, call.saves_without_copy, is_plain
    op = NormOp(problem, current_settings(), call.norms, *options)
    extras = call.extra_operands() if problem.takes_extra_operands else ()
    outputs = run(op, op.operands(input, call.residual, extras))
    if problem.keeps_strides and input.stride(1) == 1 < input.stride(2):
        return tuple([output.as_strided(input.shape, input.stride()) for output in outputs])
    return outputs


def _full_size(call: Call) -> Tensor:
    """The one result before any pool. Torch's code goes on to use it, and may overwrite it."""
    single = call._replace(pool=None, outputs=ONE_OUTPUT, concat_buffer=None)
    return run_norm(single._replace(saves_without_copy=False))[0]


def _can_activate_input(call: Call, chosen: Route) -> bool:
    input, residual = call.input, call.residual
    return not (
        chosen == "torch operations"
        or is_dynamo_compiling()
        or has_outside_moments(call.norms)
        or not _can_shift(call.norms[0])
        or (residual is not None and residual.dtype != input.dtype)
        or (input.dim() > 3 and fits_both_formats(input.shape))  # the activation picks the strides
    )


def _can_write_outputs(call: Call) -> bool:
    """A captured graph has only predicted the memory format, and may not know the sizes."""
    input, pool, outputs, buffer = call.input, call.pool, call.outputs, call.concat_buffer
    if pool is not None and (
        call.epilogue.has_steps
        or reason_to_leave_pool(input, call.residual, call.norms[0], pool)
        or (outputs.pool_input and not pool.tiles(input.shape))
    ):
        return False
    if not (outputs.spans or outputs.pool_input or outputs.concat_offset is not None):
        return True
    if fits_both_formats(input.shape) or not (input.numel() and is_channels_last(input)):
        return False
    if buffer is None:
        return True
    shape = len(input), buffer.shape[1], *input.shape[2:]
    return (buffer.shape, buffer.dtype, buffer.device) == (shape, input.dtype, input.device)


def promoted(input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Both in a dtype that holds them exactly, so that the result is still rounded once."""
    wide = torch.promote_types(input.dtype, residual.dtype)
    return input.to(wide), residual.to(wide)


def reason_to_leave_pool(
    input: Tensor, residual: Tensor | None, norm: Norm, pool: Window
) -> str | None:
    """Why the norm of this input cannot take in the max-pool, if it cannot."""
    if residual is not None:
        return "a max-pool is not fused after an add"
    if norm.group is not None:
        return "a max-pool is not fused with a SyncBatchNorm"
    if norm.moments is not None:
        return "a max-pool is not fused with a norm whose statistics another kernel computes"
    if input.dim() != 4:
        return "the max-pool is not 2-D"
    if pool.dilation != (1, 1):
        return "the max-pool is dilated"
    if pool.size[0] * pool.size[1] > MAX_WINDOW_PIXELS:
        return f"the max-pool's window has more than {MAX_WINDOW_PIXELS} pixels"
    if not is_channels_last(input):
        return "a max-pool needs channels-last data"
    has_result = input.numel() > 0 and all(side > 0 for side in pool.output_shape(input.shape))
    return None if has_result else "the max-pool's result is empty"
