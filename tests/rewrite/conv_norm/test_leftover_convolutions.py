"""Convolutions in no unit: their biases, and what they save."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from benchmarks.networks import SplitBlock
from cudnnfuse._ops.conv import rules
from cudnnfuse._planning import clear_plans, planner
from cudnnfuse._runtime.store import CacheMiss
from tests.rewrite.conv_norm.mixed import check, images, randomised
from tests.rewrite.twins import Net


def head(filters=16, groups=1):
    last = nn.Conv2d(8, filters, 3, padding=1, groups=groups)
    return Net(lambda net, x: net.last(F.silu(net.a(x))), last=last)


def bias_plans(plans):
    return [plan.direction for plan in plans if plan.op == "bias"]


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "rows"])
def test_a_bias_with_no_norm_after_it(device, channels_last):
    def call(model):
        def with_gradient_in_that_format(input):
            output = model(input)
            layout = torch.channels_last if channels_last else torch.contiguous_format
            output.register_hook(lambda grad: grad.contiguous(memory_format=layout))
            return output

        return with_gradient_in_that_format

    plans = check(head(), images(device), call, steps=6, replay=True)
    assert bias_plans(plans) == ["forward", "backward"]


@pytest.mark.parametrize("settings", [{"filters": 12}, {"groups": 8}], ids=str)
def test_a_bias_that_is_left_to_torch(device, settings):
    assert not bias_plans(check(head(**settings), images(device)))


def test_a_small_bias_is_left_to_torch(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 2 * 8 * 16 * 12 * 12 + 1)
    assert not bias_plans(check(head(), images(device)))


def test_torch_steps_in_for_plans_that_were_not_warmed_up(device, monkeypatch):
    def build(problem, *arguments, real=planner.build):
        if problem.op == "bias":
            raise CacheMiss("not warmed up")
        return real(problem, *arguments)

    clear_plans()
    monkeypatch.setattr(planner, "build", build)
    assert not bias_plans(check(head(), images(device)))


def saved_bytes(model, input):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast(input.device.type, torch.bfloat16):
        model(input)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model(input)
    assert output.requires_grad
    return sum(sizes.values())


def split_block(device):
    block = randomised(SplitBlock(8, 16, pairs=2, residual=True))
    return block.to(device, memory_format=torch.channels_last)


def test_a_convolution_saves_its_input_s_place_in_a_concatenation(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_OUTPUT_BYTES", 1 << 30)
    model, input = split_block(device), images(device)
    twin = copy.deepcopy(model)
    check(model, input, steps=6, replay=True)
    with_places = saved_bytes(model, input)
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 1 << 30)
    torch.compiler.reset()
    assert saved_bytes(cudnnfuse.fuse(twin), input) - with_places == 2 * input.bfloat16().nbytes


def test_a_concatenation_that_is_changed_is_not_saved_for_its_pieces(device):
    def body(net, x):
        first = F.silu(net.a(net.conv(x)))
        return net.last(torch.cat([first, F.silu(net.b(net.own(first)))], 1).mul_(3))

    model = Net(body, own=nn.Conv2d(8, 8, 3, padding=1), last=nn.Conv2d(16, 8, 1))
    assert "bn+silu+cat" in {plan.pattern for plan in check(model, images(device))}


def test_second_derivatives_go_through_the_saved_place(device):
    def call(model):
        def with_a_penalty(input):
            output = model(input)
            weights = list(model.parameters())
            grads = torch.autograd.grad(output.sin().sum(), weights, create_graph=True)
            return output, *(grad.flatten() / 100 for grad in grads if grad.dim() == 4)

        return with_a_penalty

    check(split_block(device), images(device), call)
