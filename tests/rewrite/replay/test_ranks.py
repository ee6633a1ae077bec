"""Two real ranks under DDP, on one device."""

import copy
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._rewrite.replay import graphs, segments, signature
from cudnnfuse._rewrite.replay.lists.source import LaunchList

from ..twins import CHANNELS, assert_same_state
from . import emulator
from .loops import STEPS, always, batch, descend, loss_of, network


def residual(n, x):
    for conv, bn in n.units:
        x = F.silu(bn(conv(x)) + x)
    return n.head(x.mean((2, 3)))


def checkpointed(n, x):
    def unit(conv, bn, x):
        return F.silu(bn(conv(x)) + x)

    for conv, bn in n.units:
        is_stock = x.dtype == torch.float64  # which would count the batch twice
        x = unit(conv, bn, x) if is_stock else checkpoint(unit, conv, bn, x, use_reentrant=False)
    return n.head(x.mean((2, 3)))


def deep(device, body=residual):
    units = (
        nn.ModuleList([nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS)])
        for _ in range(8)
    )
    net = network(device, body, units=nn.ModuleList(units))
    for unused in (net.a, net.b, net.c, net.conv):
        unused.requires_grad_(False)
    return net


def check_ddp(rank, device, events, body, launch):
    def noting(state, bucket):
        events.append("all-reduce")
        return allreduce_hook(None, bucket)

    net = deep(device, body)
    stock = copy.deepcopy(net).double()
    wrapped = [DistributedDataParallel(each, bucket_cap_mb=0.002) for each in (stock, always(net))]
    wrapped[1].register_comm_hook(None, noting)
    for index in range(STEPS):
        for model in wrapped:
            torch.manual_seed(2 * index + rank)
            for accumulates in (True, False):
                with model.no_sync() if accumulates else nullcontext():
                    loss = loss_of(model(batch(model.module)))
                    events.clear()
                    loss.backward()
                assert not (accumulates and "all-reduce" in events)
        assert_same_state(net, stock)
        descend(net), descend(stock)
    assert events.count(launch) == segments.SEGMENTS_ACROSS_RANKS
    assert launch in events[events.index("all-reduce") :]


def check_collectives_are_not_replayed(device, events):
    net = always(nn.SyncBatchNorm.convert_sync_batchnorm(deep(device)))
    events.clear()
    for _ in range(STEPS):
        with cudnnfuse.record() as plans:
            loss_of(net(batch(net))).backward()
    assert plans and not events
    assert "collective" in cudnnfuse.explain(net, batch(net)).regions[0].replay_obstacle


def run_rank(rank, device, store):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=180), 2, rank)
    patches, events, replay = pytest.MonkeyPatch(), [], graphs.Graph.replay
    if device == "cpu":
        emulator.install(patches)
    patches.setattr(graphs.Graph, "replay", lambda self: (events.append("graph"), replay(self)))
    patches.setattr(signature, "MIN_OPERATIONS", 0)
    run = LaunchList.__call__
    patches.setattr(LaunchList, "__call__", lambda *args: events.append("list") or run(*args))
    torch.manual_seed(0)
    check_ddp(rank, device, events, residual, "graph")
    check_ddp(rank, device, events, checkpointed, "list")
    check_collectives_are_not_replayed(device, events)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (device, tmp_path / "store"), 2)
