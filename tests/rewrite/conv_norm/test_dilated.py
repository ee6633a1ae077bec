"""`fuse` runs convolutions with a large dilation as GEMMs."""

import copy

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._warmup.models import Workload, predicted_problems
from tests.ops.conv.test_dilated import any_size, both_passes, ran  # noqa: F401
from tests.rewrite.conv_norm.mixed import (
    assert_as_exact,
    check,
    check_second_derivative,
    images,
    randomised,
    step,
)
from tests.rewrite.replay import emulator
from tests.rewrite.replay.lists.conftest import runs  # noqa: F401
from tests.rewrite.twins import patterns

SHAPE = 5, 16, 15, 17

pytestmark = pytest.mark.usefixtures("any_size")


class Pyramid(nn.Module):
    """Two branches of an ASPP, and a third whose dilation is too small."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 8, 3, 1, x, x, bias=False), nn.BatchNorm2d(8), nn.SiLU())
            for x in (2, 12, 24)
        )
        randomised(self)

    def forward(self, x):
        x = x.sin()
        return torch.cat([branch(x) for branch in self.branches], 1)


def test_the_norms_after_them_stay_fused(device):
    plans = check(Pyramid(), images(device, SHAPE))
    assert patterns(plans) == {"dilated_conv": 2, "bn+silu+cat": 3}
    assert ran(plans) == sorted(both_passes(device) * 2, reverse=True)


def with_a_bias():
    return nn.Sequential(nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 8, 3, 1, 12, 12))


def test_each_size_is_decided_at_run_time(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_DILATED_PIXELS", 1000)
    model = with_a_bias().to(device, memory_format=torch.channels_last)
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    cudnnfuse.fuse(model)
    for sides, is_large in ((15, 17), True), ((13, 14), False), ((20, 13), True):
        input = images(device, (*SHAPE[:2], *sides))
        with cudnnfuse.record() as plans:
            actual = step(model, input)
        assert_as_exact(actual, step(stock, input), step(exact, input.double()))
        assert ran(plans) == both_passes(device) * is_large


def test_a_second_derivative(device):
    plans = check_second_derivative(with_a_bias(), images(device, SHAPE), lambda _, input: input)
    assert both_passes(device)[0] in ran(plans)


@pytest.mark.parametrize("replay", [True, False], ids=["graphs", "lists"])
def test_replay_changes_no_bit(device, replay, runs, monkeypatch):  # noqa: F811
    if device == "cpu":
        emulator.install(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    original, results = Pyramid().to(device, memory_format=torch.channels_last), []
    inputs = [images(device, SHAPE) for _ in range(8)]
    for is_allowed in ("0", "1"):
        monkeypatch.setenv("CUDNNFUSE_REPLAY", is_allowed)
        model = cudnnfuse.fuse(copy.deepcopy(original), replay=replay)
        results.append([])
        for input in inputs:
            with cudnnfuse.record() as plans:
                results[-1].append(copy.deepcopy(step(model, input)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert ran(plans) == sorted(both_passes(device) * 2, reverse=True)
    assert all(x.replayed for x in plans if x.op == "dilated_conv") if replay else runs


def test_a_dry_run_predicts_a_batch_of_several_chunks(monkeypatch):
    monkeypatch.setattr(rules, "MIN_DILATED_PIXELS", 100 * 15 * 17)
    workload = Workload(SHAPE[1:], torch.bfloat16, channels_last=True, training=True)
    problems = predicted_problems(with_a_bias(), workload, [101])
    found = [(each.direction, each.shape) for each in problems if each.op == "dilated_conv"]
    assert found == [("forward", (101, 8, 15, 17)), ("backward", (101, 8, 15, 17))]
