"""Which passes get a plan, and for what problem. A stand-in computes what cuDNN would."""

from pathlib import Path

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._ops.conv import bare
from cudnnfuse._planning import Settings, clear_plans, tuned, tuning
from cudnnfuse._runtime import Refusal, store
from cudnnfuse._runtime.cudnn.builder import uid_of
from cudnnfuse._runtime.cudnn.engines import operation_graph
from cudnnfuse._warmup import rows
from cudnnfuse._warmup.manifest import read_manifest, write_manifest
from tests.ops.conv.cases import (
    LAYERS,
    PASSES,
    assert_right,
    drawn,
    operands,
    planned,
    problems_of,
    results,
)

LAYOUTS = ["channels_last", "channels_first", "sliced"]


def case(name="3x3", layout="channels_last"):
    return operands(name, layout, "cpu", torch.float32)


def ran(*case, backend="cudnn", **options):
    with cudnnfuse.use_backend(backend, **options), cudnnfuse.record() as plans:
        actual = results(planned, *case)
    assert_right(actual, *case)
    return plans


def backends(plans):
    return {plan.pattern: plan.backend for plan in plans}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_is_planned_and_its_graph_validates(engines, name, layout, tmp_path):
    cudnn = pytest.importorskip("cudnn")
    h100 = cudnn.create_device_properties((Path(__file__).parents[1] / "h100.json").read_text())
    assert backends(ran(*case(name, layout))) == dict.fromkeys(PASSES, "cudnn")
    problems = problems_of(*case(name, layout))
    assert problems == engines
    for problem in problems:
        described = problem.backend("cudnn").graph(problem)
        graph = operation_graph(described, device_property=h100, sm_version=90)
        for tensor, (shape, strides) in problem.layouts.items():
            node = graph.find_tensor(uid_of(tensor))
            assert (tuple(node.dim), tuple(node.stride)) == (shape, strides)
    write_manifest(problems, tmp_path / "job.toml", "")
    assert set(read_manifest(tmp_path / "job.toml", torch.device("cpu"))) == set(problems)


ROW = {"op": "convolution", "shape": [2, 8, 4, 6, 5], "dtype": "bf16", "memory_format": "ndhwc"}
WINDOW = {"size": 3, "filters": 16}


def test_a_row_stands_for_three_passes_unless_it_names_fewer():
    def passes(**keys):
        found = rows.problems_of(ROW | {"convolution": WINDOW} | keys, torch.device("cpu"))
        return [problem.pattern for problem in found]

    assert passes() == PASSES
    assert passes(direction="backward") == ["dgrad", "wgrad"]
    assert passes(gradient_of="weight") == ["fprop", "wgrad"]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"convolution": WINDOW | {"size": [3, 3]}}, "a depth, a height and a width"),
        ({"convolution": WINDOW | {"size": 5}}, "larger than the padded input"),
        ({"shape": [2, 8, 9]}, "needs images or volumes"),
        ({"shape": [1 << 24, 8, 4, 6, 5]}, "fewer than 2"),
        ({"tf32": True}, "tf32 needs the dtype float32"),
        ({"gradient_of": "bias"}, "unknown operand"),
    ],
)
def test_a_bad_row_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        rows.problems_of(ROW | {"convolution": WINDOW} | keys, torch.device("cpu"))


def test_operands_that_cudnn_cannot_read_are_copied(engines):
    conv, input, grad = case(layout="channels_first")
    misaligned = drawn((3, 17, 9, 11), "channels_last", dtype=input.dtype)[:, 1:]
    conv.weight.data = torch.randn(conv.weight.numel() + 1)[1:].view_as(conv.weight)
    assert backends(ran(conv, misaligned, grad[:1].expand_as(grad))) == dict.fromkeys(
        PASSES, "cudnn"
    )
    assert backends(ran(conv, input, grad)) == dict.fromkeys(PASSES, "cudnn")


def test_torch_keeps_a_call_whose_weight_sets_the_format(engines):
    conv, input, grad = case(layout="channels_first")
    assert ran(conv.to(memory_format=torch.channels_last), input, grad) == []


def test_a_saved_tensor_that_a_hook_has_resized_gets_torch_s_error(engines):
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x[:1], lambda x: x)
    with cudnnfuse.use_backend("cudnn"), hooks, pytest.raises(RuntimeError):
        results(planned, *case())
    assert [each.pattern for each in engines] == ["fprop"]


@pytest.mark.parametrize("backend", ["auto", "cuda", "torch"])
def test_an_untuned_job_keeps_torch_s_node_and_builds_nothing(engines, backend):
    conv, input, _ = case()
    with cudnnfuse.use_backend(backend):
        assert planned(conv, input).grad_fn.name() == "ConvolutionBackward0"
    assert engines == []


@pytest.mark.parametrize("flag, value", [("enabled", False), ("benchmark", True)])
def test_flags_that_leave_the_call_to_torch(engines, monkeypatch, flag, value):
    monkeypatch.setattr(torch.backends.cudnn, flag, value)
    assert ran(*case()) == []


