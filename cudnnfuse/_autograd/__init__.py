"""Decides what to save for backward, and owns the running-statistics update."""

from .convolution import convolve_with_moments
from .fused import describe, fused_norm, run_problem
from .stages import finalize, moments

__all__ = ["convolve_with_moments", "describe", "finalize", "fused_norm", "moments", "run_problem"]
