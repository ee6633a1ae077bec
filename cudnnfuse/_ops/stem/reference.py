"""The stem in torch operations. Backward is differentiable."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from ..._kernels.gemm.matrices import rounded_images
from ..._runtime import BuildOptions, Plan
from ..samples import Sampler
from .problem import Convolve, StemBackward, StemForward, WeightGradient


def _packed(problem: StemForward | StemBackward, images: Tensor) -> Tensor:
    (_, lines, pixels, filled), (top, left) = problem.packed_shape, problem.window.padding
    _, channels, height, width = problem.shape
    margins = 0, filled - channels, left, pixels - left - width, top, lines - top - height
    return F.pad(images.to(problem.dtype).movedim(1, -1), margins).contiguous()


def _unpacked(problem: StemForward | StemBackward, packed: Tensor) -> Tensor:
    """Still padded."""
    return packed[..., : problem.channels].movedim(-1, 1).float()


def forward(problem: StemForward, options: BuildOptions) -> Plan[Convolve]:
    def run(images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        packed = _packed(problem, images)
        with torch.autocast(images.device.type, enabled=False):
            output = torch.conv2d(
                _unpacked(problem, packed), weight.float(), None, problem.window.stride
            )
        return output.to(problem.dtype, memory_format=torch.channels_last), packed

    return Plan(run)


def gradient(problem: StemBackward, grad: Tensor, packed: Tensor) -> Tensor:
    operands = _unpacked(problem, packed), problem.weight_shape, grad.float()
    with torch.autocast(grad.device.type, enabled=False):
        result: Tensor = conv2d_weight(*operands, stride=problem.window.stride)
    return rounded_images(result, problem.dtype)


def backward(problem: StemBackward, options: BuildOptions) -> Plan[WeightGradient]:
    return Plan(lambda grad, packed: gradient(problem, grad, packed))


def sample(problem: StemForward | StemBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    images = sampler.data(problem.shape)
    if isinstance(problem, StemBackward):
        return sampler.data(problem.output_shape), _packed(problem, images)
    return images.float() if problem.wide else images, sampler.data(problem.weight_shape)
