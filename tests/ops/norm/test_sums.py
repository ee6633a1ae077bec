"""A norm that does the add before it, against fp64 under every kind of schedule."""

import copy
import random
from dataclasses import replace

import pytest
import torch

import cudnnfuse
from cudnnfuse._api import routing
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ops import parse_activation
from cudnnfuse._ops.norm import cuda as plans
from cudnnfuse._planning import clear_plans
from tests.support.oracle import assert_rounded_once, away_from_kinks, random_norm, stock_activation

from .test_joins import Join, on_the_kernels
from .test_kernels import barriers_of, guards, random_schedules  # noqa: F401

QUICK = [Join("add+bn+relu", twin=True)]
OTHERS = [
    Join("add+bn", shape=(8, 35, 5, 7), dtype=torch.float32),
    Join("add+bn+silu", training=False, dtype=torch.float16),
    Join("add+bn+relu", shape=(12, 3, 23, 25), channels_last=False),
    Join("add+bn+relu", shape=(21, 24, 7), channels_last=False, twin=True),
]


def check(join, target, gap=0):
    device = target.device
    norm = random_norm(len(join.shape), join.shape[1], device, join.training)
    addends = [join.sample(device, gap=each).requires_grad_() for each in (0, gap)]
    stock = copy.deepcopy(norm).double()
    wide = sum(addends).detach().double().requires_grad_()
    value = stock(wide)
    expected = [wide, *[stock_activation(value, join.activation)] * (1 + join.twin)]
    safe = away_from_kinks(value, join.activation)
    grads = [join.sample(device, gap=gap).mul_(4).round_().div_(4).mul_(safe) for _ in expected]
    torch.autograd.backward(expected, [grad.double() for grad in grads])

    with cudnnfuse.record() as ran:
        activation = parse_activation(join.activation)
        total, outputs = routing.normalize_sum(*addends, read_norm(norm), activation, join.twin)
        results = [total, *(outputs if join.twin else [outputs])]
        torch.autograd.backward(results, grads)
    target.assert_ran(ran)
    assert [plan.pattern for plan in ran] == [join.pattern] * 2

    assert torch.equal(total.double(), wide)
    for result, wanted in zip(results, expected, strict=True):
        assert result.stride() == wide.stride()
        assert_rounded_once(result, wanted, "output")
    for addend in addends:
        assert_rounded_once(addend.grad, wide.grad, "gradient")
    assert_rounded_once(norm.weight.grad, stock.weight.grad, "weight.grad")
    assert_rounded_once(norm.bias.grad, stock.bias.grad, "bias.grad")
    assert_rounded_once(norm.running_var, stock.running_var, "running_var")
    assert norm.num_batches_tracked == stock.num_batches_tracked


@pytest.mark.parametrize("join", QUICK + OTHERS, ids=str)
def test_on_each_backend(target, join):
    check(join, target)


@pytest.mark.parametrize(
    ("kernels", "join"), on_the_kernels(QUICK, OTHERS), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_every_schedule_is_right_and_stays_in_bounds(kernels, join, monkeypatch):
    rng = random.Random(str(join))
    for barrier in barriers_of(kernels.device):
        monkeypatch.setattr(plans, "default_schedule", random_schedules(barrier, rng))
        clear_plans()
        check(join, kernels)


@pytest.mark.parametrize(
    ("kernels", "training"), on_the_kernels([], [True, False]), indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_slices(kernels, training):
    check(replace(QUICK[0], training=training), kernels, gap=8)
