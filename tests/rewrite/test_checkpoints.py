"""Checkpointed blocks stay fused, and update their statistics once."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)
from torchvision.ops import FrozenBatchNorm2d

import cudnnfuse

from .twins import BLOCK, CHANNELS, Net, Twins, block, patterns, sample

SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
MODES = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}
RECOMPUTED = dict.fromkeys(BLOCK, 2)


def twins_of(body, plain_body, device="cpu", wrap=cudnnfuse.fuse, **settings):
    """The stock twin has no checkpoint, which would make it count each batch twice."""
    net = Net(body, settings=settings).to(device)
    reference = copy.deepcopy(net)
    reference.body = plain_body
    return Twins(net, wrap, reference)


def checkpointed(body, **options):
    return lambda n, x: checkpoint(body, n, x, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_checkpointed_block(target, mode, momentum):
    twins = twins_of(checkpointed(block, **MODES[mode]), block, target.device, momentum=momentum)
    for _ in range(2):
        plans = twins.check(sample(device=target.device))
        target.assert_ran(plans)
        assert patterns(plans) == RECOMPUTED
        assert patterns(plans, "backward") == BLOCK


REENTRANT = {
    "no gradient in": lambda n, x: checkpoint(block, n, x, use_reentrant=True),
    "a list in": lambda n, x: checkpoint(lambda xs: block(n, xs[0]), [x], use_reentrant=True),
    "a list out": lambda n, x: checkpoint(lambda x: [block(n, x)], n.conv(x), use_reentrant=True)[
        0
    ],
    "a dict out": lambda n, x: checkpoint(lambda x: {0: n.a(x)}, n.conv(x), use_reentrant=True)[0],
    "in sequence": lambda n, x: checkpoint_sequential([n.conv, n.a, n.b], 2, x, True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", REENTRANT)
def test_a_reentrant_checkpoint_withholds_the_gradients_that_stock_s_does(case):
    net = Net(lambda n, x: n.c(REENTRANT[case](n, x))).double()
    x, grads = sample(dtype=torch.float64), []
    for model in (copy.deepcopy(net), cudnnfuse.fuse(net)):
        model(x).sin().sum().backward()
        grads.append([each.grad for each in model.parameters()])
    assert net.conv.weight.grad is None
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize(("segments", "recomputed"), [(1, 0), (2, 1), (3, 1), (5, 2)])
def test_checkpoint_sequential_is_part_of_the_region(segments, recomputed, use_reentrant):
    def layers(n):
        return [n.a, n.conv, n.b, torch.sin, n.c]

    def body(n, x):
        return checkpoint_sequential(layers(n), segments, x, use_reentrant=use_reentrant)

    twins = twins_of(body, lambda n, x: n.c(n.b(n.conv(n.a(x))).sin()))
    assert patterns(twins.check(sample())) == {"bn": 3 + recomputed}
    (region,) = cudnnfuse.explain(twins.model, sample().requires_grad_()).regions
    assert region.norms == 3


@pytest.mark.parametrize(("segments", "error"), [(0, ZeroDivisionError), (3, ValueError)])
def test_checkpoint_sequential_raises_its_own_errors(segments, error):
    net = Net(lambda n, x: checkpoint_sequential([n.a, n.b], segments, x, use_reentrant=False))
    for model in (copy.deepcopy(net), cudnnfuse.fuse(net)):
        with pytest.raises(error):
            model(sample())


def test_a_frozen_norm_in_a_block_is_fused(target):
    def body(n, x):
        return n.frozen(n.a(x)).relu()

    frozen = FrozenBatchNorm2d(CHANNELS)
    frozen.running_mean.normal_(), frozen.running_var.uniform_(0.5, 2)
    net = Net(checkpointed(body, use_reentrant=False), frozen=frozen).to(target.device)
    reference = copy.deepcopy(net)
    reference.body = body
    plans = Twins(net, cudnnfuse.fuse, reference).check(sample(device=target.device))
    target.assert_ran(plans)
    assert patterns(plans, "backward") == {"bn": 1, "bn+relu": 1}


def test_a_recomputation_that_ends_in_an_autocast_block_leaves_no_cast_stale(device):
    def in_fp32(n, x):
        x = n.conv(n.a(x))
        with torch.autocast(device, enabled=False):
            return x.float().softmax(1)

    net = Net(checkpointed(in_fp32, use_reentrant=False)).to(device)
    x, grads = sample(device=device), []
    for model in (copy.deepcopy(net), cudnnfuse.fuse(net)):
        for _ in range(3):
            model.conv.weight.detach().neg_().mul_(1.5)
            with torch.autocast(device, torch.bfloat16):
                output = model(x)
            (grad,) = torch.autograd.grad(output[:, 0].sum(), model.a.bias)
        grads.append(grad)
    assert (grads[1] - grads[0]).norm() < 0.05 * grads[0].norm()


def test_nested_checkpoints():
    inner = checkpointed(block, use_reentrant=False)
    twins = twins_of(
        checkpointed(lambda n, x: n.c(inner(n, x)).relu(), use_reentrant=False),
        lambda n, x: n.c(block(n, x)).relu(),
    )
    assert patterns(twins.check(sample()), "backward") == {"bn+relu": 2, "bn+add+relu": 1}


def test_one_block_checkpointed_twice():
    once = checkpointed(block, use_reentrant=False)
    twins = twins_of(lambda n, x: once(n, once(n, x)), lambda n, x: block(n, block(n, x)))
    assert patterns(twins.check(sample()), "backward") == RECOMPUTED


def test_recomputation_draws_the_same_random_numbers():
    def body(n, x):
        return block(n, F.dropout(x))

    twins = twins_of(checkpointed(body, use_reentrant=False), body)
    twins.model.double()
    assert patterns(twins.check(sample(dtype=torch.float64))) == RECOMPUTED


@pytest.mark.parametrize(
    ("first", "may_draw"), [(torch.sin, False), (F.dropout, True), (F.gumbel_softmax, True)]
)
def test_the_random_state_is_saved_only_for_a_block_that_may_draw(first, may_draw, monkeypatch):
    body = checkpointed(lambda n, x: block(n, first(x)), use_reentrant=False)
    model, x = cudnnfuse.fuse(Net(body)), sample()
    model(x)  # Dynamo reads the state as it traces.
    reads, get_rng_state = [], torch.get_rng_state
    monkeypatch.setattr(torch, "get_rng_state", lambda: reads.append(1) or get_rng_state())
    with cudnnfuse.record() as plans:
        model(x)
    assert patterns(plans) == BLOCK
    assert bool(reads) == may_draw


def test_recomputation_reads_a_parameter_that_has_changed_as_stock_s_does():
    net = Net(checkpointed(block, use_reentrant=False)).double()
    x, grads = sample(dtype=torch.float64), []
    for model in (copy.deepcopy(net), cudnnfuse.fuse(net)):
        output = model(x)
        with torch.no_grad():
            model.conv.weight.add_(0.1)
        grads.append(torch.autograd.grad(output.sin().sum(), model.conv.weight))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_around_the_fused_model(use_reentrant):
    def wrap(net):
        return partial(checkpoint, cudnnfuse.fuse(net), use_reentrant=use_reentrant)

    assert patterns(twins_of(block, block, wrap=wrap).check(sample())) == RECOMPUTED


def test_a_checkpoint_in_which_tracing_would_start_cuda(monkeypatch, traces):
    def wrap(net):
        return partial(checkpoint, cudnnfuse.fuse(net), use_reentrant=False)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    model = Net(block, settings={"track_running_stats": False})
    with pytest.warns(UserWarning, match="runs unfused: tracing would start CUDA"):
        plans = Twins(model, wrap).check(sample())
    assert not plans
    assert not traces


def api_block(n, x):
    return cudnnfuse.apply_bn(n.b, n.conv(cudnnfuse.apply_bn(n.a, x)), residual=x)


def test_selective_checkpointing_of_eager_calls():
    twins = twins_of(checkpointed(api_block, **MODES["selective"]), block, wrap=lambda net: net)
    assert patterns(twins.check(sample())) == RECOMPUTED


def test_selective_checkpointing_can_keep_the_fused_result():
    keeping = partial(create_selective_checkpoint_contexts, [torch.ops.cudnnfuse.normalize.default])
    body = checkpointed(api_block, use_reentrant=False, context_fn=keeping)
    assert patterns(twins_of(body, block, wrap=lambda net: net).check(sample())) == BLOCK


def test_a_checkpoint_inside_torch_compile():
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True)
    twins = twins_of(checkpointed(api_block, use_reentrant=False), block, wrap=wrap)
    assert patterns(twins.check(sample()), "backward") == BLOCK


def test_a_checkpoint_around_torch_compile():
    def wrap(net):
        return partial(checkpoint, torch.compile(net, backend="aot_eager"), use_reentrant=False)

    assert patterns(twins_of(api_block, block, wrap=wrap).check(sample())) == RECOMPUTED


def test_a_checkpoint_under_inductor(device):
    wrap = partial(cudnnfuse.fuse, inductor=True)
    twins = twins_of(checkpointed(block, use_reentrant=False), block, device, wrap)
    assert patterns(twins.check(sample(device=device)), "backward") == BLOCK
