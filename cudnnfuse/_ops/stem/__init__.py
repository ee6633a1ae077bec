"""A convolution of stride 2 on one to four channels, on which cuDNN is slow."""

from .problem import is_stem

__all__ = ["is_stem"]
