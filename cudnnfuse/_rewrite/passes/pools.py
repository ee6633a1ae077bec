"""Sends the max-pools that no fused call has taken in to plans of their own."""

import math

from torch.fx import Graph

from ..._api import joins
from ..._ops.epilogue.description import MAX_WINDOW_PLACES
from ..dynamo import example
from ..match import spellings
from .concatenations import is_image


def take_max_pools(graph: Graph) -> None:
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
