"""Pads each group of channels with zeros, or takes that off. Each is the other's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from .._kernels.layout import MAX_REMEMBERED, as_dense, empty_channels_last
from .._kernels.stream import Pass, StreamProblem, image
from .._kernels.stream.groups import regrouped
from .._planning import Settings
from .._planning.encoding import Fields
from .common.op import Op, Tensors

_OUTPUT = image("output")


@dataclass(frozen=True, eq=False, kw_only=True)
class PadGroups(StreamProblem):
    """It sees each group of each pixel as a pixel of its own, so its shape is
    (batch, a padded group's channels, pixels * groups). Its backward takes the padding off."""

    op = pattern = "pad_groups"

    width: int  # a group's channels without the padding

    def own_fields(self) -> Fields:
        return {"group_width": self.width}

    def forward_passes(self) -> list[Pass]:
        input = image("input", is_optional=True)
        return [Pass({_OUTPUT: input}, self.shape, {"input": range(self.width)}, [input])]

    def backward_passes(self) -> list[Pass]:
        input = image("input")
        return [Pass({_OUTPUT: input}, self.shape, {"output": range(self.width)}, [input])]


_problem = lru_cache(MAX_REMEMBERED)(PadGroups)


def _by_group(images: Tensor, groups: int) -> Tensor:
    """A view of dense channels-last images, as (batch, a group's channels, pixels * groups)."""
    return images.movedim(1, -1).view(len(images), -1, images.shape[1] // groups).transpose(1, 2)


def _planned(images: Tensor, groups: int, width: int, settings: Settings) -> Tensor:
    shape = len(images), groups * width, *images.shape[2:]
    output = empty_channels_last(shape, images.dtype, images.device)
    source, target = (_by_group(x, groups) for x in (as_dense(images, True), output))
    narrow, wide = sorted((source, target), key=lambda each: each.shape[1])
    problem = _problem(tuple(wide.shape), images.dtype, images.device, width=narrow.shape[1])
    own = problem if target is wide else problem.backward
    own.run(settings, {"input": source, "output": target})
    return output


class PadGroupsOp(Op):
    """Takes the groups of its one operand from one width to another."""

    def __init__(self, groups: int, old_width: int, new_width: int, settings: Settings) -> None:
        self.groups, self.old_width, self.new_width = groups, old_width, new_width
        self.settings = settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return [_planned(operands[0], self.groups, self.new_width, self.settings)]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [_planned(grads[0], self.groups, self.old_width, self.settings)]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [regrouped(grads[0], self.new_width, self.old_width)]
