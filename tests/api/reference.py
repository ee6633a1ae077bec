"""Stock torch in fp64 on the CPU, with a bound on the error of every element of every result.

A result may be off by its one rounding plus fp32 noise on the terms that make it up. Unlike
`check_case`, this takes the operands as they are: any strides, dtypes and values.
"""

import copy
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

import cudnnfuse
from cudnnfuse._ops import parse_activation
from tests.support.oracle import FP32_NOISE, assert_rounded_once, away_from_kinks, stock_activation

FP64_NOISE = FP32_NOISE * torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps

# A stored mean is good to a few epsilons of itself, however small the deviation is.
_MEAN_NOISE = 4 * torch.finfo(torch.float32).eps / FP32_NOISE


def wide(tensor):
    return tensor.detach().cpu().double().clone(memory_format=torch.contiguous_format)


def channel_axes(tensor):
    return [0, *range(2, tensor.dim())]


def per_channel(vector, like):
    return vector.view(-1, *[1] * (like.dim() - 2))


def assert_close(actual, expected, name="result", **bounds):
    assert_rounded_once(actual.detach().cpu(), expected, name, **bounds)


class _Terms(NamedTuple):
    """Magnitudes within one norm, shaped to broadcast against its input."""

    from_batch: bool
    level: Tensor  # of the input
    conditioning: Tensor  # by which the mean's rounding multiplies the noise
    unit: Tensor  # of the normalised input
    gain: Tensor  # from the output's gradient to the input's
    output: Tensor


@torch.no_grad()
def _terms(bn, input):
    from_batch = bn.training or bn.running_mean is None
    var, mean = bn.running_var, bn.running_mean
    if from_batch:
        var, mean = torch.var_mean(input, channel_axes(input), correction=0)
    weight = torch.ones_like(mean) if bn.weight is None else bn.weight.abs()
    bias = torch.zeros_like(mean) if bn.bias is None else bn.bias.abs()
    var, mean, weight, bias = (per_channel(vector, input) for vector in (var, mean, weight, bias))
    invstd = (var + bn.eps).rsqrt()
    conditioning = 1 + _MEAN_NOISE * mean.abs() * invstd
    unit = (input - mean).abs() * invstd + 1
    gain, output = conditioning * weight * invstd, conditioning * weight * unit + bias
    return _Terms(from_batch, mean.abs() + var.sqrt(), conditioning, unit, gain, output)


class Reference:
    """`activation(norms[0](tensors[0]) + norms[1](tensors[1]))`. Make it before the fused call."""

    def __init__(self, norms, tensors, activation="relu", noise=FP32_NOISE):
        self._dtype, self._device = tensors[0].dtype, tensors[0].device
        self.noise = FP64_NOISE if self._dtype == torch.float64 else noise
        self._activation = activation
        self._norms = copy.deepcopy(nn.ModuleList(norms)).to("cpu", torch.float64)
        copies = {tensor: wide(tensor).requires_grad_() for tensor in tensors}
        self._tensors = [copies[tensor] for tensor in tensors]
        parameters = nn.ModuleList(norms).parameters()
        copies.update(zip(parameters, self._norms.parameters(), strict=True))
        self._copies = {leaf: twin for leaf, twin in copies.items() if leaf.requires_grad}
        self.leaves = list(self._copies)

        pairs = list(zip(self._norms, self._tensors, strict=False))
        added = self._tensors[len(norms) :]
        self._terms = [_terms(bn, tensor) for bn, tensor in pairs]
        self.value = sum([bn(tensor) for bn, tensor in pairs] + added)
        self.output = stock_activation(self.value, activation)
        sizes = [terms.output for terms in self._terms] + [term.detach().abs() for term in added]
        self._value_scale = sum(sizes).nan_to_num()

    def random_grad(self):
        """Zero next to the activation's kinks, where fp32 and fp64 may fairly disagree."""
        margin = 1e-3 + 2 * self.noise * self._value_scale
        safe = away_from_kinks(self.value, self._activation, margin)
        return ((torch.randn(safe.shape) * 2 + 0.5) * safe).to(self._device, self._dtype)

    def assert_output(self, output, rows=slice(None)):
        assert output.dtype == self._dtype
        scale = self._value_scale[rows]
        assert_close(output, self.output[rows], "output", scale=scale, noise=self.noise)

    def gradients(self, grad):
        """For each leaf: its gradient, and the size of the terms behind each element."""
        grad, twins = wide(grad), list(self._copies.values())
        expected = torch.autograd.grad(self.output, twins, grad, retain_graph=True)
        scales = self._gradient_scales(grad)
        return [(e, scales[twin].nan_to_num()) for e, twin in zip(expected, twins, strict=True)]

    def _gradient_scales(self, grad):
        size, axes = grad.nan_to_num(0, 0, 0).abs(), channel_axes(grad)
        activation = parse_activation(self._activation)
        if activation.name != "identity" and activation.row.passes is None:
            size = size * (1 + self._value_scale)  # their slopes inherit the value's noise
        scales = defaultdict(float)
        for tensor in self._tensors[len(self._norms) :]:
            scales[tensor] += size
        for bn, tensor, terms in zip(self._norms, self._tensors, self._terms, strict=False):
            weighted = size * terms.unit
            batch_share = terms.unit * weighted.mean(axes, keepdim=True) if terms.from_batch else 0
            scales[tensor] += terms.gain * (size + batch_share)
            if bn.weight is not None:
                scales[bn.weight] += (terms.conditioning * weighted).sum(axes)
            if bn.bias is not None:
                scales[bn.bias] += size.sum(axes)
        return scales

    def assert_gradients(self, grad, actual, rows=slice(None)):
        """`actual` has one gradient for each of `leaves`; those of tensors cover only `rows`."""
        results = zip(self.leaves, actual, self.gradients(grad), strict=True)
        for index, (leaf, result, (expected, scale)) in enumerate(results):
            part = rows if leaf.dim() > 1 else slice(None)
            name = f"gradient {index}, of shape {tuple(leaf.shape)}"
            assert result.dtype == leaf.dtype, name
            assert_close(result, expected[part], name, scale=scale[part], noise=self.noise)

    def assert_buffers(self, norms):
        level = sum(terms.level.flatten() for terms in self._terms).nan_to_num()
        conditioning = torch.stack([terms.conditioning.flatten() for terms in self._terms]).amax(0)
        for bn, twin in zip(norms, self._norms, strict=True):
            if twin.running_mean is None:
                continue
            mean, var = twin.running_mean, twin.running_var
            scales = mean.abs() + level, var * conditioning.nan_to_num(1)
            assert_close(bn.running_mean, mean, "running_mean", scale=scales[0], noise=self.noise)
            assert_close(bn.running_var, var, "running_var", scale=scales[1], noise=self.noise)
            assert bn.num_batches_tracked.item() == twin.num_batches_tracked.item()


