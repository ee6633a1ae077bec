"""The benchmarks run, on a GPU if there is one, and notice a wrong result."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cudnnfuse
from benchmarks import layers, timing
from benchmarks.suites import RESNET50
from benchmarks.workload import Peer

ONE_SMALL_LAYER = ["--batch", "2", "--share", "11/12"]


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 2e6)


def test_the_suites_add_up_to_resnet50():
    assert sum(layer.repeats for layer in RESNET50) == 49


def test_layers(tmp_path, capsys):
    layers.main([*ONE_SMALL_LAYER, "--memory", "--json", str(tmp_path / "layers.json")])
    (row,) = json.loads((tmp_path / "layers.json").read_text())["tables"]["batch256"]
    assert row["label"] == "2x2048x7x7+add"
    assert all(result["time"] > 0 for result in row["peers"].values())
    for peer in ("cudnn", "cuda"):
        assert (
            row["peers"][peer]["backends"] == [peer if torch.cuda.is_available() else "torch"] * 2
        )
    assert "auto against eager" in capsys.readouterr().out


@pytest.mark.parametrize(("row", "pattern"), [(5, "in+leaky_relu"), (22, "gn+silu")])
def test_group_and_instance_norms(row, pattern):
    with cudnnfuse.record() as plans:
        layers.main(["--suites", "group-norms", "--batch", "2", "--share", f"{row}/32"])
    assert {plan.pattern for plan in plans} == {pattern}


def test_pitched_layers(capsys):
    with cudnnfuse.record() as plans:
        layers.main([*ONE_SMALL_LAYER, "--peers", "cuda", "--pitched"])
    assert "pitched against cuda" in capsys.readouterr().out
    assert {plan.direction for plan in plans if plan._problem.pitched} == {"forward", "backward"}


def test_a_wrong_result_fails_the_benchmark(monkeypatch):
    def without_the_add(modules, input, residual):
        return layers.fused(modules, input, residual * 0)

    monkeypatch.setitem(layers.PEERS, "auto", lambda: Peer(without_the_add))
    with pytest.raises(SystemExit, match="the output is off"):
        layers.main([*ONE_SMALL_LAYER, "--peers", "auto"])


@pytest.mark.parametrize(
    ("suite", "share", "peer", "plans"),
    [
        ("two-norms", "3/4", "once", 2),
        ("synchronised", "11/12", "auto", 4),
        ("gram", "23/31", "fused", 4),
    ],
)
def test_suites_with_peers_of_their_own(tmp_path, capsys, suite, share, peer, plans):
    path = tmp_path / "layers.json"
    layers.main(["--suites", suite, "--share", share, "--batch=2", "--memory", f"--json={path}"])
    (row,) = json.loads(path.read_text())["tables"][suite]
    assert len(row["peers"][peer]["backends"]) == plans
    assert all(result["time"] > 0 for result in row["peers"].values())
    assert f"{peer} against " in capsys.readouterr().out


@pytest.mark.slow
def test_a_short_soak():
    """In a process of its own, since it counts all the plans and the memory there."""
    options = ["--steps", "160", "--max-plans", "16", "--backend", "cuda"]
    command, root = [sys.executable, "-m", "benchmarks.soak", *options], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 evicted" not in result.stdout
