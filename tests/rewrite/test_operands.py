"""Operands that change behind the guards, and what a program may overwrite before backward."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse
from tests.api.reference import through_stages
from tests.support.bystanders import WatchesOps

from .twins import CHANNELS, Net, Twins, assert_close, assert_same_state, patterns, sample


def without_guards(model, *inputs):
    """The rewritten graph as a function of the same tensors, whatever has become of them."""
    kept = []

    def keeping(module, examples):
        compiled = torch._dynamo.lookup_backend("cudnnfuse")(module, examples)
        return lambda *operands: kept.append(partial(compiled, *operands)) or compiled(*operands)

    assert cudnnfuse.fuse  # loading it registers the backend
    torch.compile(model, backend=keeping, fullgraph=True)(*inputs)
    return lambda: kept[0]()[0]


def two_norms(n, x, z):
    return (n.a(x) + n.b(z)).relu()


def two_norms_by_hand(n, x, z):
    return cudnnfuse.apply_bn(n.a, x, residual=z, residual_bn=n.b)


def as_registered_ops(model, *inputs):
    """The ops that Inductor would call, after the casts that it has traced away."""
    with torch.no_grad():
        return make_fx(lambda: two_norms_by_hand(model, *inputs))()


ROUTES = ["plans", "no parameters", "registered ops"]


def captured(route, target):
    """A call of the graph, and its model and inputs beside stock's in fp64."""
    model = Net(two_norms).to(target.device)
    if route == "no parameters":
        model.b.weight = model.b.bias = None
    inputs = [sample(device=target.device).clone().requires_grad_() for _ in range(2)]
    call = (as_registered_ops if route == "registered ops" else without_guards)(model, *inputs)
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    return call, (model, inputs), (copy.deepcopy(model).double(), wide)


def operand(name, model, inputs):
    return inputs[name == "residual"] if name in ("input", "residual") else getattr(model.a, name)


VECTORS = ["weight", "bias", "running_mean", "running_var"]
HARMLESS = {
    "strides": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "alignment": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "dtype": lambda t: t.double(),
}
FATAL = {
    "shorter": lambda t: t[:-1] if t.dim() == 1 else t[:, :-1],
    "one value": lambda t: t[:1] if t.dim() == 1 else t[:, :1],
    "longer": lambda t: torch.cat([t, t], min(t.dim() - 1, 1)),
    "device": lambda t: t.cpu(),
}


def spoil(change, tensor):
    if change == "device" and not tensor.is_cuda:
        pytest.skip("needs a second device")
    tensor.data = (HARMLESS | FATAL)[change](tensor.data)


@pytest.mark.parametrize("route", ROUTES)
def test_operands_that_change_between_calls_give_stocks_values(target, route):
    call, ours, (stock, wide) = captured(route, target)
    changes = [(name, change) for change in HARMLESS for name in (*VECTORS, "residual")]
    for name, change in [*changes, ("input", "strides"), ("input", "alignment")]:
        tensor = operand(name, *ours)
        strides, dtype = tensor.stride(), tensor.dtype
        spoil(change, tensor)
        with cudnnfuse.record() as plans:
            assert_close(call().float(), stock(*wide), f"{change} of {name}")
        target.assert_ran(plans)
        tensor.data = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(
            tensor.data
        )
        assert_same_state(ours[0], stock)


def test_the_kernels_never_see_an_operand_that_has_changed(kernels):
    """They read raw memory, where the torch backend would follow any strides and dtype."""
    test_operands_that_change_between_calls_give_stocks_values(kernels, "plans")
    for change in HARMLESS:
        torch.compiler.reset()
        test_hooks_that_hand_back_other_tensors(kernels, "fuse", change)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("change", FATAL)
