"""A convolution and its norm on offset or collinear data, at sizes where every fusion is taken."""

import copy

import pytest
import torch
from torch import nn

import cudnnfuse
from tests.ops.conv_norm.cases import assert_near
from tests.ops.conv_norm.test_cancellation import of_squares

pytestmark = pytest.mark.gpu


def at_random(output):
    torch.manual_seed(1)
    return torch.randn(output.shape, device=output.device).bfloat16().to(output.dtype)


def train_step(model, call, input, dtype, gradient):
    input = input.to(model[0].weight.dtype).detach().requires_grad_()
    with torch.autocast("cuda", dtype, enabled=input.dtype != torch.float64):
        output = call(model, input)
    output.backward(gradient(output.detach()))
    # The norm cancels a convolution's bias, whose gradient is therefore rounding noise alone.
    gradients = {f"{name}.grad": x.grad for name, x in model.named_parameters() if name != "0.bias"}
    return {"output": output, "input.grad": input.grad, **gradients, **dict(model.named_buffers())}


def as_it_is(model, input):
    return model(input)


def through_fuse(model, input):
    return cudnnfuse.fuse(model)(input)


def through_resnet_unit(model, input):
    return cudnnfuse.resnet_unit(model[0], model[1], input, activation=model[2])


def check(conv, input, call, dtype, gradient):
    """Every run starts from values that are exact in `dtype`. Returns the plans that ran."""
    model = nn.Sequential(conv.to(dtype).float(), nn.BatchNorm2d(conv.out_channels), nn.SiLU())
    model.to("cuda", memory_format=torch.channels_last)
    input = input.to("cuda", dtype, memory_format=torch.channels_last)
    exact = train_step(copy.deepcopy(model).double(), as_it_is, input, dtype, gradient)
    stock = train_step(copy.deepcopy(model), as_it_is, input, dtype, gradient)
    with cudnnfuse.record() as plans:
        actual = train_step(model, call, input, dtype, gradient)
    for name, value in actual.items():
        assert value.isfinite().all(), name
        assert_near(value, stock[name], exact[name], name)
    return plans


def forward_backends(plans):
    return {plan.op: plan.backend for plan in plans if plan.direction == "forward"}


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the Gram route needs compute capability 8.0")


@pytest.mark.parametrize("call", [through_fuse, through_resnet_unit])
@pytest.mark.parametrize("offset", [100, 1000])
def test_a_norm_finds_centred_sums_of_a_large_fp16_convolution(offset, call):
    input = torch.randn(80, 16, 58, 58) + offset
    plans = check(nn.Conv2d(16, 256, 3), input, call, torch.float16, at_random)
    convolution = {"resnet_unit": "torch"} if call is through_resnet_unit else {}
    assert forward_backends(plans) == {"batch_norm_act": "cuda", **convolution}
    assert {plan._problem.stage for plan in plans if plan.op == "batch_norm_act"} == {"whole"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_gram_route_on_offset_data(ampere, dtype):
    input = torch.randn(24, 64, 56, 56) * 4 + 1000
    plans = check(nn.Conv2d(64, 256, 1), input, through_fuse, dtype, of_squares)
    assert forward_backends(plans) == {"gram": "cuda", "conv_norm_act": "cuda"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_gram_route_on_collinear_channels(ampere, dtype):
    conv = nn.Conv2d(64, 256, 1, bias=False)
    with torch.no_grad():
        conv.weight.sub_(conv.weight.mean(1, keepdim=True)).mul_(16)
    input = torch.randn(24, 1, 56, 56) * 4 + torch.randn(24, 64, 56, 56) * 0.03
    plans = check(conv, input, through_fuse, dtype, of_squares)
    assert forward_backends(plans) == {"gram": "cuda", "conv_norm_act": "cuda"}
