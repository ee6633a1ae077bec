"""The unit's passes over plans, with no autograd in them.

A unit's 1x1 *follower* does not compute its input's gradient. It hands the gradient of its own
output back through the unit's *tap*, an output with no data, and the unit's backward multiplies,
adds and gates in one kernel.
"""

import copy
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import aligned_dense, as_images, every, in_chunks
from ..._kernels.layout import check_operand, fitted_vector
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from .. import running
from ..conv.passes import late_bytes, needs_gradient
from ..epilogue import IDENTITY, Activation, Window
from ..formulas import scale_of
from ..gram import reference as gram_reference
from ..gram.problem import GramForward
from ..op import Op, Tensors, snapshot
from ..operands import VECTOR_NAMES, Norm
from . import reference
from .frozen import FrozenBackward
from .halves import Halves
from .problem import Branch, Gate, Incoming, Outputs, UnitBackward, UnitForward, Width


class Unit(NamedTuple):
    """All of a call but its tensors. It has one or two outputs, for different readers."""

    window: Window
    dtype: torch.dtype
    activation: Activation = IDENTITY
    is_widened: bool = False  # the norm's result is fp32
    narrow: bool = True  # there is a first output, in 16 bits
    second: Width | None = None
    spread: int = 1  # the second output has only every so many pixels
    enlarges: int = 1  # each of the residual's pixels is repeated so often, down and across
    carries: bool = False  # the wide output is only a later unit's residual, and goes in halves

    @property
    def outputs(self) -> Outputs:
        if self.second != "wide":
            return "narrow"
        return "halves" if self.carries else "both" if self.narrow else "wide"


class Operands(NamedTuple):
    branches: tuple[Branch, ...]
    residual: Any = None  # a tensor or, until a plan is chosen, a `Carried`
    sample_scale: Tensor | None = None
    tap: Tensor | None = None  # of the unit that this one follows
    follower: Tensor | None = None  # its weight

    def flat(self) -> Tensors:
        """What may get a gradient. For a frozen norm's bias stands the convolution's."""
        own = [
            (x, weight, norm.weight, norm.bias)
            if norm.source == "batch"
            else (x, weight, None, bias)
            for x, weight, bias, norm in self.branches
        ]
        return *self[1:], *(tensor for branch in own for tensor in branch)


def width_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else "wide" if tensor.dtype == torch.float32 else "narrow"


