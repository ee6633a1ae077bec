"""Bare convolutions on cuDNN's real engines."""

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._planning import Settings, clear_plans
from cudnnfuse._planning.tuning import tune
from cudnnfuse._warmup.recording import listing_convolutions
from tests.ops.conv.cases import LAYERS, PASSES, assert_right, operands, planned, results

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_cudnn(*case):
    with cudnnfuse.use_backend("cudnn"), cudnnfuse.record() as plans:
        actual = results(planned, *case)
    assert [(x.pattern, x.backend) for x in plans] == [(x, "cudnn") for x in PASSES], plans
    return actual


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first", "sliced"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_matches_fp64(name, layout, dtype):
    case = operands(name, layout, "cuda", dtype)
    assert_right(on_cudnn(*case), *case)


def test_tf32_is_used_only_while_it_is_allowed(monkeypatch):
    case = operands("3x3", "channels_last", "cuda", torch.float32)
    assert_right(on_cudnn(*case), *case)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert_right(on_cudnn(*case), *case, rounding=2e-3)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_right(on_cudnn(*case), *case)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_deterministic_plans_repeat_every_bit(layout, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setitem(LAYERS, "long sums", (lambda: nn.Conv2d(8, 8, 3), (16, 8, 64, 64)))
    case = operands("long sums", layout, "cuda", torch.float32)
    first = on_cudnn(*case)
    for _ in range(3):
        assert all(map(torch.equal, on_cudnn(*case), first))


def test_plans_can_be_loaded_and_run_inside_a_capture():
    case = operands("3x3", "sliced", "cuda", torch.bfloat16)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        on_cudnn(*case)
    clear_plans()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        actual = on_cudnn(*case)
    clear_plans()
    case[1].neg_()
    graph.replay()
    assert_right(actual, *case)


@pytest.mark.parametrize("name, layout", [("3x3", "sliced"), ("3-D", "channels_first")])
def test_tuning_finds_every_engine_right(name, layout):
    with listing_convolutions(True) as problems:
        results(planned, *operands(name, layout, "cuda", torch.bfloat16))
    assert [problem.pattern for problem in problems] == PASSES
    for problem in problems:
        outcome = tune(problem, Settings())
        assert outcome.rejected == []
        assert outcome.timed >= 2
        assert 0 < outcome.winner.microseconds <= outcome.untuned_microseconds
