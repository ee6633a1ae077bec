"""The norm's passes where its input is a sum, as in a pre-activation ResNet."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache

from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, as_dense, fitted, new_tensor, placed
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from .. import running
from ..memo import Memo
from ..op import LinkedOp, Tensors
from ..operands import Norm
from .passes import NormOp
from .problem import Extras, NormBackward, NormForward

_backward_problems: Memo[NormBackward] = Memo()


@lru_cache(MAX_REMEMBERED)
def _problems_of(with_residual: NormForward) -> tuple[NormForward, NormForward]:
    """The norm's alone, and with the add before it."""
    alone = with_residual.replace(epilogue=with_residual.epilogue._replace(residual=None))
    return alone, alone.replace(adds_first=True)


class SummedOp(LinkedOp, NormOp):
    """Operands: the two addends, the weight and the bias. Results: the sum, then `NormOp`'s.

    The sum gets only its other readers' gradient, to which backward adds the norm's. So nobody may
    hook it. The problem is given as if the second addend were a residual.
    """

    def __init__(
        self, problem: NormForward, settings: Settings, norm: Norm, twin: bool, is_plain: bool
    ) -> None:
        alone, self._summing = _problems_of(problem)
        super().__init__(alone, settings, (norm,), twin, is_plain=is_plain)

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, norms = self._summing, self.norms
        run, total = prepare(problem, self.settings).run, new_tensor(problem, problem.shape)
        is_ready = self.is_plain and running.can_move_in_a_plan(norms)
        with nullcontext(norms) if is_ready else running.prepared(norms, problem) as norms:
            return *run(operands[0], operands[1], norms, Extras(total=total)), total

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return results[2], *super().outputs(results)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return results[1], results[2], None, None, self.norms[0].weight

    def _parted(self, grads: Sequence[Tensor]) -> tuple[Tensor | None, list[Tensor]]:
        """The sum's gradient, and those of the norm's result."""
        carried, *others = self.unmarked(grads)
        return carried, [grad for grad in others if grad is not None]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        carried, grads = self._parted(grads)
        if carried is None:
            return NormOp(self.problem, self.settings, self.norms).backward(grads, saved)
        if not grads:
            return [carried]
        key, data = (self.problem.key, len(grads)), (carried, *grads, saved[1])
        problem = _backward_problems.get(key, data, (saved[0], saved[4]))
        if problem is None or saved[0].data_ptr() % VECTOR_BYTES:
            grads, saved = self._fitted(grads, saved)
            carried = fitted("the gradient", carried, self.problem)
            carried = as_dense(carried, self.problem.channels_last)
            data = carried, *grads, saved[1]
            problem = placed(self._summing.backward(len(grads) == 2), *data)
            _backward_problems.put(key, data, (saved[0], saved[4]), problem)
        operands = tuple(grads), saved[0], saved[1], None, None, saved[4:]
        return prepare(problem, self.settings).run(*operands, None, Extras(total=carried))

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        carried, grads = self._parted(grads)
        if not grads:
            assert carried is not None
            return [carried]
        own, *vectors = super().reference_backward(grads, saved)
        return [own if carried is None else own + carried, *vectors]

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        vectors = super().gradients(results, grads)[2:] if results[1:] else (None, None)
        return results[0], results[0], *vectors
