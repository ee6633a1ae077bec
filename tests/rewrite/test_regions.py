"""What is captured, how often, and what that leaves behind."""

import gc
import random
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torchvision.ops import StochasticDepth

import cudnnfuse
from cudnnfuse._rewrite import backend
from cudnnfuse._rewrite.capture import regions

from .twins import (
    BLOCK,
    CHANNELS,
    Net,
    Twins,
    assert_close,
    assert_ran_on,
    assert_same_state,
    block,
    patterns,
    patterns_of,
    sample,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused")


def traceable_loss(maps, boxes):
    total = maps.mean()
    for box in boxes:
        total = total + (maps.mean((0, 2, 3))[:4] - box).square().sum()
    return total


def loss_on_values(maps, boxes):
    total = maps.mean()
    for box in boxes:
        if box[0] > 0:
            total = total + (maps[:, int(box[1].abs()) % CHANNELS] - box[2]).square().mean()
    return total


class Detector(nn.Module):
    """Its layers' patterns cross from one to the next, so they need the loop as one region."""

    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion
        layers = [nn.Conv2d(CHANNELS, CHANNELS, 1), nn.BatchNorm2d(CHANNELS), nn.SiLU()]
        self.layers = nn.ModuleList([*layers, nn.BatchNorm2d(CHANNELS), nn.ReLU()])
        self.head = nn.Conv2d(CHANNELS, CHANNELS, 1)

    def predict(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def forward(self, batch):
        return self.criterion(self.predict(batch["images"]), batch["boxes"])


class Unpacking(Detector):
    def forward(self, batch):
        return self.loss(**batch)

    def loss(self, images, boxes):
        return self.criterion(self.predict(images), boxes)


class Dispatching(Detector):
    def forward(self, batch):
        return self.loss(batch) if isinstance(batch, dict) else self.predict(batch)

    def loss(self, batch):
        maps = self.forward(batch["images"])
        return self.criterion(maps, batch["boxes"])


class AllInForward(Detector):
    def forward(self, batch):
        x = batch["images"]
        for layer in self.layers:
            x = layer(x)
        maps = self.head(x)
        total = maps.mean()
        for box in batch["boxes"]:
            total = total + self.criterion(maps, [box])
        return total


@pytest.mark.parametrize("kind", [Detector, Unpacking, Dispatching, AllInForward])
@pytest.mark.parametrize("criterion", [traceable_loss, loss_on_values])
@pytest.mark.parametrize("as_list", [True, False], ids=["list", "tensor"])
def test_a_detector_s_loss_is_not_captured(device, kind, criterion, as_list, traces):
    twins = Twins(kind(criterion).to(device))
    for step, count in enumerate([2, 5, 3, 1, 0, 7, 4]):
        images, boxes = sample(device=device), torch.randn(count, 4, device=device)
        losses = []
        with cudnnfuse.record() as plans:
            for net in twins:
                own = boxes.to(net.head.weight.dtype)
                batch = {"images": images.to(own.dtype), "boxes": list(own) if as_list else own}
                losses.append(net(batch))
                losses[-1].backward()
        assert_close(*losses)
        assert_same_state(*twins)
        assert_ran_on(device, plans)
        assert patterns(plans) == {"bn+silu": 1, "bn+relu": 1}
        assert not (step and traces), traces
        traces.clear()


def test_a_loss_on_python_numbers_is_let_go_when_it_changes(traces, captures):
    net = cudnnfuse.fuse(AllInForward(traceable_loss))
    for step, count in enumerate([0, 2, 5, 3, 1]):
        batch = {"images": sample(), "boxes": [float(at) for at in range(count)]}
        assert patterns_of(net, batch) == {"bn+silu": 1, "bn+relu": 1}
        assert not (step > 1 and traces), traces
        traces.clear()
    assert captures[-1][1].endswith("differs from call to call")


def test_code_without_a_norm_is_tried_once(traces):
    def penalty(n, y):
        return y.square().mean() + n.conv.weight.abs().sum()

    def body(n, x):
        for _ in range(1):
            print(end="")
        return penalty(n, block(n, x))

    net = cudnnfuse.fuse(Net(body))
    for batch, training in [(4, True), (3, True), (5, False)]:
        assert patterns_of(net.train(training), sample((batch, CHANNELS, 3, 3))) == BLOCK
    assert traces.count("penalty") == 1


class Functional(nn.BatchNorm2d):
    def forward(self, x):
        for _ in range(1):
            print(end="")
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)


class Inheriting(nn.BatchNorm2d):
    def forward(self, x):
        for _ in range(1):
            print(end="")
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, Functional, Inheriting])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_norm_in_no_region_still_runs_through_cudnnfuse(target, kind, momentum):
    def body(n, x):
        for bn in (n.a, n.b):
            x = bn(x).relu()
            print(end="")
        return x

    twins = Twins(Net(body, a=kind(CHANNELS, momentum=momentum)).to(target.device))
    for _ in range(2):
        plans = twins.check(sample(device=target.device))
        target.assert_ran(plans)
        assert patterns(plans) == patterns(plans, "backward") == {"bn": 2}
        for net in twins:
            net.b = nn.BatchNorm2d(CHANNELS).to(net.conv.weight)


