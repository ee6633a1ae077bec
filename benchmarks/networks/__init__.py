"""Networks written as their users write them: nothing here knows of cudnnfuse."""

from .detector import Detector, PoolPyramid, SplitBlock, stage, unit
from .diffusion import Autoencoder, DiffusionUNet
from .ecapa import ECAPA
from .segmentation import PlainConvUNet, UNet

__all__ = [
    "ECAPA",
    "Autoencoder",
    "Detector",
    "DiffusionUNet",
    "PlainConvUNet",
    "PoolPyramid",
    "SplitBlock",
    "UNet",
    "stage",
    "unit",
]
