"""A fused model stays the model it was."""

import copy
import gc
import io
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn
from torch.optim import swa_utils

import cudnnfuse
from cudnnfuse._rewrite import dynamo
from tests.support.bystanders import WatchesOps
from tests.support.oracle import assert_rounded_once, laid_out

from .twins import (
    BLOCK,
    CHANNELS,
    Net,
    Twins,
    assert_close,
    assert_same_state,
    block,
    patterns,
    patterns_of,
    sample,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused")


def test_fuse_and_unfuse_work_in_place_and_can_be_repeated():
    net = Net(block)
    keys, parameters = list(net.state_dict()), list(net.parameters())
    assert cudnnfuse.fuse(cudnnfuse.fuse(net)) is net
    assert patterns_of(net, sample()) == BLOCK
    assert type(net) is Net
    assert list(net.state_dict()) == keys
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    for _ in range(2):
        assert cudnnfuse.unfuse(net) is net
        assert patterns_of(net, sample()) == {}


def test_unfuse_restores_an_earlier_compile():
    net = Net(block)
    net.compile(backend="eager")
    compiled = dynamo.call_override(net)
    assert dynamo.call_override(cudnnfuse.unfuse(cudnnfuse.fuse(net))) is compiled


@pytest.mark.parametrize("function", [cudnnfuse.fuse, cudnnfuse.unfuse, cudnnfuse.explain])
def test_what_is_not_a_plain_module_is_refused(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got function"):
        function(block)
    with pytest.raises(TypeError, match=r"result of torch\.compile"):
        function(torch.compile(Net(block), backend="eager"))


def test_containers_and_lone_norms():
    layers = nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU())
    assert patterns(Twins(layers).check(sample())) == {"bn+relu": 1}
    assert patterns(Twins(nn.BatchNorm2d(CHANNELS)).check(sample())) == {"bn": 1}


def test_keyword_arguments():
    class Keywords(Net):
        def forward(self, x, *, model, self_=None):
            return block(self, x) * model

    net, x = Keywords(block), sample()
    expected = copy.deepcopy(net).double()(x.double(), model=2)
    with cudnnfuse.record() as plans:
        assert_close(cudnnfuse.fuse(net)(x=x, model=2), expected)
    assert patterns(plans) == BLOCK


def load_other_weights(net):
    net.load_state_dict({key: value * 2 for key, value in net.state_dict().items()})


CHANGES = {
    "eval": lambda net: net.eval(),
    "one norm in eval": lambda net: net.a.eval(),
    "momentum": lambda net: setattr(net.a, "momentum", 0.5),
    "cumulative average": lambda net: setattr(net.b, "momentum", None),
    "eps": lambda net: setattr(net.b, "eps", 0.1),
    "frozen parameters": lambda net: net.a.requires_grad_(False),
    "no tracking": lambda net: setattr(net.a, "track_running_stats", False),
    "new child": lambda net: setattr(net, "a", nn.BatchNorm2d(CHANNELS).to(net.conv.weight.dtype)),
    "state dict": load_other_weights,
    "sync": nn.SyncBatchNorm.convert_sync_batchnorm,
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_are_followed(change):
    twins = Twins(Net(block))
    twins.check(sample())
    for net in twins:
        CHANGES[change](net)
    assert patterns(twins.check(sample())) == BLOCK


def test_changing_sizes():
    twins = Twins(Net(block))
    for batch, side in [(4, 5), (3, 5), (5, 7), (6, 4), (1, 3)]:
        assert patterns(twins.check(sample((batch, CHANNELS, side, side)))) == BLOCK


def test_an_empty_batch():
    twins = Twins(Net(lambda n, x: (n.a(x) + x).relu()))
    with cudnnfuse.record() as plans:
        assert twins.model(sample((0, CHANNELS, 3, 3))).shape == (0, CHANNELS, 3, 3)
    twins.stock(sample((0, CHANNELS, 3, 3), dtype=torch.float64))
    assert patterns(plans) == {"bn+add+relu": 1}
    assert_same_state(*twins)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_batch_norm_of_another_dtype_raises_as_in_stock(dtypes, momentum):
    net = Net(lambda n, x: n.a(x).relu(), settings={"momentum": momentum}).to(dtypes[0])
    stock = copy.deepcopy(net)
    for model in (stock, cudnnfuse.fuse(net)):
        with pytest.raises(RuntimeError, match="mixed dtype"), cudnnfuse.record():
            model(sample(dtype=dtypes[1]))
    assert_same_state(net, stock)


@pytest.mark.parametrize(
    "norm", [lambda: nn.GroupNorm(2, CHANNELS), lambda: nn.InstanceNorm2d(CHANNELS, affine=True)]
)
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_group_or_instance_norm_of_another_dtype_raises_as_in_stock(dtypes, norm):
    net = nn.Sequential(norm(), nn.ReLU()).to(dtypes[0])
    for model in (copy.deepcopy(net), cudnnfuse.fuse(net)):
        with pytest.raises(RuntimeError, match="mixed dtype"):
            model(sample(dtype=dtypes[1]))


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ((1, CHANNELS, 1, 1), ValueError, "more than 1 value per channel"),
        ((2, 5, 3, 3), RuntimeError, "should contain 5 elements"),
        ((2, CHANNELS, 3), ValueError, "expected 4D input"),
    ],
)
def test_bad_input_raises_the_models_own_error(shape, error, message):
    twins, x = Twins(Net(block)), sample(shape)
    for net in twins:
        with pytest.raises(error, match=message):
            net(x.to(net.a.weight.dtype))
    assert_same_state(*twins)
    assert patterns(twins.check(sample())) == BLOCK