def test_operands_that_no_longer_fit_are_refused_before_any_update(target, route, change):
    call, (model, inputs), (stock, _) = captured(route, target)
    for name in (*VECTORS, "input", "residual"):
        tensor = operand(name, model, inputs)
        original = tensor.data
        spoil(change, tensor)
        with pytest.raises((ValueError, RuntimeError), match=r"weight|bias|running_|residual"):
            call()
        tensor.data = original
        assert_same_state(model, stock)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_counter_that_changes(target, route):
    call, (model, _), _ = captured(route, target)
    counter = model.a.num_batches_tracked
    pair = torch.tensor([-1, 7], dtype=torch.int32, device=target.device)
    counter.data = pair[0]
    call()
    assert pair.tolist() == [0, 7]
    counter.data = torch.empty(0, dtype=torch.int64, device=target.device)
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        call()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("tie", ["two norms", "overlapping", "mean and variance"])
def test_buffers_that_come_to_share_memory_are_updated_in_turn(target, route, tie):
    if tie == "mean and variance" and target.device == "cuda":
        pytest.skip("stock's own kernels race there")
    call, (model, _), (stock, wide) = captured(route, target)
    for net in (model, stock):
        flat = net.a.running_var.repeat(2)
        other = net.a.running_mean if tie == "mean and variance" else net.b.running_var
        net.a.running_var.data = flat[:CHANNELS]
        other.data = flat[4 * (tie == "overlapping") :][:CHANNELS]
    with cudnnfuse.record() as plans:
        assert_close(call(), stock(*wide))
    target.assert_ran(plans)
    assert_same_state(model, stock)


def test_a_frozen_norm_reads_what_the_other_has_just_written(target):
    twins = Twins(Net(two_norms_by_hand).to(target.device), lambda net: net)
    twins.stock.body = two_norms
    for net in twins:
        net.b.eval().running_mean.data = net.a.running_mean
    target.assert_ran(twins.check(*(sample(device=target.device) for _ in range(2))))


WAYS = {
    "fuse": cudnnfuse.fuse,
    "fuse, dynamic": partial(torch.compile, backend="cudnnfuse", dynamic=True),
    "by hand": lambda net: net,
    "by hand, under fuse": cudnnfuse.fuse,
    "by hand, watched": lambda net: lambda *inputs: watched(net, *inputs),
}
ways = pytest.mark.parametrize("way", WAYS)


def watched(net, *inputs):
    with WatchesOps():
        return net(*inputs)


def twins_of(way, target, activation="relu", norms=1):
    def written_out(n, x, z):
        return getattr(F, activation)(n.a(x) + (n.b(z) if norms == 2 else z) if norms else n.a(x))

    def by_hand(n, x, z):
        others = {"residual": z if norms else None, "residual_bn": n.b if norms == 2 else None}
        return cudnnfuse.apply_bn(n.a, x, activation=activation, **others)

    assert cudnnfuse.fuse  # loading it registers the backend
    stock = Net(written_out).to(target.device)
    model = copy.deepcopy(stock)
    model.body = by_hand if way.startswith("by hand") else written_out
    return Twins(model, WAYS[way], stock)


def check_step(twins, target, between, needs=(True, True), channels_last=True, order=1):
    """`between(net, x, z, y)` runs after forward, on the model and on stock."""
    data = [sample(device=target.device, channels_last=channels_last) for _ in range(3)]
    results = []
    with cudnnfuse.record() as plans:
        for net, call in zip(twins, (twins.call, twins.stock), strict=True):
            *inputs, grad = (tensor.to(net.conv.weight.dtype, copy=True) for tensor in data)
            leaves = [x.requires_grad_() for x, need in zip(inputs, needs, strict=True) if need]
            leaves += [p for p in (*net.a.parameters(), *net.b.parameters()) if p.requires_grad]
            output = call(*inputs)
            with torch.no_grad():
                between(net, *inputs, output)
            grads = torch.autograd.grad(output, leaves, grad, True, order > 1, allow_unused=True)
            if order > 1:
                grads = torch.autograd.grad(grads[0].square().sum(), leaves, allow_unused=True)
            results.append(grads)
    target.assert_ran(plans)
    for ours, theirs in zip(*results, strict=True):
        if ours is None or theirs is None:  # a second derivative of zero may be either
            assert all(grad is None or not grad.any() for grad in (ours, theirs))
        else:
            assert_close(ours.float(), theirs, floor=10.0)


