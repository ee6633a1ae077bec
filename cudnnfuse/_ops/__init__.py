"""One folder an op, and beside them what the ops share."""

from .._ir.activations import IDENTITY, RELU, Activation, parse_activation
from .._kernels.layout import as_dense, is_channels_last
from .epilogue import Epilogue, Window
from .operands import Norm, Source

__all__ = [
    "IDENTITY",
    "RELU",
    "Activation",
    "Epilogue",
    "Norm",
    "Source",
    "Window",
    "as_dense",
    "is_channels_last",
    "parse_activation",
]
