"""Whether a graph may use the patterns that only the project's kernels serve."""

import torch
from torch.fx import Graph

from ..._runtime.cuda import compiler, driver
from ..._runtime.plan import Refusal
from ..dynamo import example
from . import effects


def have_kernels(graph: Graph) -> bool:
    """Where they cannot run, cuDNN still serves the shorter patterns."""
    inputs = [example(node) for node in graph.find_nodes(op="placeholder")]
    return all(map(_has_kernels, {tensor.device for tensor in effects.tensors_in(inputs)}))


def _has_kernels(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:  # the reference runs
        return True
    try:
        compiler.architecture_for(driver.gpu(device).capability)
    except Refusal:
        return False
    return True
