"""The passes over patterns that span more than one fused call, and over average pools."""

import math

from torch.fx import Graph, Node

from ..._api import blocks
from ..._ops.pool import MOST_AVERAGED as MAX_PLACES
from ..dynamo import checkpoint_context_fn, example, stands_for_plain_tensor
from ..match import block_spellings, devices
from . import dense, gates, spans


def fuse_blocks(graph: Graph) -> None:
    """A selective checkpoint's policy must see each norm, as the operator that it knows."""
    if graph.owning_module is not None and checkpoint_context_fn(graph.owning_module):
        return
    if devices.have_kernels(graph):
        dense.fuse_dense_blocks(graph)
        gates.fuse_gates(graph)
        _respell_global_pools(graph)
        _take_average_pools(graph)


def _are_maps(node: Node) -> bool:
    return stands_for_plain_tensor(example(node)) and blocks.are_maps(example(node))


def _respell_global_pools(graph: Graph) -> None:
    for maps in [node for node in graph.nodes if _are_maps(node) and example(node).requires_grad]:
        for user in list(maps.users):
            mean = block_spellings.mean_of_maps(user, maps)
            layout = mean and block_spellings.layout_of(mean[-1], maps)
            if layout and mean[-1] in (user, user.next):
                pool = spans.call_before(user, blocks.global_average_pool, maps, layout)
                spans.replace(mean[-1], pool)
                for node in mean[:-1]:
                    graph.erase_node(node)


def _take_average_pools(graph: Graph) -> None:
    for node in graph.nodes:
        operands = block_spellings.average_pool(node)
        if (
            operands
            and _are_maps(operands[0])
            and example(node).dtype == example(operands[0]).dtype
            and math.prod(operands[1].size) <= MAX_PLACES
        ):
            node.target, node.args, node.kwargs = blocks.average_pool, operands, {}
