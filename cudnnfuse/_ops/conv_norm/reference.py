"""The op in torch operations. Backward is differentiable."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._ir import Expr, evaluate
from ..._ir.activations import SLOPE
from ..._kernels.gemm.epilogue import ACCUMULATOR, LOW_PART, SCALE, SECOND_SHIFT, SHIFT, Operand
from ..._kernels.gemm.matrices import every, rounded_images
from ..._runtime import BuildOptions, Plan
from ..common.epilogue import Window
from ..common.formulas import channel_sum, scale_of
from ..common.masks import pack_mask, unpack_mask
from ..common.samples import Sampler
from .problem import (
    MASK,
    POINTWISE,
    Branch,
    ConvNormBackward,
    ConvNormForward,
    Gradients,
    Named,
    Results,
)
from .split import low_part

Either = ConvNormForward | ConvNormBackward


def affine(branch: Branch) -> tuple[Tensor, Tensor]:
    """The scale and the shift that follow the convolution without its bias."""
    norm, zeros = branch.norm, branch.weight.new_zeros(len(branch.weight), dtype=torch.float32)
    scale = scale_of(norm, zeros + 1 if norm.var is None else (norm.var + norm.eps).rsqrt())
    before, mean, after = (zeros if x is None else x for x in (branch.bias, norm.mean, norm.bias))
    return scale, torch.addcmul(after, before - mean, scale)


def convolve(input: Tensor, weight: Tensor, window: Window = POINTWISE) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return window.convolve(input.float(), weight.float())


def _load(problem: Either, operand: Operand, tensor: Tensor) -> Tensor:
    """The operand's values, in a shape that broadcasts to the result's."""
    factor = problem.factor
    if operand == MASK:
        return unpack_mask(tensor, torch.empty(problem.output_shape, device="meta"))
    if operand.layout in ("per_sample", "per_channel"):
        return tensor.view(-1, *[1] * (3 if operand.layout == "per_sample" else 2))
    if operand.layout == "upsampled":
        tensor = tensor.repeat_interleave(factor, 2).repeat_interleave(factor, 3)
    if operand.layout == "strided":
        small, tensor = tensor, tensor.new_zeros(problem.output_shape)
        every((factor, factor), tensor).copy_(small)
    return tensor if operand.dtype == LOW_PART else tensor.float()


def _run_epilogue(problem: Either, known: dict[Expr, Any], tensors: Named) -> Named:
    """The stores by name. `known` has the values of the symbols that are not operands."""
    epilogue, results = problem.epilogue(), {}
    known[SLOPE] = problem.activation.slope
    for each in epilogue.loads:
        known[each.load()] = _load(problem, each, tensors[each.name])
    for node in epilogue.shared:
        known[node] = evaluate(node, known)
    for each, root in epilogue.stores.items():
        value = evaluate(root, known)
        if each == MASK:
            results[each.name] = pack_mask(value)
        elif each.name in tensors:
            results[each.name] = tensors[each.name].copy_(value)
        else:
            value = low_part(value) if each.dtype == LOW_PART else value
            results[each.name] = rounded_images(value, each.dtype)
    if epilogue.sums:
        results["slopes_grad"] = channel_sum(evaluate(epilogue.sums[0], known))
    return results


def _forward(problem: ConvNormForward, branches: tuple[Branch, ...], tensors: Named) -> Results:
    coefficients = torch.cat([vector for branch in branches for vector in affine(branch)])
    scale, shift, *of_shortcut = coefficients.view(2 * len(branches), -1, 1, 1)
    conv, saved = convolve(branches[0].input, branches[0].weight, problem.window), None
    if problem.saves == "convolution":  # backward must find the same side of each kink
        saved = rounded_images(conv, problem.dtype)
        conv = saved.float()
    known = {ACCUMULATOR: conv, SCALE: scale, SHIFT: shift}
    if of_shortcut:
        if problem.sample_scale:
            scale = scale * tensors["sample_scale"].view(-1, 1, 1, 1)
        shortcut = convolve(branches[1].input, branches[1].weight) * of_shortcut[0]
        known |= {ACCUMULATOR: conv * scale + shortcut, SCALE: conv.new_ones(())}
        known[SECOND_SHIFT] = of_shortcut[1]
    results = _run_epilogue(problem, known, tensors)
    results |= {"saved_conv": saved, "coefficients": coefficients}
    return Results._make(map(results.get, Results._fields))


def gradients(problem: ConvNormBackward, tensors: Named, value: Tensor | None = None) -> Gradients:
    """`value` is the activation's input with its autograd history, for second derivatives."""
    known = {} if value is None else {problem.preactivation(): value}
    if problem.reads_coefficients:
        scale_and_shift = tensors["scale_and_shift"][: 2 * problem.channels]
        known[SCALE], known[SHIFT] = scale_and_shift.view(2, -1, 1, 1)
    if problem.consumer_filters:
        known[ACCUMULATOR] = convolve(tensors["input"], tensors["weight"].transpose(0, 1))
    elif problem.input_channels and value is None:
        known[ACCUMULATOR] = convolve(tensors["input"], tensors["weight"])
    return Gradients._make(map(_run_epilogue(problem, known, tensors).get, Gradients._fields))


def forward(problem: ConvNormForward, options: BuildOptions) -> Plan[Any]:
    return Plan(partial(_forward, problem))


def backward(problem: ConvNormBackward, options: BuildOptions) -> Plan[Any]:
    return Plan(partial(gradients, problem))


def sample(problem: Either) -> tuple[Any, ...]:
    """Weights are sparse signs, so that a convolution's stored output is exact too."""
    sampler = Sampler(problem)
    batch, filters, *sides = problem.output_shape

    def tensor(operand: Operand) -> Tensor:
        if operand.layout == "per_channel":
            return sampler.vector()
        if operand.layout == "per_sample":
            return sampler.data((batch, 1, 1, 1)).float().flatten()
        factor = problem.factor if operand.layout in ("upsampled", "strided") else 1
        values = sampler.data((batch, filters, *(-(-side // factor) for side in sides)))
        values = low_part(values) if operand.dtype == LOW_PART else values
        return pack_mask(values > 0) if operand == MASK else values.to(operand.dtype)

    def branch(shape: tuple[int, ...], *weight_shape: int) -> Branch:
        values = sampler.data(weight_shape)
        weight = values.sign() * (values.abs() > 2.5)
        return Branch(sampler.data(shape), weight, None, sampler.norm("running"))

    tensors = {each.name: tensor(each) for each in problem.epilogue().loads}
    if isinstance(problem, ConvNormForward):
        branches = [branch(problem.shape, *problem.weight_shape)]
        if channels := problem.shortcut_channels:
            branches.append(branch((batch, channels, *sides), filters, channels, 1, 1))
        return tuple(branches), tensors
    if k_size := problem.k_size:
        sizes = (k_size, filters) if problem.consumer_filters else (filters, k_size)
        tensors["input"], tensors["weight"], *_ = branch((batch, k_size, *sides), *sizes, 1, 1)
    return (tensors | {"scale_and_shift": sampler.vector(2).flatten()},)