def test_what_dynamo_fails_on_runs_as_written():
    @torch.compiler.allow_in_graph
    def real_tensors_only(tensor):
        if type(tensor) is not torch.Tensor:
            raise ZeroDivisionError("not on fakes")
        return tensor * 2

    twins = Twins(Net(lambda n, x: real_tensors_only(block(n, x))))
    assert patterns(twins.check(sample())) == patterns(twins.check(sample())) == BLOCK


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(context):
    twins, x = Twins(Net(block)), sample()
    with context(), cudnnfuse.record() as plans:
        assert_close(twins.model(x), twins.stock(x.double()))
    assert patterns(plans) == BLOCK
    assert_same_state(*twins)


def test_hooks_added_and_removed_after_the_first_call():
    twins, seen = Twins(Net(block)), []
    twins.check(sample())
    handles = []
    for net in twins:
        handles += [
            net.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
            net.a.register_forward_hook(lambda module, inputs, output: seen.append(output)),
            net.b.register_forward_hook(lambda module, inputs, output: output * 3),
        ]
    assert patterns(twins.check(sample())) == {"bn": 1, "bn+add+relu": 1}
    stock_output, output = seen
    assert_close(output, stock_output)
    for handle in handles:
        handle.remove()
    assert patterns(twins.check(sample())) == BLOCK


def test_a_backward_hook():
    twins, seen = Twins(Net(block)), []
    for net in twins:
        net.a.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    assert "bn+add+relu" in patterns(twins.check(sample()))
    assert_close(seen[1], seen[0])


def test_global_hooks_added_later_run_with_one_warning():
    net, seen = cudnnfuse.fuse(Net(block)), []
    net(sample())
    with (
        nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)),
        pytest.warns(UserWarning, match="global module hooks") as caught,
    ):
        net(sample())
        net(sample())
    assert len(caught) == 1
    assert seen == [net.a, net.conv, net.b, net] * 2
    assert patterns_of(net, sample()) == BLOCK


