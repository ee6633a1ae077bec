"""The norm in torch operations: for CPU tensors, fp64, empty batches and higher derivatives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir import Expr, evaluate
from ..._ir.activations import IDENTITY, SLOPE, X
from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from ..common import formulas, masks, running
from ..common.epilogue import Epilogue
from ..common.formulas import channel_sum, per_channel, pixel_sum, widened
from ..common.operands import Norm
from ..common.samples import Sampler
from .formula import GRAD, MASK, NORMALIZED, OUTPUT, RESIDUAL, SAMPLE_SCALE, formula_of
from .problem import (
    NO_EXTRAS,
    ChannelRange,
    Extras,
    Gradient,
    Normalize,
    NormBackward,
    NormForward,
    NormProblem,
    Saved,
)

Statistics = tuple[Tensor, Tensor]
"""Mean and inverse standard deviation."""


def forward(problem: NormForward, options: BuildOptions) -> Plan[Normalize]:
    return Plan(partial(_normalize, problem))


def backward(problem: NormBackward, options: BuildOptions) -> Plan[Gradient]:
    return Plan(partial(gradient, problem))


def stored_statistics(norm: Norm, input: Tensor) -> Statistics:
    """For a norm that does not take its statistics from the batch."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    zeros = input.new_zeros(input.shape[1], dtype=dtype)
    mean = zeros if norm.mean is None else norm.mean.to(dtype, copy=True)
    return mean, zeros + 1 if norm.var is None else (norm.var.to(dtype) + norm.eps).rsqrt()


def _statistics(norm: Norm, input: Tensor, updates: list[Any]) -> Statistics:
    """The buffers are updated last, from `updates`, so running out of memory leaves them alone."""
    if norm.source != "batch":
        return stored_statistics(norm, input)
    if norm.num_groups:
        return _sample_statistics(norm, input, updates)
    count: Tensor | int = input.numel() // max(input.shape[1], 1)
    if norm.moments is None:
        mean, var = formulas.mean_and_var(input)
    else:
        count, mean, var = formulas.merge_moments(norm.moments)
    updates.append((norm, mean, var, count))
    return mean, (var + norm.eps).rsqrt()


def _sample_statistics(norm: Norm, input: Tensor, updates: list[Any]) -> Statistics:
    """(N, C). The mean is the one to subtract from the input without its shifts."""
    mean, var = formulas.group_mean_and_var(formulas.shifted(input, norm.shifts), norm.num_groups)
    if norm.mean is not None and input.numel():
        batch = (mean, var) if norm.mean.dim() == 2 else (mean.mean(0), var.mean(0))
        updates.append((norm, *batch, math.prod(input.shape[2:])))
    for shift in norm.shifts:
        mean = mean - shift.to(mean.dtype)
    return mean, (var + norm.eps).rsqrt()


def _activated_input(problem: NormProblem[Any], input: Tensor) -> Tensor:
    if problem.input_activation == IDENTITY:
        return input
    return problem.input_activation.apply(widened(input)).to(input.dtype)


def _vector_values(epilogue: Epilogue, extras: Extras, like: Tensor) -> dict[Expr, Any]:
    scale, slopes = extras.sample_scale, extras.slopes
    return {
        SLOPE: epilogue.activation.slope if slopes is None else per_channel(slopes, like),
        SAMPLE_SCALE: None if scale is None else scale.view(len(like), *[1] * (like.dim() - 1)),
    }


def _branches(
    input: Tensor, residual: Any, norms: Sequence[Norm], statistics: list[Statistics]
) -> tuple[Tensor, Any]:
    """The input and the residual, each after any norm of its own."""
    if len(norms) == 2:
        residual = formulas.normalized(residual, norms[1], *statistics[1])
    return formulas.normalized(input, norms[0], *statistics[0]), residual


def _forward_values(
    epilogue: Epilogue, normalized: Tensor, residual: Any, extras: Extras
) -> dict[Expr, Any]:
    """The values of the formula's symbols, up to the preactivation."""
    values = {NORMALIZED: normalized, RESIDUAL: residual} | _vector_values(
        epilogue, extras, normalized
    )
    return values | {X: evaluate(formula_of(epilogue).preactivation, values)}


