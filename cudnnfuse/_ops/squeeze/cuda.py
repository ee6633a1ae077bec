"""The squeeze's plans on the project's kernels: a walk and a merge each way."""

from torch import Tensor

from ..._kernels.structs import NORM
from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.structs import addresses
from ..cuda import pack_norm
from ..maps.affine import TABLE_ROWS
from ..maps.cuda import ROWS, Kernels, in_cpp, operands, pack_rows, partial_bytes
from ..op import Tensors
from ..operands import Norm
from .problem import SUMS, Squeeze, SqueezeBackward, SqueezeForward, SqueezeGradient

_SQUEEZE = operands(
    "SqueezeOperands", input=ROWS, moments="Q", table="Q", partials="Q", norm=NORM.format, slope="f"
)
_MEANS = operands("MeansOperands", partials="Q", means="Q", averages="Q", pixels="f")
_SUMS = operands(
    "NormSumsOperands",
    **dict.fromkeys(("means_grad", "gate_sums", "averages", "table"), "Q"),
    **dict.fromkeys(("weight_grad", "bias_grad"), "Q"),
)
_GRADIENT = operands(
    "SqueezeGradientOperands",
    **dict.fromkeys(("product_grad", "input", "input_grad"), ROWS),
    **dict.fromkeys(("means_grad", "gate_sums", "table", "weight_grad", "bias_grad"), "Q"),
    inverse_count="f",
    slope="f",
)


def forward(problem: SqueezeForward, options: BuildOptions) -> Plan[Squeeze]:
    kernels, (batch, channels) = Kernels(problem, "squeeze.cuh"), problem.shape[:2]
    tiling = kernels.tiling(batch, problem.pixels, channels)
    squeeze = kernels.walk("squeeze", tiling, _SQUEEZE, in_cpp(problem.activation))
    merge = f"squeeze_means<{kernels.element}>"
    add_up = kernels.merge(merge, batch * channels, tiling.parts, _MEANS)
    allocators = (
        kernels.table(batch, channels, dtype=problem.dtype),
        kernels.table(*problem.sums_shape),
        kernels.table(TABLE_ROWS, channels),
        kernels.table(tiling.parts, *problem.sums_shape),
    )

    def run(input: Tensor, moments: Tensor | None, norm: Norm) -> Tensors:
        means, averages, table, partials = (allocate() for allocate in allocators)
        tensors = *pack_rows(input), *addresses(moments, table, partials)
        squeeze(*tensors, *pack_norm(norm), problem.activation.slope)
        add_up(*addresses(partials, means, averages), problem.pixels)
        return means, averages, table

    return kernels.plan(run, partial_bytes(tiling, SUMS))


def backward(problem: SqueezeBackward, options: BuildOptions) -> Plan[SqueezeGradient]:
    kernels, (batch, channels) = Kernels(problem, "squeeze.cuh"), problem.shape[:2]
    add_up = kernels.merge(f"squeeze_sums<{kernels.element}>", channels, batch, _SUMS)
    tiling = kernels.tiling(batch, problem.pixels, channels)
    spread = kernels.walk("squeeze_gradient", tiling, _GRADIENT, in_cpp(problem.activation))
    new_maps, new_vector = kernels.maps(problem.shape), kernels.table(channels)
    inverse_count = 1 / problem.per_channel if problem.source == "batch" else 0.0

    def run(
        means_grad: Tensor,
        product_grad: Tensor | None,
        gate_sums: Tensor | None,
        input: Tensor,
        averages: Tensor,
        table: Tensor,
    ) -> Tensors:
        input_grad, weight_grad, bias_grad = new_maps(), new_vector(), new_vector()
        add_up(*addresses(means_grad, gate_sums, averages, table, weight_grad, bias_grad))
        spread(
            *pack_rows(product_grad, input, input_grad),
            *addresses(means_grad, gate_sums, table, weight_grad, bias_grad),
            inverse_count,
            problem.activation.slope,
        )
        return input_grad, weight_grad, bias_grad

    return kernels.plan(run)
