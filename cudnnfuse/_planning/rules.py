"""Which backend to ask first when nobody has tuned the problem."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from .._backends import Knobs
from .._problem import Problem

_OUTPUT_OVER_L2 = 1.9
_MOST_SHAPES_PER_CONVOLUTION = 4  # a plan takes 0.2 s or more to build, and saves 0.1 ms at most

_convolved_shapes: defaultdict[object, set[tuple[int, ...]]] = defaultdict(set)


class Choice(NamedTuple):
    backend: str
    reason: str
    knobs: Knobs | None = None
    is_last_resort: bool = False  # the other GPU backend has refused already


def torch_only(problem: Problem) -> Choice | None:
    """The choice for a problem that no GPU backend serves, whatever was asked for."""
    if problem.device.type != "cuda" or torch.version.hip:
        return Choice("torch", f"the tensors are on {problem.device.type}, not an NVIDIA GPU")
    if problem.dtype == torch.float64:
        return Choice("torch", "fp64 runs on torch")
    if problem.numel == 0:
        return Choice("torch", "the batch is empty")
    return None


def by_rule(problem: Problem) -> Choice:
    """The choice of "auto". The measurements are in docs/performance.md."""
    if problem.routine != "convolve_with_sums":
        return Choice("cuda", "the kernel was faster than cuDNN on every layer measured")
    if not sums_pay(problem):
        return Choice("torch", "sums from this convolution would save no time")
    shapes = _convolved_shapes[problem.channels, problem.window]
    if len(shapes) < _MOST_SHAPES_PER_CONVOLUTION:
        shapes.add(problem.shape)
    if problem.shape not in shapes:
        return Choice("torch", "the shape keeps changing, and cuDNN builds a plan for each")
    return Choice("cudnn", "the convolution's sums spare the norm a pass over memory")


def sums_pay(convolution: Problem) -> bool:
    """Whether the norm would read this convolution's output from memory twice.

    On ResNet-50's fp16 convolutions on an H100, cuDNN's sums gained 0.5 to 9% where the output is
    about twice the size of L2 or more, and lost up to 4% below. It refused the 3-channel stem.
    """
    window = convolution.window
    assert window is not None
    return (
        convolution.device.type == "cuda"
        and (convolution.dtype, convolution.channels_last) == (torch.float16, True)
        and (window.groups, window.dilation, convolution.channels % 8) == (1, (1, 1), 0)
        and math.prod(convolution.output_shape) * convolution.dtype.itemsize
        >= _OUTPUT_OVER_L2 * torch.cuda.get_device_properties(convolution.device).L2_cache_size
    )
