"""`bn_finalize` on cuDNN, as pointwise graphs: the Python frontend has no node for it."""

from collections.abc import Sequence

from torch import Tensor

from ..._kernels.layout import new_vector
from ..._runtime import BuildOptions, Plan
from ..._runtime.cudnn.builder import Builder
from ..._runtime.cudnn.engines import Engine, Graph
from ..cudnn import Buffers, aligned
from ..operands import Norm
from .problem import Finalize, FinalizeBackward, FinalizeForward, FinalizeGradient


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


def graph(problem: FinalizeForward | FinalizeBackward) -> Graph:
    add_nodes = _forward_nodes if problem.direction == "forward" else _backward_nodes
    return Graph(problem, add_nodes, {"minus_half": -0.5})


def forward(problem: FinalizeForward, options: BuildOptions) -> Plan[Finalize]:
    engine = Engine(graph(problem), options)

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


def backward(problem: FinalizeBackward, options: BuildOptions) -> Plan[FinalizeGradient]:
    engine = Engine(graph(problem), options)
    names = ("scale_grad", "bias_grad", "invstd_grad", "mean", "invstd", "weight")

    def run(grads: Sequence[Tensor], *saved: Tensor | None) -> list[Tensor]:
        results = {name: new_vector(problem) for name in ("mean_grad", "var_grad", "weight_grad")}
        given = (
            aligned(problem, x, 1.0) for x in (*grads, *saved)
        )  # only the weight can be absent
        engine({**dict(zip(names, given, strict=True)), **results})
        return list(results.values())

    return Plan(run, engine.workspace_bytes, engine.from_disk)
