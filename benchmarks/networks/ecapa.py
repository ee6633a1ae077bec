"""ECAPA-TDNN, a speaker classifier, with the architecture of SpeechBrain's VoxCeleb recipe."""

import torch
from torch import nn


def tdnn(inputs, outputs, kernel=1, dilation=1):
    """The norm comes after the ReLU here."""
    convolution = nn.Conv1d(
        inputs,
        outputs,
        kernel,
        dilation=dilation,
        padding=dilation * (kernel // 2),
        padding_mode="reflect" if kernel > 1 else "zeros",
    )
    return nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm1d(outputs))


class SERes2Block(nn.Module):
    def __init__(self, width, dilation, scale=8):
        super().__init__()
        self.scale = scale
        self.first = tdnn(width, width)
        self.last = tdnn(width, width)
        self.parts = nn.ModuleList(
            tdnn(width // scale, width // scale, 3, dilation) for _ in range(scale - 1)
        )
        self.gate = nn.Sequential(
            nn.Conv1d(width, 128, 1), nn.ReLU(inplace=True), nn.Conv1d(128, width, 1), nn.Sigmoid()
        )

    def forward(self, x):
        chunks = self.first(x).chunk(self.scale, 1)
        outputs = [chunks[0]]
        for index, part in enumerate(self.parts):
            outputs.append(part(chunks[index + 1] + outputs[-1] if index else chunks[1]))
        y = self.last(torch.cat(outputs, 1))
        return self.gate(y.mean(2, keepdim=True)) * y + x


def mean_and_deviation(x, weights):
    mean = (weights * x).sum(2, keepdim=True)
    return mean, (weights * (x - mean).square()).sum(2, keepdim=True).clamp(1e-12).sqrt()


class ECAPA(nn.Module):
    """It takes filterbank features as (batch, frames, features)."""

    def __init__(self, width=1024, features=80, speakers=7205):
        super().__init__()
        self.stem = tdnn(features, width, 5)
        self.blocks = nn.ModuleList(SERes2Block(width, dilation) for dilation in (2, 3, 4))
        self.merge = tdnn(3 * width, 3 * width)
        self.attend = nn.Sequential(tdnn(9 * width, 128), nn.Tanh(), nn.Conv1d(128, 3 * width, 1))
        self.norm = nn.BatchNorm1d(6 * width)
        self.embed = nn.Conv1d(6 * width, 192, 1)
        self.classify = nn.Linear(192, speakers, bias=False)

    def forward(self, x):
        x, outputs = self.stem(x.transpose(1, 2)), []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        x = self.merge(torch.cat(outputs, 1))
        context = [moment.expand_as(x) for moment in mean_and_deviation(x, 1 / x.shape[2])]
        weights = self.attend(torch.cat([x, *context], 1)).softmax(2)
        pooled = torch.cat(mean_and_deviation(x, weights), 1)
        return self.classify(self.embed(self.norm(pooled)).squeeze(2))
