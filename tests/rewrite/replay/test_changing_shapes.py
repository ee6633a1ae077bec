"""Every shape that recurs is replayed, and all of them share one reservation."""

import gc
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._rewrite.replay import graphs, pool, recomputation, replayer, sampling

from .loops import always, batch, compare_loop, descend, gradients, loss_of, network, smooth
from .test_deciding import images, wide
from .test_repeatability import run_twins

SIZES = 2, 7, 3, 6, 4, 5
ROUNDS = 7


def reservations():
    gc.collect()
    return sum(type(each) is pool.Reservation for each in gc.get_objects())


def test_six_shapes_in_turn_share_their_memory(device, launches):
    def step(net, index):
        output = net(batch(net, SIZES[index % len(SIZES)]))
        loss_of(output).backward()
        grads = gradients(net)
        descend(net)
        return output, grads

    before, net = reservations(), network(device)
    counts = compare_loop(net, step, launches, ROUNDS * len(SIZES))
    assert counts[-len(SIZES) :] == [2] * len(SIZES)
    assert reservations() == before + 1


def test_a_larger_shape_takes_new_memory_and_the_others_follow_it(device, launches, monkeypatch):
    def step(net, index):
        loss_of(net(batch(net, 2 + index % 6))).backward()
        grads = gradients(net)
        descend(net)
        return grads

    monkeypatch.setattr(replayer, "MAX_HEADROOM", 1)
    captures, before = sized_by_their_batch(monkeypatch), reservations()
    counts = compare_loop(net := network(device), step, launches, 8 * 6)
    assert counts[-18:] == [2] * 18
    assert len(captures) > 6
    assert reservations() == before + 1
    del net


def sized_by_their_batch(monkeypatch):
    """Returns a list that gets an entry for each capture."""

    def sized_call(function, inputs, *rest):
        results, sample = real(function, inputs, *rest)
        return results, sample._replace(saved_large_bytes=len(results[0]))

    real, captures, capture = replayer.sampled_call, [], replayer.GraphInstance
    monkeypatch.setattr(replayer, "sampled_call", sized_call)
    monkeypatch.setattr(replayer, "MIN_FIRST_BLOCK_BYTES", 0)
    monkeypatch.setattr(replayer, "GraphInstance", lambda *x: captures.append(1) or capture(*x))
    return captures


def test_the_memory_is_sized_for_the_largest_shape_so_far(device, launches, monkeypatch):
    def step(net, index):
        loss_of(net(batch(net, 4 + index % 4 if index else 3))).backward()

    captures = sized_by_their_batch(monkeypatch)
    assert compare_loop(network(device), step, launches, 6 * 4)[-4:] == [2] * 4
    assert len(captures) == 4


@pytest.mark.parametrize(("rare", "captures_in_all"), [((2,), 3), ((2, 3, 4, 5), 2)])
def test_while_new_shapes_keep_coming_the_memory_has_room_for_a_larger_one(
    device, launches, rare, captures_in_all, monkeypatch
):
    def step(net, index):
        loss_of(net(batch(net, sizes[index]))).backward()

    sizes, captures = (9, *rare, *[10] * 6, *[13] * 6, 10, 13), sized_by_their_batch(monkeypatch)
    assert compare_loop(network(device), step, launches, len(sizes))[-2:] == [2, 2]
    assert len(captures) == captures_in_all


@pytest.mark.parametrize(("size", "counts"), [(2, [2, 0, 2, 2]), (8, [2, 0, 0, 2])])
def test_once_several_shapes_recur_a_new_one_is_captured_sooner(device, launches, size, counts):
    def step(net, index):
        loss_of(net(batch(net, size if index >= 26 else 3 + index % 5))).backward()

    assert compare_loop(network(device), step, launches, 29)[-4:] == counts


@pytest.mark.parametrize(("size", "is_replayed"), [(4, True), (8, False)])
def test_replay_pays_for_a_shape_if_it_does_for_a_larger_one(
    device, launches, size, is_replayed, monkeypatch
):
    def replays(size):
        for _ in range(ROUNDS):
            launches.clear()
            loss_of(net(batch(net, size))).backward()
        return bool(launches)

    net = cudnnfuse.fuse(network(device, lambda n, x: smooth(n, x).sin().cos()))
    net(batch(net, 9))  # The first size has a trace of its own.
    monkeypatch.setattr(sampling.Timing, "host_share", lambda timing: 1.0)
    assert replays(6)
    # From here on the GPU looks busy, and any shape that is timed looks too GPU-bound to replay.
    monkeypatch.setattr(torch.cuda.Stream, "query", lambda stream: False)
    monkeypatch.setattr(sampling.Timing, "host_share", lambda timing: 0.1)
    assert replays(size) == is_replayed


