"""Runs a region as CUDA graphs, one each way, where the host could not keep up with the GPU."""

from .cuts import eager_nodes
from .draws import outside_graphs
from .obstacles import obstacle
from .pieces import ends_piece, has_draws, in_pieces, mark_pieces
from .replayer import Replayers, is_allowed

__all__ = [
    "Replayers",
    "eager_nodes",
    "ends_piece",
    "has_draws",
    "in_pieces",
    "is_allowed",
    "mark_pieces",
    "obstacle",
    "outside_graphs",
]
