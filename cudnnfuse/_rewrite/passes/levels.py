"""Makes one call of a sum of maps and the upsamplings before it."""

from collections.abc import Callable

from torch.fx import Graph, Node

from ..._api import joins
from ..dynamo import example, set_example
from ..match import levels, readers
from .concatenations import is_image


def add_levels(graph: Graph, is_near: Callable[[Node, Node], bool]) -> None:
    for end in list(graph.nodes):
        if not (found := levels.sum_at(end, is_near)) or not is_image(example(end)):
            continue
        maps, factors = zip(*found.terms, strict=True)
        dtype = readers.read_as(end) or example(end).dtype
        dtypes = {dtype, *(example(each).dtype for each in maps)}
        if all(is_image(example(each)) for each in maps) and joins.narrow_of(dtypes):
            end.op, end.target, end.kwargs = "call_function", joins.add_levels, {}
            end.args = maps, factors, found.relu, dtype
            if dtype != example(end).dtype:
                set_example(end, example(end).to(dtype))
            for step in reversed(found.steps):
                graph.erase_node(step)
