"""The vocabulary that every layer shares: what is to be computed, on what, and what is kept."""

from .activation import IDENTITY, RELU, Activation, parse_activation
from .layout import alignment_of, as_dense, is_channels_last
from .operands import Gradients, Norm
from .problem import Direction, Gate, Problem, Residual, Routine, Source, Stage, Window
from .reserve import ReserveLayout

__all__ = [
    "IDENTITY",
    "RELU",
    "Activation",
    "Direction",
    "Gate",
    "Gradients",
    "Norm",
    "Problem",
    "ReserveLayout",
    "Residual",
    "Routine",
    "Source",
    "Stage",
    "Window",
    "alignment_of",
    "as_dense",
    "is_channels_last",
    "parse_activation",
]