class UnitOp(Op):
    """Its operands have been checked. Its norms are all in training, or all frozen and learn
    nothing."""

    def __init__(
        self, unit: Unit, operands: Operands, settings: Settings, halves: Halves | None = None
    ) -> None:
        """`halves` has the values of a residual that is only a stand-in."""
        self.unit, self.settings, self._halves = unit, settings, halves
        self.norms = tuple(branch.norm for branch in operands.branches)
        self.is_frozen = self.norms[0].source != "batch"
        self.needs = list(map(needs_gradient, operands.flat()))
        self.late_bytes = [
            late_bytes(unit.window, *each[1:3], is_frozen=True)
            for each in operands.branches
            if self.is_frozen
        ]
        self.has_tap = operands.tap is not None
        self._follower = operands.follower
        self.can_skip_gradients, self._skipped = self.is_frozen, frozenset[int]()
        self.follower_shape = None if operands.follower is None else operands.follower.shape
        first, *others = (branch.input for branch in operands.branches)
        data = tuple(first.shape), unit.dtype, first.device
        self.problem = UnitForward(
            *data,
            window=unit.window,
            activation=unit.activation,
            sample_scale=operands.sample_scale is not None,
            projection=others[0].shape[1] if others else 0,
            residual="halves" if halves else width_of(operands.residual),
            spread=unit.enlarges,
            outputs=unit.outputs,
            mask=any(self.needs) and unit.activation.row.passes is not None,
        )
        self.grams = [
            GramForward(tuple(input.shape), *data[1:], filters=unit.window.filters)
            for input in (() if self.is_frozen else (first, *others))
        ]

    def prepare(self) -> None:
        for problem in self.grams:
            prepare(problem, self.settings)
        prepare(self.problem, self.settings)

    def forward(self, operands: Tensors) -> Tensors:
        """The plan's results, then each training norm's reserve."""
        residual, sample_scale = operands[:2]
        inputs, weights = map(in_chunks, operands[4::4]), map(aligned_dense, operands[5::4])
        biases = [bias if self.is_frozen else None for bias in operands[7::4]]
        branches = list(map(Branch, inputs, weights, biases, self.norms))
        reserves = []
        if self.is_frozen:
            branches = list(map(self._frozen, branches))
        for at, problem in enumerate(self.grams):
            input, weight, _, norm = branches[at]
            with running.prepared((norm,), _per_filter(problem)) as (ready,):
                reserves.append(prepare(problem, self.settings).run(input, weight, ready))
            branches[at] = branches[at]._replace(norm=self._given(reserves[-1]))
        halves, self._halves = self._halves, None  # autograd keeps the op, and must not keep them
        residual = halves or (None if residual is None else aligned_dense(residual))
        run = prepare(self.problem, self.settings).run
        return *run(tuple(branches), residual, sample_scale), *reserves

    def _frozen(self, branch: Branch) -> Branch:
        problem = _per_filter(self.problem)
        fields = {
            field: fitted_vector(name, getattr(branch.norm, field), problem)
            for field, name in VECTOR_NAMES.items()
        }
        bias = None if branch.bias is None else branch.bias.contiguous()
        return branch._replace(bias=bias, norm=branch.norm._replace(**fields))

    def _given(self, reserve: Tensor) -> Norm:
        filters = self.unit.window.filters
        return Norm("given", reserve[:filters], reserve[filters : 2 * filters])

    def outputs(self, results: Tensors) -> tuple[Tensor, ...]:
        """The unit's own, any tap, and any remainder."""
        unit, (narrow, wide) = self.unit, results[:2]
        outputs = [narrow] * unit.narrow
        if unit.carries:
            outputs.append(_without_data(narrow, narrow.shape, torch.float32))
        elif unit.second:
            outputs.append(every((unit.spread,) * 2, narrow).detach() if wide is None else wide)
        if self.follower_shape:
            shape = narrow.shape[0], self.follower_shape[0], *narrow.shape[2:]
            outputs.append(_without_data(narrow, shape, narrow.dtype))
        return *outputs, *[wide] * unit.carries

    def saved(self, operands: Tensors, results: Tensors) -> Tensors:
        """The mask, the samples' scale and the follower's weight. Then for each branch the input,
        the weight, the norm's weight, and the reserve or the frozen norms' scales."""
        saved = [results[2], operands[1], snapshot(self._follower)]
        self._follower = None  # autograd keeps the op, and must be able to free the weight
        is_alone = len(self.norms) == 1
        if self.is_frozen:
            for at in range(4, len(operands), 4):
                input = operands[at] if self.needs[at + 1] else None
                weight = operands[at + 1] if self.needs[at] else None
                saved += input, weight if is_alone else snapshot(weight), None, results[3]
        for at, reserve in enumerate(results[4:], 1):
            input, weight, gain = operands[4 * at : 4 * at + 3]
            saved += input, snapshot(weight), gain if is_alone else snapshot(gain), reserve
        return saved

    def without_gradients(self, operands: Set[int]) -> Op:
        op = copy.copy(self)
        op._skipped = frozenset(operands)
        return op

    def completed(self, grads: Tensors, saved: Tensors) -> Sequence[Tensor]:
        """An empty tensor stands for a gradient that is absent."""
        known = next((grad for grad in grads if grad is not None), None)
        return [] if known is None else [known.new_empty(0) if g is None else g for g in grads]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, incoming, gate, branches = self._unpacked(grads, saved)
        first, second, follower = incoming
        if problem.recomputes:
            input, weight, _, reserve = branches[0]
            branch = Branch(in_chunks(input), aligned_dense(weight), None, self._given(reserve))
            gate = gate._replace(branch=branch)
        incoming = Incoming(
            None if first is None else aligned_dense(first),
            None if second is None else aligned_dense(second),
            follower and (in_chunks(follower[0]), aligned_dense(follower[1])),
        )
        gated, scaled = incoming.first, None
        if problem.pattern or gated is None:  # else one gradient has nothing to go through
            gated, scaled = prepare(problem, self.settings).run(incoming, gate)
        if self.is_frozen:
            return self._through_convolutions(gated, scaled, branches, is_planned=True)
        results = [gated if self.needs[0] else None, None, None, None]
        for at, (input, weight, _, reserve) in enumerate(branches):
            grad: Any = gated if at or scaled is None else scaled
            run = prepare(self.grams[at].backward(), self.settings).run
            results += run(grad, in_chunks(input), aligned_dense(weight), reserve)
        return results

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, incoming, gate, branches = self._unpacked(grads, saved)
        if self.is_frozen:
            gated, scaled = reference.gradient(problem, incoming, gate)
            return self._through_convolutions(gated, scaled, branches, is_planned=False)
        value, coefficients = None, []
        for (input, weight, gain, reserve), norm in zip(branches, self.norms, strict=True):
            centred = gram_reference.centred_output(input, weight)
            invstd = (centred.square().mean(0) + norm.eps).rsqrt()
            scale = scale_of(norm._replace(weight=gain), invstd)
            coefficients.append((scale, invstd))
            if problem.recomputes:
                bias = _bias_as_it_was(self.grams[0], norm, weight, reserve)
                value = as_images(centred * scale + bias, input)
        gated, scaled = reference.gradient(problem, incoming, gate, value)
        results = [gated if self.needs[0] else None, None, None, None]
        for at, (input, weight, _, _) in enumerate(branches):
            grad: Any = gated if at or scaled is None else scaled
            results += gram_reference.gradients(grad, input, weight, *coefficients[at])
        return results

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        return [each if needs else None for each, needs in zip(results, self.needs, strict=True)]

    def _through_convolutions(
        self,
        gated: Any,
        scaled: Any,
        branches: list[Tensors],
        is_planned: bool,
        finds_bias: bool = True,
    ) -> Tensors:
        """With a projection, `gated` has been scaled for that."""
        find = FrozenBackward(self.problem, self.settings, is_planned)
        needs = [each and at not in self._skipped for at, each in enumerate(self.needs)]
        needs[4] &= not self.has_tap
        grads = gated if scaled is None else scaled, gated
        results = [gated if needs[0] else None, None, grads[0], None]
        for at, saved in enumerate(branches):
            input, weight, _, bias = needs[4 + 4 * at : 8 + 4 * at]
            own = input, weight, bias and finds_bias
            results += find.of_branch(at, grads[at], saved[:2], own, self.late_bytes[at])
        return results

    def _unpacked(
        self, grads: Sequence[Tensor], saved: Tensors
    ) -> tuple[UnitBackward, Incoming, Gate, list[Tensors]]:
        forward, unit, present = self.problem, self.unit, iter(grads)
        slots = unit.narrow, unit.second, self.follower_shape
        first, second, tapped = (
            grad if slot and (grad := next(present)).dim() == 4 else None for slot in slots
        )
        mask, sample_scale, follower, *rest = self._checked(saved)
        branches: list[Tensors] = [rest[at : at + 4] for at in range(0, len(rest), 4)]
        is_scaled = self.is_frozen and any(self.needs[4:])
        is_smooth = unit.activation != IDENTITY and not forward.mask
        gated: Any = "narrow"
        if self.is_frozen or (forward.sample_scale and not forward.projection):
            gated = ("wide" if unit.is_widened else "narrow") if self.needs[0] else None
        has_two_scales = self.is_frozen and bool(forward.projection)
        problem = UnitBackward(
            forward.output_shape,
            forward.dtype,
            forward.device,
            activation=unit.activation,
            sample_scale=forward.sample_scale,
            first=first is not None,
            second=width_of(second),
            spread=1 if second is None else unit.spread,
            follower=0 if tapped is None else tapped.shape[1],
            recomputes=forward.channels if is_smooth else 0,
            gated="narrow" if has_two_scales else gated,
            channel_scale=is_scaled,
            second_scale=has_two_scales,
        )
        incoming = Incoming(first, second, None if tapped is None else (tapped, follower))
        gate = Gate(mask, None, branches[0][3] if is_scaled else None, sample_scale)
        return problem, incoming, gate, branches

    def _checked(self, saved: Tensors) -> Tensors:
        """Hooks, and assigning to `.data`, may have changed anything about the saved tensors."""
        problem, filters, wide = self.problem, self.unit.window.filters, torch.float32
        kinds: list[tuple[str, Any, torch.dtype]] = [
            ("the mask", (problem.reserve_bytes,), torch.uint8),
            ("the samples' scale", problem.shape[:1], wide),
            ("the next convolution's weight", self.follower_shape, problem.dtype),
        ]
        frozen = problem.branches if self.is_frozen else []
        shapes = [(input, weight, filters * len(frozen)) for _, input, weight in frozen]
        shapes += [(g.shape, (filters, g.channels, 1, 1), g.reserve_bytes // 4) for g in self.grams]
        for input, weight, reserve in shapes:
            kinds += ("input", input, problem.dtype), ("weight", weight, problem.dtype)
            kinds += ("the norm's weight", (filters,), wide), ("the reserve", (reserve,), wide)
        return [
            None if tensor is None else _as_kind(tensor, *kind, problem.device)
            for tensor, kind in zip(saved, kinds, strict=True)
        ]


def _without_data(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty((), dtype=dtype).expand(shape).detach()


def _per_filter(problem: UnitForward | GramForward) -> UnitBackward:
    """A problem whose channels are the norm's."""
    return UnitBackward(problem.output_shape, problem.dtype, problem.device)


def _as_kind(
    tensor: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    check_operand(name, tensor, shape, device)
    tensor = tensor.to(dtype)
    is_odd = tensor.dim() == 1 and (tensor.stride(0) != 1 or tensor.data_ptr() % VECTOR_BYTES)
    return tensor.clone(memory_format=torch.contiguous_format) if is_odd else tensor


def _bias_as_it_was(problem: GramForward, norm: Norm, weight: Tensor, reserve: Tensor) -> Tensor:
    """Torch does not save a norm's bias, so it may have changed. Only its history is taken."""
    scale, shift, _, _, means, *_ = reserve.split(list(problem.reserve_sizes))
    bias: Tensor = shift + scale * (weight.detach().flatten(1) * means).sum(1)
    return bias if norm.bias is None else bias + (norm.bias - norm.bias.detach())
