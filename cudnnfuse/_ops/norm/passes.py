"""The norm's two passes over plans, with no autograd in them."""

import operator
from collections.abc import Callable, Sequence, Set
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import (
    as_dense,
    check_operand,
    fitted,
    fitted_vector,
    gap_of,
    new_tensor,
    placed,
)
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from ..._torch_private import is_plain_tensor, is_recomputing, version_of
from ..common import running
from ..common.formulas import pixel_sum, widened
from ..common.memo import Memo
from ..common.op import Op, Recomputation, Tensors, snapshot
from ..common.operands import Norm
from ..stats import run_moments
from . import collectives, per_sample, reference
from .outputs import ONE_OUTPUT, TWO_ALIASES, NormOutputs
from .problem import NO_EXTRAS, ChannelRange, Extras, NormBackward, NormForward, Saved, aligned_to

_backward_problems: Memo[NormBackward] = Memo()


class NormOp(Op):
    """Operands: the input, the residual, each norm's weight, bias and any given mean or shifts,
    and then `Call.extra_operands` if the problem takes them.

    Results: the output, the reserve, then each synchronised norm's count over all ranks, or the
    ranges of channels that were written, or the sum before the norm. `is_plain` says that a plan
    can take the norms' tensors as they are. `Call` describes the other arguments.
    """

    needs_gradient: Sequence[bool] = ()  # of each norm's input, if any norm is synchronised

    def __init__(
        self,
        problem: NormForward,
        settings: Settings,
        norms: tuple[Norm, ...],
        outputs: NormOutputs = ONE_OUTPUT,
        saves_without_copy: bool = False,
        is_plain: bool = False,
    ) -> None:
        self.problem, self.settings, self.norms = problem, settings, norms
        self.norm_outputs, self.saves_without_copy, self.is_plain = (
            outputs,
            saves_without_copy,
            is_plain,
        )
        self.is_synchronised = not (norms[0].group is norms[-1].group is None)

    def operands(self, input: Tensor, residual: Tensor | None, extras: Tensors = ()) -> Tensors:
        operands: tuple[Any, ...] = input, residual
        for norm in self.norms:
            vectors = norm.weight, norm.bias
            operands += (*vectors, norm.mean) if norm.source == "given" else vectors + norm.shifts
        return (*operands, *extras) if extras and self.problem.takes_extra_operands else operands

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, norms, input, residual = self.problem, self.norms, operands[0], operands[1]
        run = prepare(problem, self.settings).run
        is_ready = self.is_plain and running.can_move_in_a_plan(norms)
        if self.is_plain and not (is_ready or problem.num_groups) and is_recomputing():
            norms, is_ready = tuple(map(running.in_recomputation, norms)), True
        if is_ready and problem.stage == "whole" and not problem.takes_extra_operands:
            return run(input, residual, norms)
        out, extras = None, NO_EXTRAS
        if problem.takes_extra_operands:
            sample_scale, slopes, buffer = operands[-3:]
            has_ranges = problem.concat or problem.extra_outputs or problem.splits
            out, ranges = (
                self.norm_outputs.destinations(problem, buffer) if has_ranges else (None, ())
            )
            total = None
            if problem.pre_add:
                total = input.new_empty_strided(problem.shape, problem.dense_strides)
            extras = Extras(sample_scale, slopes, ranges, total)
        more = [each.tensor for each in extras.ranges] if extras.sum is None else [extras.sum]
        may_be_empty = self.is_synchronised or not problem.numel
        prepared = per_sample.prepared if problem.num_groups else running.prepared
        ready = nullcontext(norms) if is_ready else prepared(norms, problem, may_be_empty)
        with ready as norms:
            if self.is_synchronised:
                norms, more = self._with_joint_moments(norms, operands)
            elif problem.stage == "apply":
                norms = tuple(map(self._with_moments, norms, operands))
            return *run(input, residual, norms, extras, out=out), *more

    def _with_moments(self, norm: Norm, tensor: Tensor) -> Norm:
        if norm.source != "batch" or norm.moments is not None:
            return norm
        moments = run_moments(tensor, self.problem.channels_last, self.settings)
        return norm._replace(moments=moments[None])

    def _with_joint_moments(
        self, norms: tuple[Norm, ...], operands: Tensors
    ) -> tuple[tuple[Norm, ...], list[Tensor]]:
        """The norms with every rank's moments, and each synchronised one's count over all ranks."""
        problem, settings = self.problem, self.settings
        assert not problem.has_extras, "backward in stages takes no extra operands"
        self.needs_gradient = [tensor.requires_grad for tensor in operands[: len(norms)]]
        codec, ready, counts = collectives.codec_for(problem, settings), [], []
        for norm, tensor in zip(norms, operands, strict=False):
            if norm.group is None:
                ready.append(self._with_moments(norm, tensor))
                continue
            own = run_moments(tensor, problem.channels_last, settings)
            moments, count = collectives.gather_moments(codec, norm, own)
            ready.append(norm._replace(moments=moments))
            counts.append(count)
        return tuple(ready), counts

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        output, wanted = results[0], self.norm_outputs
        if wanted is ONE_OUTPUT or wanted is TWO_ALIASES:  # the usual cases, spelled out for speed
            outputs: tuple[Tensor, ...] = (
                (output, output.detach()) if wanted.two_aliases else (output,)
            )
        else:
            outputs = wanted.from_results(output, results[2:])
        return (results[-1], *outputs) if self.problem.pre_add else outputs

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        """The fields of `Saved`. Absent ones at the end are left out, to save host time."""
        problem, input, weight = self.problem, operands[0], self.norms[0].weight
        if problem.pre_add:
            input = results[-1]
        elif not input.requires_grad:
            input, weight = _kept(input, self.norms[0])
        residual = operands[1] if problem.keeps_residual else None
        output: Any = results[0] if problem.gradient_from == "output" else None
        if problem.keeps_more_than_torch and not self.saves_without_copy:
            with torch.enable_grad():  # a second derivative reaches the residual through its copy
                if problem.keeps_more_than_torch == "residual":
                    residual = operands[1].clone()
                else:
                    output = output.clone()
        residual_weight = None
        if len(self.norms) == 2:
            residual, residual_weight = _kept(operands[1], self.norms[1])
            residual_weight = snapshot(residual_weight)
        # Here the residual's or the slopes' gradient reads this weight. In stock it does not.
        if problem.keeps_residual or problem.epilogue.learned_slope:
            weight = snapshot(weight)
        if output is not None:
            self._output_version = version_of(output)
        saved = results[1], input, residual, output, weight, residual_weight
        if problem.takes_extra_operands:
            return *saved, operands[-3], snapshot(operands[-2])
        if self.is_synchronised:
            first, last = self.norms[0], self.norms[-1]
            has_second = len(self.norms) == 2 and last.group is not None
            count = None if first.group is None else results[-1 - has_second]
            return *saved, None, None, count, results[-1] if has_second else None
        return saved

    def recomputation(self, saved: Callable[[], Tensors]) -> Recomputation | None:
        if not (self.problem.is_recomputable and self.is_plain):
            return None
        plan, own, norms = prepare(self.problem, self.settings), Saved(*saved()), self.norms

        def compute(input: Tensor, residual: Any, reserve: Tensor, *vectors: Any) -> Tensor:
            rest = iter(vectors)
            same = tuple(
                running.without_buffers(norm)._replace(
                    weight=next(rest), bias=next(rest), shifts=tuple(islice(rest, len(norm.shifts)))
                )
                for norm in norms
            )
            # The other backends take the statistics anew.
            known: Any = {"statistics": reserve} if plan.info.backend == "cuda" else {}
            return plan.run(input, residual, same, **known)[0]

        # The parameters may be updated before a backward that needs only this op's output.
        vectors = (x for norm in norms for x in (norm.weight, norm.bias, *norm.shifts))
        copies = (x if x is None else x.detach().clone() for x in vectors)
        return Recomputation(compute, (own.input, own.residual, own.reserve, *copies))

    def bypasses_layers(self, requested: Set[int], grads: Tensors, saved: Tensors) -> bool:
        problem, output = self.problem, Saved(*saved).output
        if problem.pre_add:
            return all(grad is None for grad in grads[1:])
        is_intact = output is None or version_of(output) == self._output_version
        return requested == {1} and is_intact and not problem.keeps_residual

    def _output_shapes(self, count: int) -> list[tuple[int, ...]]:
        problem = self.problem
        spans = self.norm_outputs.gradient_ranges(problem.channels)
        ranges = [problem.shape_with(channels) for _, channels in spans]
        return [problem.output_shape] * (count - len(ranges)) + ranges

    def completed(self, grads: Tensors, saved: Tensors) -> Tensors:
        """With no gradient at all, the parameters get none: an optimiser would act on zeros."""
        problem = self.problem
        if all(grad is None for grad in grads):  # other ranks still wait for this one's sums
            return [torch.zeros_like(Saved(*saved).input)] if self.is_synchronised else []
        if not self.norm_outputs.gradient_ranges(problem.channels):
            of_sum, others = grads[: problem.pre_add], grads[problem.pre_add :]
            return [*of_sum, *(grad for grad in others if grad is not None)]
        return [
            new_tensor(problem, shape).zero_() if grad is None else grad
            for grad, shape in zip(grads, self._output_shapes(len(grads)), strict=True)
        ]

    def _sorted(self, grads: Tensors, saved: Saved) -> tuple[tuple[Tensor, ...], Extras]:
        """The full gradients, and the extras that hold the others."""
        problem = self.problem
        full = grads[problem.pre_add :]
        ranges: list[ChannelRange] = []
        for first, _ in reversed(self.norm_outputs.gradient_ranges(problem.channels)):
            *full, grad = full
            ranges.insert(0, ChannelRange(grad, first))
        of_sum = grads[0] if problem.pre_add else None
        return tuple(full or grads[:1]), Extras(
            saved.sample_scale, saved.slopes, tuple(ranges), of_sum
        )

    def _dense_backward(self, full: Tensors, extras: Extras) -> NormBackward:
        return self.problem.backward(len(full) == 2).replace(
            extra_outputs=0 if self.problem.splits else len(extras.ranges),
            pre_add=extras.sum is not None,
        )

    def _placed_backward(self, grads: Tensors, saved: Saved) -> NormBackward:
        """The problem, with the alignment and the pitch of these tensors."""
        full, extras = self._sorted(grads, saved)
        tensors = extras.sum, saved.input, saved.residual, saved.output
        problem = self._dense_backward(full, extras)
        problem = placed(problem, *(() if problem.splits else full), *tensors)
        for tensor, first in extras.ranges:
            edges = first, tensor.shape[1], gap_of(tensor.shape, tensor.stride()) or 0
            problem = aligned_to(
                problem, [tensor.data_ptr(), *(n * tensor.itemsize for n in edges)]
            )
        return problem

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        if self.problem.pre_add and len(grads) == 1:  # only the sum has a gradient
            return list(grads)
        own, key = Saved(*saved), (self.problem.key, self.norm_outputs, len(grads))
        data = *grads, own.input, own.residual, own.output
        vectors = own.weight, own.residual_weight, own.sample_scale, own.slopes
        others = own.reserve, *vectors, own.joint_count, own.residual_joint_count
        problem = _backward_problems.get(key, data, others)
        if problem is None or own.reserve.data_ptr() % VECTOR_BYTES:
            new_grads, new_saved = self._fitted_grads(grads), self._fitted_saved(own)
            if any(map(operator.is_not, (*grads, *own), (*new_grads, *new_saved))):
                return self.backward(new_grads, new_saved)
            _backward_problems.put(key, data, others, problem := self._placed_backward(grads, own))
        return self._run_backward(problem, grads, own)

    def _run_backward(self, problem: NormBackward, grads: Tensors, own: Saved) -> list[Any]:
        """On tensors that the problem's plan can read."""
        if self.is_synchronised:
            return self._synchronised_backward(problem, tuple(grads), own)
        has_extras = problem.has_extras or self.problem.pre_add
        full, extras = self._sorted(grads, own) if has_extras else (tuple(grads), NO_EXTRAS)
        return prepare(problem, self.settings).run(full, own, None, extras)

    def _synchronised_backward(
        self, problem: NormBackward, grads: tuple[Tensor, ...], saved: Saved
    ) -> list[Tensor]:
        """As in torch, the later norm's collective goes first, and a norm whose input needs no
        gradient makes none. A count is 0 only where no element is left to use the quotient.
        """
        summing, applying = problem.stages
        sums = prepare(summing, self.settings).run(grads, saved)
        codec, means = collectives.codec_for(problem, self.settings), []
        for at in reversed(range(len(self.norms))):
            pair, group = sums[2 * at : 2 * at + 2], self.norms[at].group
            count = saved.residual_joint_count if at else saved.joint_count
            if count is None:  # The norm is this rank's own.
                means.append(torch.stack(pair).div_(problem.per_channel))
            elif self.needs_gradient[at]:
                invstd = saved.reserve, problem.reserve.invstd_offset(at)
                means.append(collectives.reduce_sums(codec, group, pair, *invstd, count))
            else:
                means.append(torch.stack(pair).div_(count))
        all_means = means[0] if len(means) == 1 else torch.cat(means[::-1])
        return prepare(applying, self.settings).run(grads, saved, all_means) + sums

    def _fitted_grads(self, grads: Tensors) -> list[Tensor]:
        problem, shapes = self.problem, self._output_shapes(len(grads))
        new = [
            fitted("the gradient", x, problem, shape)
            for x, shape in zip(grads, shapes, strict=True)
        ]
        if problem.pre_add and new[0] is not None:
            new[0] = as_dense(new[0], problem.channels_last)
        return new

    def _fitted_saved(self, saved: Saved) -> Saved:
        """Hooks, and assigning to `.data`, may have changed the saved tensors."""
        problem, reserve, scale = self.problem, saved.reserve, saved.sample_scale
        expected = (problem.reserve_bytes,), torch.uint8, problem.device
        if (reserve.shape, reserve.dtype, reserve.device) != expected:
            raise RuntimeError(
                f"the reserve space has {reserve.nbytes} bytes of {reserve.dtype} on "
                f"{reserve.device}, but {problem} needs {problem.reserve_bytes} on {problem.device}"
            )
        if scale is not None:
            check_operand("the scale for each sample", scale, problem.shape[:1], problem.device)
            scale = scale.to(problem.compute_dtype).contiguous()
        is_misaligned = is_plain_tensor(reserve) and reserve.data_ptr() % VECTOR_BYTES
        return saved._replace(
            reserve=reserve.clone() if is_misaligned else reserve.contiguous(),
            input=fitted("input", saved.input, problem),
            residual=fitted("residual", saved.residual, problem),
            output=fitted("output", saved.output, problem),
            weight=self._fitted_weight(saved.weight),
            residual_weight=self._fitted_weight(saved.residual_weight),
            sample_scale=scale,
            slopes=fitted_vector("slopes", saved.slopes, problem),
            joint_count=self._fitted_count(saved.joint_count),
            residual_joint_count=self._fitted_count(saved.residual_joint_count),
        )

    def _fitted_count(self, count: Tensor | None) -> Tensor | None:
        if count is None:
            return None
        check_operand("the count over all ranks", count, (), self.problem.device)
        return count.to(self.problem.compute_dtype)

    def _fitted_weight(self, weight: Tensor | None) -> Any:
        return per_sample.fitted("weight", weight, self.problem, self.problem.affine_kind)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        if self.is_synchronised:
            raise RuntimeError(
                "a synchronised batch norm has no second derivative or batched gradient"
            )
        if self.problem.pre_add and len(grads) == 1:
            return list(grads)
        own = self._fitted_saved(Saved(*saved))
        full, extras = self._sorted(grads, own)
        problem = self._dense_backward(full, extras)
        # A saved sum includes the shifts, and leads a second derivative to them itself.
        norms = (self.norms[0]._replace(shifts=()),) if self.problem.pre_add else self.norms
        return reference.gradient(problem, full, own, None, extras, norms=norms)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        problem = self.problem
        if problem.pre_add and len(grads) == 1:
            shifts = [pixel_sum(widened(grads[0])) for _ in problem.shifts]
            return *grads, *grads, None, None, *shifts, None, None, None
        learns_slope, shifts = problem.epilogue.learned_slope, []
        if problem.shifts:
            results, shifts = results[: -len(problem.shifts)], list(results[-len(problem.shifts) :])
        at = len(results) - 2 * len(self.norms) - learns_slope  # of the first vector
        if at == 2 or problem.pre_add:
            gradients = [results[0], results[at - 1]]
        else:  # a residual's gradient is not written if it is the incoming one
            gradients = [results[0], grads[0] if problem.epilogue.adds else None]
        for norm in self.norms:
            weight, bias_grad = norm.weight, results[at + 1]
            gradients.append(None if weight is None else results[at])
            gradients.append(None if norm.bias is None else bias_grad)
            if norm.source == "given":
                scale = 1.0 if weight is None else weight
                gradients.append(None if norm.mean is None else -bias_grad * scale)
            if norm.shifts:
                gradients += shifts
            at += 2
        if problem.takes_extra_operands:
            gradients += None, results[-1] if learns_slope else None, None
        return gradients


def _kept(input: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
    """A norm's input and weight. Torch saves neither if the norm needs no gradient, so the program
    may then overwrite them, and backward gets copies.
    """
    weight = norm.weight
    if input.requires_grad or any(x is not None and x.requires_grad for x in norm.tensors):
        return input, weight
    return input.clone(), None if weight is None else weight.clone()
