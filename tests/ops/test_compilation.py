"""Every family of kernels compiles for every generation of GPU. No GPU is needed."""

import re

import pytest
import torch

from cudnnfuse._kernels.norm import sum_rows
from cudnnfuse._ops import RELU, finalize, parse_activation
from cudnnfuse._ops.norm.variant import variant_for
from cudnnfuse._runtime.cuda import compiler
from tests.ops.problems import DIRECTIONS, STEM_POOL, every_stage, problem
from tests.support.problems import JOINED, PER_SAMPLE

pytest.importorskip("cuda.bindings")

FUSIONS = [
    {"activation": RELU},
    {"activation": RELU, "residual": "plain", "dtype": torch.float16},
    {"activation": RELU, "residual": "batch"},
    {"activation": RELU, "pool": STEM_POOL},
    {"activation": parse_activation("silu"), "residual": "plain", "channels_last": False},
    {"activation": parse_activation("hardswish"), "source": "running", "dtype": torch.float32},
    {"activation": parse_activation("leaky_relu"), "residual": "plain", "alignment": 2},
    *({"activation": parse_activation(name)} for name in ("gelu", "gelu_tanh", "mish")),
    {"activation": parse_activation("relu6"), "stage": "apply", "shape": (2**20, 64, 28, 28)},
    {"input_activation": parse_activation("gelu"), "residual": "plain"},
]
PROBLEMS = [
    *(problem(direction=direction, **fusion) for fusion in FUSIONS for direction in DIRECTIONS),
    problem(direction="backward", activation=RELU, residual="plain", two_gradients=True),
    problem(direction="backward", activation=RELU, stage="sums"),
    *(problem(direction=d, shape=(8, 58, 28, 28)) for d in DIRECTIONS),
    *(problem(direction=d, shape=(8, 3, 65, 65), channels_last=False) for d in DIRECTIONS),
    *(problem(direction=d, pitched=True, **fusion) for d in DIRECTIONS for fusion in FUSIONS[:4]),
    *every_stage(),
    *JOINED,
]


def variant_of(problem):
    if problem.op == "bn_finalize":
        return finalize.variant_for(problem)
    return variant_for(problem.as_norm() if problem.op == "bn_stats" else problem)


def with_architectures(problems):
    """Each problem compiles for sm_90, and every eighth for sm_80 and sm_100. The rest is slow."""
    for at, each in enumerate(problems):
        for name in ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"):
            is_quick = name == "sm_90" or (name in ("sm_80", "sm_100") and at % 16 < 2)
            yield pytest.param(each, name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("problem", "architecture"), list(with_architectures(PROBLEMS)), ids=str)
def test_compiles_without_warnings(problem, architecture):
    options = ["--ptxas-options=-v"]
    if compiler.fingerprint()["nvrtc"] != "12.8":  # which has no such option
        options.append("--no-cache")  # a hit in the driver's cache has no report
    cubin = compiler.compile_variant(variant_of(problem), architecture, *options)
    assert cubin.image.startswith(b"\x7fELF")
    assert "warning" not in cubin.log
    assert not re.search(r"[1-9]\d* bytes smem", cubin.log)  # a launch may ask for all there is
    if architecture == "sm_90":
        # The backward of two norms holds 72 coefficients, and spills a dozen registers. It still
        # measured 6% faster than a form that read a mask and spilled none.
        is_crowded = problem.direction == "backward" and problem.pattern.startswith("bn+bn")
        # Adding three gradients takes one register more than there is.
        has_three = problem.op == "batch_norm_act" and problem.extra_outputs == 2
        spilled = map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", cubin.log))
        assert max(spilled) <= (48 if is_crowded else 8 if has_three else 0)


@pytest.mark.parametrize(
    "architecture",
    ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_100"))],
)
@pytest.mark.parametrize("problem", PER_SAMPLE, ids=str)
def test_group_and_instance_norms_compile_without_warnings(problem, architecture):
    test_compiles_without_warnings(problem, architecture)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_the_sum_over_samples_compiles(architecture):
    assert "warning" not in compiler.compile_variant(sum_rows.VARIANT, architecture).log


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compiles_for_the_oldest_and_the_newest_gpu(dtype, architecture):
    assert compiler.compile_variant(variant_of(problem(dtype=dtype)), architecture).image


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_new_batch_size_needs_no_new_kernel(channels_last):
    shapes = [(batch, 64, 14, 14) for batch in (1, 2, 7, 256, 1000)]
    assert len({variant_of(problem(shape=s, channels_last=channels_last)) for s in shapes}) == 1
