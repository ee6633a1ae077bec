"""Bare convolutions on cuDNN's real engines."""

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._planning import Settings, clear_plans, tuned
from cudnnfuse._planning.timing import Timer
from cudnnfuse._planning.tuning import tune
from cudnnfuse._runtime import BuildOptions
from tests.ops.conv.cases import (
    LAYERS,
    PASSES,
    assert_right,
    operands,
    planned,
    problems_of,
    results,
)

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


def test_torch_takes_over_from_a_tuned_engine_that_cudnn_refuses(monkeypatch):
    """A 3x3 convolution gets the engine that cuDNN lists only for a 1x1 one."""
    monkeypatch.setitem(LAYERS, "wide", (lambda: nn.Conv2d(256, 256, 3), (32, 256, 20, 20)))
    case = operands("wide", "channels_last", "cuda", torch.bfloat16)
    problem = problems_of(*case)[0]
    pointwise = problem.replace(window=problem.window._replace(size=(1, 1)))
    own, others = (x.backend("cudnn").candidates(x, BuildOptions()) for x in (problem, pointwise))
    knobs = next(x for x in others if all(x["engine"] != each["engine"] for each in own))
    gpu, version = tuned.gpu_name(problem.device), tuned.cudnn_version()
    tuned.store(tuned.Tuned(problem.fields(), gpu, "cudnn", knobs, 1.0, version))
    with cudnnfuse.record() as plans:
        actual = results(planned, *case)
    ((backend, reason),) = [(plan.backend, plan.reason) for plan in plans]
    assert backend == "torch"
    assert reason.startswith("cuDNN refused: ") and "NOT_SUPPORTED" in reason, reason
    assert torch.equal(actual[0], case[0](case[1]))


@pytest.mark.parametrize("name, layout", [("3x3", "sliced"), ("3-D", "channels_first")])
def test_the_engines_that_tuning_picks_match_fp64(name, layout, monkeypatch):
    def microseconds(timer, plan, real=Timer.microseconds):
        return real(timer, plan) + 1e6 * ("_torch_plan" in plan.run.__qualname__)

    monkeypatch.setattr(Timer, "microseconds", microseconds)
    case = operands(name, layout, "cuda", torch.bfloat16)
    for problem in problems_of(*case):
        outcome = tune(problem, Settings())
        assert outcome.timed > 1 + len(outcome.rejected)
    with cudnnfuse.record() as plans:
        assert_right(results(planned, *case), *case)
    assert [(x.pattern, x.backend) for x in plans] == [(x, "cudnn") for x in PASSES]
