"""Runs a convolution with its norm, both ways, beside stock torch in fp64 and in 16 bits."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._api.conv_norm import convolve_and_normalize, convolve_as_consumer
from cudnnfuse._api.modules import read_norm
from cudnnfuse._api.resnet_unit import window_of
from cudnnfuse._ir.activations import PRELU
from cudnnfuse._kernels.gemm.epilogue import LOW_PART
from cudnnfuse._ops import Norm, parse_activation
from cudnnfuse._ops.conv_norm.passes import ConvNormConfig, Operands
from cudnnfuse._ops.conv_norm.problem import Branch
from cudnnfuse._ops.conv_norm.split import SplitResidual, low_part
from tests.support.oracle import assert_rounded_once, laid_out, random_norm, stock_activation


def like_relu(shape):
    return (torch.randn(shape) + 0.3).relu()


@dataclass(frozen=True)
class Case:
    shape: tuple = (3, 24, 7, 7)
    filters: int = 72
    dtype: torch.dtype = torch.bfloat16
    activation: str | None = "relu"
    frozen: bool = False
    convolution: tuple = (1,)  # the size, then the stride, padding, dilation and groups
    bias: bool = False
    residual: bool = False
    upsample: int = 1  # with 2 it is a lateral, which has no norm
    projection: int = 0
    sample_scale: bool = False
    is_float32: bool = False
    in_16_bits: bool = True
    second: str | None = None  # "16-bit", "fp32", or "split", where the residual is split too
    second_stride: int = 1
    consumer: int = 0
    slopes: int = 0  # the number of a PReLU's, which replaces the activation
    post_add: bool = False
    concat: tuple = ()  # the channels of the concatenation before and after the result
    data: Callable = like_relu
    adjust: Callable | None = None  # gets the modules
    gradient: Callable | None = None  # of the loss, from an output; random if absent

    def __str__(self):
        changed = {
            k: getattr(v, "__name__", v) for k, v in vars(self).items() if v != getattr(Case, k)
        }
        text = ",".join(f"{key}={value}" for key, value in changed.items())
        return text.replace(" ", "").replace("torch.", "") or "default"


class Setup:
    """All values are exact in the case's dtype, so that every run starts from the same."""

    def __init__(self, case):
        self.case, filters = case, case.filters
        modules = self.modules = nn.ModuleDict()
        modules["conv"] = nn.Conv2d(case.shape[1], filters, *case.convolution, bias=case.bias)
        modules["norm"] = random_norm(4, filters, "cpu", not case.frozen)
        if case.upsample > 1:
            modules["norm"] = nn.Identity()
        shape = window_of(modules.conv).output_shape(case.shape)
        self.inputs = {"input": case.data(case.shape)}
        if case.projection:
            modules["projection"] = nn.Conv2d(case.projection, filters, 1, bias=False)
            modules["second_norm"] = random_norm(
                4, filters, "cpu", not case.frozen, eps=1e-3, momentum=0.3
            )
            self.inputs["shortcut"] = like_relu((shape[0], case.projection, *shape[2:]))
        if case.residual:
            self.inputs["residual"] = torch.randn(
                *shape[:2], *(n // case.upsample for n in shape[2:])
            )
        if case.post_add:
            self.inputs["post_add"] = torch.randn(shape)
        if case.slopes:
            modules["prelu"] = nn.PReLU(case.slopes)
            slopes = (torch.randn(case.slopes) / 2).to(case.dtype).float()
            modules.prelu.weight.data = slopes.abs() if case.frozen else slopes
        if case.consumer:
            modules["consumer"] = nn.Conv2d(filters, case.consumer, 1)
        if case.frozen:
            for name in {"norm", "second_norm"} & modules.keys():
                modules[name].requires_grad_(False)
        self.scale = torch.tensor([0, 1.25, 2.0]).repeat(shape[0])[: shape[0]].view(-1, 1, 1, 1)
        with torch.no_grad():
            if case.adjust:
                case.adjust(modules)
        for module in modules.values():
            if isinstance(module, nn.Conv2d):
                module.to(case.dtype)
        self.inputs = {name: value.to(case.dtype) for name, value in self.inputs.items()}

    def run(self, forward, device, dtype):
        modules = copy.deepcopy(self.modules).to(device, memory_format=torch.channels_last)
        if dtype == torch.float64:
            modules.double()
        inputs = {}
        for name, value in self.inputs.items():
            own = self._result_dtype(dtype) if name in ("residual", "post_add") else dtype
            inputs[name] = laid_out(value.to(device, own), True).requires_grad_()
        outputs = forward(modules, **inputs)
        generator = torch.Generator().manual_seed(1)
        grads = [
            torch.randn(x.shape, generator=generator).to(self.case.dtype).to(x) for x in outputs
        ]
        if self.case.concat:
            grads[0] = laid_out(grads[0], True)
        if self.case.gradient:
            grads = [self.case.gradient(x.detach()) for x in outputs]
        torch.autograd.backward(outputs, grads)
        learning = {**inputs, **dict(modules.named_parameters())}
        return {
            **{f"output {at}": output for at, output in enumerate(outputs)},
            **{f"{name}.grad": x.grad for name, x in learning.items() if x.requires_grad},
            **dict(modules.named_buffers()),
        }

    def _result_dtype(self, dtype):
        return torch.promote_types(dtype, torch.float32) if self.case.is_float32 else dtype

    def fused(self, modules, input, shortcut=None, residual=None, post_add=None):
        case, conv = self.case, modules.conv
        norm = Norm("given") if case.upsample > 1 else read_norm(modules.norm)
        branches = [Branch(input, conv.weight, conv.bias, norm)]
        if case.projection:
            norm = read_norm(modules.second_norm)
            branches.append(Branch(shortcut, modules.projection.weight, None, norm))
        activation = PRELU if case.slopes else parse_activation(case.activation)
        second = {"16-bit": case.dtype, "fp32": torch.float32, "split": LOW_PART}
        outputs = (case.dtype,) * case.in_16_bits + ((second[case.second],) if case.second else ())
        facts = outputs, case.is_float32, case.second_stride, case.upsample, *case.concat[:1]
        if case.second == "split" and case.residual:
            residual = SplitResidual(
                residual + torch.nan, residual.detach().bfloat16(), low_part(residual)
            )
        scale = self.scale.to(input) if case.sample_scale else None
        weight = modules.consumer.weight if case.consumer else None
        slopes, buffer = modules.prelu.weight if case.slopes else None, None
        if case.concat:
            batch, _, *sides = window_of(conv).output_shape(input.shape)
            buffer = laid_out(
                input.new_full((batch, case.filters + sum(case.concat), *sides), 7), True
            )
        outputs = convolve_and_normalize(
            ConvNormConfig(window_of(conv), case.dtype, activation, *facts),
            Operands(tuple(branches), residual, scale, None, weight, slopes, post_add, buffer),
        )
        outputs = [x.joined() if isinstance(x, SplitResidual) else x for x in outputs]
        saved = outputs[0].grad_fn.saved_tensors
        self.masks = [x for x in saved if x is not None and x.dtype == torch.uint8]
        self.result = outputs[
            -1 if case.is_float32 and case.second and not case.consumer else 0
        ].detach()
        if case.concat:
            outputs[0] = self._in_buffer(outputs[0], buffer)
        if not case.consumer:
            return outputs
        *outputs, own_input, proxy = outputs
        return *outputs, convolve_as_consumer(proxy, own_input, weight, modules.consumer.bias)

    def _in_buffer(self, output, buffer):
        """A copy of the output, whose gradient is a slice. The buffer is then overwritten."""
        before, own, after = buffer.split(
            [self.case.concat[0], output.shape[1], self.case.concat[1]], 1
        )
        assert (output.data_ptr(), output.stride()) == (own.data_ptr(), own.stride())
        assert (before == 7).all() and (after == 7).all()
        whole, self.result = torch.cat([before, output, after], 1), self.result.clone()
        buffer.fill_(torch.nan)
        return whole.contiguous(memory_format=torch.channels_last)

    def stock(self, modules, input, shortcut=None, residual=None, post_add=None):
        case = self.case
        value = modules.norm(modules.conv(input).to(self._result_dtype(input.dtype)))
        if case.sample_scale:
            value = value * self.scale.to(value)
        if case.projection:
            value = value + modules.second_norm(modules.projection(shortcut).to(value.dtype))
        if case.upsample > 1:
            residual = torch.kron(
                residual.contiguous(), residual.new_ones(1, 1, *[case.upsample] * 2)
            )
        value = value + residual if case.residual else value
        if case.slopes and case.frozen:  # the slopes are positive, so the result shows the side
            slopes = modules.prelu.weight.to(value.dtype).view(-1, 1, 1)
            result = torch.where(self.result > 0, value, value * slopes)
        elif case.slopes:
            result = F.prelu(value, modules.prelu.weight.to(value.dtype))
        else:
            result = self._activated(value)
        result = result + post_add if case.post_add else result
        in_16_bits = result.to(input.dtype)
        outputs = [
            F.pad(in_16_bits, (0, 0, 0, 0, *case.concat), value=7) if case.concat else in_16_bits
        ]
        outputs *= case.in_16_bits
        outputs += [result[:, :, :: case.second_stride, :: case.second_stride]] * bool(case.second)
        return outputs + ([modules.consumer(in_16_bits)] if case.consumer else [])

    def _activated(self, value):
        """With the op's own mask, since a value at a kink may fairly fall on either side."""
        result, own = stock_activation(value, self.case.activation), self.result.to(value.device)
        slopes = {
            "relu": lambda: ~(own <= 0) | self._passed_and_vanished(value),
            "relu6": lambda: ~((own <= 0) | (value >= 6)),
            "leaky_relu": lambda: torch.where(own > 0, 1, 0.01),
        }
        if self.case.activation not in slopes:
            return result
        if self.case.post_add:  # the result no longer shows the side
            closed = 0.01 * (self.case.activation == "leaky_relu")
            return _WithSlope.apply(
                value, result.detach(), torch.where(self._mask(value), 1, closed)
            )
        return _WithSlope.apply(value, result.detach(), slopes[self.case.activation]())

    def _passed_and_vanished(self, value):
        """Among millions of elements, one is positive and yet rounds to zero in fp16."""
        return self._mask(value) & (value.abs() < 1e-3)

    def _mask(self, value):
        bits = self.masks[0][:, None] >> torch.arange(8, device=value.device) & 1
        passed = bits.flatten()[: value.numel()].view(value.movedim(1, -1).shape).movedim(-1, 1)
        return passed.bool()


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, result, slope):
        ctx.slope = slope
        return result.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.where(ctx.slope != 0, grad * ctx.slope, 0).to(grad.dtype), None, None


