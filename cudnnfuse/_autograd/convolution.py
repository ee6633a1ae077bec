"""A convolution that yields its output's statistics, where a plan can."""

from typing import Any

import torch
from torch import Tensor

from .._planning import current_settings, prepare
from .._problem import Problem, Window, alignment_of, as_dense, is_channels_last


def convolution_problem(input: Tensor, window: Window) -> Problem:
    return Problem(
        "resnet_unit",
        "forward",
        tuple(input.shape),
        input.dtype,
        input.device,
        is_channels_last(input),
        alignment_of(input),
        window=window,
    )


def convolve_with_moments(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> tuple[Tensor, Tensor | None]:
    """The output, and its moments as (1, 3, C) if the plan that ran produces sums.

    The moments are constants to autograd: the batch norm that takes them differentiates through
    its statistics by itself.
    """
    input = as_dense(input, is_channels_last(input))
    output, sums = Convolution.apply(convolution_problem(input, window), input, weight, bias)
    if sums is None:
        return output, None
    count = output.numel() // output.shape[1]
    moments = sums.new_full((3, output.shape[1]), count)
    _, mean, var = moments
    torch.div(sums, count, out=moments[1:])
    var.addcmul_(mean, mean, value=-1).clamp_(min=0)  # raw sums can cancel to below zero
    if bias is not None:
        mean += bias.detach()
    return output, moments[None]


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        output, sums = prepare(problem, current_settings()).run(input, weight, bias)
        ctx.window = problem.window
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        if sums is not None:
            ctx.mark_non_differentiable(sums)
        return output, sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        window: Window = ctx.window
        gradients = torch.ops.aten.convolution_backward(
            grad,
            *ctx.saved_tensors,
            [window.filters],
            window.stride,
            window.padding,
            window.dilation,
            False,
            (0, 0),
            window.groups,
            ctx.needs_input_grad[1:],
        )
        return None, *gradients
