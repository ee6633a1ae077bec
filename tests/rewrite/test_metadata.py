"""Inputs that carry metadata run fused, and everyone sees the tensors that stock would show."""

import copy

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._rewrite.capture import metadata
from cudnnfuse._rewrite.replay import graphs

from .replay import emulator
from .sample_norm_networks import VolumeUNet
from .twins import BLOCK, Net, assert_close, assert_same_state, block, patterns, sample


class Scans(Tensor):
    """A batch with a name for each sample. A result has the names of its first such operand."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Scans))
        for at, each in enumerate(tree_leaves(result)):
            if isinstance(each, Scans):
                each.cases = copy.copy(first.cases)
                if func is Tensor.unbind:
                    each.cases = each.cases[at]
                elif func is Tensor.__getitem__ and isinstance(args[1], int | slice):
                    each.cases = each.cases[args[1]]
        return result

    def clone(self):
        return scans(self.as_subclass(Tensor).clone(), "copy")


class Doubling(Scans):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is torch.conv2d else result


@pytest.fixture(autouse=True)
def allowed(monkeypatch):
    monkeypatch.setattr(metadata, "CLASSES", {f"{__name__}.Scans"})


def scans(tensor, prefix="scan", kind=Scans):
    result = tensor.as_subclass(kind)
    result.cases = [f"{prefix} {at}" for at in range(len(tensor))]
    return result


def step(model, inputs, dtype, prefix, kind):
    """Everything that the model returns, and then the inputs' gradients."""
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    labelled = [scans(x * 1, f"{prefix} {at}", kind) for at, x in enumerate(leaves)]
    results = tree_leaves(model(*labelled))
    model.zero_grad()
    sum(y.sin().sum() for y in results if torch.is_tensor(y) and y.requires_grad).backward()
    return [*results, *(x.grad for x in leaves)]


def check(model, *inputs, steps=2, kind=Scans, **options):
    """Each step has other names. Returns the patterns of the last one."""
    stock = copy.deepcopy(model).double()
    cudnnfuse.fuse(model, **options)
    for at in range(steps):
        expected = step(stock, inputs, torch.float64, at, kind)
        with cudnnfuse.record() as plans:
            actual = step(model, inputs, torch.float32, at, kind)
        for own, other in zip(actual, expected, strict=True):
            assert type(own) is type(other)
            if isinstance(own, Tensor):
                assert vars(own) == vars(other)
                assert_close(own.as_subclass(Tensor), other.as_subclass(Tensor))
            else:
                assert own == other
        assert_same_state(model, stock)
    return patterns(plans)


def two_inputs(net, x, y):
    """The results have the first input's names, the second's, and none."""
    ones = torch.ones(x.shape, dtype=x.dtype, device=x.device)
    return {"y": [ones * y[:, :1] + x], "plain": (net.c.weight * 2,), "x": block(net, x * y)}


def checkpointed(net, x, y):
    first, second = checkpoint(lambda x, y: (net.conv(x), y.cos()), x, y, use_reentrant=False)
    return second + first, block(net, first * second)


def same_objects(net, x, y):
    y, z = y.relu_(), block(net, x)
    return z, z.contiguous(memory_format=torch.channels_last), y, isinstance(z, Tensor)


@pytest.mark.parametrize("body", [two_inputs, checkpointed, same_objects])
def test_a_model_is_one_region(body, device, captures):
    model = Net(body).to(device)
    assert check(model, sample(device=device), sample(device=device)) == BLOCK
    assert captures == [("Net.forward", "")]


def test_an_operand_that_is_returned_stays_one_object():
    x, y = scans(sample()), scans(sample())
    z, also_z, also_y, _ = cudnnfuse.fuse(Net(same_objects))(x, y)
    assert z is also_z
    assert y is also_y


def test_a_u_net_with_a_list_of_outputs_is_one_region(device, captures):
    check(VolumeUNet().to(device), sample((2, 2, 4, 4, 4), device, channels_last=False))
    assert captures == [("VolumeUNet.forward", "")]


def rename(y):
    y.cases = ["renamed"] * len(y)
    return y * 2


@pytest.mark.parametrize(
    "look",
    [
        lambda y: y[1:3] * 2,
        lambda y: [each * 2 for each in y],
        lambda y: y.unbind()[1],
        lambda y: y.clone() * 2,
        lambda y: y.cases,
        lambda y: getattr(y, "cases", None),
        lambda y: hasattr(y, "cases"),
        lambda y: isinstance(y, Scans),
        lambda y: type(y) is Tensor,
        lambda y: y.__class__.__name__,
        rename,
    ],
)
def test_code_that_can_tell_the_difference_runs_as_written(look):
    def body(net, x):
        y = net.a(x).relu()
        return look(y), y

    assert check(Net(body), sample()).keys() & {"bn", "bn+relu"}


def test_a_hook_sees_the_metadata_and_gets_the_whole_gradient():
    def grad_cam(model, x):
        kept = []
        model.conv.register_forward_hook(lambda _, inputs, output: kept.append(output))
        (grad,) = torch.autograd.grad(model(scans(x)).square().sum(), kept)
        return kept[0], grad.as_subclass(Tensor)

    model, x = Net(block), sample()
    expected, expected_grad = grad_cam(copy.deepcopy(model).double(), x.double())
    with cudnnfuse.record() as plans:
        seen, grad = grad_cam(cudnnfuse.fuse(model), x)
    assert (type(seen), seen.cases) == (Scans, expected.cases)
    assert_close(grad, expected_grad)
    assert sum(patterns(plans).values()) == 2


def test_a_checkpoint_around_the_model_recomputes_with_the_same_regions(captures):
    class Around(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    inner = Net(lambda net, x: net.b(net.a(x * 2).clone().relu()).relu())
    model = Around(inner)
    stock, x = copy.deepcopy(model).double(), sample()
    cudnnfuse.fuse(inner)
    actual, expected = (
        step(*each, 0, Scans) for each in ((model, [x], torch.float32), (stock, [x], torch.float64))
    )
    assert_close(actual[-1], expected[-1])
    assert len(captures) == 2  # before the clone and after it


def test_plain_and_labelled_calls_alternate_and_sizes_change(captures):
    model = cudnnfuse.fuse(Net(block))
    for batch in 4, 3, 2:
        x = sample((batch, 8, 6, 5))
        assert type(model(x)) is Tensor
        assert model(scans(x)).cases == scans(x).cases
    assert len(captures) == 4


def test_a_subclass_that_changes_the_arithmetic_stays_stock():
    with pytest.warns(UserWarning, match="runs unfused"):
        assert check(Net(block), sample(), kind=Doubling) == {}


def test_replayed_steps_have_their_own_metadata(device, monkeypatch):
    if device == "cpu":
        emulator.install(monkeypatch)
    monkeypatch.delenv("CUDNNFUSE_REPLAY", raising=False)
    launches, launch = [], graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda self: launches.append(launch(self)))
    check(Net(block).to(device), sample(device=device), steps=8, replay=True)
    assert launches


def test_a_region_that_ends_before_a_kept_head_is_used_says_why():
    def body(n, x):
        n.heads[0] = n.conv(n.a(x).relu())
        maps = [n.conv(n.b(x).relu())]
        if n.training:
            maps.append(n.heads[0] * 2)
            return torch.stack(maps)

    net = Net(body)
    net.heads = [None]
    report = cudnnfuse.explain(net, scans(sample()))
    (ending,) = (region.ending for region in report.regions if region.norms)
    assert "would both leave the region and be used in it" in ending
