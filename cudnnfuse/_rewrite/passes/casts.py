"""Marks the convolutions' weights that a CUDA graph casts in groups, on its side stream.

Autocast casts each weight by itself, in a small kernel that the convolution has to wait for.
"""

import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node

from ..._autograd import cast_together
from ..dynamo import example, set_example, stands_for_plain_tensor
from ..match import effects, spellings

MAX_GROUP_BYTES = 32 << 20  # a group's first convolution waits for all of its casts


def group_casts(graph: Graph, ends_stretch: Callable[[Node], bool]) -> None:
    for stretch in _stretches(graph, ends_stretch):
        for group in filter(None, _within_limit(stretch)):
            _insert_cast(group)


def grouped_cast(weight: Node) -> Node | None:
    source = weight.all_input_nodes[0] if weight.target is operator.getitem else weight
    return source if source.target is cast_together else None


def _stretches(graph: Graph, ends_stretch: Callable[[Node], bool]) -> Iterator[list[Node]]:
    """The weights to cast, in order of use, between nodes that no cast may be moved past."""
    shared = effects.sharing_memory(graph.find_nodes(op="placeholder"))
    stretch: list[Node] = []
    for node in graph.nodes:
        if effects.is_barrier(node):
            yield stretch
            stretch = []
        for weight in spellings.convolution_parameters(node):
            if weight not in shared and _is_autocast(weight):
                stretch.append(weight)
        if ends_stretch(node):
            yield stretch
            stretch = []
    yield stretch


def _is_autocast(weight: Node) -> bool:
    convolution = _convolution(weight)
    value, result = example(weight), example(convolution)
    return (
        weight.op == "placeholder"
        and len(weight.users) == 1
        and [*convolution.args, *convolution.kwargs.values()].count(weight) == 1
        and stands_for_plain_tensor(value)
        and value.dtype == torch.float32
        and all(type(size) is int for size in value.shape)
        and result.dtype in (torch.bfloat16, torch.float16)
    )


def _convolution(weight: Node) -> Node:
    return next(iter(weight.users))


def _within_limit(weights: list[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    total = 0
    for weight in weights:
        size = example(weight).nbytes
        if total + size > MAX_GROUP_BYTES:
            yield group
            group, total = [], 0
        group.append(weight)
        total += size
    yield group


def _insert_cast(weights: list[Node]) -> None:
    graph, convolutions = weights[0].graph, list(map(_convolution, weights))
    with graph.inserting_before(convolutions[0]):
        together = graph.call_function(cast_together, tuple(weights))
        for index, (weight, convolution) in enumerate(zip(weights, convolutions, strict=True)):
            cast = graph.call_function(operator.getitem, (together, index))
            set_example(cast, example(weight))  # only its shape is read
            convolution.replace_input_with(weight, cast)
