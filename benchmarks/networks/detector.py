"""A one-stage detector."""

import torch
from torch import nn


def unit(inputs, outputs, kernel=1, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.SiLU(),
    )


class SplitBlock(nn.Module):
    """Splits its features in two, grows more pieces from the last, and joins them all."""

    def __init__(self, inputs, outputs, pairs=1, residual=False):
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.first = unit(inputs, outputs)
        self.pairs = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(pairs)
        )
        self.last = unit((2 + pairs) * half, outputs)

    def forward(self, x):
        pieces = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            piece = pair(pieces[-1])
            pieces.append(pieces[-1] + piece if self.residual else piece)
        return self.last(torch.cat(pieces, 1))


class PoolPyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = unit(width, width // 2)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.last = unit(2 * width, width)

    def forward(self, x):
        pieces = [self.first(x)]
        for _ in range(3):
            pieces.append(self.pool(pieces[-1]))
        return self.last(torch.cat(pieces, 1))


def stage(inputs, outputs, pairs):
    return nn.Sequential(
        unit(inputs, outputs, 3, stride=2), SplitBlock(outputs, outputs, pairs, residual=True)
    )


def head(inputs, width, outputs):
    return nn.Sequential(
        unit(inputs, width, 3), unit(width, width, 3), nn.Conv2d(width, outputs, 1)
    )


class Detector(nn.Module):
    """The shape of YOLOv8-s. It returns a map of boxes and one of classes for each of three levels.

    The numbers in its names are strides.
    """

    def __init__(self, classes=80):
        super().__init__()
        self.to8 = nn.Sequential(unit(3, 32, 3, stride=2), stage(32, 64, 1), stage(64, 128, 2))
        self.to16 = stage(128, 256, 2)
        self.to32 = nn.Sequential(stage(256, 512, 1), PoolPyramid(512))
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")
        self.up16 = SplitBlock(512 + 256, 256)
        self.up8 = SplitBlock(256 + 128, 128)
        self.shrink8 = unit(128, 128, 3, stride=2)
        self.down16 = SplitBlock(128 + 256, 256)
        self.shrink16 = unit(256, 256, 3, stride=2)
        self.down32 = SplitBlock(256 + 512, 512)
        self.box_heads = nn.ModuleList(head(width, 64, 64) for width in (128, 256, 512))
        self.class_heads = nn.ModuleList(head(width, 128, classes) for width in (128, 256, 512))

    def forward(self, images):
        x8 = self.to8(images)
        x16 = self.to16(x8)
        x32 = self.to32(x16)
        x16 = self.up16(torch.cat([self.upsample(x32), x16], 1))
        x8 = self.up8(torch.cat([self.upsample(x16), x8], 1))
        x16 = self.down16(torch.cat([self.shrink8(x8), x16], 1))
        x32 = self.down32(torch.cat([self.shrink16(x16), x32], 1))
        maps = []
        for level, x in enumerate((x8, x16, x32)):
            maps += [self.box_heads[level](x), self.class_heads[level](x)]
        return maps
