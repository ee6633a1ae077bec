"""The kernels of random expressions, forward and backward, against stock torch in fp64."""

import random

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse import _ir
from cudnnfuse._api import streaming
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ir.activations import RELU
from cudnnfuse._kernels.stream import upsample
from tests.ops.norm.test_joins import on_the_kernels
from tests.ops.norm.test_kernels import guards  # noqa: F401
from tests.support.expressions import Drawn, draw, leaf
from tests.support.oracle import assert_rounded_once, laid_out

from .compare import assert_channels_last, assert_same_norm, maps, twin_norms, widened

A, B, C = map(_ir.symbol, "abc")
BF16, FP32 = torch.bfloat16, torch.float32


def draw_operand(rng, name, shape, dtype, device):
    """A leaf of an expression, and its tensor."""
    (batch, channels, height, width), symbol = shape, _ir.symbol(name)
    kind = rng.choice(["image", "upsampled", "vector"])
    dtype = rng.choice([dtype, dtype, FP32])
    if kind == "vector":
        sizes = [(channels, 1, 1), (batch, channels, 1, 1), (batch, 1, 1, 1), ()]
        return leaf(symbol), torch.randn(rng.choice(sizes)).to(device, dtype)
    factors = rng.choice([(2, 2), (1, 4), (8, 2)]) if kind == "upsampled" else (1, 1)
    own = batch, channels, height // factors[0], width // factors[1]
    drawn = Drawn(upsample(symbol, *factors), lambda x: F.interpolate(x[symbol], (height, width)))
    return drawn, maps(own, dtype, device, 0, 1, gap=rng.choice([0, 0, 8]))


def check_random(target, seed, with_norm):
    rng, device = random.Random(seed), target.device
    shape = rng.randint(2, 3), rng.choice([6, 8, 24, 264]), 16, rng.choice([4, 12])
    dtype = rng.choice([BF16, BF16, torch.float16, FP32])
    norm, stock_norm = twin_norms(shape[1], device, training=rng.random() < 0.7)
    while True:
        names = "bcd"[: rng.randint(1, 3)]
        others = {_ir.symbol(x): draw_operand(rng, x, shape, dtype, device) for x in names}
        expression, stock = draw(rng, [leaf(A), *(drawn for drawn, _ in others.values())])
        order = _ir.symbols(expression)
        if len(repr(expression)) <= 200 and (order[0] is A or not with_norm):
            break
    tensors = {A: maps(shape, dtype, device, 0, 1), **{x: each[1] for x, each in others.items()}}
    for tensor in tensors.values():
        tensor.requires_grad_(tensor is tensors[A] or rng.random() < 0.8)
    wide = {symbol: widened(tensor) for symbol, tensor in tensors.items()}
    # Each operand is broadcast first, so that the terms of its gradient's sum are known.
    values = {
        x: each if each.shape[2:] > (1, 1) else each.expand(shape) for x, each in wide.items()
    }
    values[A] = stock_norm(wide[A]) if with_norm else wide[A]
    expected, result_dtype = stock(values), rng.choice([dtype, FP32])

    # Near a kink fp32 and fp64 may fairly disagree, so no gradient comes in there.
    grad = maps(shape, result_dtype, device, 0, 1).mul_(is_smooth(expression, values, device))
    terms = torch.autograd.grad(expected, list(values.values()), grad.double().cpu(), True)
    expected.backward(grad.double().cpu())
    with cudnnfuse.record() as plans:
        operands = [tensors[symbol] for symbol in order]
        if with_norm:
            output = streaming.normalize(expression, operands, read_norm(norm), result_dtype)
        else:
            output = streaming.apply(expression, operands, result_dtype)
        output.backward(grad)
    target.assert_ran(plans)
    own_op = "norm_pointwise" if with_norm else "pointwise"
    assert [plan.op for plan in plans if plan.op != "bn_stats"] == [own_op] * 2
    assert output.dtype == result_dtype
    assert_channels_last(output)
    size = max(float(each.detach().abs().max()) for each in (expected, *values.values()))
    assert_rounded_once(output, expected, "output", scale=size)
    for (symbol, tensor), own in zip(tensors.items(), terms, strict=True):
        if tensor.requires_grad:
            check_gradient(tensor, wide[symbol].grad, own, repr(symbol))
    if with_norm:
        assert_same_norm(norm, stock_norm, terms[0])


