"""Finds the fastest right way to run a problem on this GPU."""

from .operands import sample_operands
from .search import Outcome, can_tune, tune

__all__ = ["Outcome", "can_tune", "sample_operands", "tune"]