def in_stock_torch(norms, tensors, activation="relu"):
    terms = [bn(tensor) for bn, tensor in zip(norms, tensors, strict=False)] + tensors[len(norms) :]
    return stock_activation(sum(terms[1:], terms[0]), activation)


def through_apply_bn(norms, tensors, activation="relu"):
    (bn, residual_bn), (input, residual) = [*norms, None][:2], [*tensors, None][:2]
    options = {"residual": residual, "residual_bn": residual_bn, "activation": activation}
    return cudnnfuse.apply_bn(bn, input, **options)


def through_batch_norm_act(norms, tensors, activation="relu"):
    (bn,), (input, residual) = norms, [*tensors, None][:2]
    training = bn.training or bn.running_mean is None
    operands = bn.running_mean, bn.running_var, bn.weight, bn.bias, training, bn.momentum, bn.eps
    counter = bn.num_batches_tracked
    if bn.momentum is None and counter is None:
        operands = *operands[:5], 0.0, bn.eps
    return cudnnfuse.batch_norm_act(
        input, *operands, residual=residual, activation=activation, num_batches_tracked=counter
    )


def through_module(norms, tensors, activation="relu"):
    return cudnnfuse.BatchNormAct(norms[0], activation)(*tensors)


def finalized(bn, stats):
    operands = bn.running_mean, bn.running_var, bn.weight, bn.bias, bn.momentum, bn.eps
    return cudnnfuse.bn_finalize(stats, *operands, num_batches_tracked=bn.num_batches_tracked)


def through_stages(norms, tensors, activation="relu"):
    """The centred form. Autograd adds two gradients for each input, so check it in fp32."""
    options = {"residual": [*tensors, None][1], "activation": activation}
    for prefix, bn, tensor in zip(("", "residual_"), norms, tensors, strict=False):
        folded = finalized(bn, cudnnfuse.bn_stats(tensor))
        vectors = {"scale": folded.scale, "bias": bn.bias, "mean": folded.mean}
        options |= {prefix + name: vector for name, vector in vectors.items()}
    return cudnnfuse.scale_bias_add_relu(tensors[0], **options)


def assert_format_follows(result, input):
    if input.is_contiguous():
        assert result.is_contiguous()
    if input.movedim(1, -1).is_contiguous():
        assert result.movedim(1, -1).is_contiguous()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_layer(
    target,
    norms,
    tensors,
    activation="relu",
    *,
    call=through_apply_bn,
    arrange=None,
    noise=FP32_NOISE,
):
    """Assert output, gradients, buffers, formats and backend. Returns the plans that ran.

    `arrange(grad)` gives the incoming gradient its layout or its values; by default it is laid out
    as the output is.
    """
    reference = Reference(norms, tensors, activation, noise)
    grad, input_grads = reference.random_grad(), []
    for leaf in reference.leaves:
        leaf.grad = None
    if tensors[0].requires_grad:
        tensors[0].register_hook(input_grads.append)  # .grad would be given the leaf's strides
    originals = [tensor.detach().clone() for tensor in tensors]
    with cudnnfuse.record() as plans:
        output = call(norms, tensors, activation)
        grad = arrange(grad) if arrange else torch.empty_like(output).copy_(grad)
        originals.append(grad.clone())
        if reference.leaves:
            output.backward(grad)

    target.assert_ran(plans)
    reference.assert_output(output)
    if reference.leaves:
        reference.assert_gradients(grad, [leaf.grad for leaf in reference.leaves])
    reference.assert_buffers(norms)
    for result in (output, *input_grads):
        assert_format_follows(result, tensors[0])
    assert_same_bits([tensor.detach() for tensor in (*tensors, grad)], originals)
    return plans
