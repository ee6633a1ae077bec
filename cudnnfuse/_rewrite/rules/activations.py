"""Finds the activation that is applied to a value."""

from typing import NamedTuple

from torch.fx import Node

from ..._ops import Activation
from ..ir import nodes, ops


class FoundActivation(NamedTuple):
    activation: Activation
    nodes: list[Node]  # those that compute it, in order

    @property
    def last(self) -> Node:
        return self.nodes[-1]


def activation_after(value: Node) -> FoundActivation | None:
    """None unless the activation is all that reads the value."""
    found = nodes.sole_reader(value, ops.Activate)
    return FoundActivation(found[1].activation, [found[0]]) if found else None
