"""Which backend to ask first when nobody has tuned the problem."""

from typing import NamedTuple

import torch

from .._backends import Knobs
from .._problem import Problem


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
    """The choice of "auto"."""
    if problem.routine == "convolve_with_sums":
        return Choice("torch", "torch's convolution is no slower")
    return Choice("cuda", "the kernel is faster")
