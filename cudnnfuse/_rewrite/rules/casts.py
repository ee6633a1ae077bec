"""Groups the convolutions' weights, so that a CUDA graph casts them together on its side stream.

Autocast casts each weight by itself, in a small kernel that the convolution has to wait for. So
does a conversion to channels-last.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ..._api.convert import convert_result
from ..._autograd import cast_together
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops

MAX_GROUP_BYTES = 32 << 20  # a group's first convolution waits for all of its casts


def group_casts(output: Node, _: ops.Output) -> None:
    _group(output.graph, only_converted=False)


def group_conversions(output: Node, _: ops.Output) -> None:
    """Without replay, a launch of ours for each weight would cost the host more than autocast's."""
    _group(output.graph, only_converted=True)


def _group(graph: Graph, only_converted: bool) -> None:
    for weights in list(filter(None, _groups(graph, only_converted))):
        readers = [next(iter(weight.users)) for weight in weights]
        are_converted = tuple(bool(nodes.match(each, ops.Convert)) for each in readers)
        call = nodes.insert(min(readers), ops.Call(cast_together, (tuple(weights), are_converted)))
        for index, (weight, reader) in enumerate(zip(weights, readers, strict=True)):
            # The result may be the weight itself. If it is not, a conversion that reads it has
            # nothing left to do.
            result = ops.Result(call, index)
            cast = nodes.insert(min(readers), result, example(weight), nodes.memory([weight]))
            nodes.redirect(reader, weight, cast)


def unconverted(node: Node) -> Node:
    conversion = nodes.match(node, ops.Convert)
    return conversion.input if conversion else node


def grouped_cast(weight: Node) -> Node | None:
    """The call that casts the weight, if it is in a group."""
    result = nodes.match(unconverted(weight), ops.Result)
    call = result and nodes.match(result.source, ops.Call)
    return result.source if result and call and call.function is cast_together else None


def nodes_that_make(weight: Node) -> list[Node]:
    """A weight's cast and conversion, in order. Only these lie between it and the model's own."""
    casts = grouped_cast(weight)
    made = [casts, *sorted(casts.users)] if casts else []
    source = unconverted(weight)
    return (
        [*made, weight] if source is not weight and (casts or source.op == "placeholder") else made
    )


def _groups(graph: Graph, only_converted: bool) -> Iterator[list[Node]]:
    """The weights in order of use. No group spans a node that its casts may not move past."""
    inputs = graph.find_nodes(op="placeholder")
    owners = Counter(storage for node in inputs for storage in effects.storages([node]))
    group, total = list[Node](), 0
    for node in graph.nodes:
        if effects.has_hidden_effects(node):
            yield group
            group, total = [], 0
        op = nodes.match(node, ops.Convolution)
        for parameter in op.parameters if op else ():
            weight = unconverted(parameter)
            is_tied = any(owners[storage] > 1 for storage in effects.storages([weight]))
            if (
                is_tied
                or (only_converted and weight is parameter)
                or not _is_copied_for(node, parameter)
            ):
                continue
            if total + example(weight).nbytes > MAX_GROUP_BYTES:
                yield group
                group, total = [], 0
            group.append(weight)
            total += example(weight).nbytes
    yield group


def _is_copied_for(convolution: Node, parameter: Node) -> bool:
    """True if the model's tensor is cast or converted for this convolution alone."""
    weight = unconverted(parameter)
    value, uses = example(weight), nodes.facts(convolution).op.operands().count(parameter)
    is_cast = value.dtype == torch.float32 and example(convolution).itemsize == 2
    return (
        weight.op == "placeholder"
        and len(weight.users) == len(parameter.users) == uses == 1
        and stands_for_plain_tensor(value)
        and all(type(size) is int for size in value.shape)
        and (is_cast or (weight is not parameter and value.is_contiguous()))
    )


def convert_in_copy(node: Node, op: ops.Convert) -> None:
    """The copy of a result out of a CUDA graph converts it."""
    is_result = [user.op for user in node.users] == ["output"] and len(op.input.users) == 1
    if is_result and not effects.obstacle(op.input, node, effects.reading()):
        nodes.update(node, function=convert_result, args=op.args[:2])
