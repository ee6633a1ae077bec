"""The same computations as `torch.library` ops, for tracers and dispatch modes.

An op with an autograd formula may not mutate, so each call is a pure op followed by a small one
that moves the running statistics. Eager calls avoid them: they cost twice the host time.
"""

from .capture import FUSED_NORM, FUSED_NORM_TWICE, pack, unpack
from .fused import fused_norm
from .stages import finalize, moments

__all__ = ["FUSED_NORM", "FUSED_NORM_TWICE", "finalize", "fused_norm", "moments", "pack", "unpack"]