@pytest.mark.gpu
def test_a_capture_that_fits_the_pool_frees_the_cache_last(launches, monkeypatch):
    def steps(side):
        order.clear()
        for _ in range(ROUNDS):
            launches.clear()
            net(images(16, 64, side)).mean().backward()
        assert len(launches) == 2
        return order

    def noting(name, function):
        return lambda *args: order.append(name) or function(*args)

    net, order = always(wide(64, 6)), []
    net(images(16, 64, 32))
    monkeypatch.setattr(torch.cuda, "empty_cache", noting("free", torch.cuda.empty_cache))
    monkeypatch.setattr(graphs, "begin_capture", noting("capture", graphs.begin_capture))
    assert steps(128)[0] == "free"
    assert steps(96) == ["capture", "capture", "free"]


@pytest.mark.parametrize("order", [1, -1])
def test_two_forwards_of_different_shapes_before_their_backwards(device, launches, order):
    def step(net, index):
        losses = [loss_of(net(batch(net, SIZES[(index + at) % 3]))) for at in range(2)]
        grads = []
        for loss in losses[::order]:
            loss.backward()
            grads.append(gradients(net))
        descend(net)
        return grads

    before, net = reservations(), network(device)
    assert compare_loop(net, step, launches, 3 * 10)[-3:] == [4] * 3
    assert reservations() == before + 2


def test_a_retained_graph_outlives_the_other_shapes(device, launches):
    kept = {}

    def step(net, index):
        loss = loss_of(net(batch(net, SIZES[index % 3])))
        loss.backward(retain_graph=index == 24)
        if index == 24:
            kept[net] = loss
        if index == 29:
            kept.pop(net).backward()
        grads = gradients(net)
        net.zero_grad()
        return grads

    counts = compare_loop(network(device), step, launches, 33)
    assert counts[23] == counts[32] == 2


@pytest.mark.parametrize("kind", ["in part", "with a penalty", "validation"])
def test_other_kinds_of_step_while_shapes_alternate(device, launches, kind):
    def step(net, index):
        x = batch(net, SIZES[index % 3]).requires_grad_()
        if index % 2 and kind == "validation":
            with torch.no_grad():
                return net.eval()(x)
        loss = loss_of(net.train()(x))
        if index % 2 and kind == "with a penalty":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()
        loss.backward(inputs=[net.conv.weight] if index % 2 and kind == "in part" else None)
        grads = gradients(net)
        net.zero_grad()
        return grads

    assert all(compare_loop(network(device), step, launches, 42)[-6:])


def test_random_sizes_give_the_bits_of_a_run_without_replay(device, launches):
    def step(net, context):
        size = context.setdefault("sizes", random.Random(0)).choice(SIZES)
        with torch.autocast(device, torch.bfloat16):
            output = net(batch(net, size))
        loss_of(output.float()).backward()
        grads = gradients(net)
        descend(net)
        return output.detach(), grads

    def body(n, x):
        return smooth(n, F.dropout(n.first(x), 0.3))

    run_twins(lambda: network(device, body, first=nn.Conv2d(8, 8, 1)), step, 60, launches)


@pytest.mark.gpu
@pytest.mark.parametrize("order", [1, -1])
def test_many_shapes_hold_little_more_than_the_largest(launches, order, monkeypatch):
    def pool_after(sides):
        before, net = pool.graph_bytes(device), always(wide(64, 6))
        for side in list(sides) * ROUNDS:
            launches.clear()
            net(images(16, 64, side)).mean().backward()
        assert len(launches) == 2
        return pool.graph_bytes(device) - before

    # Only a job of one size recomputes, and this compares pools that hold the same tensors.
    monkeypatch.setattr(recomputation, "MIN_BYTES", math.inf)
    gc.collect()
    device, sides = torch.device("cuda", 0), range(64, 129, 8)
    assert pool_after(sides[::order]) < 1.5 * pool_after(sides[-1:])
