"""cuDNN plans, through the frontend's graph API. Every graph is built; cuDNN is the one to refuse."""

from .engines import candidates, stamp
from .plans import build

__all__ = ["build", "candidates", "stamp"]
