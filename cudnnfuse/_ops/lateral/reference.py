"""A lateral's backward in torch operations, which can be differentiated."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._kernels.gemm.matrices import rounded_images
from ..._runtime import BuildOptions, Plan
from ..formulas import channel_sum
from ..piece.reference import gathered
from ..samples import Sampler
from .problem import FACTOR, LateralBackward, Split


def split(problem: LateralBackward, grads: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    total = sum(grads[1:], grads[0].float())
    return (
        grads[0] if problem.passes_through else rounded_images(total, problem.dtype),
        rounded_images(gathered(total, (FACTOR, FACTOR)), problem.dtype_of(problem.coarser)),
        channel_sum(total).to(problem.dtype),
    )


def backward(problem: LateralBackward, options: BuildOptions) -> Plan[Split]:
    return Plan(partial(split, problem))


def sample(problem: LateralBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    return ([sampler.data(problem.shape).to(problem.dtype_of(x)) for x in problem.gradients],)