def assert_near(actual, stock, exact, name):
    """No element is further from fp64 than twice stock's furthest, or than one rounding."""
    assert (actual.shape, actual.dtype) == (stock.shape, stock.dtype), name
    if not actual.is_floating_point():
        assert torch.equal(actual, stock), name
        return
    assert torch.equal(actual.isnan().cpu(), exact.isnan().cpu()), f"{name}: NaN"
    exact = exact.detach().to(actual.device)
    worst = (stock.detach() - exact).nan_to_num(0, 0, 0).abs().max()
    floor = 1e-5 * exact.nan_to_num(0, 0, 0).abs().max()
    assert_rounded_once(actual, exact, name, scale=torch.maximum(2 * worst, floor), noise=1)


def check_case(case, target):
    """Returns the plans that ran, the results, and those in fp64."""
    setup = Setup(case)
    with cudnnfuse.record() as plans:
        actual = setup.run(setup.fused, target.device, case.dtype)
    target.assert_ran(plans)
    others = ["gram"] * (not case.frozen) + ["lateral"] * (case.upsample > 1)
    assert {plan.op for plan in plans} - {"convolution"} == {"conv_norm_act", *others}
    exact = setup.run(setup.stock, target.device, torch.float64)
    stock = setup.run(setup.stock, target.device, case.dtype)
    assert actual.keys() == exact.keys()
    for name, value in actual.items():
        assert_near(value, stock[name], exact[name], name)
    assert actual["output 0"].is_contiguous(memory_format=torch.channels_last)
    return plans, actual, exact


