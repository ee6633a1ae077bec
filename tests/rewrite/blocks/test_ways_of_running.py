"""Dense blocks, gates and pools under all that a training loop may do with a model."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._runtime import Refusal
from cudnnfuse._warmup.manifest import read_manifest

from ..twins import Twins, assert_close, assert_ran_on, assert_same_state, patterns, sample
from .networks import EVERY_PATTERN, check, every_pattern, fused_patterns, network


def compare(step, device, body=every_pattern, training=True):
    """`step(net, x)` returns tensors. Returns the fused model's plans."""
    net = network(body).train(training).to(device, memory_format=torch.channels_last)
    twins, input = Twins(net), sample(device=device)
    # On a GPU, stock's norm takes no batch of gradients.
    expected = step(twins.stock.cpu(), input.double().cpu().requires_grad_())
    with cudnnfuse.record() as plans:
        actual = step(twins.call, input.requires_grad_())
    for own, other in zip(actual, expected, strict=True):
        assert_close(own, other, floor=10.0)
    assert_same_state(*twins)
    assert_ran_on(device, plans)
    assert fused_patterns(plans) == EVERY_PATTERN
    return plans


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty(device, training):
    def step(net, x):
        loss = net(x).sin().sum()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + grad.square().sum()).backward()
        return grad, x.grad

    compare(step, device, training=training)


