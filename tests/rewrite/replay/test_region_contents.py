"""Whatever a region holds, it is replayed rightly or runs as it is."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import cudnnfuse
from cudnnfuse._rewrite.lift import lift
from cudnnfuse._rewrite.replay import operators

from ..test_private_names import captured
from ..twins import CHANNELS, assert_close, assert_same_state
from .loops import (
    STEPS,
    always,
    batch,
    compare_loop,
    gradients,
    loss_of,
    network,
    plain_step,
    smooth,
)


def writes_to_its_argument(n, x):
    return smooth(n, x.mul_(2))


def synchronises(n, x):
    return smooth(n, x) + torch.linalg.cholesky(n.head.weight @ n.head.weight.T + 1e-2).sum()


def views_a_result(n, x):
    output = smooth(n, x).detach()
    return output, output[0], smooth(n, x)


def test_a_view_with_gaps_is_taken_outside_the_graph(device, launches):
    net = network(device, lambda n, x: smooth(n, x)[:, ::2])
    assert compare_loop(net, plain_step, launches)[-1] == 2
    assert net(batch(net)).stride() == (3, 2)


@pytest.mark.parametrize(
    "body",
    [
        views_a_result,
        lambda n, x: (smooth(n, x), x[0]),
    ],
)
def test_what_cannot_be_replayed_runs_as_it_is(device, body, launches):
    assert compare_loop(network(device, body), plain_step, launches) == [0] * STEPS
    torch.manual_seed(0)
    assert F.dropout(torch.ones(64, device=device)).sum() > 0
    assert compare_loop(network(device), plain_step, launches)[-1] == 2


def between_blocks(middle):
    """A block, then `middle`, then the rest of the network."""
    return lambda n, x: smooth(n, middle(F.silu(n.c(x))))


def through_the_spectrum(y):
    return torch.fft.irfft2(torch.fft.rfft2(y) * 0.5, y.shape[2:]).mul_(2)


def without_autocast(y):
    with torch.autocast(y.device.type, enabled=False):
        return y.sin() + through_the_spectrum(y).cos()


def on_a_slice(y):
    return torch.cumprod(y[:, :, ::2], 2).sum(2, keepdim=True) * 0.01 + y


@torch.library.custom_op("cudnnfuse_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counted.calls += 1
    return x * counted.calls


counted.register_fake(torch.empty_like)

# With the fewest graphs that a steady step launches.
CUT = {
    "a write to the argument": (writes_to_its_argument, 2),
    "a wait for the GPU": (synchronises, 2),
    "data from the host": (
        lambda n, x: smooth(n, x) * torch.tensor([1.0, 2.0, 3.0], device=x.device),
        2,
    ),
    "an index list": (between_blocks(lambda y: y[:, [1, 0, 3, 2, 5, 4, 7, 6]]), 4),
    "a detour over the CPU": (between_blocks(lambda y: y.cpu().sin().to(y.device)), 2),
    "a Fourier transform": (between_blocks(through_the_spectrum), 4),
    "a cut inside an autocast block": (between_blocks(without_autocast), 4),
    "a cut after a view": (between_blocks(on_a_slice), 4),
}


@pytest.mark.parametrize("cause", CUT)
def test_the_rest_is_replayed_around_other_operators(device, cause, launches, caplog):
    def step(net, index):
        if device == "cuda":
            torch.backends.cuda.cufft_plan_cache.clear()
        return plain_step(net)

    body, graphs = CUT[cause]
    assert compare_loop(network(device, body), step, launches)[-1] >= graphs
    assert "is not replayed" not in caplog.text


def test_explain_names_the_cuts(device):
    net = network(device, between_blocks(through_the_spectrum))
    report = cudnnfuse.explain(net, batch(net))
    assert [region.replay_cuts for region in report.regions] == [
        ("fft_rfft2", "fft_irfft2", "mul_")
    ]
    assert "possible, cut at `fft_rfft2`, `fft_irfft2`" in str(report)


def test_an_operator_from_outside_torch_runs_at_every_step(device, launches):
    def step(net, index):
        counted.calls = index
        return plain_step(net)

    net = network(device, lambda n, x: smooth(n, n.c(x).sin() + counted(x.cos()) / 10))
    assert compare_loop(net, step, launches)[-1] == 4


@pytest.mark.parametrize(
    "function",
    [
        torch.fft.rfft2,
        torch.linalg.svdvals,
        torch.linalg.pinv,
        lambda x: torch.linalg.norm(x[0, 0], 2),
        lambda x: x[0, 0].norm(p="nuc"),
        lambda x: x.masked_fill(x > 0, x.mean()),
        lambda x: x.kthvalue(2).values,
        lambda x: torch.multinomial(x.flatten(1).abs(), 2),
        lambda x: F.rrelu(x, training=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_an_unlisted_operator_is_left_out(function):
    (module,) = captured(lambda x: function(x.sin()), torch.randn(2, 2, 4, 4))
    lift(module.graph)
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    assert operators.is_capturable(calls[0])
    assert not all(map(operators.is_capturable, calls))


def test_a_network_whose_norms_are_all_frozen(device, launches):
    net = network(device, a=FrozenBatchNorm2d(CHANNELS), b=FrozenBatchNorm2d(CHANNELS))
    stock = copy.deepcopy(net).double()
    always(net)
    for index in range(STEPS):
        launches.clear()
        outputs = [(torch.manual_seed(index), plain_step(each))[1][0] for each in (net, stock)]
        assert_close(*outputs)
    assert len(launches) == 2
    assert_same_state(net, stock)


def test_modes_inside_a_region(device, launches):
    def body(n, x):
        with torch.no_grad():
            target = n.c(x).mean()
        with torch.autocast(x.device.type, enabled=False):
            return smooth(n, x) - target

    assert compare_loop(network(device, body), plain_step, launches)[-1] >= 2


def test_a_buffer_that_forward_updates_and_backward_reads(device, launches):
    def step(net, index):
        loss_of(net(batch(net)) * net(batch(net))).backward()
        return gradients(net)

    conv = nn.utils.parametrizations.spectral_norm(nn.Conv2d(CHANNELS, CHANNELS, 1))
    net = network(device, lambda n, x: smooth(n, n.first(x)), first=conv)
    assert compare_loop(net, step, launches)[-1] == 4


@pytest.mark.gpu
def test_inductor(launches):
    net = network("cuda", lambda n, x: n.head(F.silu(n.a(x)).sin().mean((2, 3))).cos())
    wrap = partial(always, inductor=True)
    assert compare_loop(net, plain_step, launches, wrap=wrap)[-1] == 2
