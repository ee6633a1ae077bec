"""The kernels of the joins, and of a bias, compile with no spills."""

import re

import pytest
import torch

from cudnnfuse._ops import Window
from cudnnfuse._ops.levels.problem import Term
from cudnnfuse._planning import backends
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._runtime.cuda import compiler, driver
from tests.support.emulator import EmulatedGpu
from tests.support.problems import BIASES, LATERALS, LEVELS, MAXIMA, PIECES

pytest.importorskip("cuda.bindings")

RARE = [
    problem.replace(window=window, dtype=dtype)
    for window, dtype in (
        (Window((2, 2), (2, 2), (0, 0)), torch.bfloat16),
        (Window((3, 3), (1, 1), (1, 1)), torch.float16),
        (Window((13, 13), (1, 1), (6, 6)), torch.float32),
    )
    for problem in MAXIMA[:2]
]
EXCHANGE = LEVELS[0].replace(shape=(4, 16, 8, 8), terms=tuple(Term(n, n) for n in (1, 2, 4, 8)))
RARE += [*MAXIMA[2:], EXCHANGE, *EXCHANGE.backwards.values(), EXCHANGE.replace(wide=True)]


class CompilingGpu(EmulatedGpu):
    def __init__(self, architecture):
        self.architecture, self.logs = architecture, []

    def kernel(self, variant, purpose):
        uncached = ["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")
        options = self.architecture, "--ptxas-options=-v", *uncached
        self.logs.append(compiler.compile_variant(variant, *options).log)
        return driver.Kernel(None, False)

    def launcher(self, *_):
        return None


@pytest.mark.parametrize(
    "architecture",
    ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_75", "sm_120"))],
)
@pytest.mark.parametrize(
    "problem",
    [
        *PIECES[2:],
        *BIASES,
        *MAXIMA[:2],
        *LEVELS[::2],
        *LATERALS,
        *(pytest.param(each, marks=pytest.mark.slow) for each in RARE),
    ],
    ids=str,
)
def test_compiles_without_warnings_or_spills(problem, architecture, monkeypatch):
    gpu = CompilingGpu(architecture)
    monkeypatch.setattr(driver, "gpu", lambda device: gpu)
    backends.build(problem, "cuda", BuildOptions())
    for log in gpu.logs:
        assert "warning" not in log
        assert not re.search(r"[1-9]\d* bytes smem", log)
        if architecture == "sm_90":
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
