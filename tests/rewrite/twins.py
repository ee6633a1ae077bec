"""Runs a fused model beside its stock twin in fp64, and compares every element."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import cudnnfuse
from tests.support.oracle import laid_out, random_norm

CHANNELS = 8

# The error allowed, as a share of a tensor's largest value.
NOISE = {torch.float64: 1e-9, torch.float32: 1e-4}


class Net(nn.Module):
    """Three norms, a convolution and any further children, wired by `body(net, *inputs)`."""

    def __init__(self, body, rank=4, settings=None, **children):
        super().__init__()
        self.body = body
        self.a, self.b, self.c = (
            random_norm(rank, CHANNELS, "cpu", **settings or {}) for _ in range(3)
        )
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 1)
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def block(net, x):
    """A residual block: "bn+relu", then "bn+add+relu"."""
    return torch.relu(net.b(net.conv(torch.relu(net.a(x)))) + x)


BLOCK = {"bn+relu": 1, "bn+add+relu": 1}


def sample(shape=(4, CHANNELS, 6, 5), device="cpu", dtype=torch.float32, channels_last=True):
    return laid_out((torch.randn(shape) * 2 + 0.5).to(device, dtype), channels_last)


def patterns(plans, direction="forward"):
    """Of the fusions. Under the cudnn backend, bare convolutions have plans too."""
    fused = (plan for plan in plans if plan.op != "convolution")
    return dict(Counter(plan.pattern for plan in fused if plan.direction == direction))


def assert_ran_on(device, plans):
    """On a GPU "auto" may pick either native backend, but never torch."""
    assert plans, "no plan ran"
    assert {plan.backend == "torch" for plan in plans} == {device == "cpu"}


def tolerance(actual, expected, floor):
    """`floor` stands in for the size of terms that cancel, as a bias's do before a norm."""
    if not (actual.is_floating_point() and actual.numel()):
        return 0.0
    return NOISE[actual.dtype] * max(float(expected.detach().nan_to_num().abs().max()), floor)


def assert_close(actual, expected, name="result", floor=1.0):
    assert (actual is None) == (expected is None), name
    if actual is None:
        return
    torch.testing.assert_close(
        actual.detach().double().cpu(),
        expected.detach().double().cpu(),
        rtol=0,
        atol=tolerance(actual, expected, floor),
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


def assert_same_state(model, stock):
    for (name, own), other in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert_close(own, other, name)
        assert_close(own.grad, other.grad, f"{name}.grad", floor=10.0)
    for (name, own), other in zip(model.named_buffers(), stock.buffers(), strict=True):
        assert_close(own, other, name)


def forward_and_backward(call, inputs):
    """The outputs and the inputs' gradients, for incoming gradients that every call shares."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    torch.manual_seed(1)
    outputs = tree_leaves(call(*[leaf.clone() for leaf in leaves]))
    generator = torch.Generator().manual_seed(2)
    terms = [
        (output * torch.randn(output.shape, generator=generator).to(output)).sum()
        for output in outputs
        if output.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return outputs, [leaf.grad for leaf in leaves]


class Twins:
    """A model made fast by `wrap`, and a stock copy. `reference` stands in for the copy."""

    def __init__(self, model, wrap=cudnnfuse.fuse, reference=None):
        self.model, self.stock = model, (reference or copy.deepcopy(model)).double()
        self.call = wrap(model)

    def __iter__(self):
        return iter((self.model, self.stock))

    def check(self, *inputs):
        """Compare one forward and backward pass. Returns the plans that the model ran."""
        expected = forward_and_backward(self.stock, [tensor.double() for tensor in inputs])
        with cudnnfuse.record() as plans:
            actual = forward_and_backward(self.call, inputs)
        for name, own, others in zip(("output", "input.grad"), actual, expected, strict=True):
            for tensor, other in zip(own, others, strict=True):
                assert_close(tensor, other, name)
        assert_same_state(self.model, self.stock)
        return plans


def patterns_of(call, *inputs):
    with cudnnfuse.record() as plans:
        call(*inputs)
    return patterns(plans)
