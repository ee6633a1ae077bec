"""`compare`: whether `fuse` makes a model faster, and whether the model is still right."""

from .comparing import compare, run_comparison
from .report import Comparison

__all__ = ["Comparison", "compare", "run_comparison"]
