"""The layers that are measured."""

import math
from typing import NamedTuple

from .timing import FLOOR_BYTES_PER_US


class Layer(NamedTuple):
    """Batch norm, an optional add and ReLU, on 16-bit data."""

    shape: tuple
    add: bool = False
    repeats: int = 1  # its weight in a suite's total
    channels_last: bool = True

    def __str__(self):
        return "x".join(map(str, self.shape)) + ("+add" if self.add else "")

    def at_batch(self, batch):
        return self._replace(shape=(batch, *self.shape[1:])) if batch else self

    @property
    def floor(self):
        """Microseconds to read every input and write every output once, both ways."""
        tensors, mask_bits = (7, 2) if self.add else (5, 0)
        return math.prod(self.shape) * (2 * tensors + mask_bits / 8) / FLOOR_BYTES_PER_US


RESNET50 = [
    Layer((256, channels, side, side), add, repeats)
    for channels, side, add, repeats in [
        (64, 112, False, 1),
        (64, 56, False, 6),
        (128, 56, False, 1),
        (128, 28, False, 7),
        (256, 28, False, 1),
        (256, 14, False, 11),
        (512, 14, False, 1),
        (512, 7, False, 5),
        (256, 56, True, 3),
        (512, 28, True, 4),
        (1024, 14, True, 6),
        (2048, 7, True, 3),
    ]
]

SUITES = {
    "batch256": RESNET50,
    "batch32": [layer.at_batch(32) for layer in RESNET50],
    "channels-first": [
        layer._replace(channels_last=False)
        for layer in RESNET50
        if layer.shape[1:3] in ((64, 56), (256, 14), (512, 28), (2048, 7))
    ],
    "other-networks": [
        Layer((2, 256, 200, 336), add=True),  # a detector's backbone on 800 x 1344 images
        Layer((32, 255, 40, 40)),  # as wide as a YOLO head: 3 anchors x 85
        Layer((8, 2048, 65, 65), add=True),  # DeepLab on 513 x 513 crops, output stride 8
        Layer((12, 18, 128, 256), add=True),  # HRNet-W18's finest branch on street scenes
        Layer((16, 64, 16, 56, 56), add=True),  # a 3D ResNet on clips of 16 frames
        Layer((16, 230, 16, 28, 28)),  # the middle of an R(2+1)D convolution
    ],
    "extremes": [Layer((140000, 8)), Layer((900000, 8)), Layer((2, 65544))],
}

PROJECTION_SHORTCUTS = [layer._replace(repeats=1) for layer in RESNET50 if layer.add]
