"""Programs that need a process of their own, for its allocator or for its cap on memory.

`python -m tests.rewrite.replay.programs NAME` runs one. It fails by raising.
"""

import copy
import ctypes
import gc
import logging
import sys

import torch
from torch import nn

import cudnnfuse
from cudnnfuse._rewrite.replay.pool import lease_all

from .loops import STEPS, always
from .test_deciding import images, wide

MB = 1 << 20


def step(net, x):
    """True if it was replayed."""
    with cudnnfuse.record() as plans:
        net(x).square().mean().backward()
    assert {plan.backend for plan in plans} <= {"cudnn", "cuda"}
    return any(plan.replayed for plan in plans)


class Pair:
    """A replayed model, and a twin that is only fused, which must give the same bits."""

    def __init__(self, net):
        self.twin = cudnnfuse.fuse(copy.deepcopy(net), replay=False)
        self.net = always(net)

    def step(self, x):
        for net in (self.twin, self.net):
            net.zero_grad()
            is_replayed = step(net, x)
        for ours, theirs in zip(self.net.parameters(), self.twin.parameters(), strict=True):
            assert torch.equal(ours.grad, theirs.grad)
        return is_replayed


def classifier():
    head = nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(2048, 512), nn.Linear(512, 8)
    return nn.Sequential(*wide(32, 3), *head).cuda()


def cap(megabytes):
    torch.cuda.set_per_process_memory_fraction(megabytes * MB / torch.cuda.mem_get_info()[1])


def reserved():
    gc.collect(), torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / MB


def phases():
    """Two image sizes, with the cache emptied and other tensors made in between."""
    pair, replayed = Pair(classifier()), []
    for side in (64, 96, 64):
        x = images(16, 32, side)
        replayed.append([pair.step(x) for _ in range(3 * STEPS)][-1])
        torch.cuda.empty_cache()
        zeros = [torch.zeros(size * MB, dtype=torch.uint8, device="cuda") for size in range(1, 40)]
        pair.step(x)
        assert not any(each.any() for each in zeros)
    return replayed


def phases_with_replay():
    assert phases() == [True] * 3


def phases_without_replay():
    assert phases() == [False] * 3


def phases_on_a_pluggable_allocator():
    from cuda.bindings import runtime

    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    global callbacks  # which must outlive every tensor
    callbacks = (
        ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)(
            lambda nbytes, device, stream: runtime.cudaMalloc(nbytes)[1]
        ),
        ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)(
            lambda address, nbytes, device, stream: runtime.cudaFree(address or 0) and None
        ),
    )
    addresses = [ctypes.cast(each, pointer).value for each in callbacks]
    torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
    phases_without_replay()


def steps_in_the_user_s_pool():
    pair, x = Pair(classifier()), images(16, 32, 64)
    global pool
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        assert not any(pair.step(x) for _ in range(STEPS))


def cublas_workspaces_are_cleared():
    x = images(16, 32, 64)
    for _ in range(2):  # the first model is dropped
        pair = Pair(classifier())
        assert [pair.step(x) for _ in range(STEPS)][-1]
    leases = lease_all()  # so that the graphs survive `empty_cache`
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    zeros = [torch.zeros(32 * MB, dtype=torch.uint8, device="cuda") for _ in range(16)]
    del leases
    assert all(pair.step(x) for _ in range(STEPS))
    assert not any(each.any() for each in zeros)


def memory_is_freed_while_a_replay_runs():
    net, x = always(classifier()), images(64, 32, 128)
    for release in (lambda: None, lambda: cudnnfuse.unfuse(net)):
        assert [step(net, x) for _ in range(3 * STEPS)][-1]
        net.zero_grad(), step(net, x)
        expected = [parameter.grad for parameter in net.parameters()]
        net.zero_grad()
        torch.cuda._sleep(500_000_000)
        assert step(net, x)
        release()
        torch.cuda.empty_cache()
        assert all(map(torch.equal, expected, (parameter.grad for parameter in net.parameters())))


def the_cache_is_emptied_at_every_step():
    pair, x, replayed = Pair(classifier()), images(16, 32, 64), []
    for _ in range(6 * STEPS):
        replayed.append(pair.step(x))
        torch.cuda.empty_cache()
    assert all(replayed[-STEPS:])


