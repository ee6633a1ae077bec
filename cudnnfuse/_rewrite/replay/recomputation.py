"""Works out how much a captured backward should recompute, to make up for replay's own memory.

An eager step reuses the memory of saved tensors for the loss and the gradients. A replayed step
cannot, since its pool has fixed addresses, and it also holds copies of its arguments and results.
So its forward drops that many bytes of the earliest norms' outputs. Backward reaches those layers
last, when the pool is nearly empty, and applies the norms again.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from .. import dynamo
from ..ir import effects, nodes, ops

MIN_BYTES = 8 << 20  # of a tensor; a smaller one costs mostly the launch
LOSS_COPIES = 5  # of the results: the caller's, and the temporaries of a loss and its gradient
POOL_GAPS = 0.045  # of the saved bytes: gaps between blocks, the side stream's, and workspaces


class Budget:
    """The sizes in a segment's graph as it was traced, which scale with its arguments."""

    def __init__(self, graph: Graph, arguments: Sequence[int]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self._arguments = arguments
        self._argument_bytes = _traced_bytes(inputs[at] for at in arguments)
        self._result_bytes = _traced_bytes(graph.output_node().all_input_nodes)
        self._unstored_bytes = sum(map(_unstored_bytes, graph.nodes))
        self._candidate_bytes = [_traced_bytes([node]) for node in _candidates(graph)]

    def bytes_to_drop(self, inputs: Sequence[Any], saved_bytes: int) -> int:
        """`saved_bytes` is what an eager call on these inputs has saved."""
        argument_bytes = sum(inputs[at].nbytes for at in self._arguments)
        scale = argument_bytes / max(self._argument_bytes, 1)
        gradient_bytes = sum(x.nbytes for x in inputs if isinstance(x, Tensor) and x.requires_grad)
        result_bytes = scale * self._result_bytes
        # The loss's temporaries are gone by the time that the gradients are copied out.
        outside = max(LOSS_COPIES * result_bytes, result_bytes + gradient_bytes)
        overhead = outside + argument_bytes + POOL_GAPS * saved_bytes - scale * self._unstored_bytes
        sizes = (scale * each for each in self._candidate_bytes)
        return int(max(min(overhead, sum(size for size in sizes if size >= MIN_BYTES)), 0))


def fits(nbytes: int, bytes_to_drop: int) -> bool:
    """Whether to drop a tensor. One that far exceeds the budget is kept, as smaller ones follow."""
    return bytes_to_drop > 0 and MIN_BYTES <= nbytes <= bytes_to_drop + 4 * MIN_BYTES


def _traced_bytes(values: Iterable[Node]) -> int:
    """Counts only each node's first tensor. A fused norm's others are aliases of it, or small."""
    tensors = (x for node in values for x in islice(nodes.tensors_in(dynamo.example(node)), 1))
    return sum(math.prod(map(dynamo.usual, each.shape)) * each.itemsize for each in tensors)


def _candidates(graph: Graph) -> list[Node]:
    """The norms that can be applied again.

    The list is empty if the graph overwrites any norm's input or output, since backward would then
    compute other values. Every fused norm counts, because any may fall back to the plain norm op.
    """
    found, kept = [], nodes.memory([])
    for node in filter(nodes.is_live, graph.nodes):
        if effects.overlap(effects.of(node).writes, kept):
            return []
        if op := nodes.match(node, ops.FusedNorm):
            # Lowering has erased the convolutions that a `ConvNorm` runs itself.
            kept |= effects.storages(filter(nodes.is_live, [node, *op.normalised]))
        if isinstance(op, ops.Normalize):
            has_plain_residual = op.residual and len(op.norms) == 1  # Backward does not save it.
            if not any((has_plain_residual, op.post_add, op.addend, op.outputs, op.pool)):
                found.append(node)
    return found


def _unstored_bytes(node: Node) -> int:
    """The bytes that stock saves and this fusion does not. They offset replay's own memory."""
    op = nodes.match(node, ops.Op)
    if isinstance(op, ops.ConvNorm) and op.norms[0].source == "batch":
        return _traced_bytes(op.normalised)
    if isinstance(op, ops.DenseLayer):  # Stock saves a concatenation of the output's size.
        return _traced_bytes([node]) - _traced_bytes([op.input])
    if isinstance(op, ops.NormConv | ops.Squeeze):
        return _traced_bytes([op.input])
    return _traced_bytes([op.input]) if isinstance(op, ops.Convolution) and op.saved_slice else 0
