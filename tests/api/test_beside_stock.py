"""Corners of autograd and of the buffers in which stock PyTorch has habits of its own."""

import copy

import pytest
import torch

import cudnnfuse
from tests.support.oracle import Case, assert_rounded_once, random_norm

FIRST = Case(dtype=torch.float32, channels_last=False)


@pytest.mark.parametrize("settings", [{"momentum": None}, {"dtype": torch.float64}], ids=str)
def test_an_update_leaves_a_pending_stock_backward_alone(target, settings):
    bn = random_norm(4, 16, target.device, **settings)
    input = FIRST.sample(target.device).to(bn.weight.dtype).requires_grad_()
    stock, grad = bn(input), torch.randn_like(input)
    (before,) = torch.autograd.grad(stock, input, grad, retain_graph=True)
    with cudnnfuse.record() as plans:
        cudnnfuse.apply_bn(bn, input.float())
    target.assert_ran(plans)
    assert torch.equal(torch.autograd.grad(stock, input, grad)[0], before)


def test_an_empty_batch_leaves_a_cumulative_average_exactly_alone(target):
    bn = random_norm(4, 64, target.device, momentum=None)
    bn.num_batches_tracked.fill_(6)
    before = copy.deepcopy(bn)
    cudnnfuse.apply_bn(bn, torch.empty(0, 64, 2, 2, device=target.device))
    assert torch.equal(bn.running_mean, before.running_mean)
    assert torch.equal(bn.running_var, before.running_var)


def test_a_penalty_on_the_gradient_of_an_absolute_value(target):
    """Its second derivative hands backward zeros that have no memory."""
    bn, input = random_norm(4, 16, target.device), FIRST.sample(target.device)

    def penalty_gradient(call, input):
        (slope,) = torch.autograd.grad(call(input).abs().sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), input)[0]

    expected = penalty_gradient(copy.deepcopy(bn).double(), input.double().requires_grad_())
    with cudnnfuse.record() as plans:
        actual = penalty_gradient(cudnnfuse.BatchNormAct(bn, None), input.requires_grad_())
    target.assert_ran(plans)
    assert_rounded_once(actual, expected)
