"""The layers that are measured."""

import math
from typing import NamedTuple

from .timing import FLOOR_BYTES_PER_US


class Layer(NamedTuple):
    """A norm, an optional add and an activation, on 16-bit data."""

    shape: tuple
    add: bool = False
    repeats: int = 1  # its weight in a suite's total
    channels_last: bool = True
    groups: int = 0  # 0 for a batch norm, and the number of channels for an instance norm
    activation: str = "relu"

    def __str__(self):
        return "x".join(map(str, self.shape)) + ("+add" if self.add else "")

    def at_batch(self, batch):
        return self._replace(shape=(batch, *self.shape[1:])) if batch else self

    @property
    def floor(self):
        """Microseconds to read every input and write every output once, both ways."""
        tensors, mask_bits = (7, 2) if self.add else (5, 0)
        return math.prod(self.shape) * (2 * tensors + mask_bits / 8) / FLOOR_BYTES_PER_US


class Expansion(NamedTuple):
    """A 1x1 convolution to more channels, with its norm and its activation."""

    batch: int
    channels: int
    filters: int
    side: int
    activation: str = "relu"
    is_bottleneck: bool = True  # a residual is added, and a narrowing convolution follows

    def __str__(self):
        batch, channels, filters, side, activation, _ = self
        return f"{batch}x{channels}x{side}x{side} to {filters}, {activation}"

    def at_batch(self, batch):
        return self._replace(batch=batch or self.batch)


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


def _sample_norms(batch, rank, groups, activation, rows):
    return [
        Layer((batch, width, *[side] * rank), False, repeats, True, groups or width, activation)
        for width, side, repeats in rows
    ]


# The channels, the side and the number of each layer. The attention blocks' few norms have no
# activation in the networks.
NNUNET = [(32, 128, 4), (64, 64, 4), (128, 32, 4), (256, 16, 4), (320, 8, 4), (320, 4, 2)]
DIFFUSION_UNET = [
    *((128, 64, 8), (256, 64, 3), (128, 32, 7), (256, 32, 2), (384, 32, 1), (128, 16, 1)),
    *((256, 16, 6), (384, 16, 1), (512, 16, 2), (256, 8, 7), (512, 8, 2), (768, 8, 1)),
    *((256, 4, 1), (512, 4, 11), (768, 4, 1), (1024, 4, 2), (512, 2, 12), (1024, 2, 3)),
]
AUTOENCODER = [
    *((128, 256, 10), (256, 256, 1), (128, 128, 1), (256, 128, 8), (512, 128, 1), (256, 64, 1)),
    *((512, 64, 9), (512, 32, 21)),
]

EXPANSIONS = [
    *(Expansion(n, 64 << i, 256 << i, 56 >> i) for n in (256, 128, 32, 8) for i in range(4)),
    *(Expansion(128, 128 << i, 256 << i, 56 >> i) for i in range(3)),
    *(
        Expansion(128, channels, 6 * channels, side, activation, is_bottleneck=False)
        for activation in ("relu6", "silu")
        for channels, side in ((16, 112), (24, 56), (32, 28), (64, 14), (112, 14), (160, 7))
    ),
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
    "group-norms": [
        *_sample_norms(2, 3, 0, "leaky_relu", NNUNET),
        *_sample_norms(64, 2, 32, "silu", DIFFUSION_UNET),
        *_sample_norms(4, 2, 32, "silu", AUTOENCODER),
    ],
    "extremes": [Layer((140000, 8)), Layer((900000, 8)), Layer((2, 65544))],
    "two-norms": [layer._replace(repeats=1) for layer in RESNET50 if layer.add],
    "synchronised": RESNET50,
    "gram": EXPANSIONS,
}
