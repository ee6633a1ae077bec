"""A convolution that is added to a feature pyramid's upsampled coarser level.

Forward is a convolution with an epilogue. Backward finds the gradients of the convolution's
output, its bias and the coarser level in one streaming pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from .._kernels.layout import MAX_REMEMBERED
from .._kernels.stream import Precision, image, per_channel, upsample
from .._planning import prepare_if_allowed
from .conv_norm.passes import ConvNormOp
from .conv_norm.problem import Gradients
from .pointwise import Pointwise

FACTOR = 2  # the coarser level's scale factor, down and across


@dataclass(frozen=True, eq=False, kw_only=True)
class Lateral(Pointwise):
    op: str = "lateral"

    @property
    def pattern(self) -> str:
        return "conv+add"


@lru_cache(MAX_REMEMBERED)
def _problem(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    incoming: tuple[Precision, ...],
    coarser: Precision,
) -> Lateral:
    total = image("a") + per_channel("b") + upsample(image("c", coarser), FACTOR, FACTOR)
    incoming = () if incoming == ("data",) else incoming
    return Lateral(shape, dtype, device, expression=total, incoming=incoming).backward


class LateralOp(ConvNormOp):
    """It has no scale, no activation and no consumer convolution."""

    def _through_epilogue(
        self, grads: Sequence[Tensor], own: object, branches: object, is_planned: bool
    ) -> Gradients:
        forward, present = self.problem, [grad for grad in grads if grad is not None]
        incoming = tuple("data" if grad.dtype == forward.dtype else "float32" for grad in present)
        coarser = "float32" if forward.residual == torch.float32 else "data"
        problem = _problem(forward.output_shape, forward.dtype, forward.device, incoming, coarser)
        names, declined = problem.gradient_names((True, True, True))
        arguments = {f"grad{at}": grad for at, grad in enumerate(present)} | declined
        if is_planned and prepare_if_allowed(problem, self.settings):
            found = problem.run(self.settings, arguments)
        else:
            found = problem.run_in_torch(arguments)
        total, bias, coarser_grad = (found[str(name)] for name in names)
        return Gradients(preactivation_grad=coarser_grad, scaled_grad=total, bias_grad=bias)
