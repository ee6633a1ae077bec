"""Makes one unit of a fused call and the convolutions before it. See docs/convolutions.md.

All units are found before any is built, as the effects of a built one cannot be seen.
"""

from torch.fx import Graph

from ...match import calls
from .building import Builder
from .finding import find, takes_frozen
from .laterals import adopt_laterals
from .leftovers import ease
from .sharing import share_out

__all__ = ["fuse_units", "takes_frozen"]


def fuse_units(graph: Graph) -> None:
    laterals = adopt_laterals(graph)
    nodes = list(filter(calls.is_call, graph.nodes))
    found = {node: unit for node in nodes if (unit := laterals.get(node) or find(node))}
    absorbed = {each.node: unit for unit in found.values() for each in unit.convolutions}
    shares = {node: share_out(node, found, absorbed) for node in found}
    for node in nodes:
        if node not in found:
            ease(node)
    builder = Builder(set(absorbed))
    for node, unit in found.items():
        builder.build(node, unit, shares[node])
