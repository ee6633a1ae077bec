"""A CUDA graph casts weights in groups, to the bits that autocast gives."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._rewrite.rules import casts

from ..twins import CHANNELS, forward_and_backward, sample
from .loops import WARM, always

WEIGHT_BYTES = CHANNELS * CHANNELS * 4


def in_a_row(net, x):
    return net.late(net.early(net.bn(x)))


class Stack(nn.Module):
    """A norm and two runs of four convolutions, wired by `body`."""

    def __init__(self, body=in_a_row, kind=nn.Conv2d, size=1, bias=False):
        super().__init__()
        self.body, self.bn = body, nn.SyncBatchNorm(CHANNELS)  # the one norm that takes any rank
        self.early, self.late = (
            nn.Sequential(*(kind(CHANNELS, CHANNELS, size, 1, 1, bias=bias) for _ in range(4)))
            for _ in range(2)
        )

    def forward(self, x):
        return self.body(self, x)


def under_autocast(model, device, dtype=torch.bfloat16):
    return torch.autocast(device, dtype)(model.__call__)


one_by_one = partial(cudnnfuse.fuse, replay=False)


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def compare(model, x, dtype=torch.bfloat16, wrap=always):
    """Replayed steps equal those in which autocast casts."""
    device = x.device.type
    twin = one_by_one(copy.deepcopy(model.to(device)))
    wrap(model)
    for _ in range(WARM):
        expected = forward_and_backward(under_autocast(twin, device, dtype), [x])
        with cudnnfuse.record() as plans:
            actual = forward_and_backward(under_autocast(model, device, dtype), [x])
        assert_same_bits(actual, expected)
    assert any(plan.replayed for plan in plans)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same_bits((ours, ours.grad), (theirs, theirs.grad))
        assert ours.grad is None or ours.grad.stride() == theirs.grad.stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_group_gives_the_bits_of_autocast(device, dtype, size, channels_last, groups):
    model = Stack(size=size, bias=True)
    model.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    x = sample(device=device, channels_last=channels_last)
    compare(model, x, dtype)
    assert groups == [16]


@pytest.mark.parametrize(("kind", "rank"), [(nn.Conv1d, 3), (nn.ConvTranspose3d, 5)])
def test_other_convolutions(device, kind, rank, groups):
    x = sample((2, CHANNELS, *[4] * (rank - 2)), device, channels_last=False)
    compare(Stack(kind=kind, size=3), x)
    assert groups == [8]


def test_groups_are_bounded(device, groups, monkeypatch):
    monkeypatch.setattr(casts, "MAX_GROUP_BYTES", 5 * WEIGHT_BYTES)
    compare(Stack(), sample(device=device))
    assert groups == [5, 3]


def two_heads(net, x):
    x = net.bn(x)
    return net.early(x), net.late(x)


def detached_trunk(net, x):
    return net.late(net.early(net.bn(x)).detach())


def trunk_for_its_dtype(net, x):
    return net.late(net.bn(x)).type_as(net.early(x))


def trunk_without_gradients(net, x):
    with torch.no_grad():
        x = net.early(x)
    return net.late(net.bn(x))


def trunk_in_fp32(net, x):
    with torch.autocast(x.device.type, enabled=False):
        x = net.early(net.bn(x))
    return net.late(x)


def trunk_in_fp16(net, x):
    with torch.autocast(x.device.type, torch.float16):
        x = net.early(net.bn(x))
    return net.late(x)


def clamps_a_weight(net, x):
    x = net.early(net.bn(x))
    net.late[3].weight.detach().clamp_(-0.1, 0.1)
    return net.late(x)


def uses_a_weight_twice(net, x):
    return F.conv2d(in_a_row(net, x), net.early[0].weight)


GROUPS = {
    two_heads: [8],
    detached_trunk: [8],
    trunk_for_its_dtype: [8],
    trunk_without_gradients: [4, 4],
    trunk_in_fp32: [4],
    trunk_in_fp16: [4, 4],
    clamps_a_weight: [7],
    uses_a_weight_twice: [7],
}


@pytest.mark.parametrize("body", GROUPS)
def test_what_keeps_weights_apart(device, body, groups):
    compare(Stack(body), sample(device=device))
    assert groups == GROUPS[body]


def test_a_frozen_weight_joins_the_group(device, groups):
    model = Stack()
    model.late[1].requires_grad_(False)
    compare(model, sample(device=device))
    assert groups == [8]


def test_the_switch_leaves_the_casts_to_autocast(device, groups):
    compare(Stack(), sample(device=device), wrap=partial(always, group_casts=False))
    assert groups == []


def test_a_weight_changed_through_an_alias_is_cast_afterwards(device, groups):
    def body(net, x):
        x = net.early(net.bn(x))
        net.alias.zero_()
        return net.late(x)

    model = always(Stack(body).to(device))
    model.alias = model.late[3].weight.data
    for _ in range(WARM):
        model.alias.fill_(1)
        assert not under_autocast(model, device)(sample(device=device)).any()
    assert groups == [7]


def test_a_mismatch_outside_autocast_is_still_an_error(device):
    model = always(Stack().to(device))
    with pytest.raises(RuntimeError, match=r"(?i)type"):
        model(sample(device=device, dtype=torch.bfloat16))


def penalty_gradients(output, weights):
    grads = torch.autograd.grad(output.sum(), weights, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)


def batched_gradients(output, weights):
    grads = torch.stack([output.detach(), torch.ones_like(output)])
    return torch.autograd.grad(output, weights, grads, is_grads_batched=True)


def last_gradient(output, weights):
    return torch.autograd.grad(output.sum(), weights[-1])


@pytest.mark.parametrize("differentiate", [penalty_gradients, batched_gradients, last_gradient])
def test_other_derivatives(device, differentiate, groups):
    def derivatives(net):
        weights = [*net.early.parameters(), *net.late.parameters()]
        return differentiate(under_autocast(net, device)(x), weights)

    model, x = Stack().to(device), sample(device=device)
    twin, model = one_by_one(copy.deepcopy(model)), always(model)
    for _ in range(WARM):
        assert_same_bits(derivatives(model), derivatives(twin))
    assert groups == [8]


def test_the_switch_must_be_a_bool():
    with pytest.raises(TypeError, match="group_casts must be True or False, got 'no'"):
        cudnnfuse.fuse(Stack(), group_casts="no")


def test_torchvision_s_usage_log_parts_no_group(device, groups):
    from torchvision.ops import stochastic_depth

    def body(net, x):
        return net.late(stochastic_depth(net.early(net.bn(x)), 0.5, "row"))

    compare(Stack(body), sample(device=device))
    assert groups == [8]