def test_flags_that_bar_engines(engines, monkeypatch):
    def barred():
        (notes,) = {frozenset(bare._graph(x._problem).barred_notes) for x in ran(*case())}
        assert {"DOWN_CONVERT_INPUTS", "RUNTIME_COMPILATION"} <= notes
        return notes & {"TENSOR_CORE", "NONDETERMINISTIC"}

    assert barred() == set()
    torch.use_deterministic_algorithms(True)
    try:
        assert barred() == {"NONDETERMINISTIC"}
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert barred() == {"TENSOR_CORE"}
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert barred() == {"TENSOR_CORE", "NONDETERMINISTIC"}


@pytest.mark.parametrize("when", ["__init__", "__call__"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_takes_over_from_a_refusal(engines, monkeypatch, when, layout):
    def refuse(*_):
        raise Refusal("CUDNN_STATUS_NOT_SUPPORTED: no engine")

    monkeypatch.setattr(bare.Engine, when, refuse)
    reasons = [(plan.backend, plan.reason) for plan in ran(*case(layout=layout))]
    assert reasons == [("torch", "cuDNN refused: CUDNN_STATUS_NOT_SUPPORTED: no engine")] * 3


def test_torch_takes_over_from_a_plan_that_may_not_be_built(engines, monkeypatch):
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    monkeypatch.setattr(bare, "Engine", lambda *_: store.check_may_build("its plan"))
    builds, plans = cudnnfuse.cache_info().builds, ran(*case())
    assert backends(plans) == dict.fromkeys(PASSES, "torch")
    assert all("was not warmed up" in plan.reason for plan in plans)
    assert cudnnfuse.cache_info().builds == builds


@pytest.fixture
def tune(engines, monkeypatch):
    """Tunes each problem, where torch takes 100 us and cuDNN's two engines take the given times."""

    def tune(problems, *microseconds):
        class Timer:
            def __init__(self, problem):
                self.times = iter([100.0, *microseconds])

            def microseconds(self, plan):
                return next(self.times)

        monkeypatch.setattr(tuning, "Timer", Timer)
        monkeypatch.setattr(bare, "_candidates", lambda *_: [{"engine": 0}, {"engine": 1}])
        return [tuning.tune(problem, Settings()).winner for problem in problems]

    return tune


def test_auto_runs_only_the_passes_that_tuning_found_faster(tune, monkeypatch, tmp_path):
    fprop, dgrad, wgrad = problems_of(*case())
    winners = tune([fprop, wgrad], 110.0, 80.0) + tune([dgrad], 99.0, 120.0)
    expected = [("cudnn", {"engine": 1})] * 2 + [("torch", None)]
    assert [(each.backend, each.knobs) for each in winners] == expected
    (tmp_path / "choices.toml").write_text(tuned.as_toml(winners))
    assert tuned.read_file(tmp_path / "choices.toml") == winners

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    plans = ran(*case(), backend="auto", cooperative=False)  # as in a job of several ranks
    assert backends(plans) == {"fprop": "cudnn", "wgrad": "cudnn"}
    assert {plan.reason for plan in plans} == {"tuned (cache): 80.0 us"}
    assert ran(*case(), backend="auto", tuned=False) == []
    assert ran(*case(layout="channels_first"), backend="auto") == []

    tune([fprop], 105.0, 105.0)
    assert backends(ran(*case(), backend="auto")) == {"wgrad": "cudnn"}
    monkeypatch.setattr(tuned, "cudnn_version", lambda: "another")
    clear_plans()
    assert ran(*case(), backend="auto") == []


def test_torch_s_call_is_timed_under_the_problem_s_flags(engines, monkeypatch):
    problem = problems_of(*case())[0].replace(tf32=False, deterministic=True)
    monkeypatch.setattr(bare, "in_torch", lambda *_: bare.Flags.now(torch.float32))
    assert problem.backend("torch").forward(problem, None).run() == (False, True)
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic) == (True, False)


def test_tuning_drops_an_engine_that_is_wrong(tune, monkeypatch):
    def one_short(engine, named, real=bare.Engine.__call__):
        real(engine, named)
        named[engine.problem.result][-1, -1, -1, -1] += 1 / 256

    monkeypatch.setattr(bare.Engine, "__call__", one_short)
    assert {each.backend for each in tune(problems_of(*case("3x3", "sliced")), 1.0, 1.0)} == {
        "torch"
    }


def test_second_derivatives(engines):
    conv, input, _ = case("3-D")

    def penalised(call):
        output = call(conv, input.requires_grad_())
        (grad,) = torch.autograd.grad(output.square().sum(), input, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), conv.weight)

    with cudnnfuse.use_backend("cudnn"):
        torch.testing.assert_close(
            penalised(planned), penalised(nn.Module.__call__), rtol=1e-4, atol=1e-2
        )
