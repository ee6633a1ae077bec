"""Channels in groups that are each padded with zeros, as a grouped convolution may want them."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class PaddedGroups(NamedTuple):
    width: int  # a group's own channels
    padded_width: int

    def padded_channels(self, channels: int) -> int:
        return channels // self.width * self.padded_width

    def padded(self, images: Tensor) -> Tensor:
        return regrouped(images, self.width, self.padded_width)

    def unpadded(self, images: Tensor) -> Tensor:
        return regrouped(images, self.padded_width, self.width)


def unpadded_shape(images: Tensor, groups: PaddedGroups | None) -> tuple[int, ...]:
    if groups is None:
        return tuple(images.shape)
    return len(images), images.shape[1] // groups.padded_width * groups.width, *images.shape[2:]


def regrouped(images: Tensor, old_width: int, new_width: int) -> Tensor:
    """In torch operations. A batch of gradients has no rule for `flatten` or `unflatten`."""
    pixels, groups = images.movedim(1, -1), images.shape[1] // old_width
    grouped = pixels.reshape(*pixels.shape[:-1], groups, old_width)
    grouped = F.pad(grouped, (0, new_width - old_width))
    return grouped.reshape(*pixels.shape[:-1], groups * new_width).movedim(-1, 1)
