"""A convolution with its norm, adds and activation. A 1x1 convolution's output is never stored."""

from .passes import ConvNormConfig, Operands
from .problem import POINTWISE, Branch, is_pointwise

__all__ = ["POINTWISE", "Branch", "ConvNormConfig", "Operands", "is_pointwise"]
