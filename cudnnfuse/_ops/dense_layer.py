"""A layer of a dense block: it adds a feature to the block's buffer, and normalises them all.

A norm's input gradient is `scale * grad`, plus what flows through its mean and variance. That
second part is known only once the whole channel has been summed. So it is handed on as the
gradient of the moments, and the layer before adds it in the pass that it makes anyway. No tensor
is read twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from .._ir import Expr, fma
from .._kernels.layout import new_tensor
from .._kernels.stream import COUNT, Arguments, Pass, image, rows
from .._planning import Settings
from .._planning.encoding import Fields
from .common.affine import (
    BATCH_MEAN,
    BATCH_VAR,
    BIAS_GRAD,
    SAVED,
    WEIGHT_GRAD,
    NormedProblem,
    differentiable_table,
    finalize,
    norm_arguments,
    parameter_gradients,
    vector,
)
from .common.op import Op, Tensors
from .common.operands import Norm

# `concat` is the concatenation so far, and `total` is the gradient that has reached it so far.
_CONCAT, _TOTAL = image("concat"), image("total")
_GRAD, _CONCAT_GRAD = image("grad"), image("concat_grad", is_optional=True)


def _through_moments(moments_grad: str) -> Expr:
    mean_grad, var_grad = rows(vector(moments_grad, 0), 2)
    return fma(_CONCAT - SAVED.mean, 2 * var_grad / COUNT, mean_grad / COUNT)


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseLayer(NormedProblem):
    """Its shape is that of the concatenation, with the new feature."""

    op = "dense_layer"

    added: int  # the feature's channels
    prepends: bool = False

    @property
    def pattern(self) -> str:
        return "+".join(["cat", *self.norm_words])

    @cached_property
    def feature(self) -> range:
        return range(self.added) if self.prepends else range(self.channels)[-self.added :]

    @cached_property
    def earlier(self) -> range:
        return range(self.added, self.channels) if self.prepends else range(self.feature.start)

    @property
    def reserve_bytes(self) -> int:
        return self.table_bytes

    def own_fields(self) -> Fields:
        side = {"prepends": True} if self.prepends else {}
        return super().own_fields() | {"added": self.added} | side

    def remarks(self) -> list[str]:
        return [f"{self.added} added" + " in front" * self.prepends, *super().remarks()]

    def forward_passes(self) -> list[Pass]:
        # Each of a pair of slices is 0 where the other lies, so their sum is their concatenation.
        earlier, feature = image("earlier", is_optional=True), image("feature")
        earlier_mean, earlier_var = rows(vector("earlier_moments", 0), 2)
        moments = earlier_mean + BATCH_MEAN, earlier_var + BATCH_VAR
        norm, updates = finalize(self.source, *moments)
        outputs = {
            image("output"): self.activation(norm(earlier + feature)),
            image("feature_copy"): feature,
            **updates,
            **({vector("moments"): moments} if self.source == "batch" else {}),
        }
        slices = dict.fromkeys(("feature", "feature_copy", "batch_moments"), self.feature)
        slices |= dict.fromkeys(("earlier", "earlier_moments"), self.earlier)
        return [Pass(outputs, self.shape, slices)]

    @property
    def norm_gradient(self) -> Expr:
        return self.activation.backward(_GRAD, SAVED(_CONCAT))

    @property
    def later_gradient(self) -> Expr:
        """What reaches the concatenation through the later layers."""
        if self.source == "running":
            return _CONCAT_GRAD
        return _CONCAT_GRAD + _through_moments("moments_grad")

    def backward_passes(self) -> list[Pass]:
        sums = SAVED.sums(self.norm_gradient, _CONCAT)
        outputs: dict[Expr, Any] = {
            _TOTAL: fma(self.norm_gradient, SAVED.scale, self.later_gradient),
            **sums,
        }
        # No layer before this one has read the feature, so its gradient is completed here.
        completed = _TOTAL
        if self.source == "batch":
            var_grad = -0.5 * SAVED.scale * SAVED.invstd * sums[WEIGHT_GRAD]
            for name in ("earlier_moments_grad", "feature_moments_grad"):
                outputs[vector(name)] = -SAVED.scale * sums[BIAS_GRAD], var_grad
            completed += _through_moments("feature_moments_grad")
        slices = {"earlier_moments_grad": self.earlier, "feature_moments_grad": self.feature}
        whole = range(-self.feature.start, self.channels - self.feature.start)
        return [
            Pass(outputs, self.shape, slices, last_use=[_GRAD]),
            Pass(
                {image("feature_grad"): completed},
                (self.shape[0], self.added, *self.shape[2:]),
                dict.fromkeys(("total", "concat", "table"), whole),
                last_use=[_TOTAL, _CONCAT],
            ),
        ]


def _slice(images: Tensor, channels: range) -> Tensor | None:
    return images.narrow(1, channels.start, len(channels)) if channels else None


# Only these may be overwritten. In a second derivative, torch's own gradients reach a layer too.
_accumulators: WeakSet[UntypedStorage] = WeakSet()


class DenseLayerOp(Op):
    """Operands: the earlier concatenation and its moments, the feature, the weight and the bias.

    Outputs: the activation and, for the next layer alone, the concatenation and any moments.
    """

    takes_absent_gradients = True

    def __init__(self, problem: DenseLayer, settings: Settings, norm: Norm, concat: Tensor) -> None:
        """`concat` is a slice of the block's buffer, which already holds the earlier channels."""
        self.problem, self.settings, self.norm = problem, settings, norm
        self._concat = [concat]  # Forward takes it, so that a finished backward frees the buffer.

    def forward(self, operands: Tensors) -> Sequence[Any]:
        problem, concat, (_, moments, feature, _, _) = self.problem, self._concat.pop(), operands
        feature = problem.fitted_input("feature", feature)
        with norm_arguments(self.norm, feature, problem, self.settings) as arguments:
            arguments.update(
                earlier=_slice(concat, problem.earlier),
                earlier_moments=moments,
                feature=feature,
                feature_copy=_slice(concat, problem.feature),
            )
            found = problem.run(self.settings, arguments)
        return found["table"], found["output"], concat, found.get("moments")

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(each for each in results[1:] if each is not None)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        table, _, concat, _ = results
        return concat, table

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        names = "concat", "table", "grad", "concat_grad", "moments_grad"
        return dict(zip(names, (*saved, *grads, None), strict=False))

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, arguments = self.problem.backward, self._arguments(grads, saved)
        if arguments["grad"] is None:
            return self.reference_backward(grads, saved)
        total = problem.fitted_input("concat_grad", arguments["concat_grad"])
        arguments["concat_grad"] = total
        if total is None or total.untyped_storage() not in _accumulators:
            total = new_tensor(problem, problem.shape)
            _accumulators.add(total.untyped_storage())
        if not problem.earlier:
            arguments["earlier_moments_grad"] = None
        found = problem.run(self.settings, arguments | {"total": total})
        earlier = _slice(total, problem.earlier), found.get("earlier_moments_grad")
        return *earlier, found["feature_grad"], *parameter_gradients(self.norm, found)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        """It leaves nothing to the layer before, since its results may be differentiated."""
        problem, arguments = self.problem.backward, self._arguments(grads, saved)
        arguments["table"] = differentiable_table(saved[1], saved[0], self.norm)
        outputs = {_TOTAL: problem.later_gradient}
        if arguments["grad"] is not None:
            outputs = SAVED.backward(problem.norm_gradient, _CONCAT, problem.source, _TOTAL)
            outputs[_TOTAL] += problem.later_gradient
        found = problem.run_in_torch(arguments, outputs)
        earlier, feature = (_slice(found["total"], x) for x in (problem.earlier, problem.feature))
        return earlier, None, feature, *parameter_gradients(self.norm, found)
