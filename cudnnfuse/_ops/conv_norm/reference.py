"""The unit in torch operations. Backward is differentiable."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import rounded_images
from ..._runtime import BuildOptions, Plan
from ..epilogue import Window
from ..epilogue.reference import pack_mask, unpack_mask
from ..formulas import per_channel, scale_of
from ..samples import Sampler
from .halves import Halves
from .problem import (
    POINTWISE,
    Branch,
    Convolve,
    Gate,
    Gradient,
    Incoming,
    Residual,
    Results,
    UnitBackward,
    UnitForward,
)


def affine(branch: Branch) -> tuple[Tensor, Tensor]:
    """The scale and the shift that follow the bare convolution."""
    norm, zeros = branch.norm, branch.weight.new_zeros(len(branch.weight), dtype=torch.float32)
    scale = scale_of(norm, zeros + 1 if norm.var is None else (norm.var + norm.eps).rsqrt())
    before, mean, after = (zeros if x is None else x for x in (branch.bias, norm.mean, norm.bias))
    return scale, torch.addcmul(after, before - mean, scale)


def _convolved(input: Tensor, weight: Tensor, window: Window = POINTWISE) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return window.convolve(input.float(), weight.float())


def _value(branch: Branch, window: Window = POINTWISE) -> Tensor:
    output = _convolved(branch.input, branch.weight, window)
    scale, shift = (per_channel(vector, output) for vector in affine(branch))
    return output * scale + shift


def repeated(images: Tensor, times: int) -> Tensor:
    return images.repeat_interleave(times, 2).repeat_interleave(times, 3) if times > 1 else images


def forward(problem: UnitForward, options: BuildOptions) -> Plan[Convolve]:
    def run(
        branches: tuple[Branch, ...], residual: Tensor | Halves | None, sample_scale: Tensor | None
    ) -> Results:
        value, passes = _value(branches[0], problem.window), problem.activation.row.passes
        if sample_scale is not None:
            value = value * sample_scale.view(-1, 1, 1, 1)
        if problem.projection:
            value = value + _value(branches[1])
        if isinstance(residual, Halves):
            residual = residual.joined()
        if residual is not None:
            value = value + repeated(residual, problem.spread)
        wide = rounded_images(problem.activation.apply(value), torch.float32)
        pair = Halves.of(wide) if problem.outputs == "halves" else (wide.to(problem.dtype), wide)
        return Results(
            None if problem.outputs == "wide" else pair[0],
            None if problem.outputs == "narrow" else pair[1],
            pack_mask(passes(value)) if problem.mask and passes else None,
            torch.cat([affine(branch)[0] for branch in branches]),
        )

    return Plan(run)


def gradient(
    problem: UnitBackward, incoming: Incoming, gate: Gate, value: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """`value` is what the activation saw, if the gate has no mask and no branch for it."""
    terms = [] if incoming.first is None else [incoming.first.float()]
    if incoming.follower:
        grad, weight = incoming.follower
        terms.append(_convolved(grad, weight.transpose(0, 1)))
    if incoming.second is not None:
        spread = incoming.second.new_zeros(problem.shape, dtype=torch.float32)
        spread[:, :, :: problem.spread, :: problem.spread] = incoming.second
        terms.append(spread)
    total = sum(terms[1:], terms[0])
    if gate.mask is not None:
        total = problem.activation.gated(total, unpack_mask(gate.mask, total))
    elif (value := _value(gate.branch) if gate.branch else value) is not None:
        total = problem.activation.gradient(total, value)
    scales: Sequence[Tensor] = () if gate.scale is None else gate.scale.split(problem.channels)
    scaled = total * per_channel(scales[0], total) if scales else total
    if problem.second_scale:
        total = total * per_channel(scales[1], total)
    if gate.sample_scale is not None:
        scaled = scaled * gate.sample_scale.view(-1, 1, 1, 1)
    gated_dtype = torch.float32 if problem.gated == "wide" else problem.dtype
    return (
        rounded_images(total, gated_dtype) if problem.gated else None,
        rounded_images(scaled, problem.dtype) if problem.is_scaled else None,
    )


def backward(problem: UnitBackward, options: BuildOptions) -> Plan[Gradient]:
    return Plan(lambda incoming, gate: gradient(problem, incoming, gate))


def sample(problem: UnitForward | UnitBackward) -> tuple[Any, ...]:
    """Weights are sparse signs, so that a convolution's stored output is exact too."""
    sampler = Sampler(problem)
    batch, filters, *sides = problem.output_shape

    def data(shape: tuple[int, ...], width: Residual | None = "narrow") -> Any:
        if width == "halves":
            return Halves.of(data(shape, "wide"))
        return width and sampler.data(shape).to(torch.float32 if width == "wide" else problem.dtype)

    def weight(*shape: int) -> Tensor:
        values = sampler.data(shape)
        return values.sign() * (values.abs() > 2.5)

    def branch(shape: tuple[int, ...], *weight_shape: int) -> Branch:
        return Branch(sampler.data(shape), weight(*weight_shape), None, sampler.norm("running"))

    def pointwise(channels: int) -> Branch:
        return branch((batch, channels, *sides), filters, channels, 1, 1)

    sample_scale = None
    if problem.sample_scale:
        sample_scale = sampler.data((batch, 1, 1, 1)).float().flatten()
    if isinstance(problem, UnitForward):
        branches = [branch(problem.shape, *problem.weight_shape)]
        branches += [pointwise(problem.projection)] if problem.projection else []
        return tuple(branches), data(problem.residual_shape, problem.residual), sample_scale
    follower = None
    if depth := problem.follower:
        follower = sampler.data(problem.with_channels(depth)), weight(depth, filters, 1, 1)
    first = data(problem.shape, "narrow" if problem.first else None)
    scales = [sampler.vector() for _ in range(problem.channel_scale + problem.second_scale)]
    return Incoming(first, data(problem.second_shape, problem.second), follower), Gate(
        pack_mask(sampler.data(problem.shape) > 0) if problem.has_mask else None,
        pointwise(problem.recomputes) if problem.recomputes else None,
        torch.cat(scales) if scales else None,
        sample_scale,
    )
