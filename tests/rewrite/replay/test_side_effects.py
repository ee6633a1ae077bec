"""Replay shows in no stride, storage or rounding, follows every setting, and never waits."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import cudnnfuse
from cudnnfuse._rewrite.replay import replayer, sampling
from cudnnfuse._torch_private import KERNEL_SETTINGS, kernel_settings

from ..twins import CHANNELS, sample
from .loops import (
    STEPS,
    WARM,
    always,
    batch,
    compare_loop,
    gradients,
    loss_of,
    network,
    plain_step,
    smooth,
)
from .test_repeatability import run_twins

VIEWS = {
    "expanded over the batch": lambda x: x[:1].expand_as(x),
    "expanded over the channels": lambda x: x[:, :1].expand_as(x),
    "expanded over the pixels": lambda x: x[:, :, :1, :1].contiguous().expand_as(x),
    "expanded from one value": lambda x: x[:1, :1, :1, :1].expand_as(x),
    "with gaps": lambda x: x[:, :, ::2],
    "transposed": lambda x: x.transpose(2, 3),
    "overlapping": lambda x: x[..., 0].unfold(2, 3, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_results_keep_their_strides_for_any_argument(device, view, launches):
    def body(n, x, z):
        ones = z.new_ones(z.shape).contiguous(memory_format=torch.channels_last)
        return smooth(n, x), z + ones, F.dropout(z).sin()

    def step(net, context):
        leaf = batch(net).requires_grad_()
        outputs = net(batch(net), VIEWS[view](leaf).detach().requires_grad_())
        loss_of(outputs).backward()
        return [(each.detach(), torch.tensor(each.stride())) for each in outputs]

    run_twins(partial(network, device, body), step, STEPS, launches)


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_gradients_of_an_argument_are_added_in_stock_s_precision(device, kind, is_leaf, launches):
    def body(n, x):
        return n.a(n.first(x)).sin() + n.other(x)

    def step(net, context):
        leaf = batch(net).clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            output = net(leaf if is_leaf else leaf * 1)
        loss_of(output.float()).backward()
        return leaf.grad

    layers = {name: kind(CHANNELS, CHANNELS, 3, padding=1) for name in ("first", "other")}
    make = partial(network, device, body, **layers)
    last = run_twins(make, step, STEPS, launches)[-1]
    assert torch.equal(last, last.bfloat16().float()) == is_leaf


@pytest.mark.parametrize("replay", [False, True])
def test_each_gradient_has_a_storage_of_its_own(device, replay, launches):
    net = cudnnfuse.fuse(network(device), replay=replay)
    for _ in range(STEPS):
        grads = [grad for grad in plain_step(net)[1] if grad is not None]
        assert len({grad.untyped_storage().data_ptr() for grad in grads}) == len(grads) == 8
        assert all(grad.untyped_storage().nbytes() == grad.nbytes for grad in grads)
    assert bool(launches) == replay


def test_a_gradient_penalty_gets_the_attention_that_it_asked_for(device, launches):
    def body(n, x):
        rows = F.silu(n.a(x)).flatten(2).transpose(1, 2).unsqueeze(1).contiguous()
        return F.scaled_dot_product_attention(rows, rows, rows).mean(2)

    def step(net, index):
        x, has_penalty = batch(net).requires_grad_(), index % 8 == 7
        with sdpa_kernel(SDPBackend.MATH) if has_penalty else nullcontext():
            loss = loss_of(net(x))
        if has_penalty:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        return x.grad

    assert compare_loop(network(device, body), step, launches, 9)[-3:] == [2, 0, 2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cudnn, "benchmark"),
    ],
)
def test_a_setting_is_in_the_key(owner, name):
    before, value = kernel_settings(), getattr(owner, name)
    setattr(owner, name, not value)
    try:
        assert kernel_settings() != before
    finally:
        setattr(owner, name, value)


def test_this_torch_has_no_setting_that_the_key_lacks():
    covered_otherwise = {
        "_get_cublas_allow_tf32",  # these two follow `fp32_precision`
        "_get_cudnn_allow_tf32",
        "_get_sdp_priority_order",
        "_get_blas_default_backend",  # a constant
        "_get_cudnn_batch_norm_reserve_space_size",  # not a setting
    }
    pattern = re.compile(r"(_cuda)?_get_.*(cudnn|blas|sdp|carveout)|_get_deterministic")
    found = set(filter(pattern.match, dir(torch._C))) - covered_otherwise
    assert len(found) > 12
    assert {f"_C.{name}" for name in found} <= set(KERNEL_SETTINGS)


def six_forwards(net):
    loss_of([net(batch(net)) for _ in range(6)]).backward()


@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize("step", [plain_step, six_forwards])
def test_a_steady_loop_never_waits_for_the_gpu(device, step, share, monkeypatch):
    def host_share(timing):
        waits.append("for the timing" if not timing.end.query() else None)
        return share

    waits = []
    monkeypatch.setattr(replayer, "PAUSE", 3)
    monkeypatch.setattr(sampling.Timing, "host_share", host_share)
    net = cudnnfuse.fuse(network(device, lambda n, x: smooth(n, x).sin().cos()))
    with ThreadPoolExecutor(1) as threads:
        threads.submit(step, net).result()  # the thread then stays idle
        for _ in range(2 * STEPS):
            step(net)
        waits.clear()
        for kind in (torch.cuda.Event, torch.cuda.Stream):
            monkeypatch.setattr(kind, "synchronize", lambda self: waits.append(self))
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: waits.append("for cudaFree"))
        for _ in range(STEPS):
            step(net)
    assert not any(waits)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [cudnnfuse.fuse, always])
def test_torch_s_check_for_synchronisation_finds_none(wrap, launches):
    net = wrap(network("cuda", lambda n, x: F.dropout(smooth(n, x)).sin().cos()))
    x = batch(net)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(STEPS):
            loss_of(net(x)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launches or wrap is not always  # the default depends on how busy the GPU is


def test_an_argument_that_is_a_view_of_a_running_mean(device, launches):
    def step(net, index):
        shift = net.a.running_mean[:3]
        return net(batch(net), shift if index >= WARM else shift.clone()).detach()

    net = network(device, lambda n, x, shift: smooth(n, x) + shift)
    assert compare_loop(net, step, launches)[WARM - 1 : WARM + 1] == [1, 0]


def test_a_weight_that_moves_before_backward_is_read_where_it_now_lies(device, launches):
    def step(net, index):
        loss = loss_of(net(sample(device=device).to(net.conv.weight.dtype)))
        if index == WARM:
            for parameter in (net.conv.weight, net.a.weight, net.b.weight):
                old = parameter.data
                parameter.data = old.clone()
                old.fill_(torch.nan)
        loss.backward()
        return gradients(net)

    assert compare_loop(network(device), step, launches)[WARM] == 1
