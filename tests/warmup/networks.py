"""Small models, which the tests also name on the command line."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return (self.bn(self.conv(x)) + x).relu()


class Tiny(nn.Sequential):
    """A stem, two residual blocks, and a head whose norm sees four rows for each sample."""

    def __init__(self):
        stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        pool = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Unflatten(1, (4, 8)), nn.Flatten(0, 1)
        super().__init__(*stem, Block(8), Block(8), *pool, nn.BatchNorm1d(8), nn.Dropout())


class Fickle(nn.BatchNorm2d):
    """Runs another activation at odd batch sizes."""

    def __init__(self):
        super().__init__(3)

    def forward(self, x):
        y = super().forward(x)
        return torch.relu(y) if len(x) % 2 else y


def talkative():
    print("loading weights")
    return nn.Sequential(nn.BatchNorm2d(3))


def not_a_model():
    return 3


def widening():
    return nn.Sequential(nn.Conv2d(16, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU())
