"""Runs a region's feature maps channels-last, and hides that from the program.

operators.py lists what may get another layout than stock's. decision.py chooses the nodes that
do, and rewriting.py puts a conversion wherever such a node meets the rest of the program.
"""

from torch.fx import Graph

from ..._ops.conv import rules as limits
from ..dynamo import example
from ..ir import nodes
from .decision import decide
from .rewriting import apply


def choose_layouts(graph: Graph) -> None:
    inputs = nodes.tensors_in(list(map(example, graph.find_nodes(op="placeholder"))))
    if any(map(limits.chooses_layouts, {each.device for each in inputs})):
        apply(graph, decide(graph))
