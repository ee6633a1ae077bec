"""With symbolic sizes a trace takes shortcuts to its examples, which must be those of torch."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

import cudnnfuse
from cudnnfuse._rewrite import dynamo
from cudnnfuse._rewrite.capture import shape_propagation, tracer

CHANNELS = 6


def channels_last(*shape):
    return torch.empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1).clone()


DENSE = {
    "channels-first": torch.empty(3, CHANNELS, 5, 7),
    "channels-last": channels_last(3, CHANNELS, 5, 7),
    "volumes": channels_last(3, CHANNELS, 4, 5, 7),
    "sequences": channels_last(3, CHANNELS, 5),
    "vectors": torch.empty(3, CHANNELS),
}
OTHERS = {
    "one sample": channels_last(1, CHANNELS, 5, 7),
    "one row": channels_last(3, CHANNELS, 1, 7),
    "transposed": torch.empty(3, CHANNELS, 5, 7).mT.clone(),
    "sliced": channels_last(3, 2 * CHANNELS, 5, 7)[:, :CHANNELS].detach(),
}
INPUTS = DENSE | OTHERS


def while_tracing():
    return tracer.Trace(None, nn.Identity)._patched(tracer.new_history())


def propagate(function, real, context=nullcontext):
    """The result for a fake of `real` with symbolic sizes, but for its channels, and the mode."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    sizes = [DimDynamic.STATIC if axis == 1 else DimDynamic.DYNAMIC for axis in range(real.dim())]
    symbols = StatelessSymbolicContext(dynamic_sizes=sizes)
    x = mode.from_tensor(real, source=LocalSource("x"), symbolic_context=symbols)
    with context(), mode, enable_python_dispatcher():
        return function(x), mode


def facts(tensor):
    sizes = [list(map(dynamo.expression, each)) for each in (tensor.shape, tensor.stride())]
    return *sizes, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf


def batch_norm(x, training=True, has_statistics=True, channels=CHANNELS, device=None):
    vector = partial(torch.ones, channels, device=device or x.device)
    statistics = (vector(), vector()) if has_statistics else (None, None)
    return F.batch_norm(x, *statistics, vector(requires_grad=True), vector(), training)


@pytest.fixture
def shortcuts(monkeypatch):
    """The input of each batch norm that was not decomposed for its own sizes."""
    found, results = [], shape_propagation._batch_norm_results

    def noting(mode, norm, input, *args):
        found.append(input)
        return results(mode, norm, input, *args)

    monkeypatch.setattr(shape_propagation, "_batch_norm_results", noting)
    return found


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("options", [{}, {"training": False}, {"has_statistics": False}], ids=str)
def test_a_batch_norm_has_the_example_that_torch_finds(name, options, device, shortcuts):
    real, norm = INPUTS[name], partial(batch_norm, **options)
    real = torch.empty_strided(real.shape, real.stride(), dtype=torch.bfloat16, device=device)
    (ours, _), (stock, _) = propagate(norm, real, while_tracing), propagate(norm, real)
    assert facts(ours) == facts(stock)
    if device == "cpu":  # For cuDNN, torch first makes the input dense.
        assert len(shortcuts) == (name in DENSE)


def test_the_channels_may_be_symbolic_too(shortcuts):
    def norm(x):
        x = x.new_empty(x.shape[0], x.shape[2], x.shape[3])
        return F.batch_norm(x, None, None, x.new_ones(x.shape[1]), training=True)

    real = DENSE["channels-first"]
    assert facts(propagate(norm, real, while_tracing)[0]) == facts(propagate(norm, real)[0])
    assert len(shortcuts) == 1


def test_cudnn_s_operator_takes_the_shortcut(shortcuts):
    def norm(x):
        vectors = (torch.ones(CHANNELS) for _ in range(4))
        return list(map(facts, torch.cudnn_batch_norm(x, *vectors, True, 0.1, 1e-5)))

    real = DENSE["channels-last"].half()
    assert propagate(norm, real, while_tracing)[0] == propagate(norm, real)[0]
    assert len(shortcuts) == 1


