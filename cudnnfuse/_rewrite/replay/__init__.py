"""Runs a region as CUDA graphs, one each way, where the host could not keep up with the GPU."""

from .cuts import eager_nodes
from .lists import ListRunners
from .obstacles import obstacle
from .replayer import Replayers, is_allowed
from .segments import in_segments, mark_segments

__all__ = [
    "ListRunners",
    "Replayers",
    "eager_nodes",
    "in_segments",
    "is_allowed",
    "mark_segments",
    "obstacle",
]
