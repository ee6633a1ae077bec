"""Runs any op under autograd: directly, or as `torch.library` ops that a tracer can follow."""

from .casts import cast_together, has_other_ranks, narrow_edges
from .function import run

__all__ = ["cast_together", "has_other_ranks", "narrow_edges", "run"]
