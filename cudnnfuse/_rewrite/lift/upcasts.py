"""Corrects the dtypes that a trace gives to an upsampling, and to what follows from it.

On a GPU, autocast upsamples in fp32. A trace misses that, as it takes the operator apart before
autocast sees it. The graph runs the operator itself, so its values are wider than its examples.
For the same reason, a trace may show a channels-first result where the operator's is channels-last.
"""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..._kernels.layout import fits_both_formats, is_channels_last
from .. import dynamo
from ..dynamo import example, set_example
from ..ir.nodes import tensors_in
from .spellings import arguments

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def with_true_dtype(node: Node, value: Any) -> Any:
    """Corrects an example during the trace, so that the program reads stock's dtype and strides."""
    if node.target is not F.interpolate or not dynamo.stands_for_plain_tensor(value):
        return value
    given = arguments(node, "input", "size", "scale_factor", "mode")
    is_pool = given.get("mode") == "area"
    if value.dim() > 3 and not is_pool and _is_only_channels_last(example(given["input"])):
        value = value.contiguous(memory_format=_FORMATS[value.dim()])
    return value.float() if _is_upcast(node, value) else value


def _is_only_channels_last(images: Tensor) -> bool:
    return is_channels_last(images) and not fits_both_formats(images.shape)


def correct_examples(graph: Graph, widened: set[Node]) -> None:
    """Also corrects the checkpointed blocks, whose modes only the graph around them knows.

    `widened` holds the nodes that have been corrected so far.
    """
    with ExitStack() as at_the_end:
        at_the_end.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        blocks: list[ExitStack] = []
        for node in graph.nodes:
            if dynamo.enters_autocast(node):
                settings: Any = node.args
                blocks.append(at_the_end.enter_context(ExitStack()))
                blocks[-1].enter_context(torch.autocast(*settings))
            elif dynamo.exits_autocast(node) and blocks:
                blocks.pop().close()
            elif dynamo.switches_grad_mode(node):
                torch.set_grad_enabled(bool(node.args[0]))
            elif node.op.startswith("call_") and (value := _corrected(node, widened)) is not None:
                set_example(node, value)
                widened.add(node)


def _corrected(node: Node, widened: set[Node]) -> Any:
    """The node's true example, or None if it has it."""
    if dynamo.is_checkpoint(node):
        return _results_of_block(node, widened)
    operands, value = widened.intersection(node.all_input_nodes), example(node)
    tensors = list(tensors_in(value))
    if node.target is F.interpolate and _is_upcast(node, value):
        return value.float()
    if not (operands and tensors and all(map(dynamo.stands_for_plain_tensor, tensors))):
        return None
    if any(value is example(each) for each in node.all_input_nodes[:1] if each not in operands):
        return None  # it works in place, on a tensor that keeps its dtype
    value = dynamo.example_again(node, tensors[0])
    results = list(tensors_in(value))
    storages = {dynamo.storage_id(x) for each in operands for x in tensors_in(example(each))}
    is_changed = any(
        new.dtype != old.dtype or dynamo.storage_id(new) in storages
        for new, old in zip(results, tensors, strict=False)
    )
    return value if is_changed else None


def _is_upcast(node: Node, value: Any) -> bool:
    """Runs the upsampling on one real pixel, to see which dtype autocast gives it."""
    if not (dynamo.stands_for_plain_tensor(value) and value.is_floating_point()):
        return False
    if value.itemsize != 2 or not torch.is_autocast_enabled(value.device.type):
        return False
    mode: Any = node.kwargs.get("mode", node.args[3] if node.args[3:] else "nearest")
    shape, dtype, device = [1] * value.dim(), value.dtype, value.device
    with dynamo.outside_the_trace():
        pixel = torch.empty(shape, dtype=dtype, device=device)
        return F.interpolate(pixel, 1, mode=mode).dtype == torch.float32


def _results_of_block(node: Node, widened: set[Node]) -> tuple[Tensor, ...] | None:
    body = dynamo.checkpoint_body(node).graph
    operands: Any = node.args[1:]
    for placeholder, operand in zip(body.find_nodes(op="placeholder"), operands, strict=True):
        if operand in widened:
            set_example(placeholder, example(operand))
            widened.add(placeholder)
    correct_examples(body, widened)
    results: Any = body.output_node().args[0]
    if widened.isdisjoint(results):
        return None
    return tuple(
        example(result) if result in widened else old
        for result, old in zip(results, example(node), strict=True)
    )
