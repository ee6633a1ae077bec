"""Plain torch operations: for CPU tensors, fp64, empty batches and higher derivatives."""

from .plans import build

__all__ = ["build"]
