"""The matrix kernels compile for every GPU with their instructions. No GPU is needed."""

import re

import pytest
import torch

from cudnnfuse._kernels.gemm.gemm import Product
from cudnnfuse._ops import RELU, Activation
from cudnnfuse._runtime.cuda import compiler
from cudnnfuse._runtime.cuda.compiler import Variant

pytest.importorskip("cuda.bindings")

WIDE, NARROW = ((1, channels, 2, 2) for channels in (256, 64))
PRODUCTS = [
    Product(WIDE, torch.bfloat16, (), "Activate", RELU, residual="wide"),
    Product(WIDE, torch.bfloat16, (), "Activate", RELU, residual="wide", wide=True),
    Product(WIDE, torch.bfloat16, (64,), "Activate", RELU, residual="wide"),
    Product(WIDE, torch.bfloat16, (512,), "Gate", RELU, True, "wide"),
    Product(WIDE, torch.bfloat16, (64,), "Activate", RELU, residual="narrow"),
    Product(WIDE, torch.bfloat16, (64,), "Activate", RELU, residual="wide", wide=True),
    Product(WIDE, torch.bfloat16, (64,), "Activate", RELU, residual="halves", halves=True),
    Product(WIDE, torch.bfloat16, (256,), "Activate", RELU, residual="halves", halves=True),
    Product(WIDE, torch.bfloat16, (), "Activate", RELU, True, "halves", halves=True),
    Product(WIDE, torch.bfloat16, (64, 64), "Activate", RELU, halves=True),
    Product(WIDE, torch.float16, (256, 512), "Activate", RELU),
    Product(WIDE, torch.bfloat16, (128,), "Gate", RELU, True, "narrow", 2),
    Product(WIDE, torch.bfloat16, (32,), "Derivative", Activation("silu"), True),
    Product(WIDE, torch.bfloat16, (64,), "Gate", RELU, True, "wide"),
    Product(WIDE, torch.bfloat16, (512,), "Gate", RELU, True, "wide", wide=True),
    Product(WIDE, torch.bfloat16, (64,), "Gate", RELU, False, "wide", wide=True),
    Product(WIDE, torch.bfloat16, (128,), "Gate", RELU, True, "narrow", 2, wide=True),
    Product(WIDE, torch.bfloat16, (128,), "Gate", RELU, False, "wide", second_scale=True),
    Product(WIDE, torch.bfloat16, (1024, 256, 256)),
    Product(NARROW, torch.bfloat16, (224,), windows=True),
    Product(NARROW, torch.bfloat16, (256, 64, 64)),
    Product(WIDE, torch.bfloat16, (64,), conditional=True, column_sums=True),
    Product(WIDE, torch.float16, (256,), conditional=True, column_sums=True),
]
VARIANTS = [
    *(product.variant(product.tiling(227 << 10)) for product in PRODUCTS),
    Variant("cross.cuh", "cross<BFloat16, 1, 4, 0>", ""),
    Variant("cross.cuh", "cross<BFloat16, 1, 4, 1>", ""),
    Variant("cross.cuh", "cross<BFloat16, 2, 7, 0>", ""),
    Variant("cross.cuh", "cross<Float16, 1, 4, 0>", ""),
    Variant("statistics.cuh", "statistics<BFloat16>", ""),
    Variant("finalize_statistics.cuh", "finalize_statistics<Float16>", ""),
    Variant("gradients.cuh", "mix<Float16>", ""),
]
OTHER_ARCHITECTURES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_100", "sm_120")
]


@pytest.mark.parametrize("architecture", ["sm_90a", *OTHER_ARCHITECTURES])
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.kernel)
def test_compiles_without_warnings_or_spills(variant, architecture):
    options = ["--ptxas-options=-v"] + ["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")
    log = compiler.compile_variant(variant, architecture, *options).log
    assert "warning" not in log
    assert (
        "Potential Performance Loss" not in log
    )  # ptxas would make each product wait for the last
    if architecture == "sm_90a":
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
