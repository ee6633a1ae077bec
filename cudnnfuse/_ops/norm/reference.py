"""The norm in torch operations: for CPU tensors, fp64, empty batches and higher derivatives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from .. import formulas, running
from ..epilogue import NO_STEPS, Activation, Steps, Window
from ..epilogue import reference as encodings
from ..formulas import channel_sum, per_channel, widened
from ..operands import Norm
from ..samples import Sampler
from .problem import NO_EXTRAS, Extras, Gradient, Normalize, NormBackward, NormForward, Piece

Statistics = tuple[Tensor, Tensor]
"""Mean and inverse standard deviation."""


def forward(problem: NormForward, options: BuildOptions) -> Plan[Normalize]:
    return Plan(partial(_normalize, problem))


def backward(problem: NormBackward, options: BuildOptions) -> Plan[Gradient]:
    return Plan(partial(gradient, problem))


def stored_statistics(norm: Norm, input: Tensor) -> Statistics:
    """Of a norm that takes neither from the batch."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    zeros = input.new_zeros(input.shape[1], dtype=dtype)
    mean = zeros if norm.mean is None else norm.mean.to(dtype, copy=True)
    return mean, zeros + 1 if norm.var is None else (norm.var.to(dtype) + norm.eps).rsqrt()


def _statistics(norm: Norm, input: Tensor, updates: list[Any]) -> Statistics:
    """Buffers move last, so that running out of memory on the way leaves them alone."""
    if norm.source != "batch":
        return stored_statistics(norm, input)
    count: Tensor | int = input.numel() // max(input.shape[1], 1)
    if norm.moments is None:
        mean, var = formulas.mean_and_var(input)
    else:
        count, mean, var = formulas.merge_moments(norm.moments)
    updates.append((norm, mean, var, count))
    return mean, (var + norm.eps).rsqrt()


def _scaled(value: Tensor, sample_scale: Tensor | None) -> Tensor:
    return (
        value
        if sample_scale is None
        else value * sample_scale.view(len(value), *[1] * (value.dim() - 1))
    )


def _sloped(value: Tensor, other: Tensor, slopes: Tensor) -> Tensor:
    """`other`, times the slope where the value is not positive."""
    return torch.where(value > 0, other, other * per_channel(slopes, value))


def _activated(value: Tensor, activation: Activation, slopes: Tensor | None) -> Tensor:
    return activation.apply(value) if slopes is None else _sloped(value, value, slopes)


def _preactivation(
    input: Tensor,
    residual: Tensor | None,
    norms: Sequence[Norm],
    statistics: list[Statistics],
    sample_scale: Tensor | None = None,
) -> Tensor:
    total = _scaled(formulas.normalized(input, norms[0], *statistics[0]), sample_scale)
    if residual is None:
        return total
    return total + (
        formulas.normalized(residual, norms[1], *statistics[1]) if norms[1:] else residual
    )


def composite(
    input: Tensor,
    residual: Any,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    steps: Steps = NO_STEPS,
) -> Tensor:
    """The whole op, for exporters and function transforms to differentiate."""
    if any(norm.group is not None for norm in norms):
        raise RuntimeError("a synchronised batch norm cannot be exported or transformed")
    updates: list[Any] = []
    statistics = [
        _statistics(n, x, updates)
        for n, x in zip(norms, (input, residual)[: len(norms)], strict=True)
    ]
    value = _preactivation(input, residual, norms, statistics, steps.sample_scale)
    value = _activated(value, activation, steps.slopes)
    output = (value if steps.post_add is None else value + steps.post_add).to(input.dtype)
    for norm, mean, var, count in updates:
        running.update(running.counted_once(norm), mean, var, count)
    return output if pool is None else F.max_pool2d(output, pool.size, pool.stride, pool.padding)


