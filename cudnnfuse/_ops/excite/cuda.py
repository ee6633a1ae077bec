"""The excitation's plans on the project's kernels: one walk each way."""

from typing import Any

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.structs import addresses
from ..epilogue import IDENTITY
from ..maps.cuda import ROWS, Kernels, in_cpp, operands, pack_rows, partial_bytes
from ..op import Tensors
from ..squeeze.problem import SUMS
from .problem import Excite, ExciteBackward, ExciteForward, ExciteGradient, ExciteProblem

_GATING = 2 * ROWS + "2Q2f"
_EXCITE = operands("ExciteOperands", gating=_GATING, output=ROWS)
_GRADIENT = operands(
    "ExciteGradientOperands",
    gating=_GATING,
    **dict.fromkeys(("grad", "other_grad", "product_grad"), ROWS),
    partials="Q",
)
_SUMS = operands("GateSumsOperands", partials="Q", gate="Q", gate_grad="Q", gate_sums="Q")


def _gating(
    problem: ExciteProblem[Any], input: Tensor, table: Tensor, gate: Tensor, residual: Tensor | None
) -> tuple[float, ...]:
    slopes = problem.activation.slope, problem.outer.slope
    return *pack_rows(input, residual), *addresses(table, gate), *slopes


def _steps(problem: ExciteProblem[Any], reads_residual: bool) -> tuple[str, ...]:
    return in_cpp(problem.activation), str(reads_residual).lower(), in_cpp(problem.outer)


def forward(problem: ExciteForward, options: BuildOptions) -> Plan[Excite]:
    kernels = Kernels(problem, "excite.cuh")
    tiling = kernels.tiling(problem.shape[0], problem.pixels, problem.channels)
    launch = kernels.walk("excite", tiling, _EXCITE, *_steps(problem, problem.adds))
    new_output = kernels.maps(problem.shape)

    def run(input: Tensor, table: Tensor, gate: Tensor, residual: Tensor | None) -> Tensor:
        output = new_output()
        launch(*_gating(problem, input, table, gate, residual), *pack_rows(output))
        return output

    return kernels.plan(run)


def backward(problem: ExciteBackward, options: BuildOptions) -> Plan[ExciteGradient]:
    kernels, (batch, channels) = Kernels(problem, "excite.cuh"), problem.shape[:2]
    tiling, writes = kernels.tiling(batch, problem.pixels, channels), problem.outer != IDENTITY
    steps = *_steps(problem, problem.keeps_residual), str(writes).lower()
    walk = kernels.walk("excite_gradient", tiling, _GRADIENT, *steps)
    add_up = kernels.merge(f"excite_sums<{kernels.element}>", batch * channels, tiling.parts, _SUMS)
    new_maps = kernels.maps(problem.shape)
    allocators = (
        kernels.table(batch, channels, dtype=problem.dtype),
        kernels.table(SUMS, batch, channels),
        kernels.table(tiling.parts, SUMS, batch, channels),
    )

    def run(
        grads: Tensors, input: Tensor, table: Tensor, gate: Tensor, residual: Tensor | None
    ) -> Tensors:
        grad, other_grad, *_ = *grads, None
        product_grad = new_maps() if writes else grad
        gate_grad, gate_sums, partials = (allocate() for allocate in allocators)
        gating = _gating(problem, input, table, gate, residual)
        walk(*gating, *pack_rows(grad, other_grad, product_grad), partials.data_ptr())
        add_up(*addresses(partials, gate, gate_grad, gate_sums))
        return product_grad, gate_grad, gate_sums

    return kernels.plan(run, partial_bytes(tiling, SUMS))