@ways
@pytest.mark.parametrize("change", ["strides", "alignment"])  # a new dtype makes a new leaf
def test_operands_that_change_before_backward_give_stocks_values(target, way, change):
    def between(net, x, z, y):
        if x.dtype == torch.float32:
            for tensor in (x, net.a.weight, net.b.weight):
                spoil(change, tensor)

    twins = twins_of(way, target, norms=2)
    check_step(twins, target, between)


@ways
@pytest.mark.parametrize("change", FATAL)
@pytest.mark.parametrize("name", ["weight", "input", "residual"])
def test_operands_that_no_longer_fit_backward_are_refused(target, way, change, name):
    twins = twins_of(way, target, norms=1 if name == "weight" else 2)  # two norms save copies
    inputs = [sample(device=target.device).clone().requires_grad_() for _ in range(2)]
    output = twins.call(*inputs)
    spoil(change, operand(name, twins.model, inputs))
    # A registered op knows the shape only from its input, and so blames another operand.
    blamed = "has changed|reserve space" if "watched" in way else f"{name} has changed"
    with cudnnfuse.record() as plans, pytest.raises(RuntimeError, match=blamed):
        output.backward(torch.ones_like(output))
    assert plans == []


@pytest.mark.parametrize("way", [*WAYS, "stages"])
@pytest.mark.parametrize("change", HARMLESS)
def test_hooks_that_hand_back_other_tensors(target, way, change):
    def pack(tensor):
        return HARMLESS[change](tensor.detach()) if tensor.is_floating_point() else tensor

    def unpack(tensor):
        return tensor if tensor.is_floating_point() else HARMLESS["strides"](tensor)

    twins = twins_of("by hand" if way == "stages" else way, target, norms=2)
    if way == "stages":
        twins.model.body = lambda n, *tensors: through_stages([n.a, n.b], tensors)
    call = twins.call

    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return call(*inputs)

    twins.call = hooked
    target.assert_ran(twins.check(*(sample(device=target.device) for _ in range(2))))


@ways
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("activation", "norms"), [("relu", 0), ("silu", 0), ("silu", 2)])
def test_the_biases_may_be_updated_before_backward(target, way, activation, norms, order):
    def between(net, *_):
        net.a.bias.add_(1)
        net.b.bias.mul_(-2)

    check_step(twins_of(way, target, activation, norms), target, between, order=order)


@ways
@pytest.mark.parametrize(("activation", "norms"), [("relu", 1), ("silu", 1), ("relu", 2)])
def test_a_norm_that_needs_no_gradient_saves_none_of_its_operands(target, way, activation, norms):
    def between(net, x, z, y):
        for tensor in (x, *net.a.parameters(), net.a.running_mean, net.a.running_var):
            tensor.fill_(torch.nan)

    twins = twins_of(way, target, activation, norms)
    for net in twins:
        net.eval().a.requires_grad_(False)
    check_step(twins, target, between, needs=(False, True))


@ways
@pytest.mark.parametrize(
    ("activation", "order"), [("relu6", 1), ("leaky_relu", 1), ("silu", 1), ("silu", 2)]
)
def test_the_residual_and_the_output_may_be_overwritten(target, way, activation, order):
    def between(net, x, z, y):
        z.neg_()
        y.neg_()

    twins = twins_of(way, target, activation)
    check_step(twins, target, between, channels_last=False, order=order)


def test_a_graph_copies_no_residual_that_it_knows_to_be_safe(target):
    def body(n, x):
        y = n.conv(x)
        return F.silu(n.a(y) + y) * 2

    model, storages = cudnnfuse.fuse(Net(body).to(target.device)), []
    x = sample(device=target.device)
    model(x)

    def note(tensor):
        storages.append(tensor.data_ptr() if tensor.shape == x.shape else None)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), cudnnfuse.record() as plans:
        model(x)
    assert patterns(plans) == {"bn+add+silu": 1}
    assert len(set(storages) - {None}) == 2  # x and y


def staged(n, x):
    return through_stages([n.a], [x])


def by_hand(n, x):
    return cudnnfuse.resnet_unit(n.conv, n.a, x, residual=x, activation=n.relu)


def stock_unit(n, x):
    return (n.a(n.conv(x)) + x).relu()


