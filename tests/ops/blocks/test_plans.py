"""The ops over maps compile for every generation of GPU, and can be warmed up. No GPU is needed."""

import re

import pytest
import torch

import cudnnfuse
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._ops import RELU, parse_activation
from cudnnfuse._ops.average.problem import AverageForward, Averaging
from cudnnfuse._ops.dense.problem import DenseForward
from cudnnfuse._ops.excite.problem import ExciteForward
from cudnnfuse._ops.maps.tiling import THREADS, Tiling
from cudnnfuse._ops.squeeze.problem import SqueezeForward
from cudnnfuse._planning import backends, current_settings, prepare
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._runtime.cuda import compiler, driver
from cudnnfuse._warmup.rows import problems_of
from tests.support.emulator import EmulatedGpu

CPU = torch.device("cpu")
DATA = (4, 64, 6, 6), torch.bfloat16, CPU
SILU, LEAKY = parse_activation("silu"), parse_activation(torch.nn.LeakyReLU(0.2))
COMMON = [
    DenseForward(*DATA, activation=RELU, added=32),
    SqueezeForward(*DATA, activation=SILU),
    ExciteForward(*DATA, activation=SILU),
    AverageForward(*DATA, window=Averaging((2, 2), (2, 2))),
]
RARE = [
    DenseForward(*DATA, alignment=8, source="running", activation=LEAKY, added=64, prepends=True),
    DenseForward(*DATA, activation=SILU, added=32),
    SqueezeForward(*DATA, source="running", activation=parse_activation("hardswish")),
    ExciteForward(*DATA, adds=True, outer=RELU),
    ExciteForward(*DATA, activation=parse_activation("gelu"), adds=True, outer=LEAKY),
    AverageForward(*DATA, window=Averaging((3, 3), (1, 1), (1, 1), True, False)),
    AverageForward(*DATA, window=Averaging((4, 4), (1, 1))),
]
BOTH_WAYS = [each for problem in COMMON + RARE for each in (problem, problem.backward)]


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
    for each in (problem, problem.backward):
        backends.build(each, "cuda", BuildOptions())
    return gpu.variants


@pytest.mark.parametrize(
    "architecture",
    ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_75", "sm_120"))],
)
@pytest.mark.parametrize(
    "problem", [*COMMON, *(pytest.param(each, marks=pytest.mark.slow) for each in RARE)], ids=str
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


@pytest.mark.parametrize("problem", COMMON, ids=str)
def test_new_sizes_need_no_new_kernel(problem, monkeypatch):
    larger = problem.replace(shape=(100, 1056, 13, 14))
    assert variants_of(larger, monkeypatch) == variants_of(problem, monkeypatch)


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_a_tiling_has_a_thread_for_each_channel_and_no_empty_slice(lanes):
    for vectors in range(1, 600):
        tiling = Tiling.of(3, 50, vectors * lanes, lanes, 132)
        assert tiling.width * max(tiling.height, lanes) <= THREADS
        assert (tiling.slices - 1) * tiling.width < vectors <= tiling.slices * tiling.width


@pytest.mark.parametrize("problem", BOTH_WAYS, ids=str)
def test_a_problem_is_a_row_of_a_manifest(problem):
    assert problems_of(problem.fields(), CPU) == [problem]


@pytest.mark.parametrize("problem", BOTH_WAYS, ids=str)
def test_a_plan_runs_on_its_sample(problem):
    results = prepare(problem, current_settings()).run(*backends.sample_operands(problem))
    assert all(result.isfinite().all() for result in results if result is not None)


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
    ],
    ids=str,
)
def test_a_wrong_row_is_refused(changes, complaint):
    row = {"shape": [4, 64, 6, 6], "dtype": "bf16", "memory_format": "nhwc"}
    with pytest.raises(InputError, match=complaint):
        problems_of(row | changes, CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", COMMON, ids=str)
def test_the_kernels_take_over_from_cudnn(problem):
    with cudnnfuse.use_backend("cudnn"):
        info = prepare(problem.replace(device=torch.device("cuda", 0)), current_settings()).info
    assert (info.backend, info.reason[:15]) == ("cuda", "cuDNN refused: ")
