"""A diffusion U-Net and a latent autoencoder, with the architectures that diffusers gives them.

Every block takes the time embedding, so that a list of them can be called alike.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

GROUPS = 32


class ResBlock(nn.Module):
    def __init__(self, inputs, outputs, time_width=None, eps=1e-6):
        super().__init__()
        self.norm1 = nn.GroupNorm(GROUPS, inputs, eps)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time = nn.Linear(time_width, outputs) if time_width else None
        self.norm2 = nn.GroupNorm(GROUPS, outputs, eps)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.act = nn.SiLU()
        self.drop = nn.Dropout(0.0)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, embedding=None):
        hidden = self.conv1(self.act(self.norm1(x)))
        if self.time is not None:
            hidden = hidden + self.time(self.act(embedding))[:, :, None, None]
        return self.shortcut(x) + self.conv2(self.drop(self.act(self.norm2(hidden))))


class Attention(nn.Module):
    def __init__(self, width, heads=1):
        super().__init__()
        self.heads = heads
        self.norm = nn.GroupNorm(GROUPS, width, 1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, embedding=None):
        n, c, h, w = x.shape
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = (
            project(tokens).view(n, h * w, self.heads, -1).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        tokens = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(n, h * w, c)
        return x + self.out(tokens).transpose(1, 2).reshape(n, c, h, w)


class Down(nn.Module):
    def __init__(self, width, pads_one_side=False):
        super().__init__()
        self.pads_one_side = pads_one_side
        self.conv = nn.Conv2d(width, width, 3, stride=2, padding=0 if pads_one_side else 1)

    def forward(self, x, embedding=None):
        return self.conv(F.pad(x, (0, 1, 0, 1)) if self.pads_one_side else x)


class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x, embedding=None):
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


class TimedSequential(nn.ModuleList):
    def forward(self, x, embedding):
        for layer in self:
            x = layer(x, embedding)
        return x


def head(inputs, outputs, eps):
    return [nn.GroupNorm(GROUPS, inputs, eps), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


class DiffusionUNet(nn.Module):
    """The U-Net of diffusers' unconditional training example, with 114 M parameters."""

    def __init__(self, widths=(128, 128, 256, 256, 512, 512), attention_levels=(4,)):
        super().__init__()
        channels, time_width, rates = widths[0], 4 * widths[0], widths[0] // 2
        self.register_buffer("rates", torch.exp(-math.log(1e4) * torch.arange(rates) / rates))
        self.embed = nn.Sequential(
            nn.Linear(channels, time_width), nn.SiLU(), nn.Linear(time_width, time_width)
        )
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()

        def block(inputs, outputs, attends):
            layers = [ResBlock(inputs, outputs, time_width, 1e-5)]
            return [*layers, Attention(outputs, outputs // 8)] if attends else layers

        skips = [channels]
        for level, width in enumerate(widths):
            for _ in range(2):
                layers = block(channels, width, level in attention_levels)
                self.downs.append(TimedSequential(layers))
                channels = width
                skips.append(width)
            if level < len(widths) - 1:
                self.downs.append(Down(width))
                skips.append(width)
        self.middle = TimedSequential(
            block(channels, channels, attends=True) + block(channels, channels, attends=False)
        )
        for level, width in reversed(list(enumerate(widths))):
            for index in range(3):
                layers = block(channels + skips.pop(), width, level in attention_levels)
                channels = width
                if level and index == 2:
                    layers.append(Up(width))
                self.ups.append(TimedSequential(layers))
        self.head = nn.Sequential(*head(channels, 3, 1e-5))

    def forward(self, x, timesteps):
        angles = timesteps[:, None].float() * self.rates
        embedding = self.embed(torch.cat([angles.cos(), angles.sin()], 1))
        skips = [self.stem(x)]
        for down in self.downs:
            skips.append(down(skips[-1], embedding))
        x = self.middle(skips[-1], embedding)
        for up in self.ups:
            x = up(torch.cat([x, skips.pop()], 1), embedding)
        return self.head(x)


class Autoencoder(nn.Module):
    """The shape of Stable Diffusion's, with 84 M parameters. Each level but the last halves."""

    def __init__(self, widths=(128, 256, 512, 512), latent=4):
        super().__init__()

        def middle(width):
            return [ResBlock(width, width), Attention(width), ResBlock(width, width)]

        channels = widths[0]
        layers = [nn.Conv2d(3, channels, 3, padding=1)]
        for level, width in enumerate(widths):
            layers += [ResBlock(channels, width), ResBlock(width, width)]
            channels = width
            if level < len(widths) - 1:
                layers.append(Down(width, pads_one_side=True))
        self.encoder = nn.Sequential(*layers, *middle(channels), *head(channels, 2 * latent, 1e-6))
        self.quant = nn.Conv2d(2 * latent, 2 * latent, 1)
        self.post_quant = nn.Conv2d(latent, latent, 1)
        layers = [nn.Conv2d(latent, channels, 3, padding=1), *middle(channels)]
        for level, width in enumerate(reversed(widths)):
            layers += [ResBlock(channels, width), ResBlock(width, width), ResBlock(width, width)]
            channels = width
            if level < len(widths) - 1:
                layers.append(Up(width))
        self.decoder = nn.Sequential(*layers, *head(channels, 3, 1e-6))

    def forward(self, x, noise):
        mean, log_variance = self.quant(self.encoder(x)).chunk(2, 1)
        log_variance = log_variance.clamp(-30, 20)
        sample = mean + (0.5 * log_variance).exp() * noise
        return self.decoder(self.post_quant(sample)), mean, log_variance