@pytest.mark.parametrize("counted", ["forward", "backward"])
@pytest.mark.parametrize(
    ("body", "wrap"),
    [(by_hand, None), (staged, None), (stock_unit, cudnnfuse.fuse), (by_hand, cudnnfuse.fuse)],
    ids=["by hand", "stages", "fuse", "by hand, under fuse"],
)
def test_a_checkpoint_with_only_one_pass_under_a_flop_counter(target, body, wrap, counted):
    if wrap and counted == "forward":
        pytest.skip("a fused model runs as written under a dispatch mode")
    reference = (lambda n, x: n.a(x).relu()) if body is staged else stock_unit
    stock = Net(reference, relu=nn.ReLU()).to(target.device)
    model = copy.deepcopy(stock)
    model.body = lambda n, x: checkpoint(body, n, x, use_reentrant=False)
    x = sample(device=target.device).requires_grad_()
    wide = x.detach().double().requires_grad_()
    stock.double()(wide).square().sum().backward()

    def counting(phase):
        return FlopCounterMode(display=False) if phase == counted else nullcontext()

    with counting("forward"):
        output = (wrap(model) if wrap else model)(x)
    with counting("backward"):
        output.square().sum().backward()
    assert_close(x.grad, wide.grad)
    assert_close(model.a.weight.grad, stock.a.weight.grad)


@pytest.mark.parametrize("shape", [(4, 1, 6, 6), (4, 8, 1, 1), (1, 8, 1, 4)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("tail", [[], [nn.ReLU()], [nn.ReLU(), nn.MaxPool2d(1, 2)]], ids=len)
def test_outputs_have_stocks_strides_where_both_formats_fit(target, shape, layout, tail):
    model = nn.Sequential(nn.BatchNorm2d(shape[1]), *tail).to(target.device)
    x = torch.empty(shape, device=target.device, memory_format=layout).normal_()
    expected = copy.deepcopy(model)(x)
    with cudnnfuse.record() as plans:
        output = cudnnfuse.fuse(model)(x)
    target.assert_ran(plans)
    assert output.stride() == expected.stride()
    assert_close(output, expected)


def test_a_grey_image_can_be_viewed_flat_after_the_next_convolution(kernels):
    layers = nn.BatchNorm2d(1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(1, 4, 3, padding=1)
    net = Net(lambda n, x: n.layers(x).view(len(x), -1), layers=nn.Sequential(*layers))
    plans = Twins(net.to(kernels.device)).check(torch.randn(4, 1, 6, 6, device=kernels.device))
    kernels.assert_ran(plans)
    assert patterns(plans) == {"bn+relu+maxpool": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("way", WAYS)
def test_a_counter_left_on_the_cpu(target, way, momentum):
    twins = twins_of(way, target._replace(device="cuda"))
    for net in twins:
        net.a.num_batches_tracked, net.a.momentum = net.a.num_batches_tracked.cpu(), momentum
    if way == "fuse, dynamic" and momentum is None:
        pytest.skip("only fuse traces the cumulative average")
    target.assert_ran(twins.check(*(sample(device="cuda") for _ in range(2))))


def test_a_counter_left_on_the_cpu_passes_the_checks():
    with FakeTensorMode(), torch.no_grad():
        bn = nn.BatchNorm2d(CHANNELS, device="cuda")
        bn.num_batches_tracked = torch.tensor(0)
        output = cudnnfuse.apply_bn(bn, torch.empty(4, CHANNELS, 3, 3, device="cuda"))
    assert output.is_cuda


@pytest.mark.parametrize("shape", [(0,), (3, 0), (3, 0, 2)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_an_input_with_no_channels_passes_through(target, shape, training):
    bn = nn.BatchNorm1d(4, device=target.device)
    x = torch.empty(shape, device=target.device, requires_grad=True)
    operands = bn.running_mean, bn.running_var, bn.weight, bn.bias, training
    output = cudnnfuse.batch_norm_act(x, *operands, residual=x)
    output.sum().backward()
    assert output.shape == x.grad.shape == F.batch_norm(x, *operands).shape
    assert not bn.weight.grad.any() and not bn.running_mean.any()
