"""Small networks with group and instance norms, written in the idioms of their fields' packages."""

import functools
import logging
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

WIDTH, GROUPS = 16, 4


class GroupNorm32(nn.GroupNorm):
    """Normalises in fp32 or better, whatever the dtype of its input."""

    def forward(self, x):
        return super().forward(x.to(torch.promote_types(x.dtype, torch.float32))).type(x.dtype)


@dataclass
class Prediction:
    sample: Tensor


class Checkpointing(nn.Module):
    checkpointed = False

    def through(self, block, *inputs):
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)


class ResBlock(nn.Module):
    """`time` is "add" for an embedding before the second norm, "modulate" for one after it."""

    def __init__(self, inputs, outputs, time=None, norm=nn.GroupNorm):
        super().__init__()
        self.time = time
        self.norm1, self.conv1 = norm(GROUPS, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = norm(GROUPS, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.project = nn.Linear(WIDTH, outputs * (1 + (time == "modulate"))) if time else None
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.dropout = nn.Dropout(0.0)

    def forward(self, x, embedding=None):
        h = self.conv1(F.silu(self.norm1(x)))
        shift = self.project(F.silu(embedding))[:, :, None, None] if self.time else None
        h = self.norm2(h + shift if self.time == "add" else h)
        if self.time == "modulate":
            scale, shift = shift.chunk(2, 1)
            h = h * (1 + scale) + shift
        return (self.shortcut(x) + self.conv2(self.dropout(F.silu(h)))) / 1.0


class Attention(nn.Module):
    """Its norm sees a tensor of rank 3."""

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, channels, height, width = x.shape
        tokens = self.norm(x.view(batch, channels, height * width)).transpose(1, 2)
        heads = self.qkv(tokens).view(batch, height * width, 6, -1).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, 1))
        tokens = self.out(mixed.transpose(1, 2).reshape(batch, -1, channels))
        return tokens.transpose(1, 2).reshape(x.shape) + x


class DiffusionUNet(Checkpointing):
    def __init__(self, time="add", norm=nn.GroupNorm):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.stem = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.first, self.last = (ResBlock(n * WIDTH, WIDTH, time, norm) for n in (1, 2))
        self.down, self.up = (nn.Conv2d(WIDTH, WIDTH, 3, stride, 1) for stride in (2, 1))
        self.attention = Attention()
        self.head = nn.Sequential(norm(GROUPS, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 3, 3, padding=1))

    def forward(self, x, timestep):
        if not torch.is_tensor(timestep):
            timestep = torch.full((1,), timestep, device=x.device)
        if x.shape[-1] % 2:
            logging.getLogger(__name__).warning("The width is odd.")
        exponents = torch.arange(WIDTH // 2, dtype=x.dtype, device=x.device) / (WIDTH // 2)
        angles = timestep.expand(x.shape[0])[:, None] * torch.exp(-math.log(1e4) * exponents)
        embedding = self.embed(torch.cat([angles.sin(), angles.cos()], -1))
        skip = self.through(self.first, self.stem(x), embedding)
        h = self.attention(self.down(skip))
        h = h if h.is_contiguous() else h.contiguous()
        h = self.up(F.interpolate(h, scale_factor=2.0, mode="nearest"))
        return Prediction(self.head(self.through(self.last, torch.cat([h, skip], 1), embedding)))


def with_offloading(method):
    """A decorator that looks for a hook of another package."""

    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        if hasattr(self, "offloader"):
            self.offloader(self)
        return method(self, *args, **kwargs)

    return wrapper


class Autoencoder(Checkpointing):
    def __init__(self):
        super().__init__()
        self.stem, self.encoder = nn.Conv2d(3, WIDTH, 3, padding=1), ResBlock(WIDTH, WIDTH)
        self.down, self.moments = nn.Conv2d(WIDTH, WIDTH, 3, 2), nn.Conv2d(WIDTH, 8, 1)
        self.widen, self.decoder = nn.Conv2d(4, WIDTH, 1), ResBlock(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.GroupNorm(GROUPS, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 3, 1))

    @with_offloading
    def encode(self, x):
        h = F.pad(self.through(self.encoder, self.stem(x)), (0, 1, 0, 1))
        mean, log_variance = self.moments(self.down(h)).chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    @with_offloading
    def decode(self, latent):
        h = self.through(self.decoder, self.widen(latent))
        return Prediction(self.head(F.interpolate(h, scale_factor=2.0, mode="nearest")))

    def forward(self, x):
        return self.decode(self.encode(x)[0])


def _unit(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, 1),
        nn.InstanceNorm3d(outputs, affine=True),
        nn.LeakyReLU(0.01, inplace=True),
    )


class VolumeUNet(Checkpointing):
    """Instance norms after convolutions, and a list of outputs for deep supervision."""

    def __init__(self, width=8):
        super().__init__()
        self.stages = nn.ModuleList([_unit(2, width), _unit(width, width, 2)])
        self.up, self.merge = nn.ConvTranspose3d(width, width, 2, 2), _unit(2 * width, width)
        self.heads = nn.ModuleList(nn.Conv3d(width, 3, 1) for _ in range(2))

    def forward(self, x):
        skips = []
        for stage in self.stages:
            x = self.through(stage, x)
            skips.append(x)
        merged = self.through(self.merge, torch.cat((self.up(x), skips[0]), 1))
        return [head(each) for head, each in zip(self.heads, (merged, x), strict=True)]


class VolumeResNet(Checkpointing):
    """Group norms before convolutions, and a residual that is added in place."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv3d(2, width, 3, padding=1, bias=False)
        self.first, self.second, self.head = (
            nn.Sequential(
                nn.GroupNorm(GROUPS, width),
                nn.ReLU(inplace=True),
                nn.Conv3d(width, outputs, 3, padding=1, bias=False),
            )
            for outputs in (width, width, 3)
        )

    def forward(self, x):
        x = self.stem(x)
        y = self.second(self.through(self.first, x))
        y += x
        return self.head(y)
