"""One folder an op, and beside them what the ops share."""

from .._kernels.layout import as_dense, is_channels_last
from .epilogue import IDENTITY, RELU, Activation, Epilogue, Window, parse_activation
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
