"""Runs a region as CUDA graphs, one each way, where the host could not keep up with the GPU."""

from .draws import outside_graphs
from .obstacles import obstacle
from .pieces import ends_piece, has_draws, in_pieces, mark_pieces, uncapturable_nodes
from .replayer import Replayers, is_allowed

__all__ = [
    "Replayers",
    "ends_piece",
    "has_draws",
    "in_pieces",
    "is_allowed",
    "mark_pieces",
    "obstacle",
    "outside_graphs",
    "uncapturable_nodes",
]
