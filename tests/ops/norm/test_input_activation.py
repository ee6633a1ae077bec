"""An activation before the norm, against fp64 under every kind of schedule."""

import copy
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse
from cudnnfuse._api import routing
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ops import RELU, Activation, Norm, Window, parse_activation
from cudnnfuse._ops.norm import cuda as plans
from cudnnfuse._planning import clear_plans
from tests.support.oracle import assert_rounded_once, away_from_kinks, random_norm, stock_activation

from .test_joins import Join, on_the_kernels
from .test_kernels import barriers_of, guards, random_schedules  # noqa: F401

SILU, QUICK_GELU = Activation("silu"), Activation("x * sigmoid(1.702 * x)")


class Before(NamedTuple):
    activation: Activation
    rest: Join
    gap: int = 0

    def __str__(self):
        return f"{self.activation.word}+{self.rest}"


QUICK = [Before(RELU, Join("bn")), Before(SILU, Join("bn+add+relu", twin=True), gap=8)]
OTHERS = [
    Before(RELU, Join("bn+relu+maxpool")),
    Before(Activation("tanh"), Join("bn+silu+maxpool", training=False)),
    Before(Activation("leaky_relu", 0.2), Join("bn", shape=(8, 35, 5, 7), dtype=torch.float16)),
    Before(Activation("gelu"), Join("bn+bn+add+relu")),
    Before(Activation("sigmoid"), Join("bn+add", training=False)),
    Before(QUICK_GELU, Join("bn+relu", shape=(12, 3, 23, 25), channels_last=False)),
    Before(Activation("relu6"), Join("bn", shape=(40, 24), dtype=torch.float32)),
]


def away_from_ties(input, activation):
    """Zeros where fp32 and fp64 could round the activation's result to different neighbours."""
    exact = activation.apply(input.double())
    low, high = ((exact * factor).to(input.dtype) for factor in (1 - 2e-5, 1 + 2e-5))
    return input if input.dtype == torch.float32 else input.masked_fill_(low != high, 0)


def check(case, target):
    before, join, gap = case
    device, rank, channels = target.device, len(join.shape), join.shape[1]
    modules = [
        random_norm(rank, channels, device, join.training) for _ in range(join.words.count("bn"))
    ]
    tensors = [join.sample(device, gap=gap) for _ in range(1 + ("add" in join.words))]
    away_from_ties(tensors[0], before)
    stock = copy.deepcopy(torch.nn.ModuleList(modules)).double()
    wide = [tensor.requires_grad_().detach().double().requires_grad_() for tensor in tensors]
    exact = before.apply(wide[0])
    value = stock[0](exact + (exact.to(join.dtype) - exact).detach())
    if wide[1:]:
        value = value + (stock[1](wide[1]) if stock[1:] else wide[1])
    expected, safe = (
        stock_activation(value, join.activation),
        away_from_kinks(value, join.activation),
    )
    pool = Window((3, 3), (2, 2), (1, 1)) if "maxpool" in join.words else None
    if pool:
        expected, index = F.max_pool2d(expected, *pool[:3], return_indices=True)
        safe = safe.flatten(2).gather(2, index.flatten(2)).view_as(index)
    grads = [join.sample(device, expected.shape) for _ in range(1 + join.twin)]
    grads = [grad.mul_(4).round_().div_(4).mul_(safe) for grad in grads]
    expected.backward(sum(grads).double())

    call = *[*tensors, None][:2], tuple(map(read_norm, modules)), parse_activation(join.activation)
    with cudnnfuse.record() as ran:
        results = routing.normalize(*call, pool, join.twin, input_activation=before)
        results = results if join.twin else [results]
        torch.autograd.backward(results, grads)
    target.assert_ran(ran)
    assert [plan.pattern for plan in ran] == [f"{before.word}+{join.pattern}"] * 2

    assert_rounded_once(results[0], expected, "output")
    for tensor, wanted in zip(tensors, wide, strict=True):
        assert_rounded_once(tensor.grad, wanted.grad, "gradient")
    for module, reference in zip(modules, stock, strict=True):
        assert_rounded_once(module.weight.grad, reference.weight.grad, "weight.grad")
        assert_rounded_once(module.bias.grad, reference.bias.grad, "bias.grad")
        assert_rounded_once(module.running_mean, reference.running_mean, "running_mean")
        assert_rounded_once(module.running_var, reference.running_var, "running_var")


@pytest.mark.parametrize("case", QUICK + OTHERS, ids=str)
def test_on_each_backend(target, case):
    check(case, target)


@pytest.mark.parametrize(
    ("kernels", "case"), on_the_kernels(QUICK, OTHERS), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_every_schedule_is_right_and_stays_in_bounds(kernels, case, monkeypatch):
    rng = random.Random(str(case))
    for barrier in barriers_of(kernels.device):
        monkeypatch.setattr(plans, "default_schedule", random_schedules(barrier, rng))
        clear_plans()
        check(case, kernels)


def fused(input, weight):
    norms = (Norm("batch", weight, eps=1e-5),)
    return routing.normalize(input, None, norms, SILU, input_activation=QUICK_GELU)


def stock(input, weight):
    activated = input * torch.sigmoid(1.702 * input)
    return F.silu(F.batch_norm(activated, None, None, weight, training=True))


@pytest.fixture
def leaves():
    shapes = (4, 3, 2, 2), (3,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_second_derivatives(leaves):
    assert torch.autograd.gradcheck(fused, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, leaves)


def test_a_function_transform_runs_the_activation_first(leaves):
    grads = [torch.func.grad(lambda *x, f=f: f(*x).sum())(*leaves) for f in (fused, stock)]
    torch.testing.assert_close(*grads)


def test_a_checkpoint_may_recompute_outside_the_dispatch_mode_that_forward_ran_in(leaves):
    with cudnnfuse.record() as ran:
        with FlopCounterMode(display=False):
            output = checkpoint(fused, *leaves, use_reentrant=False)
        grads = torch.autograd.grad(output.sum(), leaves)
    assert {plan.pattern for plan in ran} == {f"{QUICK_GELU.word}+bn+silu"}
    torch.testing.assert_close(grads, torch.autograd.grad(stock(*leaves).sum(), leaves))