def test_second_derivatives_of_the_parameters(device):
    def step(net, x):
        used = [*net.a.parameters(), *net.norms[:3].parameters()]
        grads = torch.autograd.grad(net(x).sin().sum(), used, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return *grads, x.grad

    compare(step, device)


def test_backward_twice_and_for_chosen_inputs(device):
    def step(net, x):
        loss = net(x).sin().sum()
        loss.backward(inputs=[net.conv.weight], retain_graph=True)
        loss.backward(inputs=[net.norms[1].bias], retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad]

    compare(step, device)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(device):
    def step(net, x):
        output = net(x)
        seeds = torch.linspace(-1, 1, 2 * output.numel()).view(2, *output.shape).to(output)
        return torch.autograd.grad(output, x, seeds, is_grads_batched=True)

    compare(step, device)


def test_two_calls_before_backward(device):
    twins = Twins(network(every_pattern).to(device, memory_format=torch.channels_last))
    inputs = sample(device=device), sample(device=device)
    for net in twins:
        first, second = (net(x.to(net.conv.weight.dtype)) for x in inputs)
        (first * second).sum().backward()
    assert_same_state(*twins)


def test_saved_tensors_that_come_back_in_another_layout(device):
    def step(net, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
            net(x).sum().backward()
        return [x.grad]

    compare(step, device)


def test_backward_frees_the_buffer():
    model = cudnnfuse.fuse(network(every_pattern).to(memory_format=torch.channels_last))
    model(sample())
    storages = []

    def note(tensor):
        if tensor.dim() == 4 and tensor.shape[1] == 24:
            storages.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model(sample()).sum()
    loss.backward()
    assert sum(storage.expired() for storage in storages) >= 2
    assert sum(not storage.expired() for storage in storages) == 1  # a convolution's weight


@pytest.mark.parametrize("name", ["norms.1", "grow.1", "a", "conv"])
def test_hooks_that_keep_a_value_and_change_its_gradient(device, name):
    def keep(module, inputs, output):
        module.kept = [*inputs, output]

    twins = Twins(network(every_pattern).to(device, memory_format=torch.channels_last))
    input, seen = sample(device=device), []
    for net in twins:
        module = net.get_submodule(name)
        module.register_forward_hook(keep)
        loss = net(input.to(net.conv.weight.dtype)).sin().sum()
        for tensor in module.kept:
            tensor.register_hook(lambda grad: grad * 3)
            tensor.retain_grad()
        loss.backward()
        seen.append([*module.kept, *(tensor.grad for tensor in module.kept)])
    for own, other in zip(*seen, strict=True):
        assert_close(own, other)
    assert_same_state(*twins)


def test_a_reentrant_checkpoint(device):
    stock = network(every_pattern).to(device, memory_format=torch.channels_last)
    model = copy.deepcopy(stock)
    model.body = lambda n, x: checkpoint(every_pattern, n, x, use_reentrant=True)
    plans = Twins(model, reference=stock).check(sample(device=device))
    assert_ran_on(device, plans)
    assert patterns(plans, "backward") == EVERY_PATTERN


def checkpointed(n, x):
    return checkpoint(every_pattern, n, x, use_reentrant=False)


def test_a_checkpoint_that_recomputes_under_a_dispatch_mode(device):
    stock = network(every_pattern).to(device, memory_format=torch.channels_last)
    model, input = copy.deepcopy(stock), sample(device=device)
    model.body = checkpointed
    stock.double()(input.double()).sum().backward()
    with cudnnfuse.record() as plans:
        loss = cudnnfuse.fuse(model)(input).sum()
        with FlopCounterMode(display=False):
            loss.backward()
    assert patterns(plans, "backward") == EVERY_PATTERN
    assert_same_state(model, stock)


def recomputing_everything():
    return selective(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


def test_a_selective_checkpoint_keeps_the_norms_apart():
    stock = network(every_pattern).to(memory_format=torch.channels_last)
    model = copy.deepcopy(stock)
    model.body = lambda n, x: checkpoint(
        every_pattern, n, x, use_reentrant=False, context_fn=recomputing_everything
    )
    plans = Twins(model, reference=stock).check(sample())
    assert patterns(plans, "backward") == {"bn+silu": 3, "bn": 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode):
    compare(mode()(lambda net, x: [net(x)]), device)


def test_a_cumulative_average(device):
    def cumulative(net):
        for norm in (net.a, *net.norms):
            norm.momentum = None
        return net

    check(every_pattern, device, EVERY_PATTERN, cumulative)


def test_sizes_that_change(device):
    twins = Twins(network(every_pattern).to(device, memory_format=torch.channels_last))
    for shape in [(4, 8, 6, 5), (3, 8, 4, 7), (5, 8, 9, 4)]:
        assert fused_patterns(twins.check(sample(shape, device))) == EVERY_PATTERN


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_an_empty_batch():
    twins = Twins(network(every_pattern).to(memory_format=torch.channels_last))
    twins.check(sample((0, 8, 6, 5)))


def test_under_autocast(device):
    """In 16 bits the fused model is no further from fp64 than twice stock's own error."""
    stock = network(lambda n, x: every_pattern(n, n.grow[0](x)))
    stock.to(device, memory_format=torch.channels_last)
    model, exact = cudnnfuse.fuse(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    input, results = sample((16, 8, 6, 6), device), []
    with cudnnfuse.record() as plans:
        for net in (model, stock, exact):
            x = input.to(net.conv.weight.dtype).clone().requires_grad_()
            with torch.autocast(device, torch.bfloat16):
                output = net(x)
            output.sum().backward()
            results.append((output, x.grad, net.a.weight.grad, net.norms[1].weight.grad))
    assert_ran_on(device, plans)
    assert fused_patterns(plans) == EVERY_PATTERN
    for own, theirs, wanted in zip(*results, strict=True):
        assert (own.dtype, own.stride()) == (theirs.dtype, theirs.stride())
        assert (own - wanted).abs().max() <= 2 * (theirs - wanted).abs().max()


def test_explain_names_the_patterns(device):
    net = network(every_pattern).to(device, memory_format=torch.channels_last)
    rows = cudnnfuse.explain(net, sample(device=device)).rows
    assert {row.name: row.pattern for row in rows if row.pattern} == {
        "a": "bn+gate+add+silu",
        **{f"norms.{at}": "cat+bn+silu" for at in range(3)},
    }


def test_warmup_builds_every_plan_and_a_manifest_keeps_them(device, tmp_path):
    net, input = network(every_pattern).to(device), sample(device=device)
    warmed = cudnnfuse.warmup(net, input)
    cudnnfuse.save_manifest(warmed, tmp_path / "job.toml")
    with cudnnfuse.record() as plans:
        cudnnfuse.fuse(net)(input).sum().backward()
    assert patterns(plans, "backward") == EVERY_PATTERN
    assert set(read_manifest(tmp_path / "job.toml", input.device)) == {
        plan._problem for plan in plans
    }


@pytest.mark.gpu
def test_a_machine_that_cannot_run_the_kernels_keeps_the_norms_apart(monkeypatch):
    def refuse(capability):
        raise Refusal("the NVRTC library is missing", about_machine=True)

    monkeypatch.setattr(rules, "compiler", SimpleNamespace(architecture_for=refuse))
    check(every_pattern, "cuda", {"bn+silu": 3, "bn": 1})
