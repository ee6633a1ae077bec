"""Finds the heads of a network: modules with no norm that read nothing but a region's results.

A detector calls them from code that runs as written, so no region with a norm could reach them.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph

from ..._torch_private import tree_leaves
from ..ir import nodes, ops

MIN_CONVOLUTIONS = 3  # a squeeze-and-excitation has two, and gains nothing as a region
MAX_RESULTS = 64

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def candidates(with_norms: list[nn.Module]) -> list[nn.Module]:
    """The modules below these that hold convolutions and no norm."""
    holders = set(with_norms)
    tops = (child for each in with_norms for child in each.children() if child not in holders)
    below = dict.fromkeys(each for top in tops for each in top.modules())
    return [each for each in below if each not in holders and _holds_convolutions(each)]


def _holds_convolutions(module: nn.Module) -> bool:
    return sum(isinstance(each, _CONVOLUTIONS) for each in module.modules()) >= MIN_CONVOLUTIONS


def has_convolutions(graph: Graph) -> bool:
    return sum(bool(nodes.match(x, ops.Convolution)) for x in graph.nodes) >= MIN_CONVOLUTIONS


class Results:
    """The tensors that a model's regions have returned lately."""

    def __init__(self) -> None:
        self._recent: deque[weakref.ref[Tensor]] = deque(maxlen=MAX_RESULTS)

    def noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            results = function(*inputs)
            self._recent.extend([weakref.ref(x) for x in results if isinstance(x, Tensor)])
            return results

        return run

    def are_all(self, arguments: Iterable[object]) -> bool:
        """True if the arguments hold some of these tensors, and otherwise only plain constants."""
        constants = nn.Module, int, float, str, type(None)
        others = [x for x in tree_leaves(list(arguments)) if not isinstance(x, constants)]
        return bool(others) and {id(each()) for each in list(self._recent)} >= set(map(id, others))
