"""Groups the convolutions' weights, so that a CUDA graph casts them together on its side stream.

Autocast casts each weight by itself, in a small kernel that the convolution has to wait for.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ..._autograd import cast_together
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops

MAX_GROUP_BYTES = 32 << 20  # a group's first convolution waits for all of its casts


def group_casts(output: Node, _: ops.Output) -> None:
    for weights in list(filter(None, _groups(output.graph))):
        convolutions = [next(iter(weight.users)) for weight in weights]
        call = nodes.insert(convolutions[0], ops.Call(cast_together, tuple(weights)))
        for index, (weight, convolution) in enumerate(zip(weights, convolutions, strict=True)):
            # Outside a capture the result is the weight itself.
            result = ops.Result(call, index)
            cast = nodes.insert(convolutions[0], result, example(weight), nodes.memory([weight]))
            nodes.redirect(convolution, weight, cast)


def grouped_cast(weight: Node) -> Node | None:
    """The call that casts the weight, if it is in a group."""
    result = nodes.match(weight, ops.Result)
    call = result and nodes.match(result.source, ops.Call)
    return result.source if result and call and call.function is cast_together else None


def _groups(graph: Graph) -> Iterator[list[Node]]:
    """The weights in order of use. No group spans a node that its casts may not move past."""
    inputs = graph.find_nodes(op="placeholder")
    owners = Counter(storage for node in inputs for storage in effects.storages([node]))
    group, total = list[Node](), 0
    for node in graph.nodes:
        if effects.has_hidden_effects(node):
            yield group
            group, total = [], 0
        op = nodes.match(node, ops.Convolution)
        for weight in op.parameters if op else ():
            is_tied = any(owners[storage] > 1 for storage in effects.storages([weight]))
            if is_tied or not _is_autocast(weight, node):
                continue
            if total + example(weight).nbytes > MAX_GROUP_BYTES:
                yield group
                group, total = [], 0
            group.append(weight)
            total += example(weight).nbytes
    yield group


def _is_autocast(weight: Node, convolution: Node) -> bool:
    value = example(weight)
    return (
        weight.op == "placeholder"
        and len(weight.users) == nodes.facts(convolution).op.operands().count(weight) == 1
        and stands_for_plain_tensor(value)
        and value.dtype == torch.float32
        and all(type(size) is int for size in value.shape)
        and example(convolution).dtype in (torch.bfloat16, torch.float16)
    )
