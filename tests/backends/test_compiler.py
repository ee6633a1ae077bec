"""Every family of kernels compiles for every generation of GPU. No GPU is needed."""

import re

import pytest
import torch

from cudnnfuse._backends.cuda import compiler
from cudnnfuse._backends.cuda.variant import Variant, finalize_variant, variant_for
from cudnnfuse._backends.cuda.walk import walk_for
from cudnnfuse._problem import RELU, parse_activation
from tests.backends.problems import DIRECTIONS, STEM_POOL, every_stage, problem

pytest.importorskip("cuda.bindings")

FUSIONS = [
    {"activation": RELU},
    {"activation": RELU, "residual": "plain", "dtype": torch.float16},
    {"activation": RELU, "residual": "batch"},
    {"activation": RELU, "window": STEM_POOL},
    {"activation": parse_activation("silu"), "residual": "plain", "channels_last": False},
    {"activation": parse_activation("hardswish"), "source": "running", "dtype": torch.float32},
    {"activation": parse_activation("leaky_relu"), "residual": "plain", "alignment": 2},
    {"activation": parse_activation("relu6"), "stage": "apply", "shape": (2**20, 64, 28, 28)},
]
PROBLEMS = [
    *(problem(direction=direction, **fusion) for fusion in FUSIONS for direction in DIRECTIONS),
    problem(direction="backward", activation=RELU, residual="plain", two_gradients=True),
    problem(direction="backward", activation=RELU, stage="sums"),
    *(problem(direction=d, shape=(8, 58, 28, 28)) for d in DIRECTIONS),
    *(problem(direction=d, shape=(8, 3, 65, 65), channels_last=False) for d in DIRECTIONS),
    *every_stage(),
]


def variant_of(problem):
    if problem.op == "bn_finalize":
        return finalize_variant(problem)
    return variant_for(problem, walk_for(problem))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_compiles_without_warnings(problem, architecture):
    options = "--ptxas-options=-v", "--no-cache"  # a hit in the driver's cache has no report
    cubin = compiler.compile_variant(variant_of(problem), architecture, *options)
    assert cubin.image.startswith(b"\x7fELF")
    assert "warning" not in cubin.log
    if architecture == "sm_90":
        # The backward of two norms holds 72 coefficients, and spills a dozen registers. It still
        # measured 6% faster than a form that read a mask and spilled none.
        is_crowded = problem.direction == "backward" and problem.residual == "batch"
        spilled = map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", cubin.log))
        assert max(spilled) <= (48 if is_crowded else 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compiles_for_the_oldest_gpu(dtype):
    assert compiler.compile_variant(variant_of(problem(dtype=dtype)), "sm_75").image


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_new_batch_size_needs_no_new_kernel(channels_last):
    shapes = [(batch, 64, 14, 14) for batch in (1, 2, 7, 256, 1000)]
    assert len({variant_of(problem(shape=s, channels_last=channels_last)) for s in shapes}) == 1


def test_a_compile_error_is_raised_with_its_log():
    with pytest.raises(RuntimeError, match="no_such_kernel"):
        compiler.compile_variant(Variant("finalize.cuh", "no_such_kernel"), "sm_90")


def test_a_stored_cubin_is_not_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path))
    variant = Variant("finalize.cuh", "finalize")
    fresh = compiler.cubin_for(variant, "sm_90", "the test's problem")
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    stored = compiler.cubin_for(variant, "sm_90", "the test's problem")
    assert (stored.symbol, stored.image, stored.from_disk) == (fresh.symbol, fresh.image, True)
    with pytest.raises(RuntimeError, match="the test's problem"):
        compiler.cubin_for(variant, "sm_80", "the test's problem")
