"""U-Nets that segment images and volumes."""

from itertools import pairwise

import torch
from torch import nn


def two_convolutions(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, classes, widths=(64, 128, 256, 512, 1024)):
        super().__init__()
        way_up = list(pairwise(reversed(widths)))
        self.stem = two_convolutions(3, widths[0])
        self.pool = nn.MaxPool2d(2)
        self.encoders = nn.ModuleList(two_convolutions(*pair) for pair in pairwise(widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in way_up)
        self.decoders = nn.ModuleList(two_convolutions(*pair) for pair in way_up)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images):
        x, skips = self.stem(images), []
        for encoder in self.encoders:
            skips.append(x)
            x = encoder(self.pool(x))
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def volume_stage(inputs, outputs, stride=1):
    def layer(inputs, stride):
        return nn.Sequential(
            nn.Conv3d(inputs, outputs, 3, stride, padding=1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(0.01, inplace=True),
        )

    return nn.Sequential(layer(inputs, stride), layer(outputs, 1))


class PlainConvUNet(nn.Module):
    """The shape of nnU-Net's `3d_fullres`. It returns logits at each scale, the finest first."""

    def __init__(self, channels=4, classes=4, widths=(32, 64, 128, 256, 320, 320)):
        super().__init__()
        way_up = list(pairwise(reversed(widths)))
        self.stages = nn.ModuleList([volume_stage(channels, widths[0])])
        self.stages.extend(volume_stage(*pair, stride=2) for pair in pairwise(widths))
        self.ups = nn.ModuleList(nn.ConvTranspose3d(*pair, 2, stride=2) for pair in way_up)
        self.merges = nn.ModuleList(volume_stage(2 * width, width) for _, width in way_up)
        self.heads = nn.ModuleList(nn.Conv3d(width, classes, 1) for _, width in way_up)

    def forward(self, x):
        skips = []
        for stage in self.stages:
            x = stage(x)
            skips.append(x)
        x, outputs = skips.pop(), []
        for up, merge, head in zip(self.ups, self.merges, self.heads, strict=True):
            x = merge(torch.cat((up(x), skips.pop()), 1))
            outputs.append(head(x))
        return outputs[::-1]
