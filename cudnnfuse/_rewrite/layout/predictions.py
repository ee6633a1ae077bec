"""Tells where the strides that a trace predicts may not be those of the stock model.

Torch often finds a fake result by decomposing the operator, and the parts need not choose the
layout that its kernel does. So a prediction counts only on contiguous data, or for an operator that
a test has checked. This also runs during the trace, before any node has been lifted.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import dynamo
from ..dynamo import example
from ..ir import nodes
from ..lift import spellings
from ..replay.operators import is_pointwise_or_view, is_torch_call, name_of
from .operators import NAMES
from .strides import is_first, is_last, is_last_for_torch

# The layout pass's own operators are checked too, and so are pointwise ones and views.
CHECKED = (
    *("conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("baddbmm", "einsum", "scaled_dot_product_attention"),
    *("elu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "prelu", "relu6"),
    *("softplus", "dropout", "normalize", "rms_norm", "norm", "amin", "min", "cumsum"),
    *("flip", "stack", "repeat", "pixel_shuffle", "pixel_unshuffle", "grid_sample", "unfold"),
    *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones"),
)
_PREDICTED = {*CHECKED, *spellings.CASTS, *(name for names in NAMES.values() for name in names)}
ALWAYS_CONTIGUOUS = ("linear", "matmul", "bmm", "contiguous", "conv1d")


def with_uncertain_strides(graph: Graph, inputs: Iterable[Node] = ()) -> set[Node]:
    """The nodes whose strides in stock may not be those of their examples, in checkpoints too.

    `inputs` are the placeholders that are known to be such nodes.
    """
    found = set(inputs)
    for node in graph.nodes:
        operands = list(filter(nodes.yields_tensors, node.all_input_nodes))
        if not (operands and node.op.startswith("call_") and nodes.yields_tensors(node)):
            continue
        # Until the trace has ended, a checkpoint counts as an operator that has not been checked.
        if dynamo.is_checkpoint(node) and graph.owning_module:
            body = dynamo.checkpoint_body(node).graph
            pairs = zip(body.find_nodes(op="placeholder"), node.args[1:], strict=True)
            found |= with_uncertain_strides(body, [own for own, given in pairs if given in found])
            is_certain = found.isdisjoint(body.output_node().all_input_nodes)
        else:
            is_certain = _sets_the_layout(node, operands) or (
                found.isdisjoint(operands) and _is_predicted(node, operands)
            )
        if not is_certain:
            found.add(node)
    return found


def _sets_the_layout(node: Node, operands: list[Node]) -> bool:
    """True if the result has the same strides whatever those of the node's input are."""
    name = name_of(node)
    if name == "conv2d" and operands[1:] and operands[1].op == "placeholder":
        weight = example(operands[1])
        return is_last(weight) and not is_first(weight)
    return name in ALWAYS_CONTIGUOUS


def _is_predicted(node: Node, operands: list[Node]) -> bool:
    name, input = name_of(node), example(operands[0])
    if spellings.is_norm(node) or name in ("pad", "interpolate") or "pool" in name:
        return not isinstance(input, Tensor) or _kernels_agree(name, input)
    if name in _PREDICTED or is_pointwise_or_view(node) or not is_torch_call(node):
        return True
    return all(
        each.layout == torch.strided and is_first(each)
        for each in nodes.tensors_in(list(map(example, (node, *operands))))
    )


def _kernels_agree(name: str, input: Tensor) -> bool:
    """These operators' kernels differ in what they give for an input in neither memory format."""
    if is_first(input) or (name == "group_norm" and not input.is_cpu):
        return True
    if input.dim() < 4 or (name == "pad" and input.is_cpu):
        return False
    # Torch's norms disagree on whether the strides of size-1 axes matter.
    return is_last_for_torch(input) if name in ("batch_norm", "group_norm") else is_last(input)
