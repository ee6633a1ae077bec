"""The op's forward and backward over plans, with no autograd in them.

A 1x1 *consumer* convolution of the result does not compute its input's gradient. The op has a
*proxy* output, with the consumer's output shape and no data, through which autograd hands back the
gradient of the consumer's output. One kernel then multiplies that with the weight, adds the other
gradients and applies the activation's.
"""

import copy
from collections.abc import Sequence, Set
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from ..._ir.activations import IDENTITY, Activation
from ..._kernels.gemm.epilogue import LOW_PART
from ..._kernels.gemm.matrices import aligned_dense, as_images, every, in_chunks
from ..._kernels.layout import MAX_REMEMBERED, check_operand, fitted_vector, gap_of
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from .. import gram
from ..common import running
from ..common.epilogue import Window
from ..common.formulas import scale_of
from ..common.op import Op, Tensors, proxy_of, snapshot
from ..common.operands import VECTOR_NAMES, Norm
from ..conv import rules
from ..conv.passes import ConvGradients, late_bytes, needs_gradient
from . import reference
from .problem import POINTWISE, Branch, ConvNormBackward, ConvNormForward, Gradients, Named
from .split import SplitResidual

_LAST = torch.channels_last


@lru_cache(MAX_REMEMBERED)
def _problem(kind: Any, *data: object, **fields: object) -> Any:
    """Equal calls share one problem, so that its key and its other properties are computed once."""
    return kind(*data, **fields)


class ConvNormConfig(NamedTuple):
    """All of a call but its tensors."""

    window: Window
    dtype: torch.dtype
    activation: Activation
    # One or two, for different readers. The second may be LOW_PART if only a later call adds it.
    outputs: tuple[torch.dtype, ...]
    is_float32: bool = False  # the norm computes in fp32, as one that is written out does
    second_stride: int = 1  # the second output has only the pixels that such a stride reads
    upsample: int = 1  # the residual's scale factor
    concat_offset: int = 0  # the result's first channel in the concatenation buffer


class Operands(NamedTuple):
    branches: tuple[Branch, ...]
    residual: Any = None  # a tensor or a SplitResidual
    sample_scale: Tensor | None = None
    proxy: Tensor | None = None  # the proxy output of the call whose consumer this one is
    consumer_weight: Tensor | None = None  # of this call's consumer convolution
    slopes: Tensor | None = None  # a PReLU's
    post_add: Tensor | None = None  # is added after the activation, and goes with no residual
    concat_buffer: Tensor | None = None  # the first output is written to a slice of it

    @property
    def addend(self) -> Any:
        """The tensor that autograd knows as the residual, wherever that is added."""
        residual = self.residual if self.post_add is None else self.post_add
        return residual.proxy if isinstance(residual, SplitResidual) else residual

    def tensors(self) -> Tensors:
        """All but the buffer, each in a place of its own."""
        residual = self.residual.proxy if type(self.residual) is SplitResidual else self.residual
        flat = [residual, self.post_add, self.sample_scale, self.proxy, self.consumer_weight]
        flat.append(self.slopes)
        for input, weight, bias, norm in self.branches:
            flat += input, weight, bias, *norm.tensors
        return flat

    def differentiable(self) -> Tensors:
        """An `_Own`, then a `_PerBranch` for each branch, as one sequence.

        The consumer's weight is left out. Otherwise autograd would run this op's backward whenever
        that weight's gradient is asked for.
        """
        flat = [self.addend, self.proxy, self.slopes]
        for input, weight, bias, norm in self.branches:
            flat += (
                input,
                weight,
                *((norm.weight, norm.bias) if norm.source == "batch" else (None, bias)),
            )
        return flat


class _Own(NamedTuple):
    """For each operand outside the branches: whether it needs a gradient, or that gradient."""

    addend: Any
    proxy: Any
    slopes: Any


class _PerBranch(NamedTuple):
    input: Any
    weight: Any
    gamma: Any
    bias: Any  # a training norm's, or the convolution's before a frozen norm


class _Saved(NamedTuple):
    """The first four are named as the operands of backward's epilogue."""

    mask: Any
    conv: Any
    sample_scale: Any
    slopes: Any
    consumer_weight: Any


class _SavedBranch(NamedTuple):
    input: Any
    weight: Any
    gamma: Any
    bias: Any
    reserve: Any  # the Gram route's, or the frozen norms' coefficients; both start with the scale


