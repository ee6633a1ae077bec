"""Every sample runs as a user would run it, on a GPU if there is one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def run(sample, *arguments, launcher=()):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *launcher, str(ROOT / "samples" / f"{sample}.py"), *arguments],
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def backends_in(output):
    return re.findall(r"on the (\w+) backend", output)


def assert_ran_where_it_should(output):
    allowed = {"cudnn", "cuda"} if torch.cuda.is_available() else {"torch"}
    assert backends_in(output)
    assert set(backends_in(output)) <= allowed


def test_train_digits():
    output = run("train_digits", "--epochs", "5")
    for name in ("stock", "cudnnfuse"):
        (accuracy,) = re.findall(rf"{name}\W+\d+\.\d+\W+(\d+\.\d)%", output)
        assert float(accuracy) > 85, output
    assert "bn+bn+add+relu" in output
    assert "median error of gradients" in output
    assert output.splitlines()[-1].startswith("Right: ")
    assert_ran_where_it_should(output)


def test_three_stages():
    output = run("three_stages")
    errors = re.findall(r"differs from stock torch by (\S+)", output)
    assert len(errors) == 4
    assert max(map(float, errors)) < 1e-4, output  # fp32 on both sides
    assert_ran_where_it_should(output)


def test_takeover():
    output = run("takeover")
    assert "Plans built for the repeated call: 0" in output
    if torch.cuda.is_available():
        assert backends_in(output) == ["cudnn"] * 2 + ["cuda"] * 4
        assert output.count("cuDNN refused: ") == 4
    else:
        assert "There is no GPU here" in output


def test_sync_batch_norm():
    output = run("sync_batch_norm", launcher=[*TORCHRUN, "--nproc-per-node", "2"])
    first, second = re.findall(r"running variance (\d+\.\d+)", output)
    assert first == second
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert losses[-1] < losses[0]
    assert_ran_where_it_should(output)


OTHER_SAMPLES = [
    path.stem for path in sorted(ROOT.glob("samples/*.py")) if f"test_{path.stem}" not in globals()
]


@pytest.mark.parametrize("sample", OTHER_SAMPLES)
def test_other_samples(sample):
    assert run(sample).strip()
