"""Asking for a plan without running it."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops import Norm, Source, finalize, is_channels_last
from .._ops.common.memo import problem_for
from .._ops.conv.problem import describe as describe_convolution
from .._ops.norm.call import Call, describe
from .._ops.stats import StatsBackward, StatsForward
from .._planning import PlanInfo, Problem, current_settings, prepare
from . import checks, routing
from .activations import ActivationLike, split_activation
from .resnet_unit import window_of

_OPS = (
    "batch_norm_act",
    "group_norm_act",
    "instance_norm_act",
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
    num_groups: int | None = None,
) -> PlanInfo:
    """Build the plan that `op` would run on this input, or find it cached, and describe it.

    Nothing is computed. `op` names a public function; for "bn_finalize", pass the input whose
    statistics it would get. For "resnet_unit", `conv` selects the convolution's forward plan;
    without it the plan is that of the norm, and `input` stands for the convolution's output.
    "group_norm_act" needs `num_groups`. For "instance_norm_act", `training` is `use_input_stats`.
    """
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, got {op!r}")
    if direction not in ("forward", "backward"):
        raise ValueError(f"direction must be 'forward' or 'backward', got {direction!r}")
    checks.check_input(input)
    if num_groups is not None and op != "group_norm_act":
        raise ValueError(f"num_groups goes with op='group_norm_act', got op={op!r}")
    if conv is not None:
        problem = _convolution_problem(input, conv, op, direction)
    else:
        source: Source = "batch" if training else "running"
        norm = Norm("given" if op == "scale_bias_add_relu" else source)
        if op == "group_norm_act":
            checks.check_groups(num_groups, input.shape[1])
            norm = Norm("batch", num_groups=int(num_groups or 0))
        elif op == "instance_norm_act" and training:
            checks.check_pixels(input.shape)
            norm = Norm("batch", num_groups=input.shape[1])
        problem = _norm_problem(input.detach(), residual, norm, activation, op, direction)
    return prepare(problem, current_settings()).info


def _convolution_problem(input: Tensor, conv: nn.Module, op: str, direction: str) -> Problem[Any]:
    window = window_of(conv)
    if (op, direction) != ("resnet_unit", "forward") or window is None or input.dim() != 4:
        raise ValueError(
            "conv must be a stock Conv2d with zero padding, for op='resnet_unit', "
            f"direction='forward' and an input of rank 4; got {conv}, op={op!r}, "
            f"direction={direction!r} and shape {tuple(input.shape)}"
        )
    return describe_convolution(input.detach(), window)[0]


def _norm_problem(
    input: Tensor,
    residual: Tensor | None,
    norm: Norm,
    activation: ActivationLike,
    op: str,
    direction: str,
) -> Problem[Any]:
    if residual is not None:
        checks.check_residual(residual, input.shape, input.device)
        residual = residual.detach()
        if residual.dtype != input.dtype:
            input, residual = routing.promoted(input, residual)
    fused, is_backward = split_activation(activation)[0], direction == "backward"
    if op == "bn_stats":
        stats: Any = StatsBackward if is_backward else StatsForward
        return problem_for(stats, input, is_channels_last(input))[0]  # type: ignore[no-any-return]
    if op == "bn_finalize":
        dtype = torch.promote_types(input.dtype, torch.float32)
        return finalize.problems(input.shape[1], dtype, input.device)[is_backward]
    checks.check_batch(norm, input.shape)
    problem = describe(Call(input, residual, (norm,), fused))[0].problem
    return problem.backward() if is_backward else problem
