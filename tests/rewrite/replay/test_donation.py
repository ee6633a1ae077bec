"""The usual backward overwrites what forward saved. No other backward may notice."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._rewrite.replay import instance, recorded, replayer
from cudnnfuse._rewrite.replay.capture_memory import CaptureAllocations

from ..twins import CHANNELS
from .loops import STEPS, WARM, always, batch, compare_loop, gradients, loss_of, network, plain_step
from .test_deciding import images, wide


def once(loss, x):
    loss.backward()


def keeping_the_graph(loss, x):
    loss.backward(retain_graph=True)
    loss.backward()


def for_chosen_inputs(loss, x):
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()


def with_a_penalty(loss, x):
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + grad.square().sum()).backward()


@pytest.mark.parametrize(
    ("backward", "graphs"),
    [(keeping_the_graph, 3), (for_chosen_inputs, 3), (with_a_penalty, 2)],
)
def test_a_loop_that_changes_its_backward_after_the_capture(device, backward, graphs, launches):
    def step(net, index):
        x = batch(net).requires_grad_()
        net.zero_grad()
        (backward if index >= WARM and index % 2 else once)(loss_of(net(x)), x)
        return x.grad, gradients(net)

    counts = compare_loop(network(device), step, launches, 14)
    assert (counts[4], counts[-2], counts[-1]) == (2, 2, graphs)


def test_a_gradient_can_be_differentiated_after_the_last_backward(device, launches):
    def step(net, index):
        x = batch(net).requires_grad_()
        loss = net(x).sum()
        if index < WARM:
            return loss.backward()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        loss.backward(retain_graph=x.dtype == torch.float64)  # or stock would refuse the next
        grad.square().sum().backward()
        return gradients(net)

    assert compare_loop(network(device), step, launches)[-1] == 2


def test_a_result_that_waits_for_its_backward_keeps_what_it_saved(device, launches):
    def apart(n, x):
        return F.silu(n.a(n.conv(x))).sin(), F.silu(n.b(x.cos())).sin()

    def step(net, index):
        first, second = net(batch(net))
        loss_of(first).backward()
        if index >= WARM:
            loss_of(second).backward()
        return gradients(net)

    assert compare_loop(network(device, apart), step, launches)[4:] == [2, 2, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("first", "is_freed"),
    [(lambda n, x: n.conv(x.sin()), True), (lambda n, x: n.conv(x[:, :, 1:]), False)],
    ids=["only read", "saved through a view"],
)
def test_forward_reuses_an_argument_s_copy_unless_it_saves_it(
    device, first, is_freed, launches, monkeypatch
):
    def noting(results, inputs):
        alive.append(any(tensor.shape == (4, CHANNELS, 6, 5) for tensor in inputs))
        check_results(results, inputs)

    def body(n, x):
        return n.head(F.silu(n.b(F.silu(n.a(first(n, x))).cos())).mean((2, 3)))

    alive, check_results = [], recorded.check_results
    monkeypatch.setattr(recorded, "check_results", noting)
    assert compare_loop(network(device, body), plain_step, launches)[-1] == 2
    assert alive == [not is_freed]


def test_seeds_are_not_filled_under_deterministic_algorithms(device, launches, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        assert compare_loop(network(device), plain_step, launches)[-1] == 2
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_gradients_that_outlive_their_backward_spoil_no_capture(launches, monkeypatch):
    kept, differentiate = [], instance.differentiate

    def keeping(*arguments):
        kept.append(differentiate(*arguments))
        return kept[-1]

    monkeypatch.setattr(instance, "differentiate", keeping)
    assert compare_loop(network("cuda"), plain_step, launches) == [0] * 4 + [2] * 6
    assert kept


@pytest.mark.gpu
def test_replay_adds_little_to_the_peak(launches, monkeypatch):
    def noting_the_peak(self, *arguments):
        in_capture.append(torch.cuda.max_memory_allocated() - baselines[-1])
        move_to_pool(self, *arguments)

    x, baselines, in_capture, move_to_pool = (
        images(64, CHANNELS, 128),
        [],
        [],
        CaptureAllocations.move_to_pool,
    )
    monkeypatch.setattr(CaptureAllocations, "move_to_pool", noting_the_peak)

    def peak_of(net):
        net(x).mean().backward()
        baselines.append(torch.cuda.memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        for _ in range(STEPS):
            net(x).mean().backward()
        return torch.cuda.max_memory_allocated() - baselines[-1]

    def pooled():
        return nn.Sequential(*wide(CHANNELS, 4), nn.AvgPool2d(8), *wide(CHANNELS, 2))

    peak_of(always(wide(CHANNELS, 1)))  # the first capture allocates cuBLAS's workspaces
    launches.clear()
    unreplayed = peak_of(cudnnfuse.fuse(pooled(), replay=False))
    with_gaps = peak_of(always(pooled()))  # a step allocates the whole pool
    assert in_capture[-1] < unreplayed + 1.5 * x.nbytes  # its copy of the input
    assert with_gaps < replayer.POOL_OVER_SAVED * unreplayed
    assert launches
