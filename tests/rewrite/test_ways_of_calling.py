"""However a fused model is called or copied, it runs fused or is the stock model."""

import copy
import inspect
import pickle
import warnings
import weakref
from functools import partial, singledispatchmethod, update_wrapper

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse

from .twins import (
    BLOCK,
    CHANNELS,
    Twins,
    assert_close,
    assert_ran_on,
    assert_same_state,
    forward_and_backward,
    patterns,
    patterns_of,
    sample,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused")

UNIT = {"bn+relu": 1}
WHOLE = {"bn+relu": 2, "bn+add+relu": 1}


def unit():
    return nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.BatchNorm2d(CHANNELS), nn.ReLU())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.bn = unit(), unit(), nn.BatchNorm2d(CHANNELS)

    def encode(self, x):
        return torch.relu(self.bn(self.first(x)) + x)

    def forward(self, x):
        return self.second(self.encode(x))


class Trainer(nn.Module):
    """As a Lightning module: no `forward`, and a `__getstate__` that knows nothing of torch's."""

    def __init__(self):
        super().__init__()
        self.model, self.logged = Model(), []

    def training_step(self, batch, index):
        loss = self.model(batch).square().mean()
        self.logged.append(loss.item())
        return loss

    def __getstate__(self):
        return dict(self.__dict__)


