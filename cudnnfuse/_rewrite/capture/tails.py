"""Finds where a network ends and a loss begins, in a graph that holds both."""

from torch import nn
from torch.fx import Graph, Node

from .. import dynamo
from ..ir.nodes import yields_tensors
from ..lift import spellings
from ..rules.casts import unconverted
from . import tracer
from .tracer import Stop


class Tail:
    """The operations after a graph's last fused call."""

    def __init__(self, graph: Graph) -> None:
        nodes = [node for node in graph.nodes if node.op.startswith("call_")]
        holds_norm = [spellings.is_norm(node) or dynamo.is_checkpoint(node) for node in nodes]
        end = len(nodes) - [*reversed(holds_norm), True].index(True)
        self._known = {operand for node in nodes[:end] for operand in _operands(node)}
        self._network = [node for node in nodes[:end] if tracer.position(node)]
        self._nodes = [
            node for node in nodes[end:] if tracer.position(node) and yields_tensors(node)
        ]
        self.outline = [str(node.target) for node in self._nodes]
        self.reads_new_input = any(map(self._reads_new_input, self._nodes))

    def stop_before_loss(self, stops: list[Stop], keeps_changing: bool) -> int | None:
        """The instruction at which the region should end, if before the graph does.

        A loss reads a tensor that the network did not, such as labels, or differs from one capture
        to the next. A head reads parameters, and belongs to the network.
        """
        start = next(
            (at for at, node in enumerate(self._nodes) if self._reads_new_input(node)), None
        )
        head = [at for at, node in enumerate(self._nodes[:start]) if _reads_parameter(node)]
        head_length = head[-1] + 1 if head else 0
        if start is None and keeps_changing:
            start = head_length
        if start is None or start == len(self._nodes) or not self._network:
            return None
        last = tracer.position((self._network + self._nodes[:head_length])[-1])
        first = tracer.position(self._nodes[start])
        assert last is not None and first is not None
        earlier = [stop for stop in stops if stop.operations_before <= first.operations_before]
        between = [stop for stop in earlier if stop.operations_before > last.operations_before]
        if between:  # An earlier stop leaves fewer of the loss's inputs to guard.
            return next((stop for stop in between if stop.starts_statement), between[0]).instruction
        # If one callee runs both network and loss, stop before it, and it is captured by itself.
        return earlier[-1].instruction if earlier and first.is_in_callee else None

    def _reads_new_input(self, node: Node) -> bool:
        return any(dynamo.is_call_input(x) and x not in self._known for x in _operands(node))


def _operands(node: Node) -> list[Node]:
    return list(map(unconverted, node.all_input_nodes))


def _reads_parameter(node: Node) -> bool:
    return any(isinstance(dynamo.example(each), nn.Parameter) for each in _operands(node))
