"""Backward more than once, second derivatives, and torch.func."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad

import cudnnfuse
from tests.api.operands import SHAPE, adds, modes, norm, sample, samples
from tests.api.reference import (
    Reference,
    assert_close,
    assert_same_bits,
    channel_axes,
    in_stock_torch,
    per_channel,
    through_apply_bn,
    through_stages,
    wide,
)
from tests.support.backends import TORCH
from tests.support.bystanders import DropsGradient, WatchesOps
from tests.support.oracle import ACTIVATIONS


@adds
@modes
def test_one_module_called_twice_before_backward(target, training, add):
    """As in a GAN or a Siamese net: the reserve belongs to the call, not to the module."""
    bn, pending = norm(target, training=training), []
    with cudnnfuse.record() as plans:
        for deviation in (1, 10):
            tensors = samples(target, 1 + add)
            tensors[0].detach().mul_(deviation)
            pending.append((Reference([bn], tensors), through_apply_bn([bn], tensors)))
        for reference, output in pending:
            grad = reference.random_grad()
            reference.assert_gradients(grad, torch.autograd.grad(output, reference.leaves, grad))
    target.assert_ran(plans)
    pending[-1][0].assert_buffers([bn])


@pytest.mark.parametrize(("norms", "inputs"), [(1, 1), (1, 2), (2, 2)])
def test_backward_twice_with_retain_graph(target, norms, inputs):
    modules, tensors = [norm(target) for _ in range(norms)], samples(target, inputs)
    reference = Reference(modules, tensors)
    with cudnnfuse.record() as plans:
        output = through_apply_bn(modules, tensors)
        grads = [reference.random_grad() for _ in range(2)]
        results = [
            torch.autograd.grad(output, reference.leaves, grad, retain_graph=True) for grad in grads
        ]
    target.assert_ran(plans)
    for grad, gradients in zip(grads, results, strict=True):
        reference.assert_gradients(grad, gradients)
    reference.assert_buffers(modules)


@pytest.mark.parametrize("call", [in_stock_torch, through_apply_bn, through_stages])
@pytest.mark.parametrize("context", [nullcontext, WatchesOps])
def test_no_gradient_does_not_become_zeros(target, call, context):
    """Weight decay would move a parameter whose gradient is zeros."""
    bn, tensors = norm(target), samples(target, 2, dtype=torch.float32)
    with context():
        output = call([bn], tensors)
    DropsGradient.apply(output).sum().backward()
    assert [leaf.grad for leaf in (*tensors, bn.weight, bn.bias)] == [None] * 4


def test_an_input_changed_in_place_is_noticed(target):
    input = sample(target) * 1
    output = cudnnfuse.apply_bn(norm(target), input)
    input.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_bare_norms_output_may_be_changed_in_place(target):
    bn, input = norm(target), sample(target)
    reference = Reference([bn], [input])
    grad = reference.random_grad()
    with cudnnfuse.record() as plans:
        output = cudnnfuse.apply_bn(bn, input, activation=None).relu_()
        gradients = torch.autograd.grad(output, reference.leaves, grad)
    target.assert_ran(plans)
    reference.assert_gradients(grad, gradients)


def gradient_penalty(call, norms, tensors, activation):
    """The first derivative for the input, then the penalty's for the inputs and the weights."""
    loss = call(norms, tensors, activation).square().sum()
    (first,) = torch.autograd.grad(loss, tensors[0], create_graph=True)
    return first, *torch.autograd.grad(first.square().sum(), tensors + [n.weight for n in norms])


@pytest.mark.parametrize(
    ("call", "trained", "inputs"),
    [
        (through_apply_bn, [True], 1),
        (through_apply_bn, [True], 2),
        (through_apply_bn, [False], 2),
        (through_apply_bn, [True, True], 2),
        (through_stages, [True], 2),
    ],
)
def test_gradient_penalty(target, call, trained, inputs):
    norms = [norm(target, training=training) for training in trained]
    tensors = samples(target, inputs, dtype=torch.float32)
    twins = [copy.deepcopy(bn).to("cpu", torch.float64) for bn in norms]
    wides = [wide(tensor).requires_grad_() for tensor in tensors]
    with cudnnfuse.record() as plans:
        results = gradient_penalty(call, norms, tensors, "relu")
    target.assert_ran(plans)
    expected = gradient_penalty(in_stock_torch, twins, wides, "relu")
    for index, pair in enumerate(zip(results, expected, strict=True)):
        assert_close(*pair, f"derivative {index}")
    assert norms[0].num_batches_tracked.item() == 3 + trained[0]


@pytest.mark.parametrize("channels", [3, 8])  # the gate comes from the output, or from bits
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives_numerically(activation, channels):
    def layer(input, residual, weight, bias):
        options = {"residual": residual, "activation": activation}
        return cudnnfuse.batch_norm_act(input, None, None, weight, bias, True, **options)

    bn = norm(TORCH, (5, channels)).double()
    operands = *samples(TORCH, 2, (5, channels), torch.float64), bn.weight, bn.bias
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(layer, operands, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(layer, operands, **options)


def written_out(input, weight):
    axes = channel_axes(input)
    centred = input - input.mean(axes, keepdim=True)
    unit = centred / (input.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()
    return torch.nn.functional.silu(unit * per_channel(weight, input) + input)


def fused(input, weight):
    options = {"training": True, "residual": input, "activation": "silu"}
    return cudnnfuse.batch_norm_act(input, None, None, weight, **options)


def staged(input, weight):
    folded = cudnnfuse.bn_finalize(cudnnfuse.bn_stats(input), None, None, weight)
    return cudnnfuse.scale_bias_add_relu(input, *folded[:2], residual=input, activation="silu")


def jvp(function, input, tangent):
    return torch.func.jvp(function, (input,), (tangent,))[1]


def nested_jvp(function, input, tangent):
    return jvp(lambda point: jvp(function, point, tangent), input, tangent.flip(0))


def dual_numbers(function, input, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(input, tangent))).tangent


def hessian_vector_product(function, input, tangent):
    return jvp(torch.func.grad(lambda point: function(point).square().sum()), input, tangent)


def vmap(function, input, tangent):
    return torch.func.vmap(function)(torch.stack([input, tangent]))


@pytest.mark.parametrize("layer", [fused, staged])
@pytest.mark.parametrize("transform", [jvp, nested_jvp, dual_numbers, hessian_vector_product, vmap])
def test_transforms_equal_the_formula_written_out(target, transform, layer):
    def result(function, *placement):
        input, tangent, weight = (tensor.to(*placement) for tensor in operands)
        return transform(lambda point: function(point, weight), input, tangent)

    operands = torch.randn(SHAPE) * 2 + 0.5, torch.randn(SHAPE), torch.randn(SHAPE[1])
    assert_close(result(layer, target.device), result(written_out, torch.float64))


def test_functional_call_takes_the_given_parameters_and_buffers(target):
    module, other = (cudnnfuse.BatchNormAct(norm(target)) for _ in range(2))
    input, before = sample(target), copy.deepcopy(module.state_dict())
    reference = Reference([other.bn], [input])
    with cudnnfuse.record() as plans:
        output = torch.func.functional_call(module, other.state_dict(keep_vars=True), input)
    target.assert_ran(plans)
    reference.assert_output(output)
    reference.assert_buffers([other.bn])
    assert_same_bits(module.state_dict(), before)
