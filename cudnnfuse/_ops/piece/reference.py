"""A concatenation's piece in torch operations."""

from typing import Any

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..formulas import widened
from ..layout import new_tensor
from ..samples import Sampler
from .problem import Gather, PieceBackward, PieceForward, Spread


def _by_window(image: Tensor, factors: tuple[int, int]) -> Tensor:
    """(N, C, H, down, W, across)."""
    (batch, channels, height, width), (down, across) = image.shape, factors
    return image.view(batch, channels, height // down, down, width // across, across)


def gathered(grad: Tensor, factors: tuple[int, int]) -> Tensor:
    return _by_window(widened(grad), factors).sum((3, 5)).to(grad.dtype)


def forward(problem: PieceForward, options: BuildOptions) -> Plan[Spread]:
    def run(piece: Tensor, place: Tensor) -> Tensor:
        _by_window(place, problem.factors).copy_(piece[:, :, :, None, :, None])
        return place

    return Plan(run)


def backward(problem: PieceBackward, options: BuildOptions) -> Plan[Gather]:
    def run(grad: Tensor) -> Tensor:
        return new_tensor(problem, problem.shape).copy_(gathered(grad, problem.factors))

    return Plan(run)


def sample(problem: PieceForward | PieceBackward) -> tuple[Any, ...]:
    shapes = problem.shape, problem.output_shape
    return tuple(map(Sampler(problem).data, shapes[problem.direction == "backward" :]))
