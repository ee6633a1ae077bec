"""Runs a steady segment without CUDA graphs, as one autograd node and two launch lists.

A *launch list* is generated Python that makes a pass's allocations, kernel launches and ATen calls,
and nothing else. It has no checks, no planning and no autograd node for each op. Unlike a CUDA
graph it needs no pool, because it allocates and frees its tensors as an eager call does.
"""

from .runner import ListRunners

__all__ = ["ListRunners"]