def check_gradient(tensor, expected, terms, name):
    if tensor.grad is None:  # The operand only chooses a branch.
        assert not expected.any(), name
        return
    noise, sums = 1e-5, terms.abs().sum_to_size(tensor.shape)
    scale = float(max(sums.max(), expected.abs().max(), 1))
    if tensor.shape[1:2] != terms.shape[1:2] and tensor.dim() != 3:
        noise += torch.finfo(tensor.dtype).eps / 2  # torch adds up the channels' rounded sums
    assert_rounded_once(tensor.grad, expected, f"{name}.grad", scale=scale, noise=noise)


def is_smooth(expression, values, device):
    """Where no comparison in the expression or its gradient is within 1e-4 of changing sides."""
    smooth, known = torch.tensor(True), {x: each.detach() for x, each in values.items()}
    pending = [expression, *_ir.gradients(expression, _ir.constant(1), list(values))]
    seen = set()
    while pending:
        for node in set(_ir.nodes(pending.pop())) - seen:
            seen.add(node)
            if node.op.definition:
                pending.append(node.definition)
            if node.op.name in ("lt", "le", "gt", "ge"):
                gap = _ir.evaluate(node.args[0] - node.args[1], known).abs()
                smooth = smooth & ((gap > 1e-4) | (gap == 0))
    return smooth.to(device)


@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_expressions_on_each_backend(target, seed, with_norm):
    check_random(target, seed, with_norm)


@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize(
    ("kernels", "seed"),
    on_the_kernels([100, 101], [*range(102, 124)]),
    indirect=["kernels"],
)
@pytest.mark.usefixtures("guards")
def test_random_expressions_on_the_kernels(kernels, seed, with_norm):
    check_random(kernels, seed, with_norm)


def layer_scale_operands():
    shapes = (2, 3, 2, 2), (3, 1, 1), (2, 3, 1, 1)
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    return [(laid_out(x, True) if x.dim() == 4 else x).requires_grad_() for x in tensors]


@pytest.mark.parametrize("training", [None, True, False])
def test_second_derivatives_and_batched_gradients(training):
    expression = _ir.tanh(A * B + upsample(C, 2, 2))
    norm = twin_norms(3, "cpu", bool(training))[1]

    def call(weight, bias, *tensors):
        if training is None:
            return streaming.apply(expression, tensors, torch.float64)
        own = read_norm(norm)._replace(weight=weight, bias=bias)
        return streaming.normalize(expression, tensors, own, torch.float64)

    operands = norm.weight, norm.bias, *layer_scale_operands()
    with cudnnfuse.record() as plans:
        assert torch.autograd.gradcheck(call, operands, check_batched_grad=True)
    assert {plan.op.removeprefix("norm_") for plan in plans} - {"bn_stats"} == {"pointwise"}
    assert torch.autograd.gradgradcheck(call, operands)


def test_an_operand_that_torch_would_not_save_may_be_overwritten():
    images, scale = maps((2, 8, 3, 3), FP32, "cpu").requires_grad_(), torch.randn(8, 1, 1)
    input = images.clone()
    assert streaming.saved(A * B, [True, False]) == [B]
    assert streaming.saved(RELU(A + B), [True, True]) == [streaming.OUTPUT]
    output = streaming.apply(A * B, [input, scale], FP32)
    input.zero_()
    output.sum().backward()
    assert torch.equal(images.grad, scale.expand_as(images))


@pytest.mark.parametrize(
    "other",
    [torch.ones(2, 1, 3, 3), torch.ones(3), torch.ones(2, 8, 3, 3), torch.ones(8, 1, 1).long()],
    ids=["a mask", "along the width", "channels-first", "integers"],
)
def test_torch_runs_what_no_plan_takes(other):
    images = maps((2, 8, 3, 3), FP32, "cpu")
    with cudnnfuse.record() as plans:
        output = streaming.apply(A + B, [images, other], FP32)
    assert not plans
    assert torch.equal(output, images + other) and output.stride() == (images + other).stride()


def test_a_changed_saved_tensor_is_refused():
    images, scale = (maps((2, 8, 3, 3), FP32, "cpu").requires_grad_() for _ in range(2))
    output = streaming.apply(A * B, [images, scale], FP32)
    scale.data = torch.ones(2, 8, 1, 3)
    with pytest.raises(RuntimeError, match="has changed"):
        output.sum().backward()
