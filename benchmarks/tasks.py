"""What a job learns: its random batches, which of the model's results count, and its loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Batch(NamedTuple):
    inputs: tuple  # the model's arguments
    targets: tuple = ()


def feature_maps(batch, channels, *sides):
    """They are drawn channels-last, and a job that converts them keeps the same values."""
    return torch.randn(batch, *sides, channels).movedim(-1, 1)


def images(batch, size):
    """The size is the side of a square, or a height and a width."""
    return feature_maps(batch, 3, *(size if isinstance(size, tuple) else (size, size)))


def all_outputs(returned):
    if isinstance(returned, torch.Tensor):
        return [returned]
    return list(returned.values() if isinstance(returned, dict) else returned)


@dataclass(frozen=True)
class Classification:
    classes: int = 1000

    def input(self, batch, size):
        return images(batch, size)

    def draw(self, batch, size):
        return Batch((self.input(batch, size),), (torch.randint(self.classes, (batch,)),))

    def outputs(self, returned):
        return all_outputs(returned)[:1]  # Auxiliary heads are not trained.

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs[0], batch.targets[0])


@dataclass(frozen=True)
class VideoClassification(Classification):
    frames: int = 16

    def input(self, batch, size):
        return feature_maps(batch, 3, self.frames, size, size)


@dataclass(frozen=True)
class SpeakerClassification(Classification):
    """The size is the number of frames."""

    features: int = 80

    def input(self, batch, size):
        return torch.randn(batch, size, self.features)


class Segmentation(Classification):
    def draw(self, batch, size):
        return Batch((images(batch, size),), (torch.randint(self.classes, (batch, size, size)),))


class FeatureMaps:
    """Stands in for a detection loss, which would time its own matching and not the network."""

    outputs = staticmethod(all_outputs)

    def draw(self, batch, size):
        return Batch((images(batch, size),))

    def loss(self, outputs, batch):
        return sum((output.float() - 0.5).square().mean() for output in outputs)


@dataclass(frozen=True)
class Detection:
    """The model takes photographs and their boxes, and returns its own losses."""

    classes: int = 91
    most_boxes: int = 14

    outputs = staticmethod(all_outputs)

    def draw(self, batch, size):
        photographs = [torch.rand(3, *size) for _ in range(batch)]
        return Batch((photographs, [self._objects(*size) for _ in range(batch)]))

    def _objects(self, height, width):
        count = int(torch.randint(1, self.most_boxes + 1, ()))
        sides = torch.tensor([width, height])
        corners = 0.5 * sides * torch.rand(count, 2)
        boxes = torch.cat([corners, corners + sides * (0.1 + 0.4 * torch.rand(count, 2))], 1)
        return {"boxes": boxes, "labels": torch.randint(1, self.classes, (count,))}

    def loss(self, outputs, batch):
        return sum(outputs)


@dataclass(frozen=True)
class VolumeSegmentation:
    """Deep supervision: a cross-entropy at each scale, and each scale halves the one before."""

    channels: int = 4
    classes: int = 4
    scales: int = 5

    outputs = staticmethod(all_outputs)

    def draw(self, batch, size):
        volumes = feature_maps(batch, self.channels, size, size, size)
        sides = [size >> scale for scale in range(self.scales)]
        labels = [torch.randint(self.classes, (batch, side, side, side)) for side in sides]
        return Batch((volumes,), tuple(labels))

    def loss(self, outputs, batch):
        return sum(F.cross_entropy(*pair) for pair in zip(outputs, batch.targets, strict=True))


class Denoising:
    """The model takes noisy images and their timesteps, and predicts the noise."""

    TIMESTEPS = 1000

    outputs = staticmethod(all_outputs)

    def draw(self, batch, size):
        inputs = images(batch, size), torch.randint(self.TIMESTEPS, (batch,))
        return Batch(inputs, (images(batch, size),))

    def loss(self, outputs, batch):
        return F.mse_loss(outputs[0].float(), batch.targets[0])


@dataclass(frozen=True)
class Autoencoding:
    """The noise that samples the latent is an input, so that every peer samples alike."""

    latent: int = 4
    stride: int = 8
    kl_weight: float = 1e-6

    outputs = staticmethod(all_outputs)

    def draw(self, batch, size):
        side = size // self.stride
        return Batch((images(batch, size), feature_maps(batch, self.latent, side, side)))

    def loss(self, outputs, batch):
        decoded, mean, log_variance = (output.float() for output in outputs)
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum() / len(mean)
        return F.mse_loss(decoded, batch.inputs[0]) + self.kl_weight * kl
