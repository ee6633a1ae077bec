"""A lateral's backward on the project's kernels: one walk, and the merge of the bias's sums."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..bias import cuda as biases
from ..cuda import ELEMENTS
from ..maps.cuda import ROWS, Kernels, operands, pack_rows, partial_bytes
from .problem import FACTOR, LateralBackward, Split

_OPERANDS = operands(
    "LateralOperands", grads=2 * ROWS, total=ROWS, coarser=ROWS, width="I", partials="Q"
)


def backward(problem: LateralBackward, options: BuildOptions) -> Plan[Split]:
    kernels, shape = Kernels(problem, "lateral.cuh"), problem.coarser_shape
    tiling = kernels.tiling(1, problem.per_channel // FACTOR**2, problem.channels)
    dtypes = list(map(problem.dtype_of, (problem.coarser, *problem.gradients)))
    launch = kernels.walk("split_gradient", tiling, _OPERANDS, *(ELEMENTS[x] for x in dtypes))
    add_up = biases.adding_up(kernels, launch, tiling, problem.dtype)
    new_total, new_coarser = kernels.maps(problem.shape), kernels.maps(shape, dtypes[0])

    def run(grads: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        total, coarser = None if problem.passes_through else new_total(), new_coarser()
        bias_grad = add_up(*pack_rows(*[*grads, None][:2], total, coarser), shape[3])
        return grads[0] if total is None else total, coarser, bias_grad

    return kernels.plan(run, partial_bytes(tiling, 1))
