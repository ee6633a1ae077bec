"""Decides what to save for backward, and owns the running-statistics update."""

from .casts import cast_together
from .convolution import convolve_with_moments
from .fixed import FixedCall
from .fused import describe, fused_norm
from .stages import finalize, moments

__all__ = [
    "FixedCall",
    "cast_together",
    "convolve_with_moments",
    "describe",
    "finalize",
    "fused_norm",
    "moments",
]
