"""Once sizes have changed, torch's call plans no convolution of a region."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import cudnnfuse
from benchmarks.networks import SplitBlock
from cudnnfuse._ops.conv import choice, heuristic, rules
from cudnnfuse._planning import current_settings, with_changing_sizes
from cudnnfuse._rewrite.replay.lists.instance import ListInstance
from cudnnfuse._rewrite.rules import convolutions
from cudnnfuse._runtime.cudnn.convolution import ConvolutionPlan
from tests.ops.conv.cases import drawn, operands, planned, results
from tests.rewrite.conv_norm.mixed import assert_as_exact, images, randomised, stage, step
from tests.rewrite.twins import Net

SHAPES = (8, 8, 12, 12), (8, 8, 14, 10), (6, 8, 9, 16)


@pytest.fixture
def passes(device, monkeypatch):
    """The pattern of each pass that was given a heuristic plan. On the CPU, torch stands in."""
    patterns, run = [], heuristic.HeuristicConvolution._run

    def noting(passes, kind, *operands):
        patterns.append(kind.pattern)
        if device == "cuda":
            return run(passes, kind, *operands)
        return kind(**passes.problem.values()).reference_plan().run(*operands)

    monkeypatch.setattr(heuristic.HeuristicConvolution, "_run", noting)
    heuristic._calls.cache_clear()
    choice._passes_for.cache_clear()
    if device == "cpu":
        monkeypatch.setattr(heuristic, "_is_available", lambda device: True)
        monkeypatch.setattr(heuristic, "Convolution", lambda *_: None)
        monkeypatch.setattr(convolutions, "is_nvidia", lambda device: True)
    yield patterns
    choice._passes_for.cache_clear()


def head():
    def body(net, x):
        return net.last(F.silu(net.a(net.conv(x)))).relu_()

    return Net(body, last=nn.Conv2d(8, 16, 3, padding=1))


def with_checkpoint():
    def body(net, x):
        return checkpoint(net.block, net.a(x), use_reentrant=False)

    return Net(body, block=head().eval())  # Stock would update its statistics twice.


def with_shared_head():
    def body(net, x):
        return net.conv(x := net.a(x).relu()), net.conv(F.max_pool2d(x, 2))

    return Net(body)


MODELS = {
    "biases": head,
    "bottlenecks": lambda: nn.Sequential(*stage(8, 8, 2)),
    "frozen": lambda: nn.Sequential(*stage(8, 8, 1, FrozenBatchNorm2d)),
    "slices": lambda: SplitBlock(8, 32, 1),
    "checkpoint": with_checkpoint,
    "shared": with_shared_head,
}


def on(device, model):
    return randomised(model).to(device, memory_format=torch.channels_last)


def check_sizes(model, device, shapes=SHAPES, call=lambda model: model):
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    cudnnfuse.fuse(model)
    for shape in shapes:
        input = images(device, shape)
        actual, expected = (step(each, input, call(each)) for each in (model, stock))
        assert_as_exact(actual, expected, step(exact, input.double(), call(exact)))
        assert actual["output 0"].stride() == expected["output 0"].stride()


@pytest.mark.parametrize("name", MODELS)
def test_results_are_as_exact_as_stock_s(device, passes, name):
    check_sizes(model := on(device, MODELS[name]()), device)
    assert {"dgrad", "wgrad"} <= set(passes)  # On the CPU, a fused op's reference runs forward.
    if device == "cuda":
        with profile(activities=[ProfilerActivity.CPU]) as run:
            step(model, images(device, (4, 8, 18, 22)))
        assert not [x.name for x in run.events() if x.name.startswith("aten::convolution")]


def test_a_second_derivative(device, passes):
    def with_penalty(model):
        def call(input):
            output = model(input)
            (grad,) = torch.autograd.grad(output.float().square().sum(), input, create_graph=True)
            return output, grad

        return call

    check_sizes(on(device, head()), device, SHAPES[:2], with_penalty)
    assert passes


@pytest.mark.parametrize("name", ["checkpoint", "shared"])
def test_a_size_that_keeps_running_op_by_op_goes_to_torch(device, passes, name, monkeypatch):
    """The change comes between a forward pass and its recomputation."""
    monkeypatch.setenv("CUDNNFUSE_REPLAY", "0")
    monkeypatch.setattr(heuristic, "CALLS_TO_REPAY_PLANNING", 3)
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 1 << 40)  # Torch then adds the biases.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    check_sizes(model := on(device, MODELS[name]()), device, [SHAPES[0], *[SHAPES[1]] * 3])
    passes.clear()
    input = images(device, SHAPES[1])
    on_torch = step(model, input)
    assert not passes
    heuristic._calls.cache_clear()
    on_plans = step(model, input)
    assert passes
    for key in (key for key in on_torch if device == "cuda" and key.endswith(("grad", " 0"))):
        torch.testing.assert_close(on_plans[key], on_torch[key], rtol=0, atol=0)


def test_a_bias_s_gradient_is_summed_in_the_layout_that_it_came_in(device, passes):
    """Torch and the side stream sum it so. Sums in 16 bits would differ too seldom to show it."""
    conv, input, _ = operands("3x3", "channels_last", device, torch.float32)
    conv.bias = nn.Parameter(torch.zeros(conv.out_channels, device=device))
    grad = drawn(conv(input).shape, "channels_first", device=device)
    *_, bias_grad = results(with_changing_sizes(planned), conv, input, grad)
    assert "wgrad" in passes
    assert torch.equal(bias_grad, grad.sum((0, 2, 3)))


def test_a_fixed_size_is_left_to_torch(device, passes):
    check_sizes(on(device, head()), device, SHAPES[:1] * 2)
    assert not passes


def test_a_size_shares_its_other_plans_with_fixed_traces(device, passes):
    model = on(device, head())
    step(cudnnfuse.fuse(copy.deepcopy(model)), images(device, SHAPES[2]))
    check_sizes(model, device, SHAPES[:2])
    before = cudnnfuse.cache_info()
    step(model, images(device, SHAPES[2]))
    assert cudnnfuse.cache_info().size == before.size


def test_an_error_leaves_later_calls_as_they_were(device, passes, monkeypatch):
    check_sizes(model := on(device, head()), device, SHAPES[:2])
    monkeypatch.setattr(heuristic.HeuristicConvolution, "_run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(model, images(device, SHAPES[2]))
    assert not current_settings().sizes_change


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["biases", "bottlenecks", "frozen", "slices"])
def test_graphs_and_launch_lists_change_no_bit(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model = on("cuda", MODELS[name]())
    twin = cudnnfuse.fuse(copy.deepcopy(model), replay=False)
    cudnnfuse.fuse(model, replay=True)
    listed, run = [], ListInstance.run
    monkeypatch.setattr(ListInstance, "run", lambda *args: listed.append(1) or run(*args))
    for shape in [SHAPES[0], *SHAPES[1:] * 13]:
        input = images("cuda", shape)
        with cudnnfuse.record() as plans:
            actual = step(model, input)
        torch.testing.assert_close(actual, step(twin, input), rtol=0, atol=0)
    assert any(plan.replayed for plan in plans)
    assert listed


@pytest.mark.gpu
def test_graphs_keep_their_plans_for_as_long_as_they_live():
    model, input = cudnnfuse.fuse(on("cuda", head()), replay=True), images("cuda", SHAPES[1])
    choice._passes_for.cache_clear()
    others = count_plans()
    for each in [images("cuda", SHAPES[0]), *[input] * 7]:
        step(model, each)
    choice._passes_for.cache_clear()
    assert count_plans() > others
    cudnnfuse.unfuse(model)
    assert count_plans() == others


def count_plans():
    gc.collect()
    return sum(type(each) is ConvolutionPlan for each in gc.get_objects())
