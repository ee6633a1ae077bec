"""Runs any op under autograd: directly, or as `torch.library` ops that a tracer can follow."""

from .casts import cast_together, has_other_ranks, narrow_edges
from .function import held_by_ops, op_of, run

__all__ = ["cast_together", "has_other_ranks", "held_by_ops", "narrow_edges", "op_of", "run"]
