"""Fuses whole models, by rewriting the graphs that TorchDynamo captures.

Importing this package imports Dynamo, which takes a second, so `cudnnfuse` does it on first use.
"""

from . import backend, dynamo
from .model import fuse, unfuse
from .trial import explain

__all__ = ["explain", "fuse", "unfuse"]

dynamo.register_backend("cudnnfuse", backend.backend)
