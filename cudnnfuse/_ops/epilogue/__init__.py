"""The steps that end an op. Each is optional.

`pool(activation(sample_scale * value + residual) + post_add)`
"""

from ..._ir.activations import IDENTITY, PRELU, RELU, Activation, parse_activation
from .description import NO_STEPS, Epilogue, Gate, Residual, Steps, Window

__all__ = [
    "IDENTITY",
    "NO_STEPS",
    "PRELU",
    "RELU",
    "Activation",
    "Epilogue",
    "Gate",
    "Residual",
    "Steps",
    "Window",
    "parse_activation",
]
