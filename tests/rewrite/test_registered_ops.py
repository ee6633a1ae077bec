"""The public API under torch.compile, dispatch modes and export."""

import copy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import cudnnfuse
from cudnnfuse._api import registered
from cudnnfuse._autograd.library import describe
from cudnnfuse._ops import IDENTITY, RELU, Activation, Norm, Window
from cudnnfuse._ops.norm.traced import PureNorm
from cudnnfuse._ops.stats import PureStats
from cudnnfuse._planning import planner
from tests.support.oracle import assert_rounded_once

from .twins import CHANNELS, Net, Twins, assert_close, assert_same_state, patterns, sample

ops = torch.ops.cudnnfuse
whole_graph = partial(torch.compile, backend="aot_eager", fullgraph=True)


def on_tensors(n, x):
    a = n.a
    arguments = a.running_mean, a.running_var, a.weight, a.bias, a.training, a.momentum, a.eps
    return cudnnfuse.batch_norm_act(
        x, *arguments, residual=x * 2, activation="silu", num_batches_tracked=a.num_batches_tracked
    )


def on_modules(n, x):
    return cudnnfuse.apply_bn(n.a, x, residual=n.conv(x), residual_bn=n.b)


def as_a_unit(n, x):
    return cudnnfuse.resnet_unit(n.conv, n.a, x, residual=x)


def in_stages(n, x):
    a = n.a
    arguments = a.running_mean, a.running_var, a.weight, a.bias, a.momentum, a.eps
    stats = cudnnfuse.bn_stats(x)
    folded = cudnnfuse.bn_finalize(stats, *arguments, num_batches_tracked=a.num_batches_tracked)
    return cudnnfuse.scale_bias_add_relu(x, folded.scale, a.bias, mean=folded.mean, residual=x)


CALLS = {
    on_tensors: (lambda n, x: F.silu(n.a(x) + x * 2), {"bn+add+silu": 1}),
    on_modules: (lambda n, x: F.relu(n.a(x) + n.b(n.conv(x))), {"bn+bn+add+relu": 1}),
    as_a_unit: (lambda n, x: F.relu(n.a(n.conv(x)) + x), {"bn+add+relu": 1}),
    in_stages: (lambda n, x: F.relu(n.a(x) + x), {"stats": 1, "scale+add+relu": 1}),
}
every_call = pytest.mark.parametrize("body", CALLS)


def twins_of(body, wrap, device="cpu", training=True, **settings):
    net = Net(body, settings=settings).train(training).to(device)
    reference = copy.deepcopy(net)
    reference.body = CALLS[body][0]
    return Twins(net, wrap, reference)


@every_call
def test_one_graph_on_each_backend(target, body):
    twins = twins_of(body, whole_graph, target.device)
    plans = twins.check(sample(device=target.device))
    target.assert_ran(plans)
    assert patterns(plans) == patterns(plans, "backward") == CALLS[body][1]


