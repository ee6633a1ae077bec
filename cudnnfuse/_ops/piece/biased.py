"""The kernels' plans for a piece that takes its convolution's bias."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime import Plan
from ..._runtime.cuda.structs import addresses
from ..maps.cuda import ROWS, Kernels, operands, pack_rows, partial_bytes
from .problem import Gather, PieceBackward, PieceForward, Spread

_HEADER = "biased_piece.cuh"
_WALK = operands("BiasedOperands", **dict.fromkeys(("from", "to"), ROWS), vector="Q")
_MERGE = operands("BiasGradientOperands", partials="Q", bias_grad="Q")


def forward(problem: PieceForward) -> Plan[Spread]:
    kernels = Kernels(problem, _HEADER)
    tiling = kernels.tiling(1, problem.per_channel, problem.channels)
    launch = kernels.walk("place_with_bias", tiling, _WALK)

    def run(piece: Tensor, place: Tensor, bias: Tensor | None) -> Tensor:
        launch(*pack_rows(piece, place), *addresses(bias))
        return place

    return kernels.plan(run)


def backward(problem: PieceBackward) -> Plan[Gather]:
    kernels, channels = Kernels(problem, _HEADER), problem.channels
    tiling = kernels.tiling(1, problem.per_channel, channels)
    gather = kernels.walk("gather_and_sum", tiling, _WALK)
    add_up = kernels.merge(f"bias_gradient<{kernels.element}>", channels, tiling.parts, _MERGE)
    allocators = (
        kernels.maps(problem.shape),
        kernels.table(tiling.parts, channels),
        kernels.table(channels),
    )

    def run(grad: Tensor) -> Sequence[Tensor]:
        result, partials, bias_grad = (allocate() for allocate in allocators)
        gather(*pack_rows(grad, result), partials.data_ptr())
        add_up(*addresses(partials, bias_grad))
        return result, bias_grad

    return kernels.plan(run, partial_bytes(tiling, 1))
