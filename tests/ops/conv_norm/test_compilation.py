"""The GEMM kernels compile for every GPU with their instructions. No GPU is needed."""

import re

import pytest
import torch

from cudnnfuse._ir.activations import PRELU
from cudnnfuse._ops import RELU, Activation
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_norm import POINTWISE
from cudnnfuse._ops.conv_norm.problem import ConvNormBackward, ConvNormForward
from cudnnfuse._ops.conv_stats import ConvStatsForward
from cudnnfuse._ops.gram import GramBackward, GramForward
from cudnnfuse._ops.norm_conv import NormConvBackward, NormConvForward
from cudnnfuse._ops.stem import StemBackward, StemForward
from cudnnfuse._planning.backends import build
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._runtime.cuda import compiler, driver
from tests.support.emulator import EmulatedGpu

pytest.importorskip("cuda.bindings")

BF16, FP32, SPLIT, CPU = torch.bfloat16, torch.float32, torch.int16, torch.device("cpu")
LEARNED = {"activation": PRELU, "learned_slope": True}
SILU = Activation("silu")
STEM = POINTWISE._replace(size=(7, 7), stride=(2, 2), filters=64)


def forward(channels, size=1, outputs=(BF16,), activation=RELU, **keys):
    window = POINTWISE._replace(size=(size, size), filters=256)
    own = {"window": window, "outputs": outputs, "activation": activation}
    return ConvNormForward((1, channels, 4, 4), BF16, CPU, **own, **keys)


def backward(*gradients, result=BF16, activation=RELU, **keys):
    own = {"gradients": gradients, "preactivation_gradient": result, "activation": activation}
    return ConvNormBackward((1, 256, 4, 4), BF16, CPU, **own, **keys)


PROBLEMS = [
    forward(64, 3, residual=FP32),
    forward(64, 3, (BF16, FP32), residual=FP32),
    forward(64, residual=FP32),
    forward(64, residual=BF16),
    forward(64, 1, (BF16, FP32), residual=FP32),
    forward(64, 1, (BF16, SPLIT), residual=SPLIT),
    forward(256, 1, (BF16, SPLIT), residual=SPLIT),
    forward(64, 3, (BF16, SPLIT), residual=SPLIT),
    forward(64, 1, (BF16, SPLIT), shortcut_channels=64),
    forward(256, shortcut_channels=512),
    forward(64, 1, (BF16, BF16), residual=BF16, concat=True),
    forward(64, 1, (BF16, FP32), residual=FP32, post_add=True),
    forward(64, residual=BF16, post_add=True, concat=True, **LEARNED),
    backward(BF16, FP32, consumer_filters=512, frozen_norms=1),
    backward(BF16, BF16, consumer_filters=128, factor=2),
    backward(BF16, activation=Activation("silu"), input_channels=32),
    backward(BF16, FP32, consumer_filters=64, frozen_norms=1),
    backward(BF16, FP32, result=FP32, consumer_filters=512, frozen_norms=1),
    backward(FP32, result=FP32, consumer_filters=64, frozen_norms=1),
    backward(BF16, BF16, result=FP32, consumer_filters=128, factor=2, frozen_norms=1),
    backward(FP32, consumer_filters=128, frozen_norms=2),
    backward(BF16, BF16, concat=True, summed_gradient=BF16),
    backward(BF16, concat=True, activation=Activation("silu"), input_channels=64),
    backward(BF16, input_channels=64, **LEARNED),
    backward(BF16, BF16, input_channels=64, concat=True, summed_gradient=BF16, **LEARNED),
    backward(BF16, BF16, input_channels=256, result=None, frozen_norms=1, **LEARNED),
    backward(BF16, BF16, result=None, frozen_norms=1, **LEARNED),
    GramForward((1, 64, 4, 4), BF16, CPU, filters=256),
    GramForward((1, 256, 4, 4), torch.float16, CPU, filters=1024),
    GramBackward((1, 64, 4, 4), torch.float16, CPU, filters=256),
    GramBackward((1, 256, 4, 4), BF16, CPU, filters=1024),
    *(
        kind((1, channels, 4, 4), BF16, CPU, filters=filters, activation=SILU, excitation=True)
        for kind in (NormConvForward, NormConvBackward)
        for channels, filters in ((32, 16), (672, 112))
    ),
    *(ConvStatsForward((1, 256, 4, 4), BF16, CPU, filters=filters) for filters in (64, 128)),
    *(
        NormConvForward(
            (1, channels, 4, 4),
            BF16,
            CPU,
            filters=filters,
            activation=SILU,
            excitation=True,
            takes_moments=True,
        )
        for channels, filters in ((384, 64), (672, 112))
    ),
    StemForward((1, 3, 8, 8), BF16, CPU, window=STEM, is_float32=True),
    StemBackward((1, 3, 8, 8), BF16, CPU, window=STEM),
]


@pytest.fixture
def variants(monkeypatch):
    """Collects the kernels that a plan would load on an H100."""
    found = []

    class Collector(EmulatedGpu):
        limits = EmulatedGpu.limits._replace(sms=132, shared_bytes=227 << 10)

        def kernel(self, variant, purpose):
            found.append(variant)
            return driver.Kernel(None, from_disk=False)

        def launcher(self, *_):
            return None

    monkeypatch.setattr(driver, "gpu", lambda device: Collector())
    return found


@pytest.mark.parametrize("kind", [GramForward, GramBackward])
def test_the_largest_gram_route_fits_the_smallest_shared_memory(kind, variants, monkeypatch):
    gpu = type(driver.gpu(CPU))
    monkeypatch.setattr(gpu, "limits", gpu.limits._replace(shared_bytes=99 << 10))
    largest = kind((1, rules.MAX_GRAM_K, 4, 4), BF16, CPU, filters=rules.MAX_GRAM_FILTERS_ELSEWHERE)
    build(largest, "cuda", BuildOptions())
    assert variants


OTHER_ARCHITECTURES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_100", "sm_120")
]


@pytest.mark.parametrize("architecture", ["sm_90a", *OTHER_ARCHITECTURES])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_compiles_without_warnings_or_spills(problem, architecture, variants):
    build(problem, "cuda", BuildOptions())
    assert variants
    options = ["--ptxas-options=-v"] + ["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")
    for variant in variants:
        log = compiler.compile_variant(variant, architecture, *options).log
        assert "warning" not in log
        assert "Potential Performance Loss" not in log  # ptxas would serialise the wgmmas
        if architecture == "sm_90a":
            spills = set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log))
            assert spills == {"0"}, variant.kernel