def test_a_model_with_nothing_to_fuse_warns_once():
    twins = Twins(Net(lambda n, x: n.conv(x)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert twins.check(sample()) == twins.check(sample()) == []
    (warning,) = [each for each in caught if "Net runs unfused" in str(each.message)]
    assert warning.filename.endswith("twins.py")


def test_many_models_of_one_class_all_stay_fused():
    def with_a_graph_break(n, x):
        y = n.a(x).relu()
        torch._dynamo.graph_break()
        return y

    for index in range(10):
        net = Net(with_a_graph_break)
        for _ in range(index):
            net.a.register_forward_pre_hook(lambda module, inputs: None)
        assert patterns_of(cudnnfuse.fuse(net), sample()) == {"bn+relu": 1}
    assert torch._dynamo.config.recompile_limit == 8


def test_control_flow_on_values():
    def body(n, x):
        y = n.a(x).relu()
        return (n.b(y) + x).relu() if x.mean() > 0 else F.silu(n.c(y))

    twins, x = Twins(Net(body)), sample()
    assert patterns(twins.check(x)) == BLOCK
    assert patterns(twins.check(-x)) == {"bn+relu": 1, "bn+silu": 1}


def test_subclasses_keep_their_forward():
    class Doubling(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) * 2

    net = Net(block, a=Doubling(CHANNELS), b=BatchNormAct2d(CHANNELS, act_layer=nn.SiLU))
    assert patterns(Twins(net).check(sample())) == {"bn+relu": 1, "bn+silu+add": 1}


def through_pickle(net):
    file = io.BytesIO()
    torch.save(net, file)
    assert b"cudnnfuse" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_copies_are_independent_stock_models(duplicate):
    twins = Twins(Net(block, settings={"momentum": None}))
    twins.check(sample())
    for net in twins:
        net.zero_grad()
    other = duplicate(twins.model)
    assert patterns_of(other, sample()) == {}
    assert_same_state(*twins)
    assert patterns(Twins(other).check(sample())) == BLOCK


def test_averaged_copies_and_update_bn():
    twins, batches = Twins(Net(block)), [sample() for _ in range(3)]
    twins.check(batches[0])
    averaged = swa_utils.AveragedModel(twins.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    averaged.update_parameters(twins.model)
    swa_utils.update_bn([batch.double() for batch in batches], twins.stock)
    for net in (twins.model, cudnnfuse.fuse(averaged)):
        with cudnnfuse.record() as plans:
            swa_utils.update_bn(batches, net)
        assert patterns(plans) == dict.fromkeys(BLOCK, 3)
        for own, other in zip(
            getattr(net, "module", net).buffers(), twins.stock.buffers(), strict=True
        ):
            assert_close(own, other)


def test_two_calls_before_one_backward(target):
    def siamese(net):
        return lambda x, y: net(x) * net(y)

    twins = Twins(Net(block).to(target.device), wrap=lambda net: siamese(cudnnfuse.fuse(net)))
    twins.stock.forward = siamese(lambda x: block(twins.stock, x))
    plans = twins.check(sample(device=target.device), sample(device=target.device))
    target.assert_ran(plans)
    assert patterns(plans) == dict.fromkeys(BLOCK, 2)


def two_blocks(n, x):
    y = F.max_pool2d(n.a(x).relu(), 2)
    return F.silu(n.b(n.conv(y)) + y)


def test_a_gradient_penalty_and_a_second_backward(target):
    twins, x = Twins(Net(two_blocks).to(target.device)), sample(device=target.device)
    with cudnnfuse.record() as plans:
        for net in twins:
            leaf = x.to(net.conv.weight.dtype, copy=True).requires_grad_()
            loss = net(leaf).sin().sum()
            (grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
            loss.backward(retain_graph=True)
            (loss + grad.square().sum()).backward()
    target.assert_ran(plans)
    assert_same_state(*twins)


def test_operands_that_guards_do_not_cover(target):
    """Alignment is not guarded, and a residual in the other format is copied at each call."""
    twins = Twins(Net(lambda n, x, other: (n.a(x) + other).relu()).to(target.device))
    for offsets, channels_last in [((0, 0), True), ((1, 0), True), ((0, 1), True), ((0, 0), False)]:
        x = laid_out(sample(device=target.device), True, offsets[0])
        other = laid_out(sample(device=target.device), channels_last, offsets[1])
        with cudnnfuse.record() as plans:
            assert_close(twins.model(x, other), twins.stock(x.double(), other.double()))
        target.assert_ran(plans)
        assert plans[0]._problem.alignment == (4 if any(offsets) else 16)
    assert_same_state(*twins)


@pytest.mark.parametrize("kind", ["autocast", "half module"])
def test_low_precision_rounds_once(target, kind):
    dtype = torch.bfloat16 if kind == "autocast" else torch.float16
    net = Net(lambda n, x, other: (n.a(x) + other).relu()).to(target.device)
    model, stock = Twins(net if kind == "autocast" else net.half())
    x, other = (sample(device=target.device, dtype=dtype) for _ in range(2))
    with (
        torch.autocast(target.device, dtype, enabled=kind == "autocast"),
        cudnnfuse.record() as plans,
    ):
        output = model(x, other)
    output.sum().backward()
    target.assert_ran(plans)
    assert (output.dtype, model.a.weight.grad.dtype) == (dtype, model.a.weight.dtype)
    assert_rounded_once(output, stock(x.double(), other.double()))
    assert_rounded_once(model.a.running_var, stock.a.running_var)


def test_nan_stays_in_its_channel(target):
    x = sample(device=target.device)
    x[1, 2, 3, 4] = torch.nan
    net = cudnnfuse.fuse(Net(lambda n, x: F.max_pool2d(n.a(x).relu(), 2)).to(target.device))
    with cudnnfuse.record() as plans:
        is_nan = net(x).isnan()
    target.assert_ran(plans)
    assert is_nan[:, 2].all()
    assert is_nan.sum() == is_nan[:, 2].numel()


def test_function_transforms_and_tracers_see_the_stock_model():
    twins, x = Twins(Net(block).eval()), sample()
    expected = twins.stock(x.double())
    with cudnnfuse.record() as plans:
        assert_close(torch.vmap(twins.model)(x[None])[0], expected)
        assert_close(torch.export.export(twins.model, (x,)).module()(x), expected)
        assert_close(torch.jit.trace(twins.model, x, check_trace=False)(x), expected)
    assert plans == []


def test_functional_call_uses_the_given_parameters():
    twins, x = Twins(Net(block)), sample()
    twins.check(x)
    weight = torch.randn(CHANNELS)
    expected = torch.func.functional_call(twins.stock, {"a.weight": weight.double()}, x.double())
    with cudnnfuse.record() as plans:
        assert_close(torch.func.functional_call(twins.model, {"a.weight": weight}, x), expected)
    assert patterns(plans) == BLOCK


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    twins, x = Twins(Net(block)), sample()
    with pytest.warns(UserWarning, match="runs unfused"):
        output = twins.model(x.as_subclass(Tagged))
    assert type(output) is Tagged
    assert_close(output.as_subclass(torch.Tensor), twins.stock(x.double()))


def test_threads_share_a_fused_model(device):
    twins, x = Twins(Net(block).eval().to(device)), sample(device=device)
    outputs = []

    def work():
        outputs.extend(twins.model(x) for _ in range(5))

    threads = [threading.Thread(target=work) for _ in range(8)]
    with cudnnfuse.record() as plans:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert patterns(plans) == dict.fromkeys(BLOCK, 40)
    for output in outputs:
        assert_close(output, twins.stock(x.double()))
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_a_dropped_model_is_freed():
    net = cudnnfuse.fuse(Net(block))
    net(sample())
    weight = weakref.ref(net.a.weight)
    del net
    gc.collect()
    assert weight() is None


def test_intermediates_are_freed_as_the_graph_runs():
    alive, outputs = [], []

    @torch.compiler.allow_in_graph
    def watch(tensor):
        if type(tensor) is torch.Tensor:
            alive.append(sum(output() is not None for output in outputs))
            outputs.append(weakref.ref(tensor.untyped_storage()))
        return tensor + 1

    def body(n, x):
        for bn in (n.a, n.b, n.c):
            x = watch(bn(x).relu())
        return x

    with torch.no_grad():
        assert patterns_of(cudnnfuse.fuse(Net(body)), sample()) == {"bn+relu": 3}
    assert alive == [0, 0, 0]


def test_the_counter_is_folded_into_the_call():
    graphs = []

    def keeping(module, inputs):
        graphs.append(module.graph)
        return torch._dynamo.lookup_backend("cudnnfuse")(module, inputs)

    net = Net(block, conv=nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False))
    Twins(net, lambda net: torch.compile(net, backend=keeping)).check(sample())
    steps = [node.target.__name__ for node in graphs[0].nodes if node.op.startswith("call")]
    assert steps == ["normalize", "conv2d", "normalize"]


def test_a_dispatch_mode_sees_the_stock_model():
    twins, x = Twins(Net(block)), sample()
    twins.check(x)
    twins.stock(x.double())
    with WatchesOps(), pytest.warns(UserWarning, match="TorchDispatchMode"):
        assert patterns_of(twins.model, x) == {}
    assert patterns(twins.check(x)) == BLOCK


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_norm_whose_weight_is_its_running_variance_is_left_to_torch(momentum):
    def tied():
        torch.manual_seed(0)
        net = Net(lambda n, x: n.b(n.a(x).relu()).relu(), settings={"momentum": momentum}).double()
        net.b.running_var = net.b.weight.data
        return net

    x, stock, model = sample(dtype=torch.float64), tied(), cudnnfuse.fuse(tied())
    for _ in range(2):
        with cudnnfuse.record() as plans:
            torch.testing.assert_close(model(x), stock(x))
        assert patterns(plans) == {"bn+relu": 1}
