"""The GEMM and the Gram route, on the emulator and on the GPU."""

import random
from dataclasses import replace

import pytest
import torch

from cudnnfuse._runtime.cuda import compiler, driver
from tests.ops.conv_norm.cases import COMBINED, FROZEN, GRAM, Case, Setup, check_case, like_relu
from tests.support.backends import CUDA
from tests.support.oracle import assert_rounded_once


@pytest.mark.parametrize("case", GRAM + FROZEN + COMBINED, ids=str)
def test_is_right_and_stays_in_bounds(kernels, guards, case):
    _, actual, exact = check_case(case, kernels)
    if case.convolution[0] == 1:
        assert_rounded_once(actual["output 0"], exact["output 0"])


def nearly_constant(shape):
    return torch.randn(shape) * 0.1 + 5


def far_from_zero(shape):
    return torch.randn(shape) + 50


def nearly_collinear(shape):
    return torch.randn(shape[0], 1, *shape[2:]) * 4 + torch.randn(shape) * 0.03


def with_an_outlier(shape):
    values = torch.randn(shape)
    values[0, :, 0, 0] = 1e4
    return values


def near_the_largest(shape):
    return 6e4 + torch.randn(shape) * 500


def with_a_nan(shape):
    values = like_relu(shape)
    values[1, 3, 2, 2] = torch.nan
    return values


def cancelling_weights(modules):
    modules.conv.weight.sub_(modules.conv.weight.mean(1, keepdim=True))


def large_cancelling_weights(modules):
    """Smaller ones would have gradients beyond fp16."""
    cancelling_weights(modules)
    modules.conv.weight.mul_(16)


def small_weights(modules):
    modules.conv.weight.mul_(0.1)


def zero_weights(modules):
    modules.conv.weight[::2] = 0
    modules.norm.weight[::3] = 0
    modules.norm.bias[::6] = 0
    if "second_norm" in modules:
        modules.second_norm.weight[::4] = 0


HARD = [
    Case(data=nearly_constant),
    Case(data=nearly_constant, adjust=cancelling_weights),
    Case(data=far_from_zero, dtype=torch.float16),
    Case(data=nearly_collinear, adjust=cancelling_weights),
    Case(data=nearly_collinear, adjust=large_cancelling_weights, dtype=torch.float16),
    Case(data=with_an_outlier),
    Case(data=near_the_largest, adjust=small_weights, dtype=torch.float16),
    Case(data=with_a_nan),
    Case(data=with_a_nan, frozen=True),
    Case(adjust=zero_weights),
    Case(adjust=zero_weights, projection=8),
]


@pytest.mark.parametrize("case", HARD, ids=str)
def test_hard_values(kernels, case):
    if kernels.device == "cuda":
        case = replace(case, shape=(32, 64, 56, 56), filters=128)
    _, actual, exact = check_case(case, kernels)
    var = exact["norm.running_var"]
    assert_rounded_once(actual["norm.running_var"], var, "variance", scale=var, noise=1e-3)


def random_case(rng):
    shape = rng.randint(1, 9), 8 * rng.randint(1, 40), rng.randint(2, 30), rng.randint(2, 30)
    frozen, shortcut = rng.random() < 0.3, rng.choice(["none", "residual", "projection"])
    return Case(
        shape,
        8 * rng.randint(1, 80),
        frozen=frozen,
        residual=shortcut == "residual",
        projection=8 * rng.randint(1, 20) * (shortcut == "projection" and not frozen),
        consumer=8 * rng.randint(0, 20),
        second="16-bit",
        second_stride=rng.randint(1, 3),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize("seed", range(12))
def test_ragged_sizes(kernels, guards, seed):
    check_case(random_case(random.Random(seed)), kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize("shape", [(64, 64, 28, 28), (16, 1024, 14, 14)], ids=str)
def test_repeats_bit_for_bit(kernels, shape):
    case = Case(shape, 4 * shape[1], projection=64)
    check_case(case, kernels)
    setup = Setup(case)
    first, *others = (setup.run(setup.fused, "cuda", case.dtype) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [GRAM[1], GRAM[2], FROZEN[3]], ids=str)
def test_with_the_instructions_of_older_gpus(case, fresh_plans, monkeypatch):
    monkeypatch.setattr(compiler, "architecture_for", lambda capability: "sm_%d%d" % capability)  # noqa: UP031
    gpu = driver.Gpu(0)  # with no kernel loaded
    monkeypatch.setattr(driver, "gpu", lambda device: gpu)
    check_case(case, CUDA)