def test_a_function_of_any_signature_is_a_region():
    offset = 1.0

    def unit(n, /, x, *others, scale=2.0, **more):
        kept = x
        shifted = lambda: kept * scale + offset + sum(others) + sum(more.values())  # noqa: E731
        return block(n, shifted())

    def body(n, x):
        for _ in range(1):
            print(end="")
        return unit(n, x), unit(n, x, 1.0, 2.0, scale=3.0, extra=4.0)

    assert patterns(Twins(Net(body)).check(sample())) == dict.fromkeys(BLOCK, 2)


def counting(n, x):
    n.calls += 1
    return block(n, n.drop(x)) * min(n.calls / 100, 1.0)


def set_momentum(net, step):
    net.a.momentum = net.b.momentum = 0.5 / (step + 1)


SCHEDULES = {
    "counter": (nn.Identity, lambda net, step: None),
    "momentum": (nn.Identity, set_momentum),
    "eps": (nn.Identity, lambda net, step: setattr(net.a, "eps", 1e-3 * (step + 1))),
    "dropout": (nn.Dropout, lambda net, step: setattr(net.drop, "p", step / 40)),
    "channel dropout": (nn.Dropout2d, lambda net, step: setattr(net.drop, "p", step / 40)),
    "depth": (
        lambda: StochasticDepth(0.0, "row"),
        lambda net, step: setattr(net.drop, "p", step / 40),
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_setting_that_moves_costs_a_few_captures(device, schedule, traces):
    layer, move = SCHEDULES[schedule]
    net = Net(counting, drop=layer()).to(device, torch.float64)
    net.calls = 0
    twins = Twins(net)
    for step in range(20):
        for net in twins:
            move(net, step)
        assert patterns(twins.check(sample(device=device, dtype=torch.float64))) == BLOCK
    assert twins.model.calls == 20
    assert len(traces) <= 3


def test_what_cannot_be_made_a_variable_leaves_smaller_regions(traces):
    def body(n, x):
        return block(n, x * len(n.tag))

    twins = Twins(Net(body))
    for step in range(3 * regions.MAX_CAPTURES_PER_MODE):
        traces.clear()
        for net in twins:
            net.tag = "x" * (step + 1)
        assert patterns(twins.check(sample())) == BLOCK
    assert traces == []


def broken(n, x):
    y = block(n, x)
    print(end="")
    return y.sin()


def given_up(n, x):
    for bn in (n.a, n.b):
        x = bn(x) if random.sample(range(2), 1) else x
    return x


def test_models_of_one_class_do_not_share_a_limit(monkeypatch):
    monkeypatch.setattr(regions, "MAX_CAPTURES", 2)
    for index in range(4):
        net = cudnnfuse.fuse(Net(broken))
        assert patterns_of(net, sample((2 + index, CHANNELS, 3, 3))) == BLOCK


@pytest.mark.parametrize("body", [block, broken, given_up])
def test_the_user_s_own_compile_of_the_same_code_is_untouched(body):
    def graphs_of_a_stock_model():
        counter, shapes = CompileCounter(), []

        def noting(module, inputs):
            shapes.extend(type(each) for each in inputs if not isinstance(each, torch.Tensor))
            return counter(module, inputs)

        with torch._dynamo.config.patch(recompile_limit=1, error_on_recompile=True):
            torch.compile(Net(body), backend=noting)(sample())
        return counter.frame_count, counter.op_count, shapes

    expected = graphs_of_a_stock_model()
    torch.compiler.reset()
    net, settings = cudnnfuse.fuse(Net(body)), torch._dynamo.config.get_config_copy()
    for batch in (2, 3, 5):
        net(sample((batch, CHANNELS, 3, 3)))
    assert torch._dynamo.config.get_config_copy() == settings
    assert graphs_of_a_stock_model() == expected


def test_a_reset_of_dynamo_is_survived():
    net = cudnnfuse.fuse(Net(broken))
    for _ in range(2 * regions.MAX_CAPTURES_PER_MODE + 2):
        assert patterns_of(net, sample()) == BLOCK
        torch.compiler.reset()


@pytest.mark.parametrize("body", [block, broken])
def test_dropped_models_leave_nothing_behind(body):
    def use_models(count):
        for _ in range(count):
            net = cudnnfuse.fuse(Net(body))
            for batch in (2, 3):
                net(sample((batch, CHANNELS, 3, 3))).sum().backward()
        del net
        for _ in range(3):
            gc.collect()
        kinds = [type(each) for each in gc.get_objects()]
        heavy = GraphModule, CheckFunctionManager, FakeTensorMode, regions.Function
        counts = [sum(issubclass(kind, each) for kind in kinds) for each in heavy]
        return counts, len(globals()), len(vars(sys.modules[Net.__module__]))

    assert use_models(1) == use_models(2)


def test_a_failure_to_build_guards_leaves_nothing_behind(monkeypatch):
    def failing(*args, **kwargs):
        errors.append(RuntimeError("no guards"))  # its traceback keeps the generated code for now
        raise errors[-1]

    errors, ignored, scope = [], [], vars(sys.modules[Net.__module__])
    gc.collect()
    names = set(scope)
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    monkeypatch.setattr(CheckFunctionManager, "build_guards", failing)
    assert patterns(Twins(Net(block)).check(sample())) == {"bn": 2}
    errors.clear()
    for _ in range(3):
        gc.collect()
    assert not ignored
    assert not [name for name in scope.keys() - names if not name.startswith("__import_")]


def test_a_dropped_model_does_not_wait_for_the_collector():
    net = cudnnfuse.fuse(Net(block))
    net(sample())
    gc.collect()  # what tracing left
    weight = weakref.ref(net.a.weight)
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()


def test_the_rewrite_s_work_grows_with_the_graph_and_no_faster():
    def calls_to_rewrite(blocks):
        def deep(x):
            for bn in norms:
                x = F.silu(bn(x) + x.sin())
            return x

        def counting_backend(module, inputs):
            sys.setprofile(lambda frame, event, arg: events.append(event == "call"))
            try:
                return backend.backend(module, inputs)
            finally:
                sys.setprofile(None)

        norms, events = nn.ModuleList(nn.BatchNorm2d(CHANNELS) for _ in range(blocks)), []
        compiled = torch.compile(deep, backend=counting_backend, dynamic=False)
        assert patterns_of(compiled, sample()) == {"bn+add+silu": blocks}
        return sum(events)

    assert calls_to_rewrite(60) < 4.4 * calls_to_rewrite(15)


@pytest.mark.slow
def test_inductor_follows_a_momentum_that_moves(device):
    twins = Twins(Net(block).to(device), lambda net: cudnnfuse.fuse(net, inductor=True))
    for step in range(4):
        for net in twins:
            set_momentum(net, step)
        assert patterns(twins.check(sample(device=device))) == BLOCK


def test_a_loop_over_the_whole_network_is_not_unrolled():
    def sampler(n, x):
        for _ in range(50):
            x = x - 0.01 * block(n, x)
        return x

    report = cudnnfuse.explain(Net(sampler), sample())
    assert [(each.name, each.norms) for each in report.regions if each.norms] == [("Net.block", 2)]


def test_a_first_call_that_runs_no_norm_costs_no_pattern_for_good():
    class Optional(Net):
        def forward(self, x, has_image):
            return (self.a(x) + x).relu() if has_image else x * 2

    net = cudnnfuse.fuse(Optional(None))
    with pytest.warns(UserWarning, match="runs unfused"):
        net(sample(), False)
    assert [patterns_of(net, sample(), True) for _ in range(2)][-1] == {"bn+add+relu": 1}


def test_dynamo_s_advice_on_item_is_left_for_torch_compile(monkeypatch):
    def body(n, x):
        y = n.a(x).relu()
        return y * y.sum().item()

    tensors, logged = torch._dynamo.variables.tensor, []
    tensors.TensorVariable._warn_capture_scalar_outputs.cache_clear()
    monkeypatch.setattr(tensors.log, "warning", lambda text, *_: logged.append(text))
    cudnnfuse.fuse(Net(body))(sample())
    assert not logged
    torch.compile(Net(body), backend="eager")(sample())
    assert "Graph break from `Tensor.item()`" in logged[0]