_SAVED_NAMES = _Saved._fields + 2 * _SavedBranch._fields


def _grouped(flat: Tensors, head: Any, each: Any) -> tuple[Any, list[Any]]:
    first, size = len(head._fields), len(each._fields)
    return head(*flat[:first]), [
        each(*flat[at : at + size]) for at in range(first, len(flat), size)
    ]


class ConvNormOp(Op):
    """Its operands have been checked. Its norms are all in training, or all frozen.

    It holds no tensor, and serves all operands of one kind. `on` makes the op for one call.
    """

    operands: Operands
    settings: Settings
    norms: list[Norm]
    _late_bytes: list[int]

    def __init__(self, config: ConvNormConfig, operands: Operands) -> None:
        self.config = config
        branches, addend, consumer = operands.branches, operands.addend, operands.consumer_weight
        self.is_frozen = self.can_skip_gradients = branches[0].norm.source != "batch"
        self._needs = self._wanted = list(map(needs_gradient, operands.differentiable()))
        self._own_needs, self._branch_needs = _grouped(self._needs, _Own, _PerBranch)
        self._branch_wants = self._branch_needs
        self._shapes = [(each.input.shape, each.weight.shape) for each in branches]
        self._is_consumer = self.is_frozen and operands.proxy is not None
        self.consumer_filters = 0 if consumer is None else len(consumer)
        self._branches_learn = any(self._needs[len(_Own._fields) :])

        input, concat = branches[0].input, operands.concat_buffer is not None
        residual = None if addend is None else addend.dtype
        self.problem = problem = _problem(
            ConvNormForward,
            tuple(input.shape),
            config.dtype,
            input.device,
            window=config.window,
            activation=config.activation,
            learned_slope=operands.slopes is not None,
            sample_scale=operands.sample_scale is not None,
            concat=concat,
            factor=config.upsample,
            # Two outputs of one dtype share their memory, unless the first is in a concatenation.
            outputs=config.outputs if concat else tuple(dict.fromkeys(config.outputs)),
            shortcut_channels=branches[1].input.shape[1] if branches[1:] else 0,
            residual=LOW_PART if isinstance(operands.residual, SplitResidual) else residual,
            post_add=operands.post_add is not None,
            saves=self._what_to_save(operands) if any(self._needs) else None,
        )
        kind, filters = (config.dtype, input.device), config.window.filters
        self._per_filter = _problem(ConvNormBackward, problem.output_shape, *kind)
        self.grams = [
            _problem(gram.GramForward, tuple(shape), *kind, filters=filters)
            for shape, _ in (() if self.is_frozen else self._shapes)
        ]
        self._are_plain = running.are_plain(tuple(each.norm for each in branches), self._per_filter)
        self._backward_problems: dict[object, ConvNormBackward] = {}

    def on(self, operands: Operands, settings: Settings) -> Self:
        op, window = object.__new__(type(self)), self.config.window
        op.__dict__ = vars(self).copy()  # `copy.copy` takes several times as long.
        op.operands, op.settings, op.norms, op._late_bytes = operands, settings, [], []
        for _, weight, bias, norm in operands.branches:
            op.norms.append(norm)
            op._late_bytes.append(self.is_frozen and late_bytes(window, weight, bias, True))
        return op

    def _what_to_save(self, operands: Operands) -> Literal["mask", "convolution"] | None:
        """Without a mask, backward reads the convolution's output, or recomputes a cheap one."""
        activation, input = self.config.activation, operands.branches[0].input
        if activation.row.passes and operands.slopes is None:
            return "mask"
        if activation == IDENTITY or not self.is_frozen:
            return None
        is_gemm = self.config.window._replace(filters=0) == POINTWISE and self._branches_learn
        is_small = rules.gemm_pays(input.device, input.shape[1], rules.MAX_GRAM_K)
        return None if is_gemm and is_small else "convolution"

    def prepare(self) -> None:
        for problem in self.grams:
            prepare(problem, self.settings)
        prepare(self.problem, self.settings)

    def forward(self, _: Tensors) -> Sequence[Any]:
        """The plan's `Results`, then each training norm's reserve."""
        operands, filters, branches, reserves = self.operands, self.config.window.filters, [], []
        for at, (input, weight, bias, norm) in enumerate(operands.branches):
            input, weight = in_chunks(input), aligned_dense(weight)
            if self.is_frozen:
                bias = None if bias is None else bias.contiguous()
                norm = norm if self._are_plain else self._with_fitted_vectors(norm)
            else:
                own = (norm,)
                is_ready = self._are_plain and running.can_move_in_a_plan(own)
                prepared = nullcontext(own) if is_ready else running.prepared(own, self._per_filter)
                with prepared as (ready,):
                    reserve = prepare(self.grams[at], self.settings).run(input, weight, ready)
                bias, norm = None, Norm("given", reserve[:filters], reserve[filters : 2 * filters])
                reserves.append(reserve)
            branches.append(Branch(input, weight, bias, norm))
        named: Named = {"sample_scale": operands.sample_scale, "slopes": operands.slopes}
        if isinstance(operands.residual, SplitResidual):
            named |= {"residual": operands.residual.high, "residual_low": operands.residual.low}
        elif self.problem.residual:
            named["residual"] = aligned_dense(operands.addend)
        if operands.concat_buffer is not None:
            # Autograd sees no view here, so each slice has its own history and version counter.
            start = self.config.concat_offset
            named["output"] = operands.concat_buffer[:, start : start + filters].data
        return [prepare(self.problem, self.settings).run(tuple(branches), named), *reserves]

    def _with_fitted_vectors(self, norm: Norm) -> Norm:
        vectors = {
            field: fitted_vector(name, getattr(norm, field), self._per_filter)
            for field, name in VECTOR_NAMES.items()
        }
        return norm._replace(**vectors)

    def outputs(self, results: Tensors) -> tuple[Tensor, ...]:
        """The config's one or two, any proxy for a consumer, and any low part."""
        config, (first, second, *_) = self.config, results[0]
        outputs, is_split = [first], LOW_PART in config.outputs
        if is_split:
            outputs.append(proxy_of(first, first.shape, torch.float32))
        elif config.outputs[1:]:
            whole = first if second is None else second
            outputs.append(every((config.second_stride,) * 2, whole).detach())
        if self.consumer_filters:
            shape = self.problem.shape[0], self.consumer_filters, *self.problem.output_shape[2:]
            outputs.append(proxy_of(first, shape, config.dtype))
        return *outputs, *[second] * is_split

    def saved(self, _: Tensors, results: Tensors) -> Tensors:
        """A `_Saved`, then a `_SavedBranch` for each branch, as one sequence."""
        operands, (own, *reserves) = self.operands, results
        del self.operands  # autograd keeps the op, and must be able to free these
        vectors = operands.sample_scale, snapshot(operands.slopes)
        saved = list(_Saved(own.mask, own.saved_conv, *vectors, snapshot(operands.consumer_weight)))
        # Stock computes a shortcut's or a PReLU's gradients without the other layers' parameters.
        is_shared = len(self.norms) == 2 or self.problem.learned_slope
        kept = snapshot if is_shared else lambda parameter: parameter
        recomputes = self._branches_learn and self.problem.needs_preactivation
        for at, needs in enumerate(self._branch_needs):
            branch: Any = operands.branches[at]
            input, weight, bias, norm = branch
            if self.is_frozen:
                input = input if needs.weight or recomputes else None
                weight = kept(weight) if needs.input or recomputes else None
                bias = snapshot(bias) if needs.bias and recomputes else None
                saved += _SavedBranch(input, weight, None, bias, own.coefficients)
            else:
                weight, gamma = snapshot(weight), kept(norm.weight)
                saved += _SavedBranch(input, weight, gamma, None, reserves[at])
        self._kinds = [(at, x.shape, x.dtype) for at, x in enumerate(saved) if x is not None]
        return saved

    def without_gradients(self, operands: Set[int]) -> Op:
        op = copy.copy(self)
        op._wanted = [each and at not in operands for at, each in enumerate(self._needs)]
        op._branch_wants = _grouped(op._wanted, _Own, _PerBranch)[1]
        return op

    def bypasses_layers(self, requested: Set[int], grads: Tensors, saved: Tensors) -> bool:
        return requested == {_Own._fields.index("addend")}

    def completed(self, grads: Tensors, saved: Tensors) -> Tensors:
        return grads if any(grad is not None for grad in grads) else []

    def backward(self, grads: Sequence[Tensor], saved: Tensors, is_planned: bool = True) -> Tensors:
        own, branches = self._checked(saved)
        found = self._through_epilogue(grads, own, branches, is_planned)
        addend = found.summed_grad if self.problem.post_add else found.preactivation_grad
        proxy = found.of_branch(0) if self._is_consumer else None
        results = list(_Own(addend, proxy, found.slopes_grad))
        through = self._through_frozen if self.is_frozen else self._through_gram
        for at, branch in enumerate(branches):
            results += through(at, found, branch, is_planned)
        return [each if needs else None for each, needs in zip(results, self._wanted, strict=True)]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self.backward(grads, saved, is_planned=False)

    def _checked(self, saved: Tensors) -> tuple[_Saved, list[_SavedBranch]]:
        """Hooks, and assigning to `.data`, may have changed anything about the saved tensors."""
        checked = list(saved)
        for at, shape, dtype in self._kinds:
            check_operand(_SAVED_NAMES[at], each := saved[at], shape, self.problem.device)
            if each.dtype != dtype:
                checked[at] = each = each.to(dtype)
            if len(shape) == 1 and (each.stride() != (1,) or each.data_ptr() % VECTOR_BYTES):
                checked[at] = each.clone(memory_format=torch.contiguous_format)
        return _grouped(checked, _Saved, _SavedBranch)

    def _backward_problem(self, dtypes: Sequence[torch.dtype | None]) -> ConvNormBackward:
        """From the dtype of each output's gradient, or None if it has none."""
        forward, config, count = self.problem, self.config, len(self.config.outputs)
        is_present = [dtype is not None for dtype in dtypes]
        incoming = tuple(filter(None, dtypes[:count]))
        factor = config.second_stride if count == 2 and is_present[1] else 1
        consumer_filters = self.consumer_filters and self.consumer_filters * is_present[count]
        addend_learns = self._own_needs.addend
        residual_learns = addend_learns and not forward.post_add
        result_dtype = torch.float32 if config.is_float32 else config.dtype
        is_scaled = self.is_frozen and (self._branches_learn or not residual_learns)
        # The Gram route reads this gradient unless it is scaled, and a shortcut always reads it.
        preactivation: torch.dtype | None = config.dtype
        if (self.is_frozen or forward.sample_scale) and not forward.shortcut_channels:
            preactivation = result_dtype if residual_learns else None
        is_sum = len(incoming) != 1 or factor > 1 or consumer_filters
        stores_sum = forward.post_add and addend_learns and is_sum
        recomputes = forward.needs_preactivation and not forward.saves
        problem: ConvNormBackward = _problem(
            ConvNormBackward,
            *(forward.output_shape, forward.dtype, forward.device),
            activation=config.activation,
            learned_slope=forward.learned_slope,
            sample_scale=forward.sample_scale,
            concat=forward.concat and is_present[0],
            factor=factor,
            gradients=incoming,
            consumer_filters=consumer_filters,
            input_channels=forward.channels if recomputes else 0,
            frozen_norms=len(self.norms) if is_scaled else 0,
            preactivation_gradient=preactivation,
            summed_gradient=forward.residual if stores_sum else None,
        )
        return problem

    def _through_epilogue(
        self, grads: Sequence[Tensor], own: _Saved, branches: list[_SavedBranch], is_planned: bool
    ) -> Gradients:
        dtypes = tuple([None if grad is None else grad.dtype for grad in grads])
        if (problem := self._backward_problems.get(dtypes)) is None:
            problem = self._backward_problems[dtypes] = self._backward_problem(dtypes)
        incoming = [grad for grad in grads[: len(self.config.outputs)] if grad is not None]
        first = branches[0]
        if problem.gradients == (problem.dtype,) and problem.factor == 1 and not problem.pattern:
            # The epilogue would only copy the one gradient.
            grad = in_chunks(incoming[0]) if is_planned else incoming[0]
            return Gradients(preactivation_grad=grad, summed_grad=grad)
        tensors = own._asdict() | dict(zip(("grad", "second_grad"), incoming, strict=False))
        tensors["scale_and_shift"] = first.reserve
        if problem.frozen_norms == 2:
            tensors["shortcut_scale"] = first.reserve.view(4, -1)[2]
        if problem.consumer_filters:
            proxy_grad = grads[len(self.config.outputs)]
            tensors |= {"input": proxy_grad, "weight": own.consumer_weight}
        elif problem.input_channels:
            tensors |= {"input": first.input, "weight": first.weight}
        if is_planned:
            found = prepare(problem, self.settings).run(_readable(problem, tensors))
        else:
            has_history = problem.needs_preactivation and first.input is not None
            value = self._preactivation(first, own.conv) if has_history else None
            found = reference.gradients(problem, tensors, value)
        passes_through = self.problem.post_add and not problem.summed_gradient and incoming
        return found._replace(summed_grad=incoming[0]) if passes_through else found

    def _statistics(self, at: int, saved: _SavedBranch) -> tuple[Tensor, Tensor, Tensor]:
        """A training norm's centred input, scale and invstd, with their autograd history."""
        centred, norm = gram.centred_output(saved.input, saved.weight), self.norms[at]
        invstd = (centred.square().mean(0) + norm.eps).rsqrt()
        return centred, scale_of(norm._replace(weight=saved.gamma), invstd), invstd

    def _preactivation(self, saved: _SavedBranch, stored: Tensor | None) -> Any:
        """The activation's input with its autograd history.

        Stock does not save a bias, so it may have changed since forward. Only its history is used.
        """
        if not self.is_frozen:
            centred, scale, _ = self._statistics(0, saved)
            old = self.grams[0].unpack(saved.reserve)
            beta = old.shift + old.scale * (saved.weight.detach().flatten(1) * old.means).sum(1)
            return as_images(centred * scale + beta + _history(self.norms[0].bias), saved.input)
        conv = reference.convolve(saved.input, saved.weight, self.config.window)
        conv = conv if stored is None else stored + _history(conv)
        scale, shift = saved.reserve.view(2, -1)
        return ((conv.movedim(1, -1) + _history(saved.bias)) * scale + shift).movedim(-1, 1)

    def _through_gram(
        self, at: int, found: Gradients, saved: _SavedBranch, is_planned: bool
    ) -> Tensors:
        grad = found.of_branch(at)
        if not is_planned:
            return gram.gradients(grad, saved.input, saved.weight, *self._statistics(at, saved)[1:])
        problem: gram.GramBackward = self.grams[at].backward
        run = prepare(problem, self.settings).run
        return run(grad, in_chunks(saved.input), aligned_dense(saved.weight), saved.reserve)

    def _through_frozen(
        self, at: int, found: Gradients, saved: _SavedBranch, is_planned: bool
    ) -> Tensors:
        """Torch's convolution backward, of a gradient that already has the norm's scale."""
        grad, wanted = found.of_branch(at), self._branch_wants[at]
        for_bias = wanted.bias and found.bias_grad is None
        needs = wanted.input and not (at == 0 and self._is_consumer), wanted.weight, for_bias
        if not any(needs):
            return _PerBranch(None, None, None, found.bias_grad)
        # Of an operand that was not saved, torch reads only the shape and the format.
        input, weight = (
            torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=_LAST)
            if each is None
            else each
            for each, shape in zip((saved.input, saved.weight), self._shapes[at], strict=True)
        )
        plans_bias = for_bias and rules.pass_pays(grad, grad.shape)
        has_gaps = at > 0 and not input.is_contiguous(memory_format=_LAST)
        settings = self.settings, plans_bias, self._late_bytes[at], has_gaps
        find = ConvGradients(self.config.window, needs, *settings)
        input, weight, bias = (find.planned if is_planned else find.in_torch)(grad, input, weight)
        return _PerBranch(input, weight, None, bias if for_bias else found.bias_grad)


def _history(tensor: Tensor | None) -> Tensor | float:
    """Zeros, through which a gradient reaches the tensor."""
    return 0.0 if tensor is None else tensor - tensor.detach()


def _readable(problem: ConvNormBackward, tensors: Named) -> Named:
    """The tensors, with a copy of each image that backward's plan cannot read in place."""
    for name in ("grad", "second_grad", "conv", "input", "weight"):
        if (each := tensors.get(name)) is not None:
            is_slice = name == "grad" and problem.concat and gap_of(each.shape, each.stride())
            tensors[name] = in_chunks(each) if is_slice or name == "input" else aligned_dense(each)
    return tensors
