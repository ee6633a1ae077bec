"""`bn_finalize`: from a batch's statistics to a scale and a bias, and the running buffers' update.

Its problems have the shape (1, C). The kernels have a thread for each channel. cuDNN runs pointwise
graphs, because its Python frontend has no node for this.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from struct import pack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._kernels.layout import MAX_REMEMBERED, fitted_vector, new_vector
from .._kernels.structs import NORM
from .._planning import Problem, Settings, prepare
from .._runtime.cuda import driver
from .._runtime.cuda.compiler import Variant
from .._runtime.cuda.structs import CStruct, addresses
from .._runtime.cudnn.builder import Builder
from .._runtime.cudnn.engines import Engine, Graph
from .._runtime.plan import BuildOptions, Plan, Run
from .common import formulas, running
from .common.cuda import pack_norm
from .common.cudnn import Buffers, aligned
from .common.op import Op, Tensors
from .common.operands import Norm
from .common.samples import Sampler

Finalize = Callable[[Tensor, Tensor, int, Norm], Sequence[Tensor]]
"""From mean, variance and count to scale, folded bias and inverse standard deviation."""

FinalizeGradient = Callable[[Sequence[Tensor], Tensor, Tensor, Tensor | None], Sequence[Tensor]]
"""From their gradients, mean, inverse deviation and weight to those of mean, variance, weight."""


@dataclass(frozen=True, eq=False)
class _FinalizeProblem(Problem[Run]):
    op, pattern = "bn_finalize", "finalize"

    def backend(self, name: str) -> Any:
        return _BACKENDS[name]


class FinalizeForward(_FinalizeProblem[Finalize]):
    pass


class FinalizeBackward(_FinalizeProblem[FinalizeGradient]):
    direction = "backward"


def fold(mean: Tensor, var: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    invstd = (var + norm.eps).rsqrt()
    scale = invstd.clone() if norm.weight is None else formulas.scale_of(norm, invstd)
    shift = -mean * scale
    return scale, shift if norm.bias is None else norm.bias.to(mean.dtype) + shift, invstd


def fold_gradient(
    grads: Sequence[Tensor], mean: Tensor, invstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (d_scale, d_bias, d_invstd), factor = grads, 1.0 if weight is None else weight
    through_scale = d_scale - d_bias * mean
    d_var = -0.5 * invstd**3 * (through_scale * factor + d_invstd)
    return -d_bias * invstd * factor, d_var, through_scale * invstd


def _finalize(mean: Tensor, var: Tensor, count: int, norm: Norm) -> Sequence[Tensor]:
    folded = fold(mean, var, norm)
    running.update(norm, mean, var, count)
    return folded


def _sample(problem: Problem[Any]) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    vectors = [sampler.positive_vector() for _ in range(6)]
    if problem.direction == "backward":
        return vectors[:3], *vectors[3:]
    return *vectors[:2], 2, sampler.norm("batch")


_THREADS = 128
_OPERANDS = {
    "forward": CStruct(
        "FinalizeOperands",
        **dict.fromkeys(("workspace", "mean", "var", "scale", "bias", "invstd"), "P"),
        norm=NORM.format,
        count="f",
    ),
    "backward": CStruct(
        "FinalizeGradientOperands",
        **dict.fromkeys(("workspace", "scale_grad", "bias_grad", "invstd_grad", "mean"), "P"),
        **dict.fromkeys(("invstd", "weight", "mean_grad", "var_grad", "weight_grad"), "P"),
    ),
}


def variant_for(problem: Problem[Any]) -> Variant:
    kernel = "finalize" if problem.direction == "forward" else "finalize_gradient"
    return Variant("finalize.cuh", kernel, NORM.checks + _OPERANDS[problem.direction].checks)


def _launcher(problem: Problem[Any]) -> tuple[Callable[..., list[Tensor]], bool]:
    """A function from some vectors to three new ones, and whether its kernel came from the disk."""
    gpu, channels = driver.gpu(problem.device), problem.channels
    kernel = gpu.kernel(variant_for(problem), problem)
    grid = driver.Grid(-(-channels // _THREADS), _THREADS)
    launch = gpu.launcher(kernel, grid, [pack("i", channels)], _OPERANDS[problem.direction].packer)

    def run(vectors: Sequence[Tensor | None], *rest: float) -> list[Tensor]:
        results = [gpu.empty((channels,), (1,), torch.float32) for _ in range(3)]
        launch(*addresses(*vectors, *results), *rest)
        return results

    return gpu.selected(run), kernel.from_disk


def _kernel_forward(problem: FinalizeForward, options: BuildOptions) -> Plan[Finalize]:
    launch, from_disk = _launcher(problem)

    def run(mean: Tensor, var: Tensor, count: int, norm: Norm) -> list[Tensor]:
        return launch((mean, var), *pack_norm(norm), count)

    return Plan(run, 0, from_disk)


def _kernel_backward(problem: FinalizeBackward, options: BuildOptions) -> Plan[FinalizeGradient]:
    launch, from_disk = _launcher(problem)
    return Plan(lambda grads, *saved: launch((*grads, *saved)), 0, from_disk)


def _forward_nodes(b: Builder) -> None:
    g, mean = b.graph, b.vector("mean")
    invstd = g.rsqrt(g.add(b.vector("var"), b.scalar("eps")))
    scale = g.mul(invstd, b.vector("weight"))
    b.vector_result("invstd", invstd)
    b.vector_result("scale", scale)
    b.vector_result("folded_bias", g.sub(b.vector("bias"), g.mul(scale, mean)))
    for name in ("mean", "var"):
        kept = g.mul(b.vector(f"old_{name}"), b.scalar("keep"))
        b.vector_result(
            f"new_{name}", g.add(kept, g.mul(b.vector(name), b.scalar(f"{name}_share")))
        )


def _backward_nodes(b: Builder) -> None:
    g, invstd, weight, bias_grad = b.graph, *map(b.vector, ("invstd", "weight", "bias_grad"))
    through_scale = g.sub(b.vector("scale_grad"), g.mul(bias_grad, b.vector("mean")))
    through_invstd = g.add(g.mul(through_scale, weight), b.vector("invstd_grad"))
    cube = g.mul(g.mul(invstd, invstd), invstd)
    b.vector_result("mean_grad", g.neg(g.mul(g.mul(bias_grad, invstd), weight)))
    b.vector_result("var_grad", g.mul(g.mul(through_invstd, cube), b.scalar("minus_half")))
    b.vector_result("weight_grad", g.mul(through_scale, invstd))


def _graph(problem: Problem[Any]) -> Graph:
    add_nodes = _forward_nodes if problem.direction == "forward" else _backward_nodes
    return Graph(problem, add_nodes, {"minus_half": -0.5})


def _cudnn_forward(problem: FinalizeForward, options: BuildOptions) -> Plan[Finalize]:
    engine = Engine(_graph(problem), options)

    def run(mean: Tensor, var: Tensor, count: int, norm: Norm) -> list[Tensor]:
        results = {name: new_vector(problem) for name in ("scale", "folded_bias", "invstd")}
        buffers, momentum = Buffers(problem, norm), norm.momentum or 0.0
        engine(
            {
                "mean": aligned(problem, mean),
                "var": aligned(problem, var),
                "weight": aligned(problem, norm.weight, 1.0),
                "bias": aligned(problem, norm.bias),
                "eps": norm.eps,
                "keep": 1 - momentum,
                "mean_share": momentum,
                "var_share": momentum * count / max(count - 1, 1),
                **buffers.operands(),
                **results,
            }
        )
        buffers.commit()
        return list(results.values())

    return Plan(run, engine.workspace_bytes, engine.from_disk)


def _cudnn_backward(problem: FinalizeBackward, options: BuildOptions) -> Plan[FinalizeGradient]:
    engine = Engine(_graph(problem), options)
    names = ("scale_grad", "bias_grad", "invstd_grad", "mean", "invstd", "weight")

    def run(grads: Sequence[Tensor], *saved: Tensor | None) -> list[Tensor]:
        results = {name: new_vector(problem) for name in ("mean_grad", "var_grad", "weight_grad")}
        given = (aligned(problem, x, 1.0) for x in (*grads, *saved))  # an absent weight is 1
        engine({**dict(zip(names, given, strict=True)), **results})
        return list(results.values())

    return Plan(run, engine.workspace_bytes, engine.from_disk)


_BACKENDS = {
    "cuda": SimpleNamespace(forward=_kernel_forward, backward=_kernel_backward),
    "cudnn": SimpleNamespace(forward=_cudnn_forward, backward=_cudnn_backward, graph=_graph),
    "torch": SimpleNamespace(
        forward=lambda *_: Plan(_finalize), backward=lambda *_: Plan(fold_gradient), sample=_sample
    ),
}


@lru_cache(MAX_REMEMBERED)
def problems(
    channels: int, dtype: torch.dtype, device: torch.device
) -> tuple[FinalizeForward, FinalizeBackward]:
    shape = 1, channels
    return FinalizeForward(shape, dtype, device), FinalizeBackward(shape, dtype, device)


class FinalizeOp(Op):
    """Operands: mean, variance, weight and bias.

    With no settings it runs as torch operations, for a dispatch mode, and leaves the buffers alone.
    """

    def __init__(
        self, mean: Tensor, count: Tensor | int, norm: Norm, settings: Settings | None
    ) -> None:
        self.problem, self.backward_problem = problems(len(mean), mean.dtype, mean.device)
        self.count, self.norm, self.settings = count, norm, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        mean, var, count = operands[0].contiguous(), operands[1].contiguous(), self.count
        if self.settings is None:
            return fold(mean, var, self.norm)
        run = prepare(self.problem, self.settings).run
        # A count that lives on the GPU stays there, so the update is left to torch operations.
        known = count if isinstance(count, int) else 0
        norm = self.norm if known else running.without_buffers(self.norm)
        with running.prepared((norm,), self.problem) as (norm,):
            results = run(mean, var, known, norm)
        if not known:
            running.update(running.counted_once(self.norm), mean, var, count)
        return results

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        (mean, _, weight, _), (_, _, invstd) = operands, results
        return mean, invstd, weight

    def _fitted(self, saved: Tensors) -> Any:
        return map(fitted_vector, ("mean", "invstd", "weight"), saved, [self.problem] * 3)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        if self.settings is None:
            return self.reference_backward(grads, saved)
        run = prepare(self.backward_problem, self.settings).run
        return run([grad.contiguous() for grad in grads], *self._fitted(saved))

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return fold_gradient(grads, *self._fitted(saved))

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        (mean_grad, var_grad, weight_grad), (_, bias_grad, _) = results, grads
        weight_grad = None if self.norm.weight is None else weight_grad
        return mean_grad, var_grad, weight_grad, None if self.norm.bias is None else bias_grad
