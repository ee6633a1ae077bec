"""The passes over patterns that span more than one fused call, and over average pools."""

import math

import torch
from torch.fx import Graph

from ..._api import blocks
from ..._ops.average.problem import MAX_PLACES
from ..._runtime.cuda import compiler, driver
from ..._runtime.plan import Refusal
from ..dynamo import checkpoint_context_fn, example, stands_for_plain_tensor
from ..match import block_spellings, effects
from . import dense, gates


def fuse_blocks(graph: Graph) -> None:
    """A selective checkpoint's policy must see each norm, as the operator that it knows."""
    if graph.owning_module is not None and checkpoint_context_fn(graph.owning_module):
        return
    inputs = map(example, graph.find_nodes(op="placeholder"))
    if all(map(_has_kernels, {x.device for x in effects.tensors_in(list(inputs))})):
        dense.fuse_dense_blocks(graph)
        gates.fuse_gates(graph)
        _take_average_pools(graph)


def _has_kernels(device: torch.device) -> bool:
    """Where they cannot run, cuDNN still serves the norms one by one."""
    if device.type != "cuda":
        return True
    try:
        compiler.architecture_for(driver.gpu(device).capability)
    except Refusal:
        return False
    return True


def _take_average_pools(graph: Graph) -> None:
    for node in graph.nodes:
        if operands := block_spellings.average_pool(node):
            input, window = example(operands[0]), operands[1]
            is_taken = stands_for_plain_tensor(input) and blocks.are_maps(input)
            if is_taken and math.prod(window.size) <= MAX_PLACES:
                node.target, node.args, node.kwargs = blocks.average_pool, operands, {}