def _output(epilogue: Epilogue, values: dict[Expr, Any]) -> Tensor:
    """Torch's own activation is quicker than its formula in torch operations."""
    activation = epilogue.activation
    known = {} if epilogue.learned_slope else {activation(X, SLOPE): activation.apply(values[X])}
    return evaluate(formula_of(epilogue).output, values | known)


def composite(
    epilogue: Epilogue, input: Tensor, residual: Any, norms: tuple[Norm, ...], extras: Extras
) -> Tensor:
    """The op without its pool, for exporters and function transforms to differentiate."""
    if any(norm.group is not None for norm in norms):
        raise RuntimeError("a synchronised batch norm cannot be exported or transformed")
    updates: list[Any] = []
    statistics = [
        _statistics(norm, (input, residual)[at], updates) for at, norm in enumerate(norms)
    ]
    normalized, residual = _branches(input, residual, norms, statistics)
    if epilogue.has_steps:
        output = _output(epilogue, _forward_values(epilogue, normalized, residual, extras))
    else:  # TorchDynamo traces the public functions' calls, and cannot follow the interpreter
        output = epilogue.activation.apply(
            normalized if residual is None else normalized + residual
        )
    for norm, mean, var, count in updates:
        running.update(running.counted_once(norm), mean, var, count)
    return output.to(input.dtype)


