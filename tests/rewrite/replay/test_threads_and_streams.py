"""Replay beside other threads, other streams and the user's own CUDA graph."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._planning import report
from cudnnfuse._rewrite.replay import capture_lock, capture_memory

from ..twins import CHANNELS, assert_close, assert_same_state, sample
from . import emulator
from .loops import (
    STEPS,
    WARM,
    always,
    batch,
    compare_loop,
    loss_of,
    network,
    plain_step,
    smooth,
)


def test_threads_share_what_one_has_captured(device, launches):
    net = always(network(device).eval())
    stock, batches = copy.deepcopy(net).double(), [batch(net) for _ in range(4)]
    outputs = [[] for _ in batches]

    @torch.no_grad()
    def work(index, calls):
        outputs[index] += [net(batches[index]) for _ in range(calls)]

    work(0, WARM)
    (captured,) = set(launches)
    launches.clear()
    threads = [threading.Thread(target=work, args=(index, 20)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert captured in launches  # A thread that often finds it in use may capture another.
    for x, own in zip(batches, outputs, strict=True):
        assert len(own) >= 20
        assert_close(torch.stack(own), stock(x.double()).expand(len(own), -1, -1))


def copy_and_wait():
    return torch.ones(1 << 10).pin_memory().cuda(non_blocking=True).sum().item() == 1 << 10


def draw():
    return torch.rand(1 << 10, device="cuda").unique().numel() > 1000


@pytest.mark.gpu
@pytest.mark.parametrize(
    "work", [copy_and_wait, draw, torch.cuda.synchronize, torch.accelerator.synchronize]
)
def test_another_thread_may_use_the_gpu_during_a_capture(work, launches):
    def load():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                results.append(work())

    net = always(network("cuda", lambda n, x: F.dropout(smooth(n, x))))
    plain_step(net)  # tracing sets the random state aside, and puts it back
    done, results = threading.Event(), []
    with ThreadPoolExecutor() as threads:
        loader = threads.submit(load)
        try:
            for _ in range(STEPS):
                plain_step(net)
        finally:
            done.set()
        loader.result()
    assert len(launches) == 2 * (STEPS - 3)
    assert results and False not in results


def test_a_device_wide_call_waits_for_the_capture(monkeypatch):
    emulator.install(monkeypatch)
    order, has_started = [], threading.Event()

    def synchronize():
        has_started.set()
        with capture_lock.outside_capture():
            order.append("synchronize")

    with ThreadPoolExecutor() as threads, capture_lock.capturing_alone() as is_alone:
        waiting = threads.submit(synchronize)
        has_started.wait()
        assert is_alone and not wait([waiting], timeout=0.05).done
        order.append("capture")
    assert order == ["capture", "synchronize"]


def test_an_idle_thread_that_once_called_the_model_holds_up_no_capture(device, launches):
    def step(net, index):
        if not index:
            threads.submit(plain_step, net).result()
        return plain_step(net)

    with ThreadPoolExecutor(1) as threads:
        assert compare_loop(network(device), step, launches)[-1] == 2


def test_a_capture_keeps_out_of_another_thread_s_record():
    x, norm = sample(), nn.BatchNorm2d(CHANNELS)
    with report.diverted(lambda: False) as captured, cudnnfuse.record() as plans:
        cudnnfuse.apply_bn(norm, x)
    assert (len(plans), captured) == (1, [])


def test_streams_are_switched_only_with_their_gpu_selected(monkeypatch):
    """Leaving a stream's block selects the earlier device, which opens a context on it."""

    def noting(name):
        @contextmanager
        def block(_):
            blocks.append(name)
            seen.add(tuple(blocks))
            yield
            blocks.pop()

        return block

    blocks, seen = [], set()
    emulator.install(monkeypatch)
    monkeypatch.setattr(capture_memory, "torch", SimpleNamespace(**vars(torch)))
    capture_memory.torch.cuda = SimpleNamespace(**vars(torch.cuda))
    capture_memory.torch.cuda.device, capture_memory.torch.cuda.stream = (
        noting("device"),
        noting("stream"),
    )
    net = always(network("cpu"))
    for _ in range(STEPS):
        plain_step(net)
    assert seen == {("device",), ("device", "stream")}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_other_streams(launches):
    def step(net, index):
        torch.cuda.synchronize()
        with torch.cuda.stream(side) if index % 2 else nullcontext():
            torch.cuda._sleep(1_000_000)
            output, grads = plain_step(net)
        torch.cuda.synchronize()
        return output.detach(), grads

    side = torch.cuda.Stream()
    assert compare_loop(network("cuda"), step, launches, 2 * STEPS)[-2:] == [2, 2]


@pytest.mark.gpu
def test_the_user_s_own_graph(launches):
    net = network("cuda")
    stock, x = copy.deepcopy(net).double(), batch(net)
    always(net)

    def step(net, x):
        net.zero_grad()
        loss_of(net(x)).backward()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM):
            step(net, x), step(stock, x.double())
    assert launches
    launches.clear()
    with torch.cuda.graph(graph, stream=stream):
        step(net, x)
    for _ in range(3):
        x.copy_(batch(net))
        graph.replay()
        step(stock, x.double())
        assert_same_state(net, stock)
    assert not launches
