"""Gives a network's first convolution to the stem's kernels."""

from torch.fx import Graph, Node

from ..._api import convolved
from ..._kernels.gemm.matrices import ELEMENTS
from ..._ops import Window, is_channels_last
from ..._ops.conv import rules
from ..._ops.stem import is_stem
from ..dynamo import decisive_sizes, example, stands_for_plain_tensor, usual
from ..match import spellings


def take_stems(graph: Graph) -> None:
    for node in graph.nodes:
        if (operands := spellings.convolution(node)) and _is_taken(node, *operands):
            input, weight, _, window = operands
            node.target, node.args, node.kwargs = convolved.stem, (input, weight, window), {}


def _is_taken(node: Node, input: Node, weight: Node, bias: Node | None, window: Window) -> bool:
    images, output = example(input), example(node)
    return (
        bias is None
        and stands_for_plain_tensor(images)
        and is_stem(usual(images.shape[1]), window)
        and not images.requires_grad
        and output.dtype in ELEMENTS
        and is_channels_last(output)
        and rules.stem_pays(output.device, decisive_sizes(images.shape))
    )
