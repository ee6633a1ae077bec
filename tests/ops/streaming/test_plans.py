"""The streaming ops compile for every generation of GPU, and can be warmed up. No GPU is needed."""

import re

import pytest
import torch

import cudnnfuse
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._kernels.stream.tiling import THREADS, Tiling
from cudnnfuse._planning import backends, current_settings, prepare
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._runtime.cuda import compiler, driver
from cudnnfuse._warmup.rows import problems_of
from tests.support.emulator import EmulatedGpu
from tests.support.problems import BIAS, FLOAT32, STREAMING, streaming

CPU = torch.device("cpu")
LEAKY = {"activation": "leaky_relu", "slope": 0.2}
EXCHANGE = " + ".join(
    ["a", *(f"upsample({x}, down={n}, across={n})" for x, n in zip("bcd", (2, 4, 8), strict=True))]
)
RARE = [
    *streaming("dense_layer", alignment=8, statistics="running", added=16, prepends=True, **LEAKY),
    *streaming("dense_layer", activation="silu", added=8),
    *streaming("squeeze", statistics="running", activation="hardswish"),
    *streaming("squeeze", activation="none"),
    *streaming("excite", activation="none", after_gate={"residual": "plain"}, concat=True),
    *streaming("excite", activation="gelu", after_gate={"residual": "plain", **LEAKY}),
    *streaming(
        "avg_pool",
        window={
            "size": 3,
            "stride": 1,
            "padding": 1,
            "ceil_mode": True,
            "count_include_pad": False,
        },
    ),
    *streaming("avg_pool", window={"size": 4, "stride": 1}),
    *streaming("max_pool", max_pool={"size": 2}),
    *streaming("max_pool", max_pool={"size": 3, "stride": 2, "padding": 1}, ceil_mode=True),
    *streaming("max_pool", max_pool={"size": 3, "stride": 1, "padding": 1}, dtype="float16"),
    *streaming("max_pool", max_pool={"size": 13, "stride": 1, "padding": 6}, dtype="float32"),
    *streaming("upsample_add", computes=f"relu({EXCHANGE})"),
    *streaming("upsample_add", computes=f"relu({EXCHANGE})", result=FLOAT32),
    *streaming("pointwise", computes="a * b", operands={"b": BIAS}, constants=["b"]),
    *streaming("pointwise", computes="(a * b + c) * sigmoid(d * e + f)"),
    *streaming(
        "norm_pointwise",
        computes="gelu(a * b + c) * d + e * f",
        operands={"b": BIAS, "c": BIAS, "d": {"axes": "nc"}, "f": BIAS},
    ),
]


class Listener(EmulatedGpu):
    def __init__(self):
        self.variants = []

    def kernel(self, variant, purpose):
        self.variants.append(variant)
        return driver.Kernel(None, False)

    def launcher(self, *_):
        return None


def variants_of(problem, monkeypatch):
    gpu = Listener()
    monkeypatch.setattr(driver, "gpu", lambda device: gpu)
    backends.build(problem, "cuda", BuildOptions())
    return gpu.variants


@pytest.mark.parametrize(
    "architecture",
    ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_75", "sm_120"))],
)
@pytest.mark.parametrize(
    "problem", [*STREAMING, *(pytest.param(each, marks=pytest.mark.slow) for each in RARE)], ids=str
)
def test_compiles_without_warnings_or_spills(problem, architecture, monkeypatch):
    pytest.importorskip("cuda.bindings")
    options = ["--ptxas-options=-v"] + ["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")
    for variant in variants_of(problem, monkeypatch):
        log = compiler.compile_variant(variant, architecture, *options).log
        assert "warning" not in log
        assert not re.search(r"[1-9]\d* bytes smem", log)
        if architecture == "sm_90":
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


@pytest.mark.parametrize("problem", STREAMING, ids=str)
def test_new_sizes_need_no_new_kernel(problem, monkeypatch):
    larger = problem.replace(shape=(100, 1056, 16, 14))
    assert variants_of(larger, monkeypatch) == variants_of(problem, monkeypatch)


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_a_tiling_has_a_thread_for_each_channel_and_no_empty_slice(lanes):
    for vectors in range(1, 600):
        tiling = Tiling.of(3, 50, vectors * lanes, lanes, 132)
        assert tiling.width * max(tiling.height, lanes) <= THREADS
        assert (tiling.slices - 1) * tiling.width < vectors <= tiling.slices * tiling.width


@pytest.mark.parametrize("problem", STREAMING + RARE, ids=str)
def test_a_problem_is_a_row_of_a_manifest(problem):
    assert problems_of(problem.fields(), CPU) == [problem]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"op": "dense_layer"}, "added is missing"),
        ({"op": "dense_layer", "added": 65}, "of only 64 channels"),
        ({"op": "squeeze", "memory_format": "nchw"}, "needs channels_last"),
        ({"op": "squeeze", "shape": [4, 64, 6]}, "needs channels_last images"),
        ({"op": "squeeze", "pitched": True}, "pitched does not apply"),
        ({"op": "squeeze", "added": 8}, "added does not apply"),
        ({"op": "excite", "after_gate": {"residual": "batch"}}, "unknown residual"),
        ({"op": "avg_pool", "window": {"size": 5}}, "over 16 places"),
        ({"op": "avg_pool", "window": {"size": [1, 7]}}, "larger than the padded input"),
        ({"op": "avg_pool", "window": {"size": 2, "padding": 2}}, "more than half"),
        ({"op": "pointwise"}, "computes is missing"),
        ({"op": "pointwise", "computes": "a ** 2"}, "no operand, number or known function"),
        ({"op": "pointwise", "computes": "b + a"}, "as they appear"),
        ({"op": "pointwise", "computes": "1 + 2"}, "must be an image"),
        ({"op": "pointwise", "computes": "a", "operands": {"b": {}}}, "b does not apply"),
        ({"op": "pointwise", "computes": "a", "result": {"dtype": "fp16"}}, "the row's dtype"),
        ({"op": "pointwise", "computes": "upsample(a, down=3)"}, "must be one of"),
        ({"op": "pointwise", "computes": "upsample(a, down=4)"}, "must divide"),
        ({"op": "pointwise", "computes": "a + upsample(a, down=2)"}, "in no other way"),
        ({"op": "pointwise", "computes": "max_pool(a)"}, "does not take these arguments"),
        ({"op": "norm_pointwise", "computes": "upsample(a, down=2)"}, "the norm's input"),
    ],
    ids=str,
)
def test_a_wrong_row_is_refused(changes, complaint):
    row = {"shape": [4, 64, 6, 6], "dtype": "bf16", "memory_format": "nhwc"}
    with pytest.raises(InputError, match=complaint):
        problems_of(row | changes, CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", STREAMING, ids=str)
def test_the_kernels_take_over_from_cudnn(problem):
    with cudnnfuse.use_backend("cudnn"):
        info = prepare(problem.replace(device=torch.device("cuda", 0)), current_settings()).info
    assert (info.backend, info.reason[:15]) == ("cuda", "cuDNN refused: ")