lateral = partial(Case, activation=None, frozen=True, bias=True, residual=True, upsample=2)
with_split_output = partial(Case, frozen=True, is_float32=True, second="split")
GRAM = [
    Case(),
    Case((5, 72, 9, 7), 200, residual=True, consumer=40, second="16-bit", second_stride=2),
    Case((3, 16, 8, 5), 40, torch.float16, projection=72, consumer=136, second="16-bit"),
    Case(projection=8, sample_scale=True),
    Case(residual=True, sample_scale=True, second="16-bit"),
    Case(activation="silu", filters=144),
    Case(activation=None, residual=True),
    Case((2, 8, 1, 3), 16, activation="relu6"),
]
FROZEN = [
    lateral((2, 8, 6, 10), 24, is_float32=True, second="fp32"),
    Case(frozen=True, bias=True, residual=True, consumer=16),
    Case(
        frozen=True,
        convolution=(1, 2),
        is_float32=True,
        in_16_bits=False,
        second="fp32",
        activation=None,
    ),
    Case(frozen=True, residual=True, is_float32=True, second="fp32", consumer=24),
    Case(frozen=True, convolution=(3, 2, 1), is_float32=True, consumer=8),
    Case((2, 3, 9, 9), 16, torch.float16, "leaky_relu", True, (3, 1, 2, 2), bias=True),
    Case(frozen=True, convolution=(3, 1, 1, 1, 24), second="16-bit"),
    lateral((3, 16, 14, 6), 40, is_float32=True),
    Case(frozen=True, bias=True, projection=40, is_float32=True, second="fp32", consumer=8),
    Case(frozen=True, projection=8, second="16-bit", second_stride=2),
    lateral((2, 8, 4, 6), 264, torch.float16, second="16-bit"),
    lateral((1, 8, 2, 2), 8, is_float32=True, in_16_bits=False, second="fp32", bias=False),
    with_split_output(residual=True, consumer=24),
    with_split_output(convolution=(3, 1, 1), residual=True),
    with_split_output(projection=40),
]
frozen_3x3 = partial(Case, frozen=True, convolution=(3, 1, 1))
COMBINED = [
    Case(concat=(16, 8)),
    Case(concat=(8, 0), activation="silu", filters=144, second="16-bit"),
    Case(concat=(0, 24), activation=None),
    Case(concat=(8, 8), residual=True, frozen=True, second="16-bit", second_stride=2),
    frozen_3x3(concat=(40, 16), is_float32=True, second="fp32"),
    Case(slopes=72),
    Case((5, 72, 9, 7), 200, torch.float16, slopes=1, second="16-bit"),
    Case(slopes=72, frozen=True, bias=True),
    frozen_3x3((5, 8, 9, 7), slopes=72, bias=True),
    Case(post_add=True),
    Case(post_add=True, activation=None),
    Case(post_add=True, activation="silu", second="16-bit"),
    Case(post_add=True, activation="leaky_relu", frozen=True, consumer=16),
    frozen_3x3(post_add=True, is_float32=True, second="fp32"),
    Case(slopes=72, post_add=True, concat=(8, 16), second="16-bit"),
    frozen_3x3(activation="silu", post_add=True, concat=(8, 16), dtype=torch.float16),
]
