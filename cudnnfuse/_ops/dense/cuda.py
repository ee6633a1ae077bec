"""The dense layer's plans on the project's kernels: one launch forward, and three backward."""

from torch import Tensor

from ..._kernels.structs import NORM
from ..._runtime import BuildOptions, Plan
from ..._runtime.cuda.structs import addresses
from ..cuda import pack_norm
from ..maps.affine import TABLE_ROWS
from ..maps.cuda import ROWS, Kernels, in_cpp, operands, pack_rows, partial_bytes
from ..op import Tensors
from ..operands import Norm
from .problem import DenseBackward, DenseForward, Layer, LayerGradient

_LAYER = operands(
    "LayerOperands",
    **dict.fromkeys(("joined", "feature", "output"), ROWS),
    **dict.fromkeys(("earlier_moments", "feature_moments", "moments", "table"), "Q"),
    norm=NORM.format,
    growth="2I",
    slope="f",
)
_ACCUMULATE = operands(
    "AccumulateOperands",
    **dict.fromkeys(("grad", "joined_grad", "joined", "total"), ROWS),
    **dict.fromkeys(("moments_grad", "table", "partials"), "Q"),
    slope="f",
)
_SUMS = operands(
    "LayerSumsOperands",
    **dict.fromkeys(("partials", "table", "weight_grad", "bias_grad"), "Q"),
    **dict.fromkeys(("earlier_moments_grad", "feature_moments_grad"), "Q"),
    growth="2I",
)
_FEATURE = operands(
    "FeatureOperands",
    **dict.fromkeys(("total", "feature", "feature_grad"), ROWS),
    **dict.fromkeys(("moments_grad", "mean"), "Q"),
)


def forward(problem: DenseForward, options: BuildOptions) -> Plan[Layer]:
    kernels, channels = Kernels(problem, "dense.cuh"), problem.channels
    tiling = kernels.tiling(1, problem.per_channel, channels)
    launch = kernels.walk("dense_layer", tiling, _LAYER, in_cpp(problem.activation))
    new_output, new_moments = kernels.maps(problem.shape), kernels.table(2, channels)
    new_table = kernels.table(TABLE_ROWS, channels)
    constants = problem.feature_start, problem.added, problem.activation.slope

    def run(
        joined: Tensor,
        feature: Tensor,
        earlier_moments: Tensor | None,
        feature_moments: Tensor | None,
        norm: Norm,
    ) -> Tensors:
        output, table = new_output(), new_table()
        moments = None if feature_moments is None else new_moments()
        launch(
            *pack_rows(joined, feature, output),
            *addresses(earlier_moments, feature_moments, moments, table),
            *pack_norm(norm),
            *constants,
        )
        return output, moments, table

    return kernels.plan(run)


def backward(problem: DenseBackward, options: BuildOptions) -> Plan[LayerGradient]:
    kernels, channels, added = Kernels(problem, "dense.cuh"), problem.channels, problem.added
    tiling, narrow = (kernels.tiling(1, problem.per_channel, each) for each in (channels, added))
    accumulate = kernels.walk("dense_accumulate", tiling, _ACCUMULATE, in_cpp(problem.activation))
    add_up = kernels.merge("dense_sums", channels, tiling.parts, _SUMS)
    complete = kernels.walk("dense_feature_gradient", narrow, _FEATURE)
    new_partials, new_vector = kernels.table(tiling.parts, 2, channels), kernels.table(channels)
    new_earlier, new_added = kernels.table(2, problem.earlier), kernels.table(2, added)
    new_feature = kernels.maps(problem.feature_shape)
    has_moments, start = problem.source == "batch", problem.feature_start

    def run(
        grad: Tensor,
        joined_grad: Tensor | None,
        moments_grad: Tensor | None,
        joined: Tensor,
        table: Tensor,
        total: Tensor,
    ) -> Tensors:
        partials, weight_grad, bias_grad = new_partials(), new_vector(), new_vector()
        earlier_grad = new_earlier() if has_moments and problem.earlier else None
        added_grad, feature_grad = new_added() if has_moments else None, new_feature()
        accumulate(
            *pack_rows(grad, joined_grad, joined, total),
            *addresses(moments_grad, table, partials),
            problem.activation.slope,
        )
        sums = addresses(partials, table, weight_grad, bias_grad, earlier_grad, added_grad)
        add_up(*sums, start, added)
        complete(
            *pack_rows(problem.feature_of(total), problem.feature_of(joined), feature_grad),
            *addresses(added_grad),
            table.data_ptr() + start * table.itemsize,
        )
        return earlier_grad, feature_grad, weight_grad, bias_grad

    return kernels.plan(run, partial_bytes(tiling, 2))
