"""Whatever a loop does, launch lists give stock's results and stock's errors."""

import copy
import gc
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._rewrite.replay import memory
from cudnnfuse._rewrite.replay.lists import instance, runner

from ...twins import CHANNELS, assert_close
from .. import test_loops as loops
from .. import test_several_results as several
from ..loops import batch, compare_loop, descend, gradients, loss_of, network, plain_step, smooth
from ..test_backward_in_parts import trunk_then_head

STEPS = 6
without_replay = partial(cudnnfuse.fuse, replay=False)


def last_runs(net, step, runs, steps=STEPS):
    """Compares the loop with stock's in fp64, and counts the lists that its last step ran."""

    def counted(net, index):
        runs.clear()
        return step(net, index)

    compare_loop(net, counted, [], steps, without_replay)
    return len(runs)


def warm(net, runs, step=plain_step):
    without_replay(net)
    for index in range(STEPS):
        runs.clear()
        step(net, index)
    assert runs
    return net


@pytest.mark.parametrize("step", loops.LOOPS)
def test_a_loop(device, step, runs):
    expected = 0 if step is loops.inferring else loops.LOOPS[step]
    steps = 8 if step in (loops.penalised, loops.other_checkpoint) else STEPS
    assert last_runs(network(device), step, runs, steps) == expected


def asking_for_one_result(net, index):
    return torch.autograd.grad(sum(net(batch(net), batch(net))), net.b.weight)


@pytest.mark.parametrize(
    ("body", "step", "expected"),
    [
        (several.apart, several.with_own_graphs_behind, 0),
        (several.apart, several.stepping_between, 3),
        (several.apart, several.asking_for_one_weight_first, 4),
        (several.apart, asking_for_one_result, 0),
        (several.sharing_weights, several.in_turn, 3),
    ],
)
def test_results_that_stock_can_differentiate_one_by_one(device, body, step, expected, runs):
    assert last_runs(network(device, body), step, runs) == expected


def test_a_result_that_stock_cannot_differentiate(device, runs):
    net = network(device, several.overwrites_what_it_saved)
    assert last_runs(net, lambda net, index: net(batch(net))[0].backward(), runs) == 2
    several.assert_the_second_result_is_refused(net)


def test_the_trunk_steps_before_the_head_s_backward(device, runs):
    assert last_runs(network(device), trunk_then_head, runs) == 3


def test_a_late_gradient_penalty_reads_its_own_forward(device, runs):
    def body(n, x):  # The group norm's op keeps its shift, and does not save it.
        return smooth(n, F.silu(F.group_norm(x + x.sin().mean((2, 3), keepdim=True), 2)))

    def step(net, index):
        inputs = [batch(net).requires_grad_() for _ in range(2)]
        losses = [loss_of(net(x)) for x in inputs]
        if index == STEPS - 1:
            grads = torch.autograd.grad(sum(losses), inputs, create_graph=True)
            losses += [grad.square().sum() for grad in grads]
        net.zero_grad()
        sum(losses).backward()
        return [x.grad for x in inputs], gradients(net)

    assert last_runs(network(device, body), step, runs) >= 2


def test_inputs_may_share_memory_in_some_calls_only(device, runs):
    def body(n, x, z):
        return smooth(n, x * z), smooth(n, z.sin())

    def step(net, index):
        x, z = batch(net, 8).chunk(2) if index % 2 == 0 else (batch(net), batch(net))
        first, second = net(x, z)
        net.zero_grad()
        (loss_of(first + second) if index % 2 == 0 else loss_of((first, second))).backward()
        return gradients(net)

    assert last_runs(network(device, body), step, runs) == 2


def test_two_parameters_with_one_gradient_get_a_storage_each(device, runs):
    def body(n, x):
        return smooth(n, x * (n.c.weight + n.c.bias).view(1, -1, 1, 1))

    def step(net, index):
        net.zero_grad()
        for _ in range(2):
            loss_of(net(batch(net))).backward()
        return gradients(net)

    assert last_runs(network(device, body), step, runs) == 4


def test_a_conjugate_argument(device, runs):
    def step(net, index):
        loss_of(net(torch.complex(batch(net), batch(net)).conj())).backward()
        return gradients(net)

    assert last_runs(network(device, lambda n, z: smooth(n, (z * z).imag / 8)), step, runs) == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_holds_inside_a_composite_operator(device, mode, runs):
    def body(n, x):
        y = n.a(n.conv(x))
        return torch.einsum("nchw,kc->nkhw", y, n.head.weight), F.pad(y, (1, 1, 1, 1), "reflect")

    net = without_replay(network(device, body).eval())
    x = batch(net)
    with mode(), torch.autocast(device, torch.bfloat16):
        results = [net(x) for _ in range(STEPS)]
    torch.testing.assert_close(results, results[:1] * STEPS, rtol=0, atol=0)
    assert bool(runs) == (mode is torch.no_grad)


@pytest.mark.parametrize("has_unused_result", [False, True])
def test_losses_that_are_summed_do_not_keep_the_activations(device, has_unused_result, runs):
    def body(n, x):
        return smooth(n, x), *[(x * n.c.weight[0]).sum()] * has_unused_result

    net, losses, storages = without_replay(network(device, body)), [], []
    for _ in range(3 * STEPS):
        losses.append(loss_of(net(x := batch(net))[0]))
        losses[-1].backward(inputs=None if has_unused_result else list(net.parameters()))
        storages.append(weakref.ref(x.untyped_storage()))
        if len(losses) <= STEPS:
            losses[-1] = None
    del x
    assert len(runs) >= 2 * (STEPS if has_unused_result else 2 * STEPS)
    alive = sum(each() is not None for each in storages)
    assert alive == has_unused_result * instance.MAX_UNFINISHED_CALLS


