"""Bare convolutions on plans that are built straight from cuDNN's heuristics."""

import gc
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from cudnnfuse._ops.conv import choice, heuristic
from cudnnfuse._planning import with_changing_sizes
from cudnnfuse._runtime.cudnn import convolution, descriptors
from tests.ops.conv.cases import LAYERS, PASSES, assert_right, drawn, operands, planned, results

pytestmark = pytest.mark.gpu

FLAT = [name for name in LAYERS if name != "3-D"]
# The first engines for some dgrads all use tensor cores, so torch plans those if TF32 is off.
WITHOUT_DGRAD = ["fprop", "wgrad"]
changing = with_changing_sizes(planned)


@pytest.fixture(autouse=True)
def executed(monkeypatch):
    """The passes that have run on such a plan, and not on torch's call."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    patterns, execute = [], heuristic.HeuristicConvolution._execute

    def noting(convolution, kind, tensors):
        if has_run := execute(convolution, kind, tensors):
            patterns.append(kind.pattern)
        return has_run

    monkeypatch.setattr(heuristic.HeuristicConvolution, "_execute", noting)
    monkeypatch.setattr(heuristic, "CALLS_TO_REPAY_PLANNING", math.inf)
    choice._passes_for.cache_clear()
    yield patterns
    choice._passes_for.cache_clear()


def usual_case():
    return operands("3x3", "channels_last", "cuda", torch.bfloat16)


def assert_same_bits_as_torch(case):
    actual, stock = (results(call, *case) for call in (changing, nn.Module.__call__))
    torch.testing.assert_close(actual, stock, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["channels_last", "sliced"])
@pytest.mark.parametrize("name", FLAT)
def test_every_pass_matches_fp64(name, layout, dtype, executed):
    case = operands(name, layout, "cuda", dtype)
    assert_right(results(changing, *case), *case)
    assert executed == PASSES or (dtype == torch.float32 and executed == WITHOUT_DGRAD)


def test_tf32_is_used_only_while_it_is_allowed(monkeypatch, executed):
    case = operands("3x3", "channels_last", "cuda", torch.float32)
    for is_allowed in False, True, False:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
        assert_right(results(changing, *case), *case, rounding=2e-3 if is_allowed else None)
    assert [x for x in executed if x != "dgrad"] == 3 * WITHOUT_DGRAD


@pytest.mark.parametrize("seed", range(4))
def test_random_layers_give_the_bits_of_torch_s_engine(seed, monkeypatch, executed):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    draw, layers = random.Random(seed).choice, 25
    for _ in range(layers):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", draw([False, True]))
        groups, size, dilation = draw([1, 1, 2, 8]), draw([1, 1, 3, 3, 5]), draw([1, 1, 2])
        channels, filters = (groups * draw([3, 8, 20, 32, 64]) for _ in range(2))
        geometry = size, draw([1, 2]), dilation * (size // 2), dilation, groups
        dtype = draw([torch.float16, torch.bfloat16, torch.float32])
        options = {"device": "cuda", "dtype": dtype}
        conv = nn.Conv2d(channels, filters, *geometry, bias=draw([False, True]), **options)
        shape = draw([1, 2, 16]), channels, draw([1, 7, 20, 56]), draw([3, 9, 40])
        input = drawn(shape, "channels_last", **options)
        grad = drawn(conv(input).shape, draw(["channels_last", "channels_first"]), **options)
        assert_same_bits_as_torch((conv, input, grad))
    assert len(executed) >= 0.9 * layers * len(PASSES)  # Some engines are left to torch.


@pytest.mark.parametrize(
    "cause", ["channels_first", "volumes", "depthwise", "benchmark", "disabled", "errata"]
)
def test_what_is_left_to_torch(cause, monkeypatch, executed):
    monkeypatch.setitem(LAYERS, "depthwise", (lambda: nn.Conv2d(8, 8, 3, groups=8), (2, 8, 6, 5)))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", cause == "benchmark")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cause != "disabled")
    for name, each in convolution.PASSES.items() if cause == "errata" else ():
        faulty = each._replace(errata=dict.fromkeys(range(1000)))
        monkeypatch.setitem(convolution.PASSES, name, faulty)
    name = {"volumes": "3-D", "depthwise": "depthwise"}.get(cause, "3x3")
    layout = cause if cause == "channels_first" else "channels_last"
    case = operands(name, layout, "cuda", torch.float32)
    assert_right(results(changing, *case), *case)
    assert not executed


def test_a_misaligned_input_is_left_to_torch(executed):
    conv, input, grad = usual_case()
    shifted = input.new_empty(input.numel() + 1).as_strided(input.shape, input.stride(), 1)
    case = conv, shifted.copy_(input), grad
    assert_right(results(changing, *case), *case)
    assert executed == ["dgrad"]


def test_a_negated_view_is_left_to_torch(executed):
    conv, input, grad = usual_case()
    assert_right(results(changing, conv, input, torch._neg_view(-grad)), conv, input, grad)
    assert executed == ["fprop"]


@pytest.mark.parametrize("status", [3000, 5000])
def test_torch_takes_over_for_good_if_a_first_launch_fails(status, monkeypatch, executed):
    case, launches = usual_case(), []
    monkeypatch.setattr(descriptors.library(), "execute", lambda *x: launches.append(x) or status)
    for _ in range(2):
        assert_right(results(changing, *case), *case)
    assert not executed and len(launches) == len(PASSES)


def test_torch_takes_over_if_the_workspace_does_not_fit(monkeypatch, executed):
    build = convolution.ConvolutionPlan.__init__

    def with_huge_workspace(plan, *args):
        build(plan, *args)
        plan._workspace_bytes = 1 << 44

    monkeypatch.setattr(convolution.ConvolutionPlan, "__init__", with_huge_workspace)
    assert_right(results(changing, *(case := usual_case())), *case)
    assert not executed


def test_a_later_launch_that_fails_raises(monkeypatch):
    results(changing, *usual_case())
    monkeypatch.setattr(descriptors.library(), "execute", lambda *_: 5000)
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_EXECUTION_FAILED"):
        results(changing, *usual_case())


def test_new_threads_share_a_plan_on_their_own_streams(executed):
    conv, input, _ = operands("3x3", "channels_last", "cuda", torch.float16)
    conv.to(memory_format=torch.channels_last).requires_grad_(False)
    expected, streams = conv(input), [torch.cuda.Stream() for _ in range(3)]
    changing(conv, input)
    torch.cuda.synchronize()

    def convolve(stream):
        with torch.cuda.stream(stream):
            return [changing(conv, input) for _ in range(20)]

    with ThreadPoolExecutor(4) as threads:
        outputs = [x for each in threads.map(convolve, [None, *streams]) for x in each]
    torch.cuda.synchronize()
    assert len(executed) == 81 and all(torch.equal(x, expected) for x in outputs)


def test_another_thread_launches_during_a_capture(executed):
    conv, input, _ = operands("grouped", "channels_last", "cuda", torch.float16)
    conv.to(memory_format=torch.channels_last).requires_grad_(False)
    expected, stream = conv(input), torch.cuda.Stream()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(changing, conv, input).result()
        changing(conv, input)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            captured = changing(conv, input)
            eager = thread.submit(changing, conv, input).result()
    assert torch.equal(eager, expected)
    graph.replay()
    assert torch.equal(captured, expected) and len(executed) == 4


def test_a_cuda_graph_outlives_the_cache_of_plans(executed):
    case = usual_case()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        results(changing, *case)
    choice._passes_for.cache_clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        actual = results(changing, *case)
    choice._passes_for.cache_clear()
    gc.collect()
    graph.replay()
    assert_right(actual, *case)
    assert executed == 2 * PASSES
