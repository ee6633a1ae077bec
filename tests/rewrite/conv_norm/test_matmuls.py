"""Once the images' sides have changed, 1x1 convolutions run as matrix products."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from benchmarks.networks import SplitBlock
from cudnnfuse._ops.conv import matmul, rules
from tests.rewrite.conv_norm.mixed import assert_as_exact, images, randomised, stage, step
from tests.rewrite.twins import Net

SHAPES = (8, 8, 12, 12), (8, 8, 14, 10), (6, 8, 9, 16)


@pytest.fixture
def products(monkeypatch):
    """The weight's shape for each convolution that ran as a product."""
    shapes, forward = [], matmul.MatmulOp.forward

    def noting(op, operands):
        shapes.append(tuple(operands[1].shape[:2]))
        return forward(op, operands)

    monkeypatch.setattr(matmul.MatmulOp, "forward", noting)
    monkeypatch.setattr(rules, "MIN_MATMUL_PIXELS", 0)
    return shapes


def head():
    def body(net, x):
        return net.last(F.silu(net.a(net.conv(x)))).relu_()

    return Net(body, last=nn.Conv2d(8, 16, 1))


def check_sizes(model, device, shapes=SHAPES, dtype=torch.bfloat16, call=lambda model: model):
    model = randomised(model).to(device, memory_format=torch.channels_last)
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    cudnnfuse.fuse(model)
    for shape in shapes:
        input = images(device, shape)
        actual, expected = (step(each, input, call(each), dtype) for each in (model, stock))
        assert_as_exact(actual, expected, step(exact, input.double(), call(exact)))
        assert actual["output 0"].stride() == expected["output 0"].stride()


@pytest.mark.parametrize(
    ("build", "weights"),
    [
        (head, {(8, 8), (16, 8)}),
        (lambda: nn.Sequential(*stage(8, 8)), {(8, 8), (8, 32)}),
        (lambda: SplitBlock(8, 32, 1), {(32, 48)}),
    ],
    ids=["biases", "consumer", "slices"],
)
def test_products_are_as_exact_as_convolutions(device, products, build, weights):
    check_sizes(build(), device)
    assert set(products) == weights


def test_a_second_derivative(device, products):
    def with_penalty(model):
        def call(input):
            output = model(input)
            (grad,) = torch.autograd.grad(output.float().square().sum(), input, create_graph=True)
            return output, grad

        return call

    check_sizes(head(), device, SHAPES[:2], call=with_penalty)
    assert products


def test_a_batch_size_that_changes_is_left_to_cudnn(device, products):
    check_sizes(head(), device, [(batch, 8, 12, 12) for batch in (8, 6, 6, 6)])
    assert not products


def test_fp16_accumulation_does_not_reach_a_convolution(device, products):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        check_sizes(head(), device, SHAPES[:2], torch.float16)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert not products


def test_few_pixels_are_left_to_cudnn(device, products, monkeypatch):
    monkeypatch.setattr(rules, "MIN_MATMUL_PIXELS", 8 * 14 * 10)
    check_sizes(head(), device)
    assert len(products) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_long_sum_is_rounded_once(dtype):
    grad, input = (images("cuda", (32, 64, 56, 57), False).to(dtype) for _ in range(2))
    weight = input.new_empty(64, 64, 1, 1)
    exact = torch.einsum("nkhw,nchw->kc", grad.double(), input.double())
    actual = matmul._weight_gradient(grad, input, weight).flatten(1).double()
    torch.testing.assert_close(actual, exact, rtol=torch.finfo(dtype).eps / 2, atol=0.02)


@pytest.mark.gpu
def test_replay_changes_no_bit(products):
    model = randomised(head()).to("cuda", memory_format=torch.channels_last)
    twin = cudnnfuse.fuse(copy.deepcopy(model), replay=False)
    cudnnfuse.fuse(model, replay=True)
    for shape in [SHAPES[0], *SHAPES[1:] * 8]:
        input = images("cuda", shape)
        with cudnnfuse.record() as plans:
            actual = step(model, input)
        expected = step(twin, input)
        if shape != SHAPES[0]:
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert products and any(plan.replayed for plan in plans)
