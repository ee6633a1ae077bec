"""A convolution with its norm, add and activation. Its output is never stored if it is 1x1."""

from .passes import Operands, Unit
from .problem import POINTWISE, Branch, is_pointwise

__all__ = ["POINTWISE", "Branch", "Operands", "Unit", "is_pointwise"]
