"""Gives a backward of our own to the convolutions that are in no unit, where that gains."""

from torch.fx import Graph, Node

from ..._api import convolved
from ..._api.convolved import NO_SOURCE, Source
from ..._ops.conv import rules
from ..dynamo import example, usual
from ..match import spellings
from .casts import grouped_cast
from .concatenations import is_image

_SOURCE = "cudnnfuse_source"


def offer_source(reader: Node, source: Node, first: int) -> None:
    """The source is kept for backward, and has the reader's input from that channel on."""
    if spellings.convolution(reader):
        reader.meta[_SOURCE] = Source(source, first)


def take_convolutions(graph: Graph, may_be_replayed: bool) -> None:
    for node in graph.nodes:
        source = node.meta.pop(_SOURCE, NO_SOURCE)
        if not (operands := spellings.convolution(node)):
            continue
        input, weight, bias, window = operands
        plans_bias = bool(bias) and window.groups == 1 and _is_large(node)
        saves_input = example(node).requires_grad and example(weight).requires_grad
        if not (source.tensor and saves_input and _is_large(input)):
            source = NO_SOURCE
        if plans_bias and may_be_replayed and _is_large_result(node):
            node.target, node.args, node.kwargs = convolved.convolve_last, (*operands, source), {}
        elif plans_bias or source.tensor or (may_be_replayed and grouped_cast(weight)):
            node.target, node.kwargs = convolved.convolve, {}
            node.args = *operands, plans_bias, source


def _is_large(node: Node) -> bool:
    value = example(node)
    return is_image(value) and rules.pass_pays(value, list(map(usual, value.shape)))


def _is_large_result(node: Node) -> bool:
    value = example(node)
    is_large = usual(value.numel()) * value.itemsize >= rules.MIN_COPY_EPILOGUE_BYTES
    return is_large and [user.op for user in node.users] == ["output"]
