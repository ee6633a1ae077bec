"""Convolution, batch norm, shortcut and activation as one call.

Inputs and filters are small whole numbers, so that a convolution is exact in every dtype and the
norm after it can be held to one rounding.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from tests.api.device import captured, no_host_sync, on_gpu_only
from tests.api.operands import leaf, norm, routes
from tests.api.reference import Reference, assert_close, assert_same_bits, wide

SHAPE = (4, 32, 8, 8)


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def whole_numbers(target, shape=SHAPE, dtype=torch.float16, channels_last=True):
    return leaf(torch.randint(-2, 3, shape), target, dtype, channels_last)


def convolution(target, size=3, dtype=torch.float16, kind=nn.Conv2d, channels=32, **settings):
    conv = kind(channels, channels, size, **{"bias": False} | settings)
    for parameter in conv.parameters():
        parameter.detach().random_(-1, 2)
    conv.to(target.device, dtype)
    return conv.to(memory_format=torch.channels_last) if kind is nn.Conv2d else conv


class Branch:
    """A convolution in fp64, and the bound on its gradients."""

    def __init__(self, conv, input, dtype):
        self.leaves = [input, *conv.parameters()]
        self._conv, self._input = copy.deepcopy(conv).to("cpu", torch.float64), wide(input)
        self.output = self._conv(self._input).detach().to(input.device, dtype).requires_grad_()

    def _pull_back(self, grad, prepare):
        parameters = {name: prepare(p.detach()) for name, p in self._conv.named_parameters()}
        leaves = [prepare(self._input), *parameters.values()]
        for tensor in leaves:
            tensor.requires_grad_()
        output = torch.func.functional_call(self._conv, parameters, leaves[0])
        return torch.autograd.grad(output, leaves, grad)

    def assert_gradients(self, grad, noise):
        # Rounded three times: by the norm, in partial sums, and before autocast widens it again.
        kind = torch.finfo(self.output.dtype)
        error = 1.5 * kind.eps * grad.abs().clamp(min=kind.smallest_normal) + noise
        results = self._pull_back(grad, torch.clone), self._pull_back(error, torch.abs)
        for tensor, expected, bound in zip(self.leaves, *results, strict=True):
            assert tensor.grad.dtype == tensor.dtype
            assert_close(tensor.grad, expected, f"gradient {tensor.shape}", scale=bound, noise=1)


def check_unit(target, conv, input, shortcut=None, training=True, autocast=None, wrap=None):
    """`shortcut` is None, "plain" or a convolution. Returns the plans that ran."""
    dtype = autocast or input.dtype
    branches, options = [Branch(conv, input, dtype)], {}
    shape = branches[0].output.shape
    norms, tensors = [norm(target, shape, training)], [branches[0].output]
    if shortcut == "plain":
        options["residual"] = whole_numbers(target, shape, dtype)
        tensors.append(options["residual"])
    elif shortcut:
        residual = whole_numbers(target, input.shape, input.dtype)
        branches.append(Branch(shortcut, residual, dtype))
        norms.append(norm(target, shape, eps=1e-3))
        tensors.append(branches[1].output)
        options = {"residual": residual, "residual_conv": shortcut, "residual_bn": norms[1]}
    reference = Reference(norms, tensors)
    grad = reference.random_grad()

    def unit(input):
        with torch.autocast(target.device, autocast, enabled=autocast is not None):
            return cudnnfuse.resnet_unit(conv, norms[0], input, **options)

    with cudnnfuse.record() as plans:
        output = wrap(unit, input) if wrap else unit(input)
        output.backward(grad)
    target.assert_ran(plans)
    reference.assert_output(output)
    reference.assert_buffers(norms)
    for index, (expected, scale) in enumerate(reference.gradients(grad)):
        if index < len(branches):
            branches[index].assert_gradients(expected, reference.noise * scale)
        else:
            assert_close(reference.leaves[index].grad, expected, f"gradient {index}", scale=scale)
    return plans


def test_record_shows_which_way_it_went(target):
    conv, input = convolution(target, channels=64, padding=1), whole_numbers(target, (4, 64, 8, 8))
    plans = check_unit(target, conv, input)
    assert routes(plans) == [
        ("resnet_unit", "forward"),
        ("batch_norm_act", "forward"),
        ("batch_norm_act", "backward"),
    ]
    assert plans[0] == cudnnfuse.plan_for(input, op="resnet_unit", conv=conv)
    assert plans[0].backend == "torch"
    assert plans[1]._problem.stage == "whole"  # the norm finds its own centred sums


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 1},
        {"padding": 1, "bias": True},
        {"stride": 2, "padding": 1},
        {"size": (1, 3), "stride": (2, 1), "padding": (0, 2)},
        {"dilation": 2, "padding": 2},
        {"groups": 2, "padding": 1},
        {"groups": 32, "padding": 1},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "circular"},
    ],
    ids=str,
)
def test_geometries(target, settings):
    check_unit(target, convolution(target, **settings), whole_numbers(target))


@pytest.mark.parametrize(
    ("dtype", "channels_last"),
    [(torch.bfloat16, True), (torch.float32, True), (torch.float16, False)],
    ids=str,
)
def test_other_dtypes_and_formats(target, dtype, channels_last):
    input = whole_numbers(target, SHAPE, dtype, channels_last)
    conv = convolution(target, 1, dtype)
    check_unit(target, conv, input, "plain")


def test_one_dimension(target):
    conv = convolution(target, 1, kind=nn.Conv1d)
    check_unit(target, conv, whole_numbers(target, (4, 32, 16)))


@pytest.mark.parametrize("training", [True, False], ids=["training", "frozen"])
@pytest.mark.parametrize("shortcut", ["plain", "projection"])
def test_shortcuts(target, shortcut, training):
    conv = convolution(target, stride=2, padding=1)
    if shortcut == "projection":
        shortcut = convolution(target, 1, stride=2, bias=True)
    plans = check_unit(target, conv, whole_numbers(target), shortcut, training)
    assert routes(plans).count(("batch_norm_act", "forward")) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(target, dtype):
    conv = convolution(target, 1, torch.float32, bias=True)
    check_unit(target, conv, whole_numbers(target, dtype=torch.float32), autocast=dtype)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_updates_the_statistics_once(target, reentrant):
    def wrap(unit, input):
        return checkpoint(unit, input, use_reentrant=reentrant)

    check_unit(target, convolution(target, 1), whole_numbers(target), wrap=wrap)


def test_a_convolutions_hook_runs(target):
    conv = convolution(target, 1)
    conv.register_forward_hook(lambda module, inputs, output: output * 2)
    assert ("resnet_unit", "forward") not in routes(check_unit(target, conv, whole_numbers(target)))


def test_constant_input_never_gives_a_negative_variance(target):
    conv, bn = convolution(target, 1), norm(target, SHAPE, momentum=1.0)
    input = leaf(torch.full(SHAPE, 1001.5), target, torch.float16)
    with cudnnfuse.record() as plans:
        output = cudnnfuse.resnet_unit(conv, bn, input)
    target.assert_ran(plans)
    assert (bn.running_var >= 0).all()
    assert output.isfinite().all()


@on_gpu_only
def test_no_host_sync_and_graph_replay(target):
    conv, bn, input = convolution(target, 1), norm(target, SHAPE), whole_numbers(target)

    def step():
        return cudnnfuse.resnet_unit(conv, bn, input).detach()

    with cudnnfuse.record() as plans:
        replay = captured(target, step)
    target.assert_ran(plans)
    for run in (replay, step, replay):
        input.detach().copy_(whole_numbers(target).detach())
        reference = Reference([bn], [Branch(conv, input, input.dtype).output])
        with no_host_sync(target):
            output = run()
        reference.assert_output(output)
        reference.assert_buffers([bn])


def test_deterministic_mode_gives_the_same_bits(target, deterministic):
    conv, bn = convolution(target, 1), norm(target, SHAPE, momentum=1.0)
    input = leaf(torch.randn(64, 32, 16, 16), target, torch.float16)
    with cudnnfuse.record() as plans:
        results = [
            (cudnnfuse.resnet_unit(conv, bn, input).detach(), bn.running_var.clone())
            for _ in range(20)
        ]
    target.assert_ran(plans)
    assert plans[0].backend == "torch"
    assert_same_bits(results, results[:1] * 20)
