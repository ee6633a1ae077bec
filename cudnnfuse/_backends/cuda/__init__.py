"""The project's own kernels: compiled by NVRTC, launched through the driver on torch's stream."""

from .plans import build, candidates, stamp

__all__ = ["build", "candidates", "stamp"]