def _normalize(
    problem: NormForward,
    input: Tensor,
    residual: Any,
    norms: tuple[Norm, ...],
    extras: Extras = NO_EXTRAS,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    layout, epilogue = problem.reserve, problem.epilogue
    if extras.sum is not None:
        input, residual = (
            extras.sum.copy_(formulas.shifted(input, norms[0].shifts) + residual),
            None,
        )
        norms = (norms[0]._replace(shifts=()),)
    reserve, tensors = layout.allocate().zero_(), (_activated_input(problem, input), residual)
    updates: list[Any] = []
    statistics = [_statistics(norm, tensors[at], updates) for at, norm in enumerate(norms)]
    values = _forward_values(epilogue, *_branches(*tensors, norms, statistics), extras)
    result = _output(epilogue, values)
    for tensor, first in extras.ranges:
        tensor.copy_(result.narrow(1, first, tensor.shape[1]))
    for saved, (mean, invstd) in zip(layout.statistics(reserve), statistics, strict=True):
        saved[0], saved[1] = mean, invstd
    if problem.shifts and problem.numel:
        centred = widened(tensors[0]) - per_channel(statistics[0][0], input)
        layout.centred_means(reserve).copy_(pixel_sum(centred) / problem.pixels)
    layout.keep_biases(reserve, norms)
    if problem.gradient_from == "mask" and (passes := epilogue.activation.row.passes):
        layout.mask(reserve).copy_(masks.pack_mask(passes(values[X])))
    if epilogue.pool:
        result, winners, taps = masks.max_pool(result, input, epilogue.pool)
        if not problem.keeps_pool_input:
            layout.winners(reserve).copy_(winners)
        layout.taps(reserve).copy_(taps)
    if problem.splits:
        output = extras.ranges[0].tensor
    else:
        output = (new_tensor(problem, problem.output_shape) if out is None else out).copy_(result)
    for update in updates:
        running.update(*update)
    return output, reserve


def _output_grad(
    problem: NormBackward, grads: tuple[Tensor, ...], saved: Saved, extras: Extras
) -> Tensor:
    """The full-size result's. A sum of gradients is rounded, as autograd's would be."""
    if problem.splits:
        return widened(torch.cat([each.tensor for each in extras.ranges], 1))
    grad = widened(grads[0] + grads[1] if problem.two_gradients else grads[0])
    if pool := problem.epilogue.pool:
        grad = masks.unpool(grad, problem.reserve.taps(saved.reserve), saved.input, pool)
    for tensor, before in extras.ranges:
        after = problem.channels - before - tensor.shape[1]
        grad = grad + F.pad(tensor, [0, 0] * (tensor.dim() - 2) + [before, after])
    return widened(grad.to(problem.dtype)) if extras.ranges else grad


def gradient(
    problem: NormBackward,
    grads: tuple[Tensor, ...],
    saved: Saved,
    means: Tensor | None = None,
    extras: Extras = NO_EXTRAS,
    norms: tuple[Norm, ...] = (),
) -> list[Tensor]:
    """Given forward's `norms`, its results can be differentiated again."""
    layout, epilogue, reserve = problem.reserve, problem.epilogue, saved.reserve
    formula, input = formula_of(epilogue), _activated_input(problem, saved.input)
    tensors = [widened(x) for x in (input, saved.residual)[: len(problem.sources)] if x is not None]
    statistics = [(mean, invstd) for mean, invstd in layout.statistics(reserve)]
    biases: list[Any] = (
        list(layout.biases(reserve)) if problem.gradient_from == "input" else [None] * 2
    )
    if norms and torch.is_grad_enabled():
        statistics = list(map(_attached, norms, tensors, statistics))
        biases = [_standing_for(n.bias, bias) for n, bias in zip(norms, biases, strict=False)]
    norms = tuple(map(Norm, problem.sources, (saved.weight, saved.residual_weight), biases))

    output_grad = _output_grad(problem, grads, saved, extras)
    values = {GRAD: output_grad, OUTPUT: saved.output, **_vector_values(epilogue, extras, input)}
    if problem.gradient_from == "mask":
        values[MASK] = masks.unpack_mask(layout.mask(reserve), input)
    elif problem.gradient_from == "input":
        values |= _forward_values(
            epilogue, *_branches(input, saved.residual, norms, statistics), extras
        )
    grad = evaluate(formula.preactivation_grad(problem.gradient_from), values).expand_as(input)

    vectors: list[Tensor] = []
    results: list[Tensor] = []
    for index, (norm, tensor) in enumerate(zip(norms, tensors, strict=True)):
        mean, invstd = statistics[index]
        unit = (tensor - per_channel(mean, tensor)) * per_channel(invstd, tensor)
        own = grad if index else evaluate(formula.normalized_grad, values | {GRAD: grad})
        if problem.num_groups:
            own, sums = _sample_gradients(problem, own, unit, norm.weight)
            vectors += sums
            results.append(own * per_channel(invstd, tensor))
            continue
        if means is None:
            vectors += channel_sum(own * unit), channel_sum(own)
            slope, offset = (total / max(problem.per_channel, 1) for total in vectors[-2:])
        else:
            slope, offset = means[2 * index : 2 * index + 2]
        if norm.source == "batch":
            own = own - per_channel(offset, tensor) - unit * per_channel(slope, tensor)
        results.append(own * per_channel(formulas.scale_of(norm, invstd), tensor))
    if epilogue.learned_slope:
        vectors.append(channel_sum(evaluate(formula.slope_grad, values)))
    if problem.shifts:
        vectors += _shift_gradients(problem, results[0], extras.sum)
    if problem.input_activation != IDENTITY:
        results[0] = problem.input_activation.gradient(results[0], widened(saved.input))
    if extras.sum is not None:
        results[0] = results[0] + extras.sum
    results = [*results, output_grad if epilogue.post_add else grad][: problem.tensor_gradients]
    return [*(_rounded(problem, result) for result in results), *vectors]


def _sample_gradients(
    problem: NormBackward, grad: Tensor, unit: Tensor, weight: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The input's gradient before it is scaled by invstd, and the weight's and the bias's."""
    sums = [pixel_sum(grad * unit), pixel_sum(grad)]
    slope, offset = (
        formulas.group_mean(total if weight is None else total * weight, problem.num_groups)
        / max(problem.pixels, 1)
        for total in sums
    )
    scaled = grad if weight is None else grad * per_channel(weight, unit)
    own = scaled - per_channel(offset, unit) - unit * per_channel(slope, unit)
    return own, sums if problem.sample_affine else [total.sum(0) for total in sums]


def _shift_gradients(
    problem: NormBackward, input_grad: Tensor, sum_grad: Tensor | None
) -> list[Tensor]:
    """An instance norm subtracts a shift again, so its own share of the gradient is exactly 0."""
    total = pixel_sum(input_grad)
    if problem.is_instance_norm:
        total = torch.zeros_like(total)
    if sum_grad is not None:
        total = total + pixel_sum(widened(sum_grad))
    return [
        (total if len(shape) == 2 else total.sum(0)).to(dtype, copy=True)
        for shape, dtype in problem.shift_kinds
    ]


def _rounded(problem: NormBackward, result: Tensor) -> Tensor:
    if not is_plain_tensor(result):  # a batch of gradients
        return result.to(problem.dtype)
    return new_tensor(problem, problem.shape).copy_(result)


def _attached(norm: Norm, tensor: Tensor, saved: Statistics) -> Statistics:
    """The saved statistics, connected to their sources again for a second derivative."""
    if norm.source != "batch":
        return _standing_for(norm.mean, saved[0]), saved[1]
    shifts: tuple[Tensor, ...] = ()
    if norm.shifts:  # their sum and minus the saved mean differ by a constant in each group
        shifts = -saved[0], *(shift - shift.detach() for shift in norm.shifts)
    again = Norm("batch", eps=norm.eps, num_groups=norm.num_groups, shifts=shifts)
    return _statistics(again, tensor, [])


def _standing_for(operand: Tensor | None, copy: Any) -> Any:
    """The value that forward saw, through which a second derivative reaches the operand."""
    if operand is None or copy is None or not operand.requires_grad:
        return copy
    return copy + (operand - operand.detach())


def sample(problem: NormForward | NormBackward) -> tuple[Any, ...]:
    sampler, epilogue = Sampler(problem), problem.epilogue
    input = sampler.data(problem.shape)
    residual: Any = sampler.data(problem.shape) if epilogue.adds or problem.pre_add else None
    norms = [sampler.norm(source) for source in problem.sources]
    rows = problem.affine_kind.shape[:-1]
    if problem.num_groups:
        plain = Norm("batch", eps=1e-5, num_groups=problem.num_groups)
        norms = [
            plain._replace(weight=sampler.vector(*rows), bias=sampler.vector(*rows)) for _ in norms
        ]
        shifts = [sampler.vector(*shape[:-1]).to(dtype) for shape, dtype in problem.shift_kinds]
        norms[0] = norms[0]._replace(shifts=tuple(shifts))
    # Small multiples of a half keep the activation's argument exact.
    halves = (
        torch.arange(problem.shape[0], dtype=problem.compute_dtype, device=input.device) % 3 / 2
    )
    extras = Extras(
        halves + 0.5 if epilogue.sample_scale else None,
        sampler.vector() if epilogue.learned_slope else None,
        _sample_ranges(problem, sampler),
        new_tensor(problem, problem.shape).copy_(residual) if problem.pre_add else None,
    )
    rest = [extras] * problem.has_extras
    if isinstance(problem, NormForward):
        for at, tensor in enumerate((input, residual)[: len(norms)]):
            if problem.stage == "apply" and norms[at].source == "batch":
                norms[at] = norms[at]._replace(moments=formulas.moments(tensor)[None])
        return input, residual, tuple(norms), *rest
    # Mean 0 and deviation 1 keep the preactivation exact, and these biases keep it off any kink.
    weights = [sampler.positive_vector(*rows) for _ in norms]
    given = tuple(Norm("given", weight, torch.full_like(weight, 1 / 256)) for weight in weights)
    values = {key: value for key, value in problem.values().items() if key != "two_gradients"}
    forward = NormForward(**values).replace(splits=0)
    operands = input, None if problem.pre_add else residual, given
    vectors, out = Extras(extras.sample_scale, extras.slopes), sampler.data(problem.output_shape)
    output, reserve = _normalize(forward, *operands, vectors, out=out)
    residual = residual if problem.keeps_residual else None
    return (
        tuple(sampler.data(problem.output_shape, 0.5) for _ in range(1 + problem.two_gradients)),
        Saved(
            reserve,
            input,
            residual,
            output if problem.gradient_from == "output" else None,
            *weights,
        ),
        sampler.vector(2 * len(norms)) if problem.stage == "apply" else None,
        *rest,
    )


def _sample_ranges(
    problem: NormForward | NormBackward, sampler: Sampler
) -> tuple[ChannelRange, ...]:
    if not problem.splits:
        return tuple(
            ChannelRange(sampler.data(problem.shape)) for _ in range(problem.extra_outputs)
        )
    step = math.gcd(problem.channels, problem.alignment // problem.dtype.itemsize)
    starts = [at * step for at in range(problem.splits)]
    parts = sampler.data(problem.shape).tensor_split(starts[1:], 1)
    return tuple(map(ChannelRange, parts, starts))
