"""Casts the convolutions' weights in groups, where autocast would cast each by itself.

A cast of one weight is a few microseconds of the GPU's time and many of the host's.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node

from ..._autograd import cast_together, history
from ..dynamo import example, set_example, stands_for_plain_tensor
from ..match import effects, spellings

MAX_GROUP_BYTES = 32 << 20  # a group's gradients all wait for its first convolution's
MIN_GROUP_SIZE = 4  # fewer casts cost less than the Python call that would replace them


def group_casts(graph: Graph, ends_stretch: Callable[[Node], bool], may_be_replayed: bool) -> None:
    """A CUDA graph casts every group aside. Eager calls gain only from large ones that learn:
    without gradients, autocast's own cache may spare the casts altogether."""
    dependants = _dependants(graph)
    for stretch in _stretches(graph, ends_stretch):
        alike: dict[tuple[object, tuple[int, ...]], list[Node]] = defaultdict(list)
        for weight in stretch:
            value = example(weight)
            if not (value.requires_grad and example(_convolution(weight)).requires_grad):
                alike[value.device, ()].append(weight)
            # Weights behind different results must not meet: one may get no gradient at all.
            elif reached := dependants.get(id(value)):
                alike[value.device, tuple(reached)].append(weight)
        for (_, results), weights in alike.items():
            for group in filter(None, _within_limit(weights)):
                always_pays = bool(results) and len(group) >= MIN_GROUP_SIZE
                if always_pays or may_be_replayed:
                    _insert_cast(group, only_aside=not always_pays)


def grouped_cast(weight: Node) -> Node | None:
    source = weight.all_input_nodes[0] if weight.target is operator.getitem else weight
    return source if source.target is cast_together else None


def _dependants(graph: Graph) -> dict[int, list[int]]:
    """For the `id` of each leaf, the results whose backward reaches it, by number."""
    ends = (*graph.output_node().all_input_nodes, *graph.find_nodes(op="placeholder"))
    results = [tensor for end in ends for tensor in effects.tensors_in(example(end))]
    dependants: dict[int, list[int]] = defaultdict(list)
    for number, result in enumerate(results):
        for leaf in history.leaves_of(history.nodes_behind([result])):
            dependants[id(leaf)].append(number)
    return dependants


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


def _insert_cast(weights: list[Node], only_aside: bool) -> None:
    graph, convolutions = weights[0].graph, list(map(_convolution, weights))
    with graph.inserting_before(convolutions[0]):
        together = graph.call_function(cast_together, tuple(weights), {"only_aside": only_aside})
        for index, (weight, convolution) in enumerate(zip(weights, convolutions, strict=True)):
            cast = graph.call_function(operator.getitem, (together, index))
            set_example(cast, example(weight))  # only its shape is read
            convolution.replace_input_with(weight, cast)
