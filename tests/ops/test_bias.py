"""The bias's kernels against fp64."""

from functools import partial
from itertools import product

import pytest
import torch

import cudnnfuse
from cudnnfuse._ops import bias as passes
from cudnnfuse._planning import current_settings
from tests.support.oracle import assert_rounded_once, laid_out

from .norm.test_joins import on_the_kernels
from .norm.test_kernels import guards  # noqa: F401

QUICK = [((3, 24, 13, 11), torch.bfloat16), ((2, 8, 1, 2), torch.bfloat16)]
OTHERS = [
    ((2, 264, 5, 5), torch.bfloat16),
    ((2, 80, 61, 60), torch.float16),
    ((5, 6, 9, 7), torch.float16),
    ((1, 3, 9, 7), torch.float32),
]


def check(target, shape, dtype):
    values, bias = torch.randn(shape).to(target.device, dtype), torch.randn(shape[1]).to(dtype)
    values[-1, 1, 0, -1], values[0, 2, -1, 0] = torch.nan, torch.inf
    new_maps = partial(torch.zeros_like, values, memory_format=torch.channels_last)
    with cudnnfuse.record() as plans:
        for is_in_place in (True, False):
            maps = laid_out(values, True).clone()
            out = maps if is_in_place else new_maps()
            assert passes.add(maps, bias.to(target.device), current_settings(), out) is out
            assert_rounded_once(out, values.double().cpu() + bias.double()[:, None, None])
        for channels_last, has_out in product((True, False), repeat=2):
            given, out = laid_out(values, channels_last), new_maps() if has_out else None
            grad, bias_grad = passes.gradient(given, current_settings(), out)
            assert grad is out or not has_out
            assert grad.is_contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(grad, values, rtol=0, atol=0, equal_nan=True)
            assert bias_grad.dtype == dtype
            assert_rounded_once(bias_grad, values.double().sum((0, 2, 3)))
    target.assert_ran(plans)
    assert [plan.op for plan in plans] == ["bias"] * 6


@pytest.mark.parametrize("case", QUICK + OTHERS, ids=str)
def test_on_each_backend(target, case):
    check(target, *case)


@pytest.mark.parametrize(
    ("kernels", "case"), on_the_kernels(QUICK, OTHERS), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_the_kernels_stay_in_bounds(kernels, case):
    check(kernels, *case)


@pytest.mark.parametrize(("offset", "gap"), [(1, 0), (0, 8)], ids=["misaligned", "a slice"])
def test_other_layouts_are_left_to_torch(offset, gap):
    values, bias = torch.randn(2, 8, 3, 3), torch.randn(8)
    maps = laid_out(values, True, offset, gap)
    with cudnnfuse.record() as plans:
        assert passes.gradient(maps, current_settings()) == (maps, None)
        assert torch.equal(
            passes.add(maps, bias, current_settings(), maps), values + bias[:, None, None]
        )
    assert not plans
