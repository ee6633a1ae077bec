"""Runs a region's feature maps channels-last, and hides that from the program.

operators.py lists what may get another layout than stock's. decision.py chooses the nodes that
do, and rewriting.py puts a conversion wherever such a node meets the rest of the program.
"""

from torch.fx import Graph

from ..._ops.conv import rules as limits
from ..dynamo import example
from ..ir import nodes
from ..ir.conversion import Convert
from ..rules.driver import Needs, Rule, Stage
from .decision import decide
from .rewriting import apply, convert_in_copy

COPY_STAGE = Stage(
    "conversions", [Rule("conversion in the copy-out", Convert, convert_in_copy, Needs.REPLAY)]
)


def choose_layouts(graph: Graph) -> None:
    inputs = nodes.tensors_in(list(map(example, graph.find_nodes(op="placeholder"))))
    if any(map(limits.chooses_layouts, {each.device for each in inputs})):
        apply(graph, decide(graph))
