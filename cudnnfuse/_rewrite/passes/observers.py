"""Calls that follow a node once all other passes have run, so that they change no fusion.

They travel in the node's `meta`: a pass that replaces a fused call must hand that on.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

_OBSERVERS = "cudnnfuse_observers"


def observe(node: Node, function: Callable[..., None], *arguments: Any) -> None:
    node.meta[_OBSERVERS] = (*node.meta.get(_OBSERVERS, ()), (function, arguments))


def insert_calls(graph: Graph) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node.next):
            for function, arguments in node.meta.pop(_OBSERVERS, ()):
                graph.call_function(function, arguments)