def test_a_side_that_could_be_one_is_guarded():
    def halved(x):
        return batch_norm(x.new_empty(x.shape[0], CHANNELS, x.shape[2] // 2, x.shape[3]))

    for context in (nullcontext, while_tracing):
        result, mode = propagate(halved, DENSE["channels-first"], context)
        (side,) = dynamo.expression(result.shape[2]).free_symbols
        for size, fits in ((3, False), (4, True), (9, True)):
            guards = [each.expr.subs(side, size) for each in mode.shape_env.guards]
            assert (False not in guards) == fits


@pytest.mark.parametrize("options", [{"channels": CHANNELS + 1}, {"device": "meta"}], ids=str)
def test_a_bad_batch_norm_still_raises(options):
    for context in (nullcontext, while_tracing):
        with pytest.raises(RuntimeError):
            propagate(partial(batch_norm, **options), DENSE["channels-last"], context)


def on_a_gpu(x):
    """A fake tensor needs no real GPU."""
    return torch.empty_strided(x.shape, x.stride(), dtype=torch.float16, device="cuda")


def convolution(x, window=3, filters=12, groups=1, is_last=False, channels=CHANNELS, **settings):
    shape = filters, channels // groups, *[window] * (x.dim() - 2)
    weight = on_a_gpu(channels_last(*shape) if is_last else torch.empty(shape))
    return getattr(F, f"conv{x.dim() - 2}d")(on_a_gpu(x), weight, groups=groups, **settings)


CONVOLUTIONS = [
    {"padding": 1},
    {"stride": 2, "padding": 2, "is_last": True},
    {"window": 2, "dilation": 2},
    {"window": 1, "filters": 1},
    {"window": 4, "stride": 2, "padding": 0},
    {"groups": CHANNELS, "filters": CHANNELS, "padding": 1},
]
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="torch was built without CUDA")


@needs_cuda_build
@pytest.mark.parametrize("name", [name for name in INPUTS if name not in ("vectors", "one row")])
@pytest.mark.parametrize("settings", CONVOLUTIONS, ids=str)
def test_a_convolution_has_the_example_that_torch_finds(name, settings):
    def as_traced(tensor):
        return list(map(dynamo.usual, tensor.stride())), facts(tensor)[0], *facts(tensor)[2:]

    real, convolve = INPUTS[name], partial(convolution, **settings)
    (ours, _), (stock, _) = propagate(convolve, real, while_tracing), propagate(convolve, real)
    assert as_traced(ours) == as_traced(stock)


@needs_cuda_build
def test_torch_s_choice_of_a_depthwise_kernel_adds_no_guard():
    def fits(context):
        convolve = partial(convolution, **CONVOLUTIONS[-1])
        _, mode = propagate(convolve, DENSE["channels-first"], context)
        guards = [each.expr for each in mode.shape_env.guards]
        return all(x.subs(dict.fromkeys(x.free_symbols, 4000)) for x in guards)

    assert fits(while_tracing)
    assert not fits(nullcontext)


@needs_cuda_build
@pytest.mark.parametrize("settings", [{"channels": CHANNELS + 1}, {"window": 6}], ids=str)
def test_a_bad_convolution_still_raises(settings):
    with pytest.raises(RuntimeError):
        propagate(partial(convolution, **settings), DENSE["channels-last"], while_tracing)


def test_views_and_decompositions_have_the_examples_that_torch_finds():
    def block(x):
        first, second = x.chunk(2, 1)
        total = first + F.silu(second)
        shares = [dynamo.storage_id(each) == dynamo.storage_id(x) for each in (second, total)]
        results = second, total, torch.cat([first, total], 1), F.group_norm(x, 2), x.flatten(2)
        return shares, second.storage_offset(), list(map(facts, results))

    real = DENSE["channels-last"].bfloat16()
    assert propagate(block, real, while_tracing)[0] == propagate(block, real)[0]


def test_only_the_outermost_operator_is_cached_and_no_view():
    def cached(function, context):
        _, mode = propagate(function, DENSE["channels-last"], context)
        assert mode.cache_enabled
        return len(mode.shape_env.fake_tensor_cache)

    assert cached(F.hardswish, nullcontext) > cached(F.hardswish, while_tracing) == 1
    assert cached(lambda x: x[:, :2], nullcontext) > cached(lambda x: x[:, :2], while_tracing) == 0


def test_the_second_trace_takes_the_shortcut(shortcuts):
    model = cudnnfuse.fuse(nn.Sequential(nn.Conv2d(3, CHANNELS, 3), nn.BatchNorm2d(CHANNELS)))
    for side, expected in ((8, 0), (10, 1), (13, 1)):
        model(torch.randn(2, 3, side, side + 1))
        assert len(shortcuts) == expected
