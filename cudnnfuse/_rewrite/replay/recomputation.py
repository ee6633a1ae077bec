"""Works out how much a captured backward should recompute, to make up for replay's own memory.

An eager step reuses the memory of saved tensors for the gradients. A replayed step cannot, since
its pool has fixed addresses, and it also holds copies of its results and of some arguments. So its
forward drops that many bytes of the earliest norms' outputs. Backward reaches those layers last,
when the pool is nearly empty, and applies the norms again.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

from torch.fx import Graph, Node

from .. import dynamo
from ..ir import effects, nodes, ops

MIN_BYTES = 8 << 20  # of a tensor; a smaller one costs mostly the launch
RESULT_COPIES = 3  # the caller's, their gradient, and what a loss keeps until backward begins
POOL_GAPS = 0.035  # of the saved bytes: gaps between blocks, and the side stream's
WORKSPACE_BYTES = 68 << 20  # cuBLAS's, for the streams of the graphs


class Budget:
    def __init__(self, graph: Graph, arguments: Sequence[int]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        results, copied_in = graph.output_node().all_input_nodes, (inputs[at] for at in arguments)
        with_gradients = filter(nodes.needs_gradient, inputs)
        self._overhead = _traced_bytes((*copied_in, *with_gradients)) + WORKSPACE_BYTES
        self._overhead += RESULT_COPIES * _traced_bytes(results)
        self._overhead -= sum(map(_unstored_bytes, graph.nodes))
        # Changing sizes share one pool, and they fit badly into a pool that has been cut down.
        tensors = nodes.tensors_in(list(map(dynamo.example, inputs)))
        has_one_size = all(type(size) is int for each in tensors for size in each.shape)
        sizes = [_traced_bytes([node]) for node in _candidates(graph)] if has_one_size else []
        self._most = sum(size for size in sizes if size >= MIN_BYTES)

    def bytes_to_drop(self, saved_bytes: int) -> int:
        """`saved_bytes` is what an eager call has saved."""
        return max(min(self._overhead + int(POOL_GAPS * saved_bytes), self._most), 0)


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
        if (
            isinstance(op, ops.Normalize)
            and not (op.addend or op.outputs)
            and op.problem().is_recomputable
        ):
            found.append(node)
    return found


def _unstored_bytes(node: Node) -> int:
    """The bytes that stock saves and this fusion does not. They offset replay's own memory.

    A norm that a 1x1 convolution applies as it loads does not count. Unfused, that norm's output
    could have been dropped and recomputed, which saves the same bytes.
    """
    op = nodes.match(node, ops.Op)
    if isinstance(op, ops.ConvNorm) and op.norms[0].source == "batch":
        return _traced_bytes(op.normalised)
    if isinstance(op, ops.DenseLayer):  # Stock saves a concatenation of the output's size.
        return _traced_bytes([node]) - _traced_bytes([op.input])
    if isinstance(op, ops.Depthwise | ops.Squeeze):
        return _traced_bytes([op.input])
    return _traced_bytes([op.input]) if isinstance(op, ops.Convolution) and op.saved_slice else 0