@every_call
def test_dynamic_shapes_and_the_cumulative_average(body):
    twins = twins_of(body, partial(whole_graph, dynamic=True), momentum=None)
    twins.check(sample((4, CHANNELS, 6, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert patterns(twins.check(sample((3, CHANNELS, 7, 9)))) == CALLS[body][1]


@pytest.mark.parametrize("body", [on_tensors, on_modules])
def test_eval_and_channels_first(body):
    plans = twins_of(body, whole_graph, training=False).check(sample(channels_last=False))
    assert patterns(plans) == CALLS[body][1]


def test_inductor(device):
    def everything(n, x):
        return on_modules(n, x), in_stages(n, x)

    net = Net(everything, settings={"momentum": None}).to(device)
    reference = copy.deepcopy(net)
    reference.body = lambda n, x: (CALLS[on_modules][0](n, x), CALLS[in_stages][0](n, x))
    twins = Twins(net, partial(torch.compile, fullgraph=True), reference)
    for _ in range(2):
        plans = twins.check(sample(device=device))
        assert patterns(plans) == CALLS[on_modules][1] | CALLS[in_stages][1]


def test_autocast_and_the_module(target):
    net = Net(lambda n, x: n.layer(x, n.conv(x) * 0)).to(target.device)
    net.layer = cudnnfuse.BatchNormAct(net.a)
    x = sample(device=target.device, dtype=torch.bfloat16)
    expected = copy.deepcopy(net.a).double()(x.double()).relu()
    with torch.autocast(target.device, torch.bfloat16), cudnnfuse.record() as plans:
        output = whole_graph(net)(x)
    output.sum().backward()
    target.assert_ran(plans)
    assert output.dtype == torch.bfloat16
    assert net.a.weight.grad.dtype == torch.float32
    assert_rounded_once(output, expected)


def test_an_empty_batch_leaves_the_statistics_alone():
    net = Net(lambda n, x: (cudnnfuse.apply_bn(n.a, x), in_stages(n, x)))
    before = copy.deepcopy(net.a)
    outputs = whole_graph(net)(sample((0, CHANNELS, 2, 2)))
    assert [output.shape for output in outputs] == [(0, CHANNELS, 2, 2)] * 2
    assert torch.equal(net.a.running_mean, before.running_mean)
    assert torch.equal(net.a.running_var, before.running_var)
    assert net.a.num_batches_tracked == before.num_batches_tracked + 2


@pytest.mark.parametrize("momentum", [0.1, 0.9, None])
@pytest.mark.parametrize("wrap", [whole_graph, lambda net: net], ids=["compile", "eager"])
def test_infinite_running_statistics_stay_infinite(target, wrap, momentum):
    net = Net(lambda n, x: cudnnfuse.apply_bn(n.a, x), settings={"momentum": momentum})
    net.a.running_var[0], net.a.running_mean[1] = torch.inf, -torch.inf
    net.a.num_batches_tracked += 3
    stock, x = copy.deepcopy(net.a).double(), sample()
    stock(x.double())
    with cudnnfuse.record() as plans:
        wrap(net.to(target.device))(x.to(target.device))
    target.assert_ran(plans)
    assert (stock.running_var[0], stock.running_mean[1]) == (torch.inf, -torch.inf)
    for ours, theirs in zip(net.a.buffers(), stock.buffers(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.to(ours.dtype))


@pytest.mark.parametrize("wrap", [whole_graph, cudnnfuse.fuse], ids=["compile", "fuse"])
def test_backward_follows_the_setting_that_forward_saw(wrap, device, monkeypatch):
    seen, look_up = [], planner._plans.find

    def spying(key):
        problem, settings, _ = key
        seen.append(("backward" if "Backward" in problem else "forward", settings.backend))
        return look_up(key)

    call = wrap(Net(on_modules).to(device))
    call(sample(device=device))
    monkeypatch.setattr(planner._plans, "find", spying)
    with cudnnfuse.use_backend("torch"):
        output = call(sample(device=device))
    with cudnnfuse.use_backend("cuda"):
        output.sum().backward()
    assert list(dict.fromkeys(seen)) == [("forward", "torch"), ("backward", "torch")]


FUSIONS = {
    "relu": (False, RELU, None, ["batch"]),
    "frozen": (False, IDENTITY, None, ["running"]),
    "add": (True, RELU, None, ["batch"]),
    "add alone": (True, IDENTITY, None, ["batch"]),
    "two norms": (True, Activation("silu"), None, ["batch", "running"]),
    "given": (True, Activation("leaky_relu", 0.1), None, ["given", "given"]),
    "pool": (False, RELU, Window((3, 3), (2, 2), (1, 1)), ["batch"]),
}


def assert_opcheck(op, arguments):
    with cudnnfuse.use_backend("cuda"):  # it compares reserves bit for bit; cuDNN's sums can vary
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def vector(device, requires_grad=False):
    return (torch.rand(CHANNELS, device=device) + 0.5).requires_grad_(requires_grad)


@pytest.mark.parametrize(
    ("name", "channels_last"), [*((name, True) for name in FUSIONS), ("add", False)]
)
def test_opcheck_normalize(device, name, channels_last):
    has_residual, activation, pool, sources = FUSIONS[name]
    x, residual = (sample(device=device, channels_last=channels_last) for _ in range(2))
    norms = [
        Norm(source, *(vector(device) for _ in range({"batch": 2, "given": 3}.get(source, 4))))
        for source in sources
    ]
    tensors = [x, residual if has_residual else None, *(v for norm in norms for v in norm[1:5])]
    described = [(source, 1e-5, None) for source in sources]
    pure = PureNorm("float32", channels_last, has_residual, activation, pool, described)
    assert_opcheck(ops.normalize.default, (tensors, describe(pure)))
    norms = [norm._replace(weight=vector(device, True), eps=1e-5) for norm in norms]
    operands = x.requires_grad_(), residual.requires_grad_() if has_residual else None
    assert_opcheck(registered.FUSED_NORM, registered.pack(*operands, norms, activation, pool))


@pytest.mark.parametrize("gradients", [1, 2])
def test_opcheck_normalize_backward(device, gradients):
    x, residual, *grads = (sample(device=device) for _ in range(2 + gradients))
    weight = vector(device)
    op = describe(PureNorm("float32", True, True, RELU, None, [("batch", 1e-5, None)]))
    reserve = ops.normalize([x, residual, weight, vector(device), None, None], op)[1]
    assert_opcheck(ops.normalize_backward.default, (grads, [reserve, x, None, None, weight], op))


def test_opcheck_the_other_ops(device):
    x, counter = sample(device=device), torch.tensor(3, device=device)
    a, b, c, d = (vector(device) for _ in range(4))
    norm = Norm("batch", vector(device, True), None, a, b, counter, None, 1e-5)
    stats = describe(PureStats(channels_last=True))
    for op, arguments in {
        ops.moments.default: ([x], stats),
        ops.moments_backward.default: ([a, b], [torch.stack([c, c, d]), x], stats),
        ops.update_running.default: (a, b, counter, c, d, False, None),
        registered.BN_STATS: (x.clone().requires_grad_(),),
        registered.FUSED_NORM: registered.pack(x, None, (norm,), RELU, None),
    }.items():
        assert_opcheck(op, arguments)


@every_call
def test_fake_tensors_run_no_plan(body):
    with FakeTensorMode(), cudnnfuse.record() as plans:
        a, b = nn.BatchNorm2d(CHANNELS), nn.BatchNorm2d(CHANNELS)
        x = torch.empty(4, 6, 5, CHANNELS).movedim(-1, 1).requires_grad_()
        output = body(SimpleNamespace(a=a, b=b, conv=nn.Conv2d(CHANNELS, CHANNELS, 1)), x)
        output.sum().backward()
    assert plans == []
    assert output.shape == x.grad.shape == x.shape
    assert body is as_a_unit or output.stride() == x.stride()


@every_call
def test_second_derivatives_through_the_ops(body):
    twins, x = twins_of(body, partial(torch.compile, backend="eager", fullgraph=True)), sample()
    for call, dtype in ((twins.call, torch.float32), (twins.stock, torch.float64)):
        leaf = x.to(dtype, copy=True).requires_grad_()
        (grad,) = torch.autograd.grad(call(leaf).sin().sum(), leaf, create_graph=True)
        grad.square().sum().backward()
    assert_same_state(*twins)


def test_a_compiled_jvp_has_the_right_tangent():
    def fused(x):
        return cudnnfuse.batch_norm_act(x, None, None, training=True, activation="silu")

    def written_out(x):
        var, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
        return F.silu((x - mean) * (var + 1e-5).rsqrt())

    x, direction = sample(channels_last=False).clone(), sample(channels_last=False).clone()
    tangent = whole_graph(lambda x, v: torch.func.jvp(fused, (x,), (v,))[1])(x, direction)
    assert_close(tangent, torch.func.jvp(written_out, (x.double(),), (direction.double(),))[1])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("body", "training"), [(on_modules, False), (in_stages, True)])
def test_export_sees_plain_operations(body, training, strict):
    twins, x = twins_of(body, lambda net: net, training=training), sample()
    program = torch.export.export(twins.model, (x,), strict=strict)
    assert not any("cudnnfuse" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), twins.stock(x.double()))


@pytest.mark.slow
def test_onnx_export_sees_plain_operations():
    from onnx.reference import ReferenceEvaluator

    twins, x = twins_of(on_modules, cudnnfuse.fuse, training=False), sample()
    exported = torch.onnx.export(twins.model, (x,), input_names=["x"], verbose=False).model_proto
    assert {node.domain for node in exported.graph.node} == {""}
    (output,) = ReferenceEvaluator(exported).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(output), twins.stock(x.double()))


def test_jit_trace_sees_plain_operations():
    twins, x = twins_of(on_modules, lambda net: net, training=False), sample()
    traced = torch.jit.trace(twins.model, sample())
    kinds = {node.kind().partition("::")[0] for node in traced.inlined_graph.nodes()}
    assert kinds == {"aten", "prim"}
    assert "PythonOp" not in str(traced.inlined_graph)
    assert_close(traced(x), twins.stock(x.double()))


def test_import_and_eager_calls_leave_dynamo_unloaded():
    script = (
        "import sys, torch, cudnnfuse;"
        "cudnnfuse.apply_bn(torch.nn.BatchNorm1d(2), torch.randn(3, 2)).sum().backward();"
        "print('torch._dynamo' in sys.modules, torch.cuda.is_initialized())"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.split() == ["False", "False"]