def the_cache_is_emptied_before_every_backward():
    pair, x = Pair(classifier()), images(16, 32, 64)
    for net in (pair.twin, pair.net):
        net.register_forward_hook(lambda *_: torch.cuda.empty_cache())
    for _ in range(3 * STEPS):
        pair.step(x)
    with cudnnfuse.record() as plans:
        replayed = pair.step(x)
    assert replayed and any(plan.replayed and plan.direction == "backward" for plan in plans)


def peak_of_steps(net, x, loss=lambda output: output.mean()):
    """Over the steps up to a capture and after it, beside what the first one leaves allocated."""
    loss(net(x)).backward()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        loss(net(x)).backward()
    return (torch.cuda.max_memory_allocated() - before) / MB


def the_loss_may_use_backward_s_memory():
    def loss(output):
        torch.empty(1000 * MB, dtype=torch.uint8, device="cuda")
        return output.mean()

    net, x = always(classifier()), images(64, 32, 96)
    peak = peak_of_steps(net, x, loss)
    assert step(net, x)
    assert peak < 1000 + cudnnfuse.status(net).pool_bytes / MB


class WithTemporaries(nn.Module):
    """Each of its temporaries is larger than the one before, and so cannot take its block."""

    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, x):
        scale = sum(x.repeat(count, 1, 1, 1).amax() for count in range(6, 12))
        return self.layers(x / scale)


def large_temporaries_do_not_fragment_the_pool():
    x = images(64, 32, 96)
    eager = peak_of_steps(WithTemporaries(), x)
    assert peak_of_steps(net := always(WithTemporaries()), x) < 1.5 * eager
    assert step(net, x)


def a_gradient_penalty_costs_no_capture():
    net, x = always(classifier()), images(16, 32, 64).requires_grad_()
    for index in range(3 * STEPS):
        assert step(net, x) == (index >= 4)
        if index >= STEPS:
            (grad,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
            grad.square().sum().backward()
            del grad


def adam_s_state_comes_late():
    cap(2850)
    layers = [each for _ in range(8) for each in (nn.Linear(4096, 4096), nn.BatchNorm1d(4096))]
    net, x = always(nn.Sequential(*layers).cuda()), torch.randn(32, 4096, device="cuda")
    optimizer, replayed = torch.optim.Adam(net.parameters()), []
    for index in range(32):
        replayed.append(step(net, x))
        if index % 8 == 7:
            optimizer.step()
            optimizer.zero_grad()
    assert replayed[7]


def a_metric_needs_most_of_the_card():
    cap(4000)
    net, x = always(classifier()), images(64, 32, 96)
    for epoch in range(2):
        assert [step(net, x) for _ in range(STEPS)][-1] or epoch
        assert torch.cuda.memory_reserved() > 600 * MB
        torch.zeros(3600 * MB, dtype=torch.uint8, device="cuda")


def the_model_leaves_the_gpu():
    def through_data(net):
        for tensor in (*net.parameters(), *net.buffers()):
            tensor.data = tensor.data.cpu()

    x, left = images(64, 32, 96), []
    for leave in (nn.Module.cpu, through_data, lambda net: (list(net.buffers()), net.cpu())):
        net = always(classifier())
        assert [step(net, x) for _ in range(STEPS)][-1]
        net.zero_grad()
        _kept = leave(net)
        left.append(reserved())
    assert max(left) <= left[0] + 2, left


def twenty_small_models():
    def train(wrap):
        layers = nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 8)
        nets = [wrap(copy.deepcopy(nn.Sequential(*layers)).cuda()) for _ in range(20)]
        for _ in range(STEPS):
            with cudnnfuse.record() as plans:
                sum(net(x).sum() for net in nets).backward()
        return reserved(), sum(plan.replayed for plan in plans)

    x = torch.randn(64, 128, device="cuda")
    (stock, _), (fused, replayed) = train(lambda net: net), train(always)
    print(f"stock {stock} MB, fused {fused} MB")
    assert replayed == 40
    assert fused <= 2 * stock + 20 * 2 + 8  # a second set of workspaces, and a segment each


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("cudnnfuse").setLevel("DEBUG")
    torch.backends.cudnn.deterministic = True
    globals()[sys.argv[1]]()
    torch.cuda.synchronize()
    print("passed", flush=True)
