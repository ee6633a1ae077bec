"""The streaming ops compile for every generation of GPU, and can be warmed up. No GPU is needed."""

import re

import pytest
import torch

import cudnnfuse
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._kernels.stream.codegen import Source, source_of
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
SEQUENCE, VOLUME = {"shape": [4, 16, 24]}, {"shape": [4, 16, 6, 4, 8]}
BILINEAR = "interpolate(a, source=(5, 3), size=(16, 8))"
TRILINEAR = "interpolate(a, source=(3, 2, 4), size=(6, 4, 8), scale_factor=(2.0, 2.0, 2.0))"
MARGINS = "a, source=(13, 6), before=(1, 2), after=(2, 0)"
RESIZED = [
    *streaming("pointwise", computes=BILINEAR, shape=[4, 21, 16, 8], result=FLOAT32),
    *streaming("pointwise", computes="upsample(a, down=2, across=2, deep=2)", **VOLUME),
    *streaming("pointwise", computes=f"pad({MARGINS}, value=0.5)"),
    *streaming("pointwise", computes=f"reflect_pad({MARGINS})"),
    *streaming("norm_max", **SEQUENCE),
]
RARE = [
    *streaming("pointwise", computes=BILINEAR),
    *streaming("pointwise", computes=BILINEAR, shape=[64, 1, 16, 8], result=FLOAT32),
    *streaming("cat", computes=TRILINEAR, **VOLUME),
    *streaming("cat", computes="a", operands={"a": {"axes": "nc"}}, **SEQUENCE),
    *streaming("global_max", ties="all", **SEQUENCE),
    *streaming("max_pool", max_pool={"size": 2}, **VOLUME),
    *streaming("pointwise", computes=TRILINEAR, **VOLUME),
    *streaming("pointwise", computes=TRILINEAR, **VOLUME, result=FLOAT32),
    *streaming("pointwise", computes="interpolate(a, source=(7,), size=(24,))", **SEQUENCE),
    *streaming("upsample_add", computes=f"{BILINEAR} + b + upsample(c, down=2, across=2)"),
    *streaming("pointwise", computes=f"replicate_pad({MARGINS})"),
    *streaming(
        "pointwise",
        computes="reflect_pad(a, source=(4, 2, 6), before=(1, 1, 1), after=(1, 1, 1))",
        **VOLUME,
    ),
    *streaming("global_max", ties="last_nan"),
    *streaming("norm_max", activation="gelu", statistics="running", ties="last_nan", **VOLUME),
    *streaming("avg_pool", window={"size": 2}, **VOLUME),
    *streaming("avg_pool", window={"size": 3, "stride": 1, "padding": 1}, **SEQUENCE),
    *streaming("max_pool", max_pool={"size": 3, "stride": [1, 2, 2], "padding": 1}, **VOLUME),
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
    return list(dict.fromkeys(gpu.variants))


@pytest.mark.parametrize(
    "architecture",
    ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_75", "sm_120"))],
)
@pytest.mark.parametrize(
    "problem",
    [*STREAMING, *RESIZED, *(pytest.param(each, marks=pytest.mark.slow) for each in RARE)],
    ids=str,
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


def test_code_that_serves_all_sizes_is_what_each_pass_would_get():
    for problem in (*STREAMING, *RESIZED, *RARE):
        for declared in problem.passes:
            arguments = (
                "name",
                declared,
                problem.dtype_of,
                problem.alignment // problem.dtype.itemsize,
            )
            shared, own = source_of(*arguments), Source(*arguments)
            assert (shared.lanes, shared.is_per_sample) == (own.lanes, own.is_per_sample), problem
            assert shared.merge_kernels == own.merge_kernels, problem
            assert not own.has_loop or shared.loop == own.loop, problem


@pytest.mark.parametrize("problem", STREAMING, ids=str)
def test_new_sizes_need_no_new_kernel(problem, monkeypatch):
    larger = problem.replace(shape=(100, 1056, 16, 14))
    assert variants_of(larger, monkeypatch) == variants_of(problem, monkeypatch)


@pytest.mark.parametrize(
    "calls",
    [
        (BILINEAR, "interpolate(a, source=(8, 4), size=(16, 8), scale_factor=(2.0, 2.1))"),
        (f"pad({MARGINS})", "pad(a, source=(17, 1), before=(-1, 3), after=(0, 4), value=2.0)"),
    ],
)
def test_new_scales_and_margins_need_no_new_kernel(calls, monkeypatch):
    first, second = (streaming("pointwise", computes=call) for call in calls)
    for own, other in zip(first, second, strict=True):
        assert variants_of(own, monkeypatch) == variants_of(other, monkeypatch)


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_a_tiling_has_a_thread_for_each_channel_and_no_empty_slice(lanes):
    for vectors in range(1, 600):
        tiling = Tiling.of(3, 50, vectors * lanes, lanes, 132)
        assert tiling.width * max(tiling.height, lanes) <= THREADS
        assert (tiling.slices - 1) * tiling.width < vectors <= tiling.slices * tiling.width


@pytest.mark.parametrize("problem", STREAMING + RESIZED + RARE, ids=str)
def test_a_problem_is_a_row_of_a_manifest(problem):
    assert problems_of(problem.fields(), CPU) == [problem]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"op": "dense_layer"}, "added is missing"),
        ({"op": "dense_layer", "added": 65}, "of only 64 channels"),
        ({"op": "dilated_conv"}, "dilation is missing"),
        ({"op": "dilated_conv", "dilation": [2, 2, 2]}, "a height and a width"),
        ({"op": "dilated_conv", "dilation": 2, "shape": [4, 64, 6]}, "rank 4"),
        ({"op": "dilated_conv", "dilation": 2, "shape": [2**24, 8, 6, 6]}, "taps"),
        ({"op": "squeeze", "memory_format": "nchw"}, "needs channels_last"),
        ({"op": "squeeze", "shape": [4, 64]}, "needs channels_last images"),
        ({"op": "squeeze", "pitched": True}, "pitched does not apply"),
        ({"op": "squeeze", "added": 8}, "added does not apply"),
        ({"op": "excite", "after_gate": {"residual": "batch"}}, "unknown residual"),
        ({"op": "avg_pool", "window": {"size": 5}}, "over 16 pixels"),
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
        ({"op": "pointwise", "computes": "upsample(a, deep=2)"}, "must divide"),
        ({"op": "max_pool", "max_pool": {"size": [2, 2, 2]}}, "one for each of 2 axes"),
        ({"op": "norm_max", "ties": "all"}, "unknown rule for ties"),
        *(
            ({"op": "pointwise", "computes": call}, complaint)
            for call, complaint in {
                "interpolate(a, source=(3, 3), size=(6, 5))": "the result's sides",
                "interpolate(a, source=3, size=(6, 6))": "source needs a side",
                "interpolate(a, source=(3, 3), size='big')": "size needs a side",
                "interpolate(a, source=(3, 3), size=(6, 6), scale_factor=(2, 3))": "give the size",
                "relu(interpolate(a, source=(3, 3), size=(6, 6)))": "only be the result",
                "reflect_pad(a, source=(3, 3), before=(3, 1), after=(0, 2))": "must be smaller",
                "replicate_pad(a, source=(7, 6), before=(-1, 0), after=(0, 0))": "can crop",
                "pad(a, source=(6, 6), before=(0, 0), after=(0, 0), value=None)": "finite number",
            }.items()
        ),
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