WAYS = {
    "forward": (Model, lambda net, x: net.forward(x), WHOLE),
    "a method": (Model, lambda net, x: net.encode(x), BLOCK),
    "a child": (Model, lambda net, x: net.first(x), UNIT),
    "a norm": (Model, lambda net, x: net.bn(input=x), {"bn": 1}),
    "a step": (Trainer, lambda net, x: net.training_step(x, 0), WHOLE),
    "a wrapped model": (Trainer, lambda net, x: net.model(x), WHOLE),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_is_fused(device, way):
    kind, call, expected = WAYS[way]
    (model, stock), x = Twins(kind().to(device)), sample(device=device)
    with cudnnfuse.record() as plans:
        (output,), (grad,) = forward_and_backward(partial(call, model), [x])
    (exact,), (exact_grad,) = forward_and_backward(partial(call, stock), [x.double()])
    assert_ran_on(device, plans)
    assert patterns(plans) == expected
    assert_close(output, exact)
    assert_close(grad, exact_grad)
    assert_same_state(model, stock)


def test_a_method_outlives_its_model():
    assert patterns_of(cudnnfuse.fuse(Model()).forward, sample()) == WHOLE


def test_methods_look_as_they_did():
    net = cudnnfuse.fuse(Model())
    assert inspect.signature(net.forward) == inspect.signature(Model().forward)
    assert (net.encode.__name__, net.encode.__code__) == ("encode", Model.encode.__code__)


def test_a_forward_put_on_the_instance_is_the_one_that_runs():
    twins = Twins(Model())
    for net in twins:
        net.forward = partial(lambda forward, x: forward(x * 2), net.forward)
    assert patterns(twins.check(sample())) == WHOLE


def test_unfuse_leaves_no_attribute():
    net = Model()
    before = [set(vars(module)) for module in net.modules()]
    cudnnfuse.fuse(net)(sample())
    cudnnfuse.explain(net, sample())
    assert patterns_of(net, sample()) == WHOLE
    cudnnfuse.unfuse(net)
    assert [set(vars(module)) for module in net.modules()] == before


def test_a_child_fused_by_itself_stays_so():
    net = Model()
    cudnnfuse.fuse(net.first)
    assert patterns_of(cudnnfuse.fuse(net), sample()) == WHOLE
    assert patterns_of(cudnnfuse.unfuse(net), sample()) == UNIT


@pytest.mark.parametrize("impl", CheckpointImpl)
@pytest.mark.parametrize("wraps_first", [True, False])
def test_torch_s_checkpoint_wrapper(device, impl, wraps_first):
    def wrap(net):
        if not wraps_first:
            cudnnfuse.fuse(net)
        net.first = checkpoint_wrapper(net.first, impl)
        return checkpoint_wrapper(cudnnfuse.fuse(net), impl)

    plans = Twins(Model().to(device), wrap).check(sample(device=device))
    assert patterns(plans, "backward") == WHOLE


def test_checkpoint_sequential(device):
    def wrap(net):
        return partial(checkpoint_sequential, cudnnfuse.fuse(net), 2, use_reentrant=False)

    plans = Twins(nn.Sequential(unit(), unit()).to(device), wrap).check(sample(device=device))
    assert patterns(plans, "backward") == {"bn+relu": 2}


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_with_one_pass_under_a_flop_counter(device, counted):
    twins, x, flops = Twins(Model().to(device)), sample(device=device), []
    warnings.filterwarnings("ignore", ".*runs unfused")
    for net in twins:
        counter = FlopCounterMode(display=False)
        with counter if counted == "forward" else torch.enable_grad():
            output = checkpoint(net, x.to(net.bn.weight.dtype), use_reentrant=False)
        with counter if counted == "backward" else torch.enable_grad():
            output.sin().sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0
    for ours, theirs in zip(*(net.parameters() for net in twins), strict=True):
        assert_close(ours.grad, theirs.grad, floor=10.0)


@pytest.fixture
def one_rank(device):
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize(("use_orig_params", "pattern"), [(True, "bn+relu"), (False, "bn")])
def test_fsdp1_is_fused_only_with_its_original_parameters(use_orig_params, pattern):
    net, x = unit(), sample()
    stock = copy.deepcopy(net).double()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = FullyShardedDataParallel(net, use_orig_params=use_orig_params, device_id=x.device)
        with cudnnfuse.record() as plans:
            actual = forward_and_backward(cudnnfuse.fuse(wrapped), [x])
    finally:
        dist.destroy_process_group()
    assert patterns(plans) == {pattern: 1}
    assert_ran_on("cpu", plans)
    for (ours,), (theirs,) in zip(actual, forward_and_backward(stock, [x.double()]), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("fuses_first", [True, False])
def test_fsdp2_on_a_sequential_that_holds_norms(device, one_rank, fuses_first):
    net = nn.Sequential(*unit(), unit(), *unit()).to(device)
    stock = copy.deepcopy(net).double()
    if fuses_first:
        cudnnfuse.fuse(net)
    fully_shard(net[3], mesh=one_rank)
    cudnnfuse.fuse(fully_shard(net, mesh=one_rank))
    for _ in range(8):
        x = sample(device=device)
        with cudnnfuse.record() as plans:
            (output,), _ = forward_and_backward(net, [x])
        assert_close(output, forward_and_backward(stock, [x.double()])[0][0])
        assert_ran_on(device, plans)
        assert sum(patterns(plans).values()) == 3
        assert patterns(plans)["bn+relu"] >= 1
    for ours, theirs in zip(net.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad, floor=10.0)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", [Model, pytest.param(unit, marks=pytest.mark.slow)])
@pytest.mark.parametrize("inside", [False, True], ids=["itself", "in a function"])
def test_an_outer_compile_takes_over_with_one_warning(kind, fullgraph, inside):
    def wrap(net):
        cudnnfuse.fuse(net)
        call = (lambda x: net(x)) if inside else net
        return torch.compile(call, backend="aot_eager", fullgraph=fullgraph)

    twins = Twins(kind(), wrap)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert twins.check(sample()) == twins.check(sample((3, CHANNELS, 4, 4))) == []
    # The tracer of torch 2.9 goes straight to the forward of a module that it finds being called.
    is_seen = not torch.__version__.startswith("2.9.") or (kind is Model and not inside)
    assert sum("fuse(model, inductor=True)" in str(each.message) for each in caught) == is_seen
    assert patterns_of(twins.model, sample())


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("kind", [Model, unit])
def test_scripting_gives_the_stock_model(kind, undone):
    def wrap(net):
        cudnnfuse.fuse(net)
        return torch.jit.script(cudnnfuse.unfuse(net) if undone else net)

    assert Twins(kind(), wrap).check(sample()) == []


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_fx_see_the_stock_model(strict):
    (net, stock), x = Twins(Model().eval()), sample()
    program = torch.export.export(net, (x,), strict=strict)
    assert program.state_dict.keys() == net.state_dict().keys()
    with cudnnfuse.record() as plans:
        assert_close(program.module()(x), stock(x.double()))
    assert plans == []
    assert_close(torch.fx.symbolic_trace(net)(x), stock(x.double()))


def replica_of(module):
    """As `nn.DataParallel` makes one for another GPU, here with other values."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter * 2)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(replica, name, buffer.clone())
    return replica


def test_a_replica_computes_with_its_own_weights(device):
    twins = Twins(Model().to(device))
    twins.check(x := sample(device=device))
    assert_close(replica_of(twins.model)(x), replica_of(twins.stock)(x.double()))
    assert_same_state(*twins)


@pytest.mark.gpu
def test_data_parallel():
    twins = Twins(Model().cuda(), lambda net: nn.DataParallel(cudnnfuse.fuse(net), [0, 0]))
    twins.stock.forward = lambda x: torch.cat([Model.forward(twins.stock, h) for h in x.chunk(2)])
    for net in twins:
        net.eval()
    assert twins.check(sample(device="cuda")) == []


def parametrized():
    net = Model()
    parametrizations.weight_norm(net.bn)
    return net


@pytest.mark.parametrize(
    ("kind", "duplicate"),
    [
        (Model, copy.deepcopy),
        (parametrized, copy.deepcopy),
        (Trainer, copy.deepcopy),
        (Trainer, lambda net: pickle.loads(pickle.dumps(net))),
        (lambda: torch.fx.symbolic_trace(Model()), copy.deepcopy),
        (lambda: torch.fx.symbolic_trace(Model()), lambda net: pickle.loads(pickle.dumps(net))),
    ],
)
def test_a_copy_is_stock_whatever_its_class_does_to_copy(kind, duplicate):
    net = cudnnfuse.fuse(kind())
    other, before = duplicate(net), copy.deepcopy(net.state_dict())
    assert patterns_of(getattr(other, "model", other), sample()) == {}
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert patterns_of(getattr(cudnnfuse.fuse(other), "model", other), sample()) == WHOLE


def test_inductor_s_backward_can_be_kept_after_plain_steps(device):
    twins = Twins(Model().to(device), partial(cudnnfuse.fuse, inductor=True))
    twins.check(x := sample(device=device))
    for net in twins:
        loss = net(x.to(net.bn.weight.dtype)).sin().sum()
        torch.autograd.grad(loss, net.bn.weight, retain_graph=True)
        loss.backward()
    assert_same_state(*twins)


def test_a_copy_keeps_the_methods_that_its_user_has_stored():
    twins = Twins(Model())
    for net in twins:
        net.whole = net.forward
        net.forward = net.encode
    other, x = copy.deepcopy(twins.model), sample()
    assert_close(other(x), twins.stock(x.double()))
    assert_close(other.whole(x), twins.stock.whole(x.double()))
    assert_same_state(other, twins.stock)


def test_a_wrapper_around_forward_can_be_copied():
    net = cudnnfuse.fuse(Model())
    assert weakref.WeakMethod(net.encode)()(sample()).shape == sample().shape
    net.forward = update_wrapper(partial(Model.encode, net), net.forward)
    assert patterns_of(copy.deepcopy(net), sample()) == {}


class Overloaded(Model):
    @singledispatchmethod
    def forward(self, x):
        raise TypeError

    @forward.register
    def _(self, x: torch.Tensor):
        return self.encode(x)


def with_a_traced_child():
    net = Model()
    net.second = torch.jit.trace(net.second.eval(), sample())
    return net


@pytest.mark.parametrize("kind", [Overloaded, with_a_traced_child])
def test_a_forward_that_is_no_plain_function(kind):
    (net, stock), x = Twins(kind()), sample()
    with cudnnfuse.record() as plans:
        assert_close(net(x), stock(x.double()))
    assert patterns(plans) == BLOCK


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


def test_a_module_made_from_another_s_dict_is_itself():
    twins, x = Twins(Model()), sample()
    for net in twins:
        old, net.bn = net.bn, Doubling(CHANNELS)
        vars(net.bn).update(vars(old))
        net.kept = [old]
    assert_close(twins.model.bn(x), twins.stock.bn(x.double()))
    assert type(copy.deepcopy(twins.model.bn)) is Doubling


def test_unfuse_undoes_it_in_any_order():
    net = cudnnfuse.fuse(Model())
    cudnnfuse.fuse(net.first)
    forward = net.forward
    cudnnfuse.unfuse(cudnnfuse.unfuse(net).first)
    assert patterns_of(net, sample()) == patterns_of(forward, sample()) == {}
    orphans = nn.Sequential(*cudnnfuse.fuse(Model()).children())
    assert patterns_of(cudnnfuse.unfuse(cudnnfuse.fuse(orphans)), sample()) == {}


def test_a_counted_call_between_a_checkpoint_and_its_backward():
    twins, x = Twins(Model().eval()), sample()
    warnings.filterwarnings("ignore", ".*runs unfused")
    for net in twins:
        output = checkpoint(net, x.to(net.bn.weight.dtype), use_reentrant=False)
        with FlopCounterMode(display=False):
            net(output.detach())
        output.sin().sum().backward()
    assert_same_state(*twins)
