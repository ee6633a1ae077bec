"""By default, a region that holds a checkpoint runs from launch lists, and as it would in stock."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._rewrite.replay import signature

from ...test_checkpoints import SELECTIVE
from ...twins import CHANNELS, assert_close
from .. import test_loops as loops
from ..loops import batch, compare_loop, descend, gradients, loss_of, network, plain_step, smooth

STEPS = 6


def saving_memory(block, n, *inputs, **options):
    """The stock twin, which is in fp64, goes without. It would count each batch twice."""
    if n.conv.weight.dtype == torch.float64:
        return block(n, *inputs)
    return checkpoint(block, n, *inputs, **{"use_reentrant": False, **options})


def in_two_blocks(n, x):
    y = saving_memory(lambda n, x: F.silu(n.a(x)), n, x)
    y = saving_memory(lambda n, y, x: F.silu(n.b(n.conv(y)) + x.sin()), n, y, x)
    return n.head(y.mean((2, 3)))


def last_runs(net, step, runs, steps=STEPS, wrap=cudnnfuse.fuse):
    """Compares the loop with stock's in fp64, and counts the lists that its last step ran."""

    def counted(net, index):
        runs.clear()
        return step(net, index)

    compare_loop(net, counted, [], steps, wrap)
    return len(runs)


@pytest.mark.parametrize("step", [x for x in loops.LOOPS if x is not loops.counting_flops])
def test_a_loop(device, step, runs):
    expected = 0 if step is loops.inferring else loops.LOOPS[step]
    steps = 8 if step in (loops.penalised, loops.other_checkpoint) else STEPS
    assert last_runs(network(device, in_two_blocks), step, runs, steps) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"replay": True}, 2), ({"replay": False}, 2), ({"inductor": True}, 0)],
)
def test_the_options_of_fuse(device, options, expected, runs):
    wrap = partial(cudnnfuse.fuse, **options)
    assert last_runs(network(device, in_two_blocks), plain_step, runs, wrap=wrap) == expected


def test_a_block_s_operations_count_towards_the_least_for_a_list(device, runs, monkeypatch):
    monkeypatch.setattr(signature, "MIN_OPERATIONS", 5)
    net = network(device, partial(saving_memory, smooth))
    assert last_runs(net, plain_step, runs) == 2


def test_sizes_that_alternate(device, runs):
    def step(net, index):
        losses = [loss_of(net(batch(net, size))) for size in (4, 5, 6)]
        for loss in losses:
            loss.backward()
        found = gradients(net)
        descend(net)
        return found

    assert last_runs(network(device, in_two_blocks), step, runs) == 6


def test_a_block_s_results_are_differentiated_in_turn(device, runs):
    def step(net, index):
        net.zero_grad()
        for output in net(batch(net)):
            loss_of(output).backward()
        return gradients(net)

    def block(n, x):
        return F.silu(n.a(x)), F.silu(n.b(x))

    assert last_runs(network(device, partial(saving_memory, block)), step, runs) == 3


def test_a_view_of_a_weight_as_an_input(device, runs):
    def body(n, x):
        weight = n.head.weight.t()
        return saving_memory(lambda n, x: n.a(x).mean((2, 3)).sin() @ weight, n, x)

    assert last_runs(network(device, body), plain_step, runs) == 2


def convolved(n, x, weight):
    return F.silu(n.b(F.conv2d(x.sin(), weight, padding=1)))


def applied(n, x):
    return saving_memory(convolved, n, x, n.wide.weight)


WEIGHTS = {
    "read once": applied,
    "read by two blocks": lambda n, x: applied(n, applied(n, x)),
    "read outside too": lambda n, x: (applied(n, x), n.wide.weight.square().sum()),
    "computed": lambda n, x: saving_memory(convolved, n, x, n.wide.weight.sin()),
}


@pytest.mark.parametrize("case", WEIGHTS)
def test_a_weight_that_a_block_converts_gets_its_whole_gradient(device, case, runs, monkeypatch):
    def step(net, index):
        net.zero_grad()
        loss_of(net(batch(net).contiguous())).backward()
        return gradients(net)

    for rule in ("chooses_layouts", "channels_last_pays", "layout_pays"):
        monkeypatch.setattr(rules, rule, lambda *_: True)
    net = network(device, WEIGHTS[case], wide=nn.Conv2d(CHANNELS, CHANNELS, 3, bias=False))
    conversions = cudnnfuse.explain(net, batch(net).contiguous()).conversions
    assert "weights" in [each.tensor for each in conversions]
    assert last_runs(net, step, runs) == 2


def test_a_second_derivative_keeps_the_weights_that_it_has_read(device, runs):
    def step(net, index):
        x, weight = batch(net).requires_grad_(), net.head.weight
        (grad,) = torch.autograd.grad(loss_of(net(x)), x, create_graph=True)
        if index == STEPS - 1:
            storage, weight.data = weakref.ref(weight.untyped_storage()), weight.data.clone()
            assert storage() is not None
        return torch.autograd.grad(grad.square().sum(), x)

    assert last_runs(network(device, partial(saving_memory, smooth)), step, runs) == 1


def test_a_second_derivative_refuses_a_weight_that_has_changed(device, runs):
    net = cudnnfuse.fuse(network(device, partial(saving_memory, smooth)))
    for _ in range(STEPS):
        runs.clear()
        x = batch(net).requires_grad_()
        (grad,) = torch.autograd.grad(loss_of(net(x)), x, create_graph=True)
        net.conv.weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            grad.square().sum().backward()
        del grad
    assert runs


