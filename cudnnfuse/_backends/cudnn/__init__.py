"""Plans from the cuDNN frontend's graph API. Every graph is built, for cuDNN to refuse."""

from .engines import candidates, stamp
from .plans import build

__all__ = ["build", "candidates", "stamp"]
