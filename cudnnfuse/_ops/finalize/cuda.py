"""`bn_finalize` on the project's kernels, one thread for each channel."""

from collections.abc import Callable, Sequence
from struct import pack

import torch
from torch import Tensor

from ..._kernels.structs import NORM
from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import CStruct, addresses
from ..cuda import pack_norm
from ..operands import Norm
from .problem import Finalize, FinalizeBackward, FinalizeForward, FinalizeGradient

Either = FinalizeForward | FinalizeBackward

_THREADS = 128
_OPERANDS = {
    "forward": CStruct(
        "FinalizeOperands",
        **dict.fromkeys(("workspace", "mean", "var", "scale", "bias", "invstd"), "Q"),
        norm=NORM.format,
        count="f",
    ),
    "backward": CStruct(
        "FinalizeGradientOperands",
        **dict.fromkeys(("workspace", "scale_grad", "bias_grad", "invstd_grad", "mean"), "Q"),
        **dict.fromkeys(("invstd", "weight", "mean_grad", "var_grad", "weight_grad"), "Q"),
    ),
}


def variant_for(problem: Either) -> Variant:
    kernel = "finalize" if problem.direction == "forward" else "finalize_gradient"
    return Variant("finalize.cuh", kernel, NORM.checks + _OPERANDS[problem.direction].checks)


def _launcher(problem: Either) -> tuple[Callable[..., list[Tensor]], bool]:
    """Either kernel reads some vectors and writes three. And whether it came from the disk."""
    gpu, channels = driver.gpu(problem.device), problem.channels
    kernel = gpu.kernel(variant_for(problem), str(problem))
    grid = driver.Grid(-(-channels // _THREADS), _THREADS)
    launch = gpu.launcher(kernel, grid, [pack("i", channels)], _OPERANDS[problem.direction].packer)

    def run(vectors: Sequence[Tensor | None], *rest: float) -> list[Tensor]:
        results = [gpu.empty((channels,), (1,), torch.float32) for _ in range(3)]
        launch(*addresses(*vectors, *results), *rest)
        return results

    return gpu.selected(run), kernel.from_disk


def forward(problem: FinalizeForward, options: BuildOptions) -> Plan[Finalize]:
    launch, from_disk = _launcher(problem)

    def run(mean: Tensor, var: Tensor, count: int, norm: Norm) -> list[Tensor]:
        return launch((mean, var), *pack_norm(norm), count)

    return Plan(run, 0, from_disk)


def backward(problem: FinalizeBackward, options: BuildOptions) -> Plan[FinalizeGradient]:
    launch, from_disk = _launcher(problem)
    return Plan(lambda grads, *saved: launch((*grads, *saved)), 0, from_disk)
