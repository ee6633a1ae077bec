"""Asking for a plan without running it."""

from torch import Tensor, nn

from .._autograd import convolution, describe, passes, stages
from .._planning import PlanInfo, current_settings, prepare
from .._problem import Norm, Problem, Source
from . import checks, routing
from .activations import ActivationLike, split_activation
from .unit import window_of

_OPS = (
    "batch_norm_act",
    "apply_bn",
    "resnet_unit",
    "bn_stats",
    "bn_finalize",
    "scale_bias_add_relu",
)


def plan_for(
    input: Tensor,
    *,
    op: str = "batch_norm_act",
    direction: str = "forward",
    residual: Tensor | None = None,
    activation: ActivationLike = "relu",
    training: bool = True,
    conv: nn.Module | None = None,
) -> PlanInfo:
    """Build the plan that `op` would run on this input, or find it cached, and describe it.

    Nothing is computed. `op` names a public function; for "bn_finalize", pass the input whose
    statistics it would get. For "resnet_unit", `conv` selects the convolution's forward plan;
    without it the plan is that of the norm, and `input` stands for the convolution's output.
    """
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, got {op!r}")
    if direction not in ("forward", "backward"):
        raise ValueError(f"direction must be 'forward' or 'backward', got {direction!r}")
    checks.check_input(input)
    if conv is not None:
        problem = _convolution_problem(input, conv, op, direction)
    else:
        source: Source = "batch" if training else "running"
        norm = Norm("given" if op == "scale_bias_add_relu" else source)
        problem = _norm_problem(input.detach(), residual, norm, activation, op, direction)
    return prepare(problem, current_settings()).info


def _convolution_problem(input: Tensor, conv: nn.Module, op: str, direction: str) -> Problem:
    window = window_of(conv)
    if (op, direction) != ("resnet_unit", "forward") or window is None or input.dim() != 4:
        raise ValueError(
            "conv must be a stock Conv2d with zero padding, for op='resnet_unit', "
            f"direction='forward' and an input of rank 4; got {conv}, op={op!r}, "
            f"direction={direction!r} and shape {tuple(input.shape)}"
        )
    return convolution.convolution_problem(input, window)


def _norm_problem(
    input: Tensor,
    residual: Tensor | None,
    norm: Norm,
    activation: ActivationLike,
    op: str,
    direction: str,
) -> Problem:
    if residual is not None:
        checks.check_residual(residual, input.shape, input.device)
        residual = residual.detach()
        if residual.dtype != input.dtype:
            input, residual = routing.promoted(input, residual)
    problem, input, _ = describe(input, residual, (norm,), split_activation(activation)[0])
    is_backward = direction == "backward"
    if op == "bn_stats":
        problem = passes.moments_problem(input, problem.channels_last)
        return (
            stages.moments_backward_problem(problem, problem.alignment) if is_backward else problem
        )
    if op == "bn_finalize":
        problem = stages.finalize_problem(problem.channels, problem.compute_dtype, problem.device)
        return problem._replace(direction="backward") if is_backward else problem
    checks.check_batch(norm, input.shape)
    return passes.backward_problem(problem, problem.alignment, False) if is_backward else problem
