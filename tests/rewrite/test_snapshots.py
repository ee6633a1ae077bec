"""A snapshot stands in for the guards on a module's tree, and misses no change to it."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import cudnnfuse
from cudnnfuse._rewrite.capture import dict_versions, snapshots
from cudnnfuse._rewrite.capture.fusion import fusion_of

from .twins import CHANNELS, Twins, sample


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x


def small_net():
    net = nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU(), nn.Conv2d(CHANNELS, CHANNELS, 3))
    return nn.Sequential(net)


def fewer_filters(net):
    for parameter in net[2].parameters():
        parameter.data, parameter.grad = parameter.data[:4].clone(), None


def reordered(net):
    net._modules["0"] = net._modules.pop("0")


CHANGES = {
    "an attribute": lambda net: setattr(net[2], "stride", (2, 2)),
    "the mode": lambda net: net[0].eval(),
    "a class": lambda net: setattr(net[1], "__class__", Doubled),
    "a method": lambda net: setattr(net[1], "forward", torch.sin),
    "a hook": lambda net: net[1].register_forward_hook(lambda module, args, y: y + 1),
    "the instance's dict": lambda net: setattr(
        net[2], "__dict__", vars(net[2]) | {"stride": (2, 2)}
    ),
    "a child": lambda net: net.__setitem__(1, nn.Tanh()),
    "the children's order": reordered,
    "a parameter's absence": lambda net: setattr(net[2], "bias", None),
    "a tensor's data": fewer_filters,
    "a shared tensor": lambda net: setattr(net[0], "bias", net[0].weight),
}


@pytest.fixture
def verdicts(monkeypatch):
    """What each snapshot has said of a call."""
    said, holds_for = [], snapshots.Snapshot.holds_for

    def noting(self, root):
        said.append(holds_for(self, root))
        return said[-1]

    monkeypatch.setattr(snapshots.Snapshot, "holds_for", noting)
    return said


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(change, verdicts, traces):
    twins, x = Twins(small_net()), sample()
    for _ in range(4):
        twins.check(x)
    assert verdicts == [True, True]
    traces.clear()
    kept = list(twins.model.parameters())  # An input with a dead one's `id` skips the snapshot.
    for model in twins:
        change(model[0])
    twins.check(x)
    del kept
    assert verdicts[:3] == [True, True, False]
    assert traces


@pytest.mark.skipif(sys.version_info < (3, 12), reason="every dict in the process is counted")
def test_the_dicts_are_read_only_after_a_change(monkeypatch, verdicts):
    def noting(self, read=snapshots.Snapshot._read_dicts):
        reads.append(len(verdicts))
        return read(self)

    model, x, reads, other = cudnnfuse.fuse(small_net()), sample(), [], {}
    dict_versions.version_of(other)
    for _ in range(4):
        model(x)
    monkeypatch.setattr(snapshots.Snapshot, "_read_dicts", noting)
    verdicts.clear()
    for step in range(6):
        if step == 3:
            other["key"] = step
        model(x).sum().backward()
    assert (verdicts, reads) == ([True] * 6, [3])


def test_a_hook_in_a_plain_dict_is_noticed(verdicts):
    twins, x = Twins(small_net()), sample()
    for model in twins:
        model[0][1]._forward_hooks = {}
    for _ in range(4):
        twins.check(x)
    for model in twins:
        model[0][1]._forward_hooks.update({0: lambda module, args, y: y + 1})
    twins.check(x)
    assert verdicts == [True, True, False]


def test_few_guards_are_left():
    model = cudnnfuse.fuse(small_net())
    for _ in range(2):
        model(sample())
    (check,) = fusion_of(model).snapshots
    left = [each.get_source() for each in snapshots._managers(check._rest)]
    assert [source for source in left if source.startswith("L['self']")] == []


def test_children_s_guards_are_skipped_if_the_root_has_an_aliasing_guard(verdicts):
    """ResNet's `forward` calls another method, for which torch 2.14 adds such a guard."""
    model, images = cudnnfuse.fuse(ResNet(BasicBlock, [1] * 4)), torch.randn(2, 3, 32, 32)
    for _ in range(3):
        model(images)
    (check,) = fusion_of(model).snapshots
    assert not any("'bn2'" in each.get_source() for each in snapshots._managers(check._rest))
    model.layer2[0].bn2.eval()
    model(images)
    assert verdicts[0] and not verdicts[-1]
    assert model.layer2[0].bn2.num_batches_tracked == 3


def test_a_harmless_change_costs_no_trace_and_few_snapshots(verdicts, traces):
    model, x = cudnnfuse.fuse(small_net()), sample()
    for step in range(40):
        model[0].step = step
        model(x)
    assert len(traces) == 1
    assert 1 <= len(verdicts) <= 6
    for _ in range(40):
        model(x)
    assert verdicts[-1]


def test_an_argument_that_is_the_model_s_own_tensor(verdicts, traces):
    class Shifts(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_net()

        def forward(self, x, shift):
            return self.net(x + shift[:, None, None])

    model, x = cudnnfuse.fuse(Shifts()), sample()
    for _ in range(3):
        model(x, torch.zeros(CHANNELS))
    assert (verdicts, len(traces)) == ([True], 1)
    mean = model.net[0][0].running_mean
    model(x, mean)
    assert (verdicts, len(traces)) == ([True], 2)


def test_it_keeps_nothing_alive(verdicts):
    model = cudnnfuse.fuse(small_net())
    model[0].owner = [model]
    for _ in range(3):
        model(sample())
    assert verdicts == [True]
    weight, whole = weakref.ref(model[0][2].weight.untyped_storage()), weakref.ref(model)
    model[0][2] = nn.Identity()
    gc.collect()
    assert weight() is None
    del model
    gc.collect()
    assert whole() is None


def test_a_replaced_child_that_refers_to_itself_is_freed(verdicts):
    model = cudnnfuse.fuse(small_net())
    model[0][2].method = model[0][2].forward
    for _ in range(3):
        model(sample())
    assert verdicts == [True]
    weight = weakref.ref(model[0][2].weight)
    model[0][2] = nn.Identity()
    gc.collect()
    assert weight() is None
