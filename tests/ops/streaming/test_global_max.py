"""The maximum over each feature map, alone and after a norm, against stock torch in fp64."""

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import global_max
from cudnnfuse._ops import RELU, Norm
from tests.support.oracle import assert_rounded_once, laid_out

from .compare import assert_channels_last, assert_same_norm, gain_of, maps, twin_norms, widened

STOCK = {
    "first": lambda x: x.flatten(2).max(2).values,
    "last_nan": lambda x: F.adaptive_max_pool1d(x.flatten(2), 1).squeeze(2),
    "all": lambda x: x.flatten(2).amax(2),
}


def check_alone(target, ties, shape):
    values = torch.randn(shape).mul(2).round()  # many ties
    pixels = values.flatten(2)
    pixels[0, 0], pixels[0, 1, 3::7], pixels[1, 2, 5:] = -torch.inf, torch.nan, torch.inf
    input = laid_out(values.to(target.device, torch.bfloat16), True, 0, 8).requires_grad_()
    wide, grad = widened(input), torch.randn(shape[:2]).bfloat16()
    expected = STOCK[ties](wide)
    expected.backward(grad.double())
    with cudnnfuse.record() as plans:
        output = global_max.global_max(input, ties, "flat")
        (actual,) = torch.autograd.grad(output, input, grad.to(target.device))
    target.assert_ran(plans)
    assert [plan.pattern for plan in plans] == ["max"] * 2
    torch.testing.assert_close(output.double().cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert_channels_last(actual)
    assert_rounded_once(actual, wide.grad)


@pytest.mark.parametrize(
    "ties", ["first", *(pytest.param(x, marks=pytest.mark.slow) for x in ("last_nan", "all"))]
)
def test_alone_on_the_kernels(kernels, ties):
    for shape in ((2, 8, 5003), (3, 296, 3, 2, 5)):
        check_alone(kernels, ties, shape)


@pytest.mark.parametrize("ties", STOCK)
def test_alone_on_each_backend(target, ties):
    check_alone(target, ties, (2, 8, 7, 5))


def norm_of(module):
    state = module.weight, module.bias, module.running_mean, module.running_var
    if not module.training:
        return Norm("running", *state, eps=module.eps)
    names = "weight", "bias", "mean", "var"
    counting = {"counter": module.num_batches_tracked, "momentum": module.momentum}
    return Norm("batch", **dict(zip(names, state, strict=True)), **counting, eps=module.eps)


def check_after_a_norm(target, training):
    input = maps((3, 24, 1031), torch.bfloat16, target.device).requires_grad_()
    (norm, stock), wide = twin_norms(24, target.device, training, rank=3), widened(input)
    grad = torch.randn(3, 24).bfloat16()
    gain, expected = gain_of(stock, wide), stock(wide).relu().max(2).values
    expected.backward(grad.double())
    with cudnnfuse.record() as plans:
        output = global_max.normalize_and_max(input, norm_of(norm), RELU, "first", "flat")
        output.backward(grad.to(target.device))
    assert [plan.pattern for plan in plans] == ["stats"] * training + ["bn+relu+max"] * 2
    target.assert_ran(plans)
    assert_rounded_once(output, expected)
    assert_rounded_once(input.grad, wide.grad, scale=gain)
    assert_same_norm(norm, stock, grad.double())


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_after_a_norm_on_the_kernels(kernels, training):
    check_after_a_norm(kernels, training)


@pytest.mark.parametrize("training", [True, False])
def test_after_a_norm_on_each_backend(target, training):
    check_after_a_norm(target, training)


def test_second_derivatives():
    input = maps((2, 3, 5), torch.float64, "cpu").requires_grad_()
    weight, bias = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def both(x, weight, bias):
        norm = Norm("batch", weight, bias, eps=1e-5)
        after = global_max.normalize_and_max(x, norm, RELU, "first", "flat")
        return after * global_max.global_max(x, "all", "flat")

    assert torch.autograd.gradgradcheck(both, [input, weight, bias], fast_mode=True)
