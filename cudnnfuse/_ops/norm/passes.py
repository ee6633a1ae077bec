"""The norm's two passes over plans, with no autograd in them.

Each call checks its operands, but works out its problem only for a kind of call that is new.
"""

import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import (
    check_operand,
    fitted,
    fitted_vector,
    is_channels_last,
    placed,
    readable,
)
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from ..._torch_private import is_plain_tensor
from .. import running
from ..epilogue import Activation, Epilogue, Window
from ..memo import Memo
from ..op import Op, Tensors, snapshot
from ..operands import Norm
from ..stats.passes import run_moments
from . import collectives, reference
from .problem import NormBackward, NormForward


def traced_problem(
    input: Tensor,
    has_residual: bool,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    channels_last: bool | None = None,
) -> NormForward:
    """The problem for dense, aligned tensors. The input may be fake, with symbolic sizes."""
    residual = norms[1].source if len(norms) == 2 else "plain" if has_residual else None
    return NormForward(
        tuple(input.shape),
        input.dtype,
        input.device,
        is_channels_last(input) if channels_last is None else channels_last,
        source=norms[0].source,
        epilogue=Epilogue(residual, activation, pool),
        stage="apply" if _is_split(norms) else "whole",
    )


def _is_split(norms: tuple[Norm, ...]) -> bool:
    first, last = norms[0], norms[-1]
    return not (first.moments is last.moments is None and first.group is last.group is None)


_forward_problems: Memo[tuple[NormForward, bool]] = Memo()
_backward_problems: Memo[NormBackward] = Memo()


def recall(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    channels_last: bool | None = None,
    found: tuple[NormForward, bool] | None = None,
) -> tuple[NormForward, bool] | None:
    """What `describe` has `found` for a call just like this one."""
    first, last, data = norms[0], norms[-1], (input, residual)
    fusion = residual is None, len(norms), first.source, last.source, activation, pool
    key = input.shape, channels_last, _is_split(norms), fusion
    vectors = first[1:6] if len(norms) == 1 else first[1:6] + last[1:6]
    if found:
        _forward_problems.put(key, data, vectors, found)
    return _forward_problems.get(key, data, vectors)


def describe(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None = None,
    channels_last: bool | None = None,
) -> tuple[NormForward, bool, Tensor, Tensor | None]:
    """The problem, whether a plan can take the norms as they are, and tensors that it can read."""
    call = input, residual, norms, activation, pool, channels_last
    if found := recall(*call):
        return *found, input, residual
    _check_input(input, norms)
    channels_last = is_channels_last(input) if channels_last is None else channels_last
    if residual is not None:
        check_operand("residual", residual, input.shape, input.device)
        residual = readable(residual.to(input.dtype), channels_last)
    input = readable(input, channels_last)
    if input is not call[0] or residual is not call[1]:
        return describe(input, residual, norms, activation, pool, channels_last)
    dense = traced_problem(input, residual is not None, norms, activation, pool, channels_last)
    problem = placed(dense, input, residual)
    found = problem, running.are_plain(norms, problem)
    recall(*call, found)
    return *found, input, residual


def _check_input(input: Tensor, norms: tuple[Norm, ...]) -> None:
    """The API has checked it, but a captured graph has only predicted it."""
    needs_two = any(norm.source == "batch" and norm.group is None for norm in norms)
    if (
        input.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64)
        or input.dim() < 2
        or (needs_two and input.shape[0] * math.prod(input.shape[2:]) == 1)
    ):
        raise RuntimeError(f"input has changed: it is {input.dtype}, of shape {tuple(input.shape)}")