def test_misaligned_tensors(device, runs):
    def shifted(tensor):
        return tensor.new_zeros(tensor.numel() + 1)[1:].as_strided(tensor.shape, tensor.stride())

    def step(net, index):
        x = batch(net)
        output = net(shifted(x).copy_(x) if index == STEPS - 2 else x)
        net.zero_grad()
        output.backward(shifted(output.detach()).copy_(output.detach().cos()))
        return gradients(net)

    assert last_runs(network(device, lambda n, x: F.silu(n.a(n.conv(x)))), step, runs) == 2


def test_a_result_that_backward_does_not_need_may_be_changed(device, runs):
    def step(net, index):
        output = net(batch(net)).mul_(2).unsqueeze_(0)
        net.zero_grad()
        loss_of(output).backward()
        return output, gradients(net)

    assert last_runs(network(device), step, runs) == 2


@pytest.mark.parametrize("changed", ["argument", "result", "weight"])
def test_a_change_to_what_backward_needs_is_refused(device, changed, runs):
    net = warm(network(device, lambda n, x: smooth(n, x).sigmoid()), runs)
    output = net(x := batch(net))
    loss = output.sum()
    {"argument": x, "result": output, "weight": net.conv.weight}[changed].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_backward_is_refused(device, runs):
    net = warm(network(device), runs)
    loss = loss_of(net(batch(net)))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_weights_that_move_between_forward_and_backward(device, runs):
    def step(net, index):
        loss, homes = loss_of(net(batch(net))), [p.data for p in net.parameters()]
        for parameter, home in zip(net.parameters(), homes, strict=True):
            if index == STEPS - 1 and home.dtype != torch.float64:  # Stock keeps views of them.
                parameter.data = home.clone()
                home.fill_(torch.nan)
        loss.backward()
        descend(net)

    assert last_runs(network(device), step, runs) == 1


def writes_a_constant(n, x):
    y = n.c(x) * 2
    y[:, :2] = 0.5
    return smooth(n, y)


@pytest.mark.parametrize("body", [writes_a_constant, lambda n, x: (smooth(n, x), x[1:])])
def test_what_cannot_be_recorded_runs_op_by_op(device, body, runs, monkeypatch):
    monkeypatch.setattr(runner, "is_short", lambda graph: False)
    assert last_runs(network(device, body), plain_step, runs) == 0


def test_nothing_is_recorded_without_memory_to_spare(device, runs, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: -1)
    assert last_runs(network(device), plain_step, runs) == 0


def test_the_variable_turns_them_off(device, runs, monkeypatch):
    monkeypatch.setenv("CUDNNFUSE_REPLAY", "0")
    assert last_runs(network(device), plain_step, runs) == 0


def test_only_so_many_shapes_keep_their_lists(device, runs, monkeypatch):
    monkeypatch.setattr(runner, "MAX_INSTANCES", 2)
    net = without_replay(network(device))
    for size in range(4, 9):
        for _ in range(3 * STEPS):
            loss_of(net(batch(net, size))).backward()
    lists = list(map(weakref.ref, set(runs)))
    runs.clear()
    gc.collect()
    assert len(lists) == 2 * 5
    assert sum(each() is not None for each in lists) == 2 * (1 + 2)  # The first has its own trace.


def test_a_step_leaves_no_tensor_behind(device, runs):
    net = warm(network(device, lambda n, x: smooth(n, x).sigmoid()), runs)
    gc.disable()
    try:
        for has_backward in (True, False):
            output = net(x := batch(net))
            storages = [weakref.ref(each.untyped_storage()) for each in (x, output)]
            if has_backward:
                output.sum().backward()
            del x, output
            assert [each() for each in storages] == [None, None]
    finally:
        gc.enable()


def test_threads_share_a_model(device, runs):
    def work(x):
        for _ in range(4 * STEPS):
            found.append((x, torch.autograd.grad(loss_of(net(x)), x)[0]))

    stock = network(device).eval()
    net, found = without_replay(copy.deepcopy(stock)), []
    inputs = [batch(net).requires_grad_() for _ in range(3)]
    work(inputs[0])
    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(found) == 16 * STEPS and len(runs) > 2 * 12 * STEPS
    for x, grad in found:
        wide = x.detach().double().requires_grad_()
        assert_close(grad, torch.autograd.grad(loss_of(stock.double()(wide)), wide)[0])


@pytest.mark.gpu
def test_the_peak_is_that_of_a_step_without_lists(runs):
    layers = [torch.nn.Conv2d(CHANNELS, 64, 3, padding=1)]
    for _ in range(12):
        layers += torch.nn.BatchNorm2d(64), torch.nn.SiLU(), torch.nn.Conv2d(64, 64, 3, padding=1)
    net = without_replay(torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1)).cuda())
    x, peaks = torch.randn(16, CHANNELS, 64, 64, device="cuda"), []
    for _ in range(STEPS):
        net.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        net(x).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert len(runs) == 2 * (STEPS - 3)
    assert max(peaks[2:]) <= 1.02 * peaks[1]
