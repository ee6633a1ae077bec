"""Estimates how much of a graph's memory traffic is fused, and what could be done about the rest.

An operation's traffic is the size of its operands and results in the stock forward pass.
Convolutions, matrix products and attention are left out, since arithmetic bounds their time.
"""

import copy
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._ops import IDENTITY
from .._ops.conv.rules import MIN_PASS_BYTES
from .dynamo import example, is_checkpoint, storage_id, usual
from .ir import effects, nodes, ops
from .lift import lift
from .replay import operators
from .report import Leftover
from .rules.casts import unconverted

_COMPUTE_BOUND = re.compile(
    r"conv(_transpose)?\dd|convolution|(bi)?linear|matmul|(add|badd)?b?mm|einsum|tensordot"
    r"|scaled_dot_product_attention|multi_head_attention_forward|lstm|gru|rnn_\w+"
)
_POOLS = ops.AveragePool | ops.MaxPool
_STREAMED = _POOLS | ops.Upsample | ops.Interpolate | ops.Pad
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_TORCH = str(Path(torch.__file__).parent) + "/"


class Traffic(NamedTuple):
    """Of one run of a graph."""

    total_bytes: int
    leftovers: list[Leftover]  # one for each operation that torch still runs


def stock_traffic(captured: Graph) -> dict[str, int]:
    """The bytes that each operation moves, by the name of its node. Rules keep those names."""
    graph = copy.deepcopy(captured)
    lift(graph)
    return {node.name: count for node in graph.nodes if (count := _bytes_moved(node))}


def _bytes_moved(node: Node) -> int:
    if not node.op.startswith("call_") or _COMPUTE_BOUND.fullmatch(operators.name_of(node)):
        return 0
    op = nodes.facts(node).op
    if isinstance(op, ops.IdleDropout | ops.Metadata) or effects.of(node).is_barrier:
        return 0
    if is_checkpoint(node):  # Its body is a graph of its own.
        return 0
    operands = list(nodes.tensors_in(list(map(example, node.all_input_nodes))))
    results = list(nodes.tensors_in(example(node)))
    is_view = set(map(storage_id, results)) <= set(map(storage_id, operands))
    if is_view and not effects.of(node).writes:
        return 0
    return sum(map(_size, operands + results))


def _size(tensor: Tensor) -> int:
    """An axis that is broadcast is read once."""
    strides = tensor.stride() if tensor.layout == torch.strided else [1] * tensor.dim()
    sizes = (usual(size) for size, step in zip(tensor.shape, strides, strict=True) if usual(step))
    return math.prod(sizes) * tensor.itemsize


def traffic_of(graph: Graph, stock: dict[str, int], has_inductor: bool) -> Traffic:
    """`graph` is the captured one after the last rule."""
    left = [node for node in graph.nodes if node.name in stock and _runs_on_torch(node)]
    others = set(left)
    leftovers = [
        Leftover(
            nodes.name(node),
            *_source_of(node),
            stock[node.name],
            1,
            _help(node, others, has_inductor),
        )
        for node in left
    ]
    return Traffic(sum(stock.values()), leftovers)


def _runs_on_torch(node: Node) -> bool:
    return not nodes.match(node, ops.Fused) or bool(nodes.match(node, ops.Upcast))


def _source_of(node: Node) -> tuple[str, str]:
    """The innermost line outside torch that led to the node, and its text."""
    frames = _FRAME.findall(node.stack_trace or "")
    for file, line, code in [each for each in frames if not each[0].startswith(_TORCH)][-1:]:
        return f"{file}:{line}", code.strip()
    return "", ""


def _help(node: Node, leftovers: set[Node], has_inductor: bool) -> str:
    if operators.draws(node):
        return "nothing: torch keeps it, so that it draws stock's random numbers"
    hints = [f"{rule} was refused: {why}" for rule, why in nodes.facts(node).refusals.items()]
    hints += _why_norms_stop(node)
    hints += _what_parts_it_from_a_norm(node)
    if isinstance(nodes.facts(node).op, _STREAMED) and not hints:
        hints += _what_a_kernel_needs(node)
    if any(each in leftovers and not operators.draws(each) for each in _neighbours(node)):
        subject = "Inductor" if has_inductor else "fuse(model, inductor=True)"
        hints.append(f"{subject} can merge it with the operations next to it")
    if hints:
        return "; ".join(dict.fromkeys(hints))
    if any(x.dim() > 2 and not x.is_cuda for x in nodes.tensors_in(example(node))):
        return "perhaps a GPU, on which cudnnfuse fuses more"
    return "nothing: no fusion covers it, and there is no other operation to merge it with"


def _why_norms_stop(node: Node) -> Iterator[str]:
    """Why a norm whose result the node reads, or the node's own norm, did not take it in."""
    if own := nodes.match(node, ops.TorchNorm):
        yield from (norm.site.stop for norm in own.norms if norm.site.stop)
    elif nodes.match(node, ops.Pointwise) or nodes.match(node, ops.MaxPool):
        for operand in node.all_input_nodes:
            result = nodes.match(operand, ops.Result)
            before = nodes.match(result.source if result else operand, ops.FusedNorm)
            is_last = before and not isinstance(before, ops.NormConv)  # Its norm comes first.
            stop = before.norms[0].site.stop if before and is_last else ""
            if stop and not stop.endswith(("` follows", "` follow")):
                yield f"the preceding norm's fusion stops because {stop}"


def _what_parts_it_from_a_norm(node: Node) -> Iterator[str]:
    """For an activation with one other step, such as a dropout, between a norm and itself."""
    if not (activation := nodes.match(node, ops.Activate)):
        return
    step = unconverted(activation.operands()[0])
    if len(step.all_input_nodes) != 1 or not _runs_on_torch(step):
        return
    source = unconverted(step.all_input_nodes[0])
    norm = nodes.match(source, ops.Normalize)
    if norm and norm.activation == IDENTITY and len(source.users) == 1:
        yield f"put it right after the norm, before `{nodes.name(step)}`, if the model allows"


def _what_a_kernel_needs(node: Node) -> Iterator[str]:
    tensor, is_pool = example(node), isinstance(nodes.facts(node).op, _POOLS)
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return
    needs = {
        "a GPU": not tensor.is_cuda,
        "channels-last data": not nodes.is_image(node),
        "larger feature maps": not is_pool and _size(tensor) < MIN_PASS_BYTES,
    }
    if lacking := [need for need, is_lacking in needs.items() if is_lacking]:
        yield f"cudnnfuse has a kernel for it, which needs {' and '.join(lacking)}"


def _neighbours(node: Node) -> Iterator[Node]:
    """The operations before and after the node, looking through views."""

    def is_view(other: Node) -> bool:
        own = effects.of(other) if nodes.is_live(other) else None
        return bool(own and own.exposes and not own.writes and other.op.startswith("call_"))

    for step in (lambda x: x.all_input_nodes, lambda x: list(x.users)):
        pending = step(node)
        while pending:
            yield (other := pending.pop())
            pending += step(other) if is_view(other) else []
