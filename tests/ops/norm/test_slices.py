"""Slices of the channels of wider channels-last tensors are read and written in place."""

import copy

import pytest
import torch

import cudnnfuse
from cudnnfuse._api.modules import read_norm
from cudnnfuse._kernels import layout
from cudnnfuse._ops import RELU, Window
from cudnnfuse._ops.norm import cuda
from cudnnfuse._ops.norm.call import Call, describe
from cudnnfuse._ops.norm.problem import Saved
from cudnnfuse._planning import clear_plans, current_settings, prepare
from cudnnfuse._runtime.store import CacheMiss
from tests.support.oracle import (
    Case,
    assert_rounded_once,
    away_from_kinks,
    check_case,
    laid_out,
    random_norm,
)

SHAPE = (4, 16, 5, 6)


@pytest.mark.parametrize(
    ("view", "gap"),
    [
        (lambda x: x, 0),
        (lambda x: x[:, 4:12], 8),
        (lambda x: x[:1, :8, :1], 8),
        (lambda x: x[:1, :8, :1, :1], 0),
        (lambda x: x[..., ::2], 16),
        (lambda x: x[:, :8, 0, 0], 472),
        (lambda x: x[..., :5], None),
        (lambda x: x[:, ::2], None),
        (lambda x: x[:, :1], None),
        (lambda x: x.transpose(2, 3), None),
        (lambda x: x[:1, :, :1, :1].expand(SHAPE), None),
    ],
)
def test_only_evenly_spaced_pixels_have_a_pitch(view, gap):
    tensor = view(laid_out(torch.empty(SHAPE), True))
    assert layout.gap_of(tensor.shape, tensor.stride()) == gap


@pytest.mark.parametrize("residual", [None, "plain", "training"])
@pytest.mark.parametrize(("gap", "offset"), [(8, 0), (3, 1)])
def test_on_each_backend(target, residual, gap, offset):
    check_case(Case(SHAPE, residual=residual, gap=gap, offset=offset), target)


def test_a_concatenations_gradient_and_a_split_input_are_not_copied(kernels, monkeypatch):
    bn, wide = random_norm(4, 8, kernels.device), Case(SHAPE).sample(kernels.device)
    stock, exact = copy.deepcopy(bn).double(), wide.double().requires_grad_()
    value = stock(exact[:, 8:])
    grad = torch.randn_like(wide)
    grad[:, :8] *= away_from_kinks(value, "relu")
    torch.cat([value.relu(), exact[:, :8]], 1).backward(grad.double())

    monkeypatch.setattr(layout, "as_dense", None)
    with cudnnfuse.record() as plans:
        left, right = wide.requires_grad_().split(8, 1)
        torch.cat([cudnnfuse.apply_bn(bn, right), left], 1).backward(grad)
        stats = cudnnfuse.bn_stats(right)
    kernels.assert_ran(plans)
    assert [plan._problem.pitched for plan in plans] == [True] * 3
    assert_rounded_once(wide.grad, exact.grad)
    assert_rounded_once(stats.var, exact[:, 8:].var((0, 2, 3), correction=0))


def check_out(target, pool):
    bn, input = random_norm(4, SHAPE[1], target.device), Case(SHAPE).sample(target.device)
    exact = input.double().requires_grad_()
    expected = copy.deepcopy(bn).double()(exact).relu()
    expected = torch.nn.functional.max_pool2d(expected, *pool[:3]) if pool else expected
    grad = laid_out((torch.randn_like(expected) * (expected > 1e-3)).to(input.dtype), True)
    expected.backward(grad.double())
    wide = laid_out(grad.new_full((4, 40, *grad.shape[2:]), 7.0), True)
    output = wide[:, 8:24]

    norms = (read_norm(bn),)
    dense = describe(Call(input, None, norms, RELU, pool))[0].problem
    with torch.no_grad(), cudnnfuse.record() as plans:
        forward = prepare(layout.placed(dense, input, output), current_settings())
        written, reserve = forward.run(input, None, norms, out=output)
        backward = prepare(layout.placed(dense.backward(), input), current_settings())
        results = backward.run((grad,), Saved(reserve, input, weight=bn.weight))
    target.assert_ran(plans)
    assert written is output
    assert_rounded_once(output, expected)
    assert_rounded_once(results[0], exact.grad)
    assert (wide[:, :8] == 7).all() and (wide[:, 24:] == 7).all()


pools = pytest.mark.parametrize("pool", [None, Window((3, 3), (2, 2), (1, 1))], ids=["", "pool"])


@pools
def test_each_backend_writes_into_out_and_nowhere_else(target, pool):
    check_out(target, pool)


@pools
def test_the_kernels_write_into_out_and_nowhere_else(kernels, pool):
    check_out(kernels, pool)


@pytest.mark.parametrize("spoil", [lambda x: x[1:], torch.Tensor.float, torch.Tensor.contiguous])
def test_an_out_that_does_not_fit_is_refused(spoil):
    input = Case(SHAPE).sample("cpu")
    dense = cudnnfuse.plan_for(input)._problem
    with pytest.raises(ValueError, match="does not fit"):
        layout.placed(dense, input, spoil(input))


def test_a_job_warmed_for_dense_tensors_alone_copies_its_slices(kernels, monkeypatch):
    def dense_only(problem, options, launchable=cuda.Launchable):
        if problem.pitched:
            raise CacheMiss("not warmed up")
        return launchable(problem, options)

    monkeypatch.setattr(cuda, "Launchable", dense_only)
    check_case(Case(SHAPE, residual="plain", gap=3, offset=1), kernels)
    clear_plans()
    check_out(kernels, None)