class NormOp(Op):
    """Operands: the input, the residual, then each norm's weight, bias and any given mean.

    `twin` returns the output twice, as two aliases whose gradients backward adds as it reads them;
    hooks on one would see half, so only a captured graph may ask for it. `undisturbed` promises
    that nobody will overwrite the residual or the output. `is_plain` is `describe`'s finding.

    Each synchronised norm adds its joined batch's count to the results, and to what is saved.
    """

    needs_gradient: Sequence[bool] = ()  # of each norm's input, if any norm is synchronised

    def __init__(
        self,
        problem: NormForward,
        settings: Settings,
        norms: tuple[Norm, ...],
        twin: bool = False,
        undisturbed: bool = False,
        is_plain: bool = False,
    ) -> None:
        self.problem, self.settings, self.norms = problem, settings, norms
        self.twin, self.undisturbed, self.is_plain = twin, undisturbed, is_plain
        self.is_synchronised = not (norms[0].group is norms[-1].group is None)

    def operands(self, input: Tensor, residual: Tensor | None) -> Tensors:
        norms, end = self.norms, 4 if self.problem.source == "given" else 3
        return input, residual, *norms[0][1:end], *(norms[1][1:end] if len(norms) == 2 else ())

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, norms, input, residual = self.problem, self.norms, operands[0], operands[1]
        run = prepare(problem, self.settings).run
        is_ready = self.is_plain and running.can_move_in_a_plan(norms)
        if is_ready and problem.stage == "whole":
            return run(input, residual, norms)
        may_be_empty = self.is_synchronised or not problem.numel
        ready = nullcontext(norms) if is_ready else running.prepared(norms, problem, may_be_empty)
        with ready as norms:
            if problem.stage == "apply":
                norms = tuple(map(self._measured, norms, operands))
            if not self.is_synchronised:
                return run(input, residual, norms)
            self.needs_gradient = [tensor.requires_grad for tensor in operands[: len(norms)]]
            joined, counts = list(norms), []
            for at, norm in enumerate(norms):
                if norm.group is not None:
                    joined[at], count = collectives.gather_moments(norm)
                    counts.append(count)
            return *run(input, residual, tuple(joined)), *counts

    @property
    def _shared_norms(self) -> int:
        return sum(norm.group is not None for norm in self.norms)

    def _measured(self, norm: Norm, tensor: Tensor) -> Norm:
        if norm.source != "batch" or norm.moments is not None:
            return norm
        return norm._replace(
            moments=run_moments(tensor, self.problem.channels_last, self.settings)[None]
        )

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0], results[0].detach()) if self.twin else (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        """The reserve, the input, the residual, the output, each norm's weight, and any counts."""
        problem = self.problem
        residual = operands[1] if problem.keeps_residual else None
        saved: list[Any] = [
            results[1],
            operands[0],
            residual,
            results[0] if problem.gate == "output" else None,
        ]
        if problem.keeps_more_than_torch and not self.undisturbed:
            at = 2 if problem.keeps_more_than_torch == "residual" else 3
            with torch.enable_grad():  # a second derivative reaches the residual through its copy
                saved[at] = saved[at].clone()
        for at, norm in enumerate(self.norms, 1):
            weight = norm.weight
            if not (
                saved[at].requires_grad or any(x is not None and x.requires_grad for x in norm[1:4])
            ):
                # Torch saves nothing of a norm that needs no gradient.
                saved[at], weight = saved[at].clone(), None if weight is None else weight.clone()
            saved.append(weight if len(self.norms) == 1 else snapshot(weight))
        if self.is_synchronised:
            saved += results[-self._shared_norms :]
        return saved

    def completed(self, grads: Tensors, saved: Tensors) -> Sequence[Tensor]:
        """No gradient must not become zeros, on which an optimiser would act."""
        present = [grad for grad in grads if grad is not None]
        if not present and self.is_synchronised:
            return [torch.zeros_like(saved[1])]  # the other ranks wait for this one's sums
        return present

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        counts: Tensors = ()
        if self.is_synchronised:
            saved, counts = saved[: 4 + len(self.norms)], saved[4 + len(self.norms) :]
        key, data, others = (self.problem.key, len(grads)), (*grads, *saved[1:4]), saved[4:]
        problem = _backward_problems.get(key, data, (saved[0], *others))
        if problem is None or saved[0].data_ptr() % VECTOR_BYTES:
            given, (grads, saved) = (*grads, *saved), self._fitted(grads, saved)
            if any(map(operator.is_not, given, (*grads, *saved))):
                return self.backward(grads, (*saved, *counts))
            problem = placed(self.problem.backward(len(grads) == 2), *data)
            _backward_problems.put(key, data, (saved[0], *others), problem)
        operands = tuple(grads), saved[0], saved[1], saved[2], saved[3], saved[4:]
        if not self.is_synchronised:
            return prepare(problem, self.settings).run(*operands)
        sums = prepare(problem.halves[0], self.settings).run(*operands)
        means = self._batch_means(sums, saved[0], list(counts))
        return prepare(problem.halves[1], self.settings).run(*operands, means) + sums

    def _batch_means(self, sums: list[Tensor], reserve: Tensor, counts: list[Tensor]) -> Tensor:
        """(2 * norms, C): the sums over the whole batch, divided by its count.

        As in torch, the later norm goes first, and one whose input needs no gradient makes no
        collective. A count is 0 only where no element is left to use the result.
        """
        statistics, means = self.problem.reserve.statistics(reserve), []
        for at in reversed(range(len(self.norms))):
            pair: Sequence[Tensor] = sums[2 * at : 2 * at + 2]
            group = self.norms[at].group
            if group is not None and self.needs_gradient[at]:
                pair = collectives.reduce_sums(pair, statistics[at][1], group)
            count = self.problem.per_channel if group is None else counts.pop()
            means.append(torch.stack(tuple(pair)).div_(count))
        return means[0] if len(means) == 1 else torch.cat(means[::-1])

    def _fitted(self, grads: Sequence[Tensor], saved: Tensors) -> tuple[list[Tensor], Tensors]:
        problem, (reserve, input, residual, output, *weights) = self.problem, saved
        expected = (problem.reserve_bytes,), torch.uint8, problem.device
        if (reserve.shape, reserve.dtype, reserve.device) != expected:
            raise RuntimeError(
                f"the reserve space has {reserve.nbytes} bytes of {reserve.dtype} on "
                f"{reserve.device}, but {problem} needs {problem.reserve_bytes} on {problem.device}"
            )
        is_misaligned = is_plain_tensor(reserve) and reserve.data_ptr() % VECTOR_BYTES
        return [fitted("the gradient", grad, problem, problem.output_shape) for grad in grads], (
            reserve.clone() if is_misaligned else reserve.contiguous(),
            fitted("input", input, problem),
            fitted("residual", residual, problem),
            fitted("output", output, problem),
            *(fitted_vector("weight", weight, problem) for weight in weights),
        )

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        if self.is_synchronised:
            raise RuntimeError(
                "a synchronised batch norm has no second derivative or batched gradient"
            )
        _, (reserve, input, residual, output, *weights) = self._fitted((), saved)
        problem = self.problem.backward(len(grads) == 2)
        operands = tuple(grads), reserve, input, residual, output, weights
        return reference.gradient(problem, *operands, norms=self.norms)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        at = len(results) - 2 * len(self.norms)
        residual = results[1] if at == 2 else grads[0] if self.problem.epilogue.adds else None
        gradients = [results[0], residual]
        for norm in self.norms:
            weight, bias_grad = norm.weight, results[at + 1]
            gradients.append(None if weight is None else results[at])
            gradients.append(None if norm.bias is None else bias_grad)
            if norm.source == "given":
                scale = 1.0 if weight is None else weight
                gradients.append(None if norm.mean is None else -bias_grad * scale)
            at += 2
        return gradients
