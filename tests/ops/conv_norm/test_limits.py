"""Calls at the limits of the fused op: it drops what it cannot take, and stays right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._api.conv_norm import convolve_and_normalize
from cudnnfuse._api.modules import read_norm
from cudnnfuse._api.resnet_unit import window_of
from cudnnfuse._ir.activations import PRELU
from cudnnfuse._ops import RELU, Activation
from cudnnfuse._ops.conv_norm import Branch, ConvNormConfig, Operands
from cudnnfuse._ops.conv_norm.passes import ConvNormOp
from cudnnfuse._runtime.store import CacheMiss
from tests.ops.conv_norm.cases import assert_near
from tests.support.oracle import assert_rounded_once, laid_out, random_norm

BF16 = torch.bfloat16


def images(channels, device="cpu", dtype=BF16):
    return laid_out(torch.randn(3, channels, 5, 4, device=device).to(dtype), True)


class Layer(nn.Module):
    def __init__(self, training=True):
        super().__init__()
        self.conv = nn.Conv2d(8, 16, 1, bias=False).to(BF16)
        self.norm = random_norm(4, 16, "cpu", training).requires_grad_(training)
        self.slopes = nn.Parameter(torch.randn(16).to(BF16).float())

    def fused(self, input, activation, offset=0, **operands):
        config = ConvNormConfig(
            window_of(self.conv), BF16, activation, (BF16,), concat_offset=offset
        )
        branch = Branch(input, self.conv.weight, None, read_norm(self.norm))
        return convolve_and_normalize(config, Operands((branch,), **operands))[0]

    def stock(self, input):
        return self.norm(self.conv(input.to(self.conv.weight)))


@pytest.mark.parametrize(
    ("buffer", "offset"),
    [
        (images(36), 8),
        (images(32), 4),
        (images(32), 24),
        (images(32).contiguous(), 8),
        (images(32, dtype=torch.float32), 8),
        (images(32)[:2], 8),
    ],
    ids=["channels", "offset", "too small", "format", "dtype", "batch"],
)
def test_a_buffer_that_does_not_fit_is_left_alone(buffer, offset):
    layer, input, before = Layer(), images(8), buffer.clone()
    with cudnnfuse.record() as plans:
        output = layer.fused(input, RELU, offset, concat_buffer=buffer)
    assert plans[-1].pattern == "conv+bn+relu"
    assert torch.equal(buffer, before)
    assert_rounded_once(output, layer.double().stock(input).relu())


@pytest.mark.parametrize("training", [True, False])
def test_a_prelu_after_an_add_runs_apart(training):
    layer, input, residual = Layer(training), images(8), images(16)
    with cudnnfuse.record() as plans:
        output = layer.fused(input, PRELU, residual=residual, slopes=layer.slopes)
    assert [plan.pattern for plan in plans] == ["bn+add+prelu"]
    stock, exact = (
        F.prelu(each.stock(input) + residual, each.slopes.to(each.conv.weight))
        for each in (layer, copy.deepcopy(layer).double())
    )
    assert_near(output, stock, exact, "output")


def test_the_separate_steps_add_after_the_activation(monkeypatch):
    def miss(op):
        raise CacheMiss("not stored")

    monkeypatch.setattr(ConvNormOp, "prepare", miss)
    layer, input, addend = Layer(), images(8), images(16)
    with cudnnfuse.record() as plans, pytest.warns(UserWarning, match="run apart"):
        output = layer.fused(input, RELU, post_add=addend)
    assert [plan.pattern for plan in plans] == ["bn+relu+add"]
    stock, exact = (
        each.stock(input).relu() + addend for each in (layer, copy.deepcopy(layer).double())
    )
    assert_near(output, stock, exact, "output")


def slopes_gradient(layer, input, grad):
    exact = copy.deepcopy(layer).double()
    output = F.prelu(exact.stock(input), exact.slopes)
    return torch.autograd.grad(output, exact.slopes, grad.double())[0]


def test_the_input_may_be_overwritten_if_only_the_slopes_learn():
    layer, input, grad = Layer(training=False), images(8), images(16)
    layer.conv.requires_grad_(False)
    expected = slopes_gradient(layer, input, grad)
    outputs = (
        layer.fused(input, PRELU, slopes=layer.slopes),
        F.prelu(layer.stock(input), layer.slopes.to(BF16)),
    )
    input.zero_()
    actual, stock = (torch.autograd.grad(each, layer.slopes, grad)[0] for each in outputs)
    assert_near(actual, stock, expected, "slopes")


@pytest.mark.parametrize("training", [True, False])
def test_other_layers_may_step_before_the_slopes_gradient(training):
    layer, input, grad = Layer(training), images(8), images(16)
    expected = slopes_gradient(layer, input, grad)
    output = layer.fused(input, PRELU, slopes=layer.slopes)
    with torch.no_grad():
        for parameter in (layer.conv.weight, *filter(lambda _: training, layer.norm.parameters())):
            parameter.add_(1)
    (actual,) = torch.autograd.grad(output, layer.slopes, grad)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)


def test_an_activation_that_is_written_out(kernels):
    layer = Layer().to(kernels.device)
    input, grad = images(8, kernels.device).requires_grad_(), images(16, kernels.device)
    stock, exact = copy.deepcopy(layer), copy.deepcopy(layer).double()
    with cudnnfuse.record() as plans:
        output = layer.fused(input, Activation("x * sigmoid(1.702 * x)"))
        actual = output, *torch.autograd.grad(output, input, grad)
    kernels.assert_ran(plans)
    assert {plan.op for plan in plans} == {"gram", "conv_norm_act"}

    def expected(layer):
        own = input.detach().to(layer.conv.weight).requires_grad_()
        value = layer.stock(own)
        output = value * (1.702 * value).sigmoid()
        return output, *torch.autograd.grad(output, own, grad.to(output))

    for values in zip(actual, expected(stock), expected(exact), ("output", "grad"), strict=True):
        assert_near(*values)
