"""A sum of several resolutions against stock torch in fp64."""

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import streaming
from cudnnfuse._ops import IDENTITY, RELU
from cudnnfuse._ops.resize import Upsampling
from tests.support.oracle import assert_rounded_once, laid_out

from .norm.test_joins import on_the_kernels
from .norm.test_kernels import guards  # noqa: F401

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The channels, each term's factors and dtype, whether a ReLU follows, and the result's dtype.
QUICK = [(24, [(1, 1, BF16), (2, 2, FP32)], True, BF16)]
OTHERS = [
    (18, [(1, 1, BF16), (2, 2, BF16), (4, 4, BF16), (8, 8, BF16)], True, FP32),
    (288, [(2, 1, FP16), (1, 1, FP16), (1, 1, FP16)], False, FP16),
    (5, [(1, 4, FP32), (8, 2, FP32)], False, FP32),
]


def check(target, channels, terms, relu, dtype):
    def maps(down, across, dtype):  # quarters, so that no sum is near 0 but not on it
        values = torch.randn(3, channels, 16 // down, 24 // across).mul(8).round().div(4)
        return laid_out(values.to(target.device, dtype), True, 0, 8)

    leaves, grad = [maps(*term).requires_grad_() for term in terms], maps(1, 1, dtype)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected = sum(F.interpolate(each, (16, 24)) for each in wide)
    if relu:
        expected = expected.relu()
        grad[expected == 0] = torch.inf
    with cudnnfuse.record() as plans:
        upsamplings = tuple(Upsampling(term[:2]) for term in terms)
        output = streaming.upsample_and_add(leaves, upsamplings, RELU if relu else IDENTITY, dtype)
        actual = torch.autograd.grad(output, leaves, grad)
    target.assert_ran(plans)
    assert {plan.pattern for plan in plans} == {"upsample+add" + "+relu" * relu}
    assert output.dtype == dtype and output.is_contiguous(memory_format=torch.channels_last)
    assert_rounded_once(output, expected)
    for own, wanted in zip(actual, torch.autograd.grad(expected, wide, grad.double()), strict=True):
        assert_rounded_once(own, wanted)


@pytest.mark.parametrize("case", QUICK + OTHERS, ids=str)
def test_on_each_backend(target, case):
    check(target, *case)


@pytest.mark.parametrize(
    ("kernels", "case"), on_the_kernels(QUICK, OTHERS), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_the_kernels_stay_in_bounds(kernels, case):
    check(kernels, *case)
