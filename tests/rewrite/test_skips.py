"""Residual adds and biases write a U-Net's skips straight into their concatenations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._api import streaming
from cudnnfuse._ops.conv import rules
from cudnnfuse._warmup import manifest

from .sample_norm_networks import DiffusionUNet
from .twins import CHANNELS as C
from .twins import Net, Twins, assert_close, assert_ran_on, assert_same_state, patterns, sample

SHAPE = (3, C, 6, 4)


@pytest.fixture(autouse=True)
def any_pass_pays(monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: True)


def net(body, extra=0):
    convolutions = {name: nn.Conv2d(C, C, 3, padding=1) for name in ("first", "second", "third")}
    return Net(
        body,
        **convolutions,
        last=nn.Conv2d(2 * C, 2 * C, 1),
        narrow=nn.Conv2d(2 * C, C, 1),
        own=nn.BatchNorm2d(C),
        inner=nn.BatchNorm2d(2 * C + extra),
        outer=nn.BatchNorm2d(2 * C),
    )


def u_net(n, x):
    """The first skip is read by a norm and an add, and the second by a convolution."""
    first = n.first(x)
    second = (first + n.second(F.silu(n.own(first)))) / 1.0
    low = x.sin() + n.third(second)
    joined = torch.cat([low, second], 1)
    high = n.narrow(joined) + n.conv(F.silu(n.inner(joined))[:, :C].sin())
    return n.last(torch.cat([high, first], 1))


def into_slices(plans, direction="forward"):
    return {name: n for name, n in patterns(plans, direction).items() if name.endswith("cat")}


IN_PLACE = {"bias+cat": 1, "add+bias+cat": 3}


def test_nothing_is_copied_in_and_backward_adds_all_gradients(target):
    twins = Twins(net(u_net).to(target.device))
    for shape in SHAPE, (2, C, 4, 10):
        plans = twins.check(sample(shape, target.device))
        target.assert_ran(plans)
        assert into_slices(plans) == IN_PLACE
        problems = [plan._problem for plan in plans if plan.pattern in IN_PLACE]
        assert [each.dense_copy for each in problems[:4]] == [False, True, False, False]
        assert [len(each.incoming_gradients) for each in problems[4:]] == [1, 1, 2, 3]


def test_a_channels_first_diffusion_u_net(device, monkeypatch):
    for name in ("chooses_layouts", "channels_last_pays", "layout_pays"):
        monkeypatch.setattr(rules, name, lambda *args: True)
    model = Net(lambda n, x: n.u_net(x, 7).sample, u_net=DiffusionUNet()).to(device)
    plans = Twins(model).check(sample((2, 3, 8, 8), device, channels_last=False))
    assert_ran_on(device, plans)
    assert into_slices(plans) == {"bias+cat": 1, "add+bias+cat": 1}


def test_backward_keeps_each_skip_only_in_its_concatenation():
    def saved_images(model):
        storages = {}

        def pack(tensor):
            if tensor.dim() == 4 and len(tensor) == len(x):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(x)
        return sum(map(len, storages.values())) // x.nbytes

    def body(n, x):
        first = n.first(x)
        second = first + n.second(n.own(first))
        joined = torch.cat([n.third(second), second], 1)
        return n.outer(torch.cat([n.narrow(joined), first], 1))

    x, stock = sample(SHAPE), net(body)
    assert saved_images(cudnnfuse.fuse(copy.deepcopy(stock))) == saved_images(stock) - 2 == 6


def test_a_slice_may_start_at_any_channel(kernels):
    def body(n, x):
        skip = (x + n.first(x)).relu()
        return n.inner(torch.cat([x.sin()[:, :3], skip, n.own(skip).sin()], 1))

    plans = Twins(net(body, extra=3).to(kernels.device)).check(sample(SHAPE, kernels.device))
    kernels.assert_ran(plans)
    assert into_slices(plans) == {"add+bias+relu+cat": 1, "cat": 2}


def many_readers(n, x):
    skip = n.first(x)
    others = n.own(skip) + skip.sin() * skip.cos() + skip.new_ones(skip.shape[1], 1, 1)
    return n.outer(torch.cat([skip, others + skip], 1))


def twice(n, x):
    skip = x + n.first(x)
    return n.outer(torch.cat([skip, skip], 1))


def changed_without_other_readers(n, x):
    return torch.cat([n.a(x).sin(), x + n.first(x)], 1).mul_(2)


def without_biases(n, x):
    skip = (x.sin() + x.cos()) / 2
    return n.last(torch.cat([x + n.own(skip).sin(), skip], 1))


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (many_readers, "bias+cat"),
        (twice, "add+bias+cat"),
        (changed_without_other_readers, "add+bias+cat"),
        (without_biases, "add+div+cat"),
    ],
)
def test_other_programs_that_are_served(body, pattern):
    assert into_slices(Twins(net(body)).check(sample(SHAPE))) == {pattern: 1, "cat": 1}


def with_skip(ending):
    def body(n, x):
        skip = x + n.first(x)
        return ending(n, skip, torch.cat([n.own(skip).sin(), skip], 1))

    return body


@pytest.mark.parametrize(
    "body",
    [
        with_skip(lambda n, skip, joined: n.outer(joined.mul_(2))),
        with_skip(lambda n, skip, joined: (n.outer(joined), joined)),
        with_skip(lambda n, skip, joined: (n.outer(joined), skip)),
        with_skip(lambda n, skip, joined: joined * 2),  # Backward would not keep the buffer.
        lambda n, x: (
            n.outer(torch.cat([skip := x + n.first(x), x], 1)),
            skip.mul_(2).sin(),
        ),
        lambda n, x: torch.cat([n.a(x).sin(), (x + n.first(x)).relu()], 1).mul_(2),
    ],
)
def test_the_result_is_copied_in(body):
    assert set(into_slices(Twins(net(body)).check(sample(SHAPE)))) <= {"cat"}


def test_inference_allocates_no_buffer_early():
    model = cudnnfuse.fuse(net(u_net))
    with torch.no_grad(), cudnnfuse.record() as plans:
        model(sample(SHAPE))
    assert into_slices(plans) == {"add+bias+cat": 2, "cat": 2}


def test_a_format_other_than_the_predicted_one(monkeypatch):
    twins = Twins(net(u_net))
    twins.check(sample(SHAPE))
    monkeypatch.setattr(streaming, "is_channels_last", lambda tensor: False)
    assert into_slices(twins.check(sample(SHAPE))) == {"cat": 4}


def test_partial_second_and_batched_gradients():
    twins, x, found = Twins(net(u_net).double()), sample(SHAPE, dtype=torch.float64), []
    seeds = torch.randn(2, SHAPE[0], 2 * C, *SHAPE[2:], dtype=torch.float64)
    with cudnnfuse.record() as plans:
        for model in twins:
            output = model(leaf := x.clone().requires_grad_())
            batched = torch.autograd.grad(output, leaf, seeds, True, is_grads_batched=True)
            partial = torch.autograd.grad(output, model.third.weight, seeds[0], True)
            (grad,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
            grad.square().sum().backward()
            found.append((*batched, *partial, grad, leaf.grad))
    assert into_slices(plans) == IN_PLACE
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)
    assert_same_state(*twins)


def test_a_manifest_holds_its_problems():
    plans = Twins(net(u_net)).check(sample(SHAPE))
    for problem in (plan._problem for plan in plans if plan.pattern in IN_PLACE):
        assert manifest.problems_of(problem.fields(), problem.device) == [problem]
