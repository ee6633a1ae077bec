"""A concatenation's piece in torch operations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..formulas import channel_sum, per_channel, widened
from ..samples import Sampler
from .problem import Gather, PieceBackward, PieceForward, Spread


def _by_window(image: Tensor, factors: tuple[int, int]) -> Tensor:
    """(N, C, H, down, W, across)."""
    (batch, channels, height, width), (down, across) = image.shape, factors
    return image.view(batch, channels, height // down, down, width // across, across)


def gathered(grad: Tensor, factors: tuple[int, int]) -> Tensor:
    return _by_window(widened(grad), factors).sum((3, 5)).to(grad.dtype)


def bias_gradient(grad: Tensor) -> Tensor:
    return channel_sum(widened(grad))


def forward(problem: PieceForward, options: BuildOptions) -> Plan[Spread]:
    def run(piece: Tensor, place: Tensor, bias: Tensor | None) -> Tensor:
        piece = piece if bias is None else widened(piece) + per_channel(bias, piece)
        _by_window(place, problem.factors).copy_(piece[:, :, :, None, :, None])
        return place

    return Plan(run)


def backward(problem: PieceBackward, options: BuildOptions) -> Plan[Gather]:
    def run(grad: Tensor) -> Sequence[Tensor]:
        result = new_tensor(problem, problem.shape).copy_(gathered(grad, problem.factors))
        return (result, bias_gradient(grad)) if problem.adds_bias else (result,)

    return Plan(run)


def sample(problem: PieceForward | PieceBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    place = sampler.data(problem.output_shape)
    if problem.direction == "backward":
        return (place,)
    return sampler.data(problem.shape), place, sampler.vector() if problem.adds_bias else None
