"""What follows the gate in a frozen unit's backward: torch's convolutions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._planning import Settings
from ..conv import rules
from ..conv.passes import Gradients
from ..op import Tensors
from .problem import UnitForward


class FrozenBackward(NamedTuple):
    problem: UnitForward
    settings: Settings
    is_planned: bool  # or else it can be differentiated

    def of_branch(
        self, at: int, grad: Tensor, saved: Tensors, needs: Any, late_bytes: int
    ) -> Tensors:
        """Of its input, its weight, its norm's weight, and its convolution's bias."""
        if not any(needs):
            return (None,) * 4
        window, *shapes = self.problem.branches[at]
        input, weight = map(self._or_blank, saved, shapes)
        plans_bias = needs[2] and rules.pass_pays(grad, grad.shape)
        has_gaps = at > 0 and not input.is_contiguous(memory_format=torch.channels_last)
        find = Gradients(window, needs, self.settings, plans_bias, late_bytes, has_gaps)
        *own, bias_grad = (find.planned if self.is_planned else find.in_torch)(grad, input, weight)
        return *own, None, bias_grad

    def _or_blank(self, saved: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        """What was not saved is only looked at for its shape and format."""
        if saved is not None:
            return saved
        problem, layout = self.problem, torch.channels_last
        return torch.empty(shape, dtype=problem.dtype, device=problem.device, memory_format=layout)
