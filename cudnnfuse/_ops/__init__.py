"""One file or folder for each op. `common` holds what they share."""

from .._ir.activations import IDENTITY, RELU, Activation, parse_activation
from .._kernels.layout import as_dense, is_channels_last
from .common.epilogue import Epilogue, Window
from .common.operands import Norm, Source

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
