"""Sends the max-pools that no fused call has taken in to plans of their own."""

import math

from torch.fx import Graph

from ..._api import joins
from ..._ops.epilogue.description import MAX_WINDOW_PLACES
from ..dynamo import checkpoint_context_fn, example
from ..match import spellings
from .concatenations import is_image


def take_max_pools(graph: Graph) -> None:
    """A selective checkpoint's policy must see each pool, as the operator that it knows."""
    if graph.owning_module is not None and checkpoint_context_fn(graph.owning_module):
        return
    for node in graph.nodes:
        if found := spellings.any_max_pool(node):
            (input,), window = node.all_input_nodes, found[0]
            is_served = window.dilation == (1, 1) and math.prod(window.size) <= MAX_WINDOW_PLACES
            if (
                is_served
                and is_image(example(input))
                and example(node).dtype == example(input).dtype
            ):
                node.target, node.args, node.kwargs = joins.max_pool, (input, *found), {}
