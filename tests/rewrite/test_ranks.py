"""Two real ranks: DDP and SyncBatchNorm stay fused, and equal one process on the joined batch."""

import copy
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cudnnfuse

from .twins import CHANNELS, Net, assert_close, assert_ran_on, assert_same_state, patterns, sample

RANKS = 2
PATTERNS = {"bn+relu": 1, "bn+bn+add+relu": 1}
APART = {"bn+relu": 1, "bn": 1, "bn+add+relu": 1}  # `fuse` joins no synchronised norms
convert = nn.SyncBatchNorm.convert_sync_batchnorm


def projecting(n, x):
    y = n.a(x).relu()
    return (n.b(n.conv(y)) + n.c(y)).relu()


def fused_calls(plans):
    return patterns(plan for plan in plans if plan.op == "batch_norm_act")


def check_synchronised(rank, device, wrap, shares, body=projecting):
    torch.manual_seed(0)
    net = Net(body).to(device)
    stock = copy.deepcopy(net).double()
    stock.body = projecting
    model = wrap(net)
    for sizes in shares:
        x, grad = (sample((sum(sizes), CHANNELS, 3, 2), device) for _ in range(2))
        expected = stock(x.double())
        expected.backward(grad.double())
        with cudnnfuse.record() as plans:
            output = model(x.split(sizes)[rank].clone())
            output.backward(grad.split(sizes)[rank])
        assert fused_calls(plans) == (APART if body is projecting else PATTERNS)
        if sizes[rank]:
            assert_ran_on(device, plans)
        assert_close(output, expected.split(sizes)[rank])
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad)
        assert_same_state(net, stock)
        net.zero_grad()
        stock.zero_grad()
    if rank == 0:  # alone, so a collective would hang
        assert_close(model.eval()(x), stock.eval()(x.double()))


def check_ddp(rank, device, wrap):
    """Two calls before backward, between which DDP rewrites the buffers."""
    torch.manual_seed(0)
    net = Net(projecting).to(device)
    stock = copy.deepcopy(net).double()
    model = wrap(net)
    torch.manual_seed(rank)
    for _ in range(2):
        batches = [sample(device=device) for _ in range(2)]
        with cudnnfuse.record() as plans:
            sum(model(x).sin().sum() for x in batches).backward()
        for x in batches:  # by hand: under DDP, stock batch norm can fail autograd's version check
            for buffer in stock.buffers():
                dist.broadcast(buffer, 0)
            stock(x.double()).sin().sum().backward()
        for parameter in stock.parameters():
            dist.all_reduce(parameter.grad.div_(RANKS))
        assert fused_calls(plans) == dict.fromkeys(PATTERNS, 2)
        assert_same_state(net, stock)


def with_the_api(n, x):
    y = cudnnfuse.apply_bn(n.a, x)
    return cudnnfuse.apply_bn(n.b, n.conv(y), residual=y, residual_bn=n.c)


def check_one_synchronised_norm_of_two(rank, device, compiled):
    torch.manual_seed(0)
    stock = nn.BatchNorm2d(CHANNELS, device=device, dtype=torch.float64)
    shared, local = convert(copy.deepcopy(stock).float()), copy.deepcopy(stock).float()
    x, z, grad = (sample((6, CHANNELS, 3, 2), device).detach() for _ in range(3))
    wide = [tensor.double().requires_grad_() for tensor in (x, z)]
    (stock(wide[0]) + torch.cat([stock(part) for part in wide[1].chunk(RANKS)])).backward(grad)

    def call(x, z):
        return cudnnfuse.apply_bn(shared, x, residual=z, residual_bn=local, activation=None)

    own = [tensor.chunk(RANKS)[rank].clone().requires_grad_() for tensor in (x, z)]
    compiled(call)(*own).backward(grad.chunk(RANKS)[rank])
    for ours, theirs in zip(own, wide, strict=True):
        assert_close(ours.grad, theirs.grad.chunk(RANKS)[rank])


def check_a_scale_that_differs_between_ranks(rank, device):
    """As a drop-path's does, if it makes one draw for a rank's whole batch."""
    torch.manual_seed(0)
    net = Net(lambda n, x, scale: scale.clone() * n.a(x)).to(device)
    stock = copy.deepcopy(net).double()
    x, grad = (sample((2 * RANKS, CHANNELS, 3, 2), device) for _ in range(2))
    scales = torch.arange(1.0, RANKS + 1, device=device).view(-1, 1, 1, 1)
    wide, own = x.double().requires_grad_(), x.chunk(RANKS)[rank].clone().requires_grad_()
    stock(wide, scales.repeat_interleave(2, 0)).backward(grad.double())
    cudnnfuse.fuse(convert(net))(own, scales[rank]).backward(grad.chunk(RANKS)[rank])
    assert_close(own.grad, wide.grad.chunk(RANKS)[rank])


def run_rank(rank, device, store):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=180), world_size=RANKS, rank=rank
    )
    fuse, whole_graph = cudnnfuse.fuse, partial(torch.compile, backend="aot_eager", fullgraph=True)
    check = partial(check_synchronised, rank, device)
    check(lambda net: fuse(convert(net)), [(3, 2), (4, 0)])
    check(lambda net: convert(fuse(net), dist.new_group()), [(1, 1)])
    check(lambda net: whole_graph(convert(net)), [(3, 2)], with_the_api)
    check_one_synchronised_norm_of_two(rank, device, whole_graph)
    check_a_scale_that_differs_between_ranks(rank, device)
    check_ddp(rank, device, lambda net: DistributedDataParallel(fuse(net)))
    check_ddp(rank, device, lambda net: fuse(DistributedDataParallel(net)))
    check_ddp(
        rank, device, lambda net: torch.compile(DistributedDataParallel(net), backend="cudnnfuse")
    )
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(device, tmp_path):
    """Each rank makes its own assertions. On a GPU they share it, through gloo."""
    torch.multiprocessing.spawn(run_rank, (device, tmp_path / "store"), RANKS)