@pytest.mark.parametrize("moves", [False, True])
def test_recomputation_reads_the_weights_as_they_are_by_then(device, moves, runs):
    def step(net, index):
        loss, weight = loss_of(net(batch(net))), net.conv.weight
        if index == STEPS - 1 and moves:
            home, weight.data = weight.data, weight.data + 0.1
            home.fill_(torch.nan)
        else:
            weight.detach().add_(0.1)
        net.zero_grad()
        loss.backward()
        return gradients(net)

    def body(n, x):
        return checkpoint(smooth, n, x, use_reentrant=False)

    net = network(device, body, settings={"track_running_stats": False})
    assert last_runs(net, step, runs) == 2 - moves


def test_a_change_to_a_block_s_input_is_refused(device, runs):
    net = network(device, in_two_blocks)
    assert last_runs(net, plain_step, runs) == 2
    loss = loss_of(net(x := batch(net)))
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("preserves", [True, False])
@pytest.mark.parametrize("penalises", [False, True])
def test_random_numbers_are_stock_s(device, preserves, penalises, runs):
    def body(n, x):
        options = {"use_reentrant": False, "preserve_rng_state": preserves}
        return checkpoint(lambda x: smooth(n, F.dropout(x)), x, **options)

    def step(net):
        runs.clear()
        inputs = [batch(net).requires_grad_() for _ in range(2)]
        loss = loss_of([net(x) for x in inputs])
        grads = torch.autograd.grad(loss, inputs, create_graph=penalises)
        return [grad.detach() for grad in grads], torch.rand(3, device=device)

    stock, found = network(device, body), []
    for net in (cudnnfuse.fuse(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        found.append([step(net) for _ in range(STEPS)])
        # This checks only the last step. An earlier one may run op by op, if autograd's GPU thread
        # has not yet freed the tensors of the call that was recorded.
        assert len(runs) == (0 if net is stock else 2 if penalises else 4)
    for (grads, drawn), (expected, expected_draw) in zip(*found, strict=True):
        assert torch.equal(drawn, expected_draw)
        for pair in zip(grads, expected, strict=True):
            assert_close(pair[0], pair[1].double(), floor=10.0)


def doubles_a_buffer(n, x):
    return smooth(n, x * n.c.running_var.mul_(1).view(1, -1, 1, 1).clone())


def changes_a_scalar(n, x):
    shift = x.new_zeros(())
    y = saving_memory(lambda n, x: smooth(n, x) + shift, n, x)
    return y + shift.add_(1)


def with_inner_result(n, x):
    return (y := n.c(x)), smooth(n, y)


UNFIT = {
    "with a policy": partial(saving_memory, smooth, context_fn=SELECTIVE),
    "around another": partial(saving_memory, in_two_blocks),
    "around `cumprod`": partial(saving_memory, lambda n, x: smooth(n, x.sin().cumprod(1))),
    "that writes to one of its inputs": partial(saving_memory, doubles_a_buffer),
    "that is given a vector or a scalar": changes_a_scalar,
    "whose results feed each other": partial(saving_memory, with_inner_result),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_block_that_cannot_be_recorded_runs_op_by_op(device, reason, runs):
    net = network(device, UNFIT[reason])
    (region,) = cudnnfuse.explain(net, batch(net)).regions
    assert region.replay_obstacle.startswith(f"it holds a checkpoint {reason}")
    assert last_runs(net, plain_step, runs) == 0


def test_a_norm_that_is_left_alone_counts_its_batches_as_in_stock(device, runs):
    def body(n, x):
        return checkpoint(lambda x: smooth(n, x.transpose(2, 3)), x, use_reentrant=False)

    net = network(device, body)
    stock = copy.deepcopy(net)
    for each in (cudnnfuse.fuse(net), stock) * STEPS:
        plain_step(each)
    assert net.a.num_batches_tracked == stock.a.num_batches_tracked
    assert not runs


@pytest.mark.parametrize("is_backward_eager", [False, True])
def test_a_step_leaves_no_recomputed_tensor_behind(device, is_backward_eager, runs):
    """The unused result's tensors are recomputed, and never read."""

    def count_storages():
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.dim() == 4)
        return len({weakref.ref(x.untyped_storage()) for x in tensors})

    def block(n, x):
        return F.silu(n.b(x.exp())), smooth(n, x)

    net, counts = cudnnfuse.fuse(network(device, partial(saving_memory, block))), []
    for _ in range(STEPS):
        loss = loss_of(net(batch(net).requires_grad_())[1])
        with torch.autograd.set_detect_anomaly(is_backward_eager):
            loss.backward()
        del loss
        counts.append(count_storages())
    assert len(runs) == (1 if is_backward_eager else 2) * (STEPS - 3)
    assert counts[-3:] == counts[-1:] * 3


class Stack(nn.Sequential):
    def forward(self, x):
        return checkpoint_sequential(list(self), 4, x, use_reentrant=False)


@pytest.mark.gpu
def test_the_peak_is_that_of_a_step_without_lists(runs):
    layers = [nn.Conv2d(CHANNELS, 64, 3, padding=1)]
    for _ in range(16):
        layers.append(nn.Sequential(nn.BatchNorm2d(64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)))
    net = cudnnfuse.fuse(Stack(*layers, nn.AdaptiveAvgPool2d(1)).cuda())
    x, peaks = torch.randn(16, CHANNELS, 64, 64, device="cuda"), []
    for _ in range(STEPS):
        net.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        net(x).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert len(runs) == 2 * (STEPS - 3)
    assert max(peaks[2:]) <= 1.02 * peaks[1]