def _normalize(
    problem: NormForward,
    input: Tensor,
    residual: Any,
    norms: tuple[Norm, ...],
    extras: Extras = NO_EXTRAS,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    layout, (_, activation, pool, *_) = problem.reserve, problem.epilogue
    residual, post_add = (None, residual) if problem.epilogue.post_add else (residual, None)
    if extras.total is not None:
        input, residual = extras.total.copy_(input + residual), None
    reserve = layout.allocate().zero_()
    updates: list[Any] = []
    statistics = [
        _statistics(n, x, updates)
        for n, x in zip(norms, (input, residual)[: len(norms)], strict=True)
    ]
    value = _preactivation(input, residual, norms, statistics, extras.sample_scale)
    result = _activated(value, activation, extras.slopes)
    if post_add is not None:
        result = result + post_add
    for tensor, first in extras.pieces:
        tensor.copy_(result.narrow(1, first, tensor.shape[1]))
    for saved, pair in zip(layout.statistics(reserve), statistics, strict=True):
        saved.copy_(torch.stack(pair))
    layout.keep_biases(reserve, norms)
    if problem.gate == "mask" and activation.row.passes:
        layout.mask(reserve).copy_(encodings.pack_mask(activation.row.passes(value)))
    if pool:
        result, winners, places = encodings.max_pool(result, input, pool)
        if not problem.skips_pool:
            layout.winners(reserve).copy_(winners)
        layout.places(reserve).copy_(places)
    if problem.parts:
        output = extras.pieces[0].tensor
    else:
        output = (new_tensor(problem, problem.output_shape) if out is None else out).copy_(result)
    for update in updates:
        running.update(*update)
    return output, reserve


def gradient(
    problem: NormBackward,
    grads: tuple[Tensor, ...],
    reserve: Tensor,
    input: Tensor,
    residual: Tensor | None,
    output: Any,
    weights: Sequence[Tensor | None],
    means: Tensor | None = None,
    extras: Extras = NO_EXTRAS,
    *,
    out: Tensor | None = None,
    norms: tuple[Norm, ...] = (),
) -> list[Tensor]:
    """Given forward's `norms`, its results can be differentiated again."""
    layout, (_, activation, pool, *_) = problem.reserve, problem.epilogue
    tensors = [
        widened(tensor) for tensor in (input, residual)[: len(weights)] if tensor is not None
    ]
    statistics = [(mean, invstd) for mean, invstd in layout.statistics(reserve)]
    biases: list[Any] = list(layout.biases(reserve)) if problem.gate == "input" else [None] * 2
    if norms and torch.is_grad_enabled():
        statistics = list(map(_attached, norms, tensors, statistics))
        biases = [_standing_for(n.bias, bias) for n, bias in zip(norms, biases, strict=False)]
    norms = tuple(map(Norm, problem.sources, weights, biases))

    grad = widened(grads[0] + grads[1] if problem.two_gradients else grads[0])
    if pool:
        grad = encodings.unpool(grad, layout.places(reserve), input, pool)
    if problem.parts:
        grad = widened(torch.cat([part.tensor for part in extras.pieces], 1))
    elif extras.pieces:
        grad = widened(sum(map(partial(_padded, problem), extras.pieces), grad).to(problem.dtype))
    arrived, slope_grads = grad, []
    if problem.gate == "mask":
        grad = activation.gated(grad, encodings.unpack_mask(layout.mask(reserve), input))
    elif problem.gate == "output":
        grad = activation.gradient(grad, output)
    elif problem.gate == "input":
        value = _preactivation(input, residual, norms, statistics, extras.sample_scale)
        if extras.slopes is None:
            grad = activation.gradient(grad, value)
        else:
            slope_grads.append(channel_sum(torch.where(value > 0, 0.0, grad * value)))
            grad = _sloped(value, grad, extras.slopes)

    vectors: list[Tensor] = []
    results: list[Tensor] = []
    for index, (norm, tensor, (mean, invstd)) in enumerate(
        zip(norms, tensors, statistics, strict=True)
    ):
        unit = (tensor - per_channel(mean, tensor)) * per_channel(invstd, tensor)
        own = grad if index else _scaled(grad, extras.sample_scale)
        if means is None:
            vectors += channel_sum(own * unit), channel_sum(own)
            slope, level = (total / max(problem.per_channel, 1) for total in vectors[-2:])
        else:
            slope, level = means[2 * index : 2 * index + 2]
        centred = own
        if norm.source == "batch":
            centred = own - per_channel(level, tensor) - unit * per_channel(slope, tensor)
        results.append(centred * per_channel(formulas.scale_of(norm, invstd), tensor))
    if extras.total is not None:
        results[0] = results[0] + extras.total
    results = [*results, arrived if problem.epilogue.post_add else grad][: problem.tensor_gradients]
    return [*map(partial(_rounded, problem), results, (out, None)), *vectors, *slope_grads]


def _padded(problem: NormBackward, piece: Piece) -> Tensor:
    tensor, before = piece
    after = problem.channels - before - tensor.shape[1]
    return F.pad(tensor, [0, 0] * (tensor.dim() - 2) + [before, after])


def _rounded(problem: NormBackward, result: Tensor, out: Tensor | None) -> Tensor:
    if not is_plain_tensor(result):  # a batch of gradients
        return result.to(problem.dtype)
    return (new_tensor(problem, problem.shape) if out is None else out).copy_(result)


def _attached(norm: Norm, tensor: Tensor, saved: Statistics) -> Statistics:
    """The saved statistics again, as functions of what they came from."""
    if norm.source != "batch":
        return _standing_for(norm.mean, saved[0]), saved[1]
    return _statistics(Norm("batch", eps=norm.eps), tensor, [])


def _standing_for(operand: Tensor | None, copy: Any) -> Any:
    """The value that forward saw, through which a second derivative reaches the operand."""
    if operand is None or copy is None or not operand.requires_grad:
        return copy
    return copy + (operand - operand.detach())


def sample(problem: NormForward | NormBackward) -> tuple[Any, ...]:
    sampler, epilogue = Sampler(problem), problem.epilogue
    input = sampler.data(problem.shape)
    residual: Any = sampler.data(problem.shape) if epilogue.adds or problem.adds_first else None
    norms = [sampler.norm(source) for source in problem.sources]
    # Small multiples of a half keep the activation's argument exact.
    halves = (
        torch.arange(problem.shape[0], dtype=problem.compute_dtype, device=input.device) % 3 / 2
    )
    extras = Extras(
        halves + 0.5 if epilogue.sample_scale else None,
        sampler.vector() if epilogue.learned_slope else None,
        _sample_pieces(problem, sampler),
        new_tensor(problem, problem.shape).copy_(residual) if problem.adds_first else None,
    )
    rest = [extras] * problem.has_extras
    if isinstance(problem, NormForward):
        for at, tensor in enumerate((input, residual)[: len(norms)]):
            if problem.stage == "apply" and norms[at].source == "batch":
                norms[at] = norms[at]._replace(moments=formulas.moments(tensor)[None])
        return input, residual, tuple(norms), *rest
    # Mean 0 and deviation 1 keep the activation's argument exact, and these biases off any kink.
    weights = [sampler.positive_vector() for _ in norms]
    given = tuple(Norm("given", weight, torch.full_like(weight, 1 / 256)) for weight in weights)
    values = {key: value for key, value in problem.values().items() if key != "two_gradients"}
    values["parts"] = 0
    out = sampler.data(problem.output_shape)
    operands = input, None if problem.adds_first else residual, given, Extras(*extras[:2])
    output, reserve = _normalize(NormForward(**values), *operands, out=out)
    return (
        tuple(sampler.data(problem.output_shape, 0.5) for _ in range(1 + problem.two_gradients)),
        reserve,
        input,
        residual if problem.keeps_residual else None,
        output if problem.gate == "output" else None,
        weights,
        sampler.vector(2 * len(norms)) if problem.stage == "apply" else None,
        *rest,
    )


def _sample_pieces(problem: NormForward | NormBackward, sampler: Sampler) -> tuple[Piece, ...]:
    if not problem.parts:
        return tuple(Piece(sampler.data(problem.shape)) for _ in range(problem.pieces))
    step = math.gcd(problem.channels, problem.alignment // problem.dtype.itemsize)
    starts = [at * step for at in range(problem.parts)]
    parts = sampler.data(problem.shape).tensor_split(starts[1:], 1)
    return tuple(map(Piece, parts, starts))
