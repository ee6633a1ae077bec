"""`fuse` needs no package but torch, and does not blame torch for a missing one."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_without(module, program):
    start = f"import sys; sys.modules[{module!r}] = None; import torch, cudnnfuse\n"
    command = sys.executable, "-c", start + program
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_models_are_fused_and_explained_without_rich():
    program = """
model = cudnnfuse.fuse(torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU()))
with cudnnfuse.record() as plans:
    model(torch.randn(3, 4))
print(plans[0].pattern)
print(cudnnfuse.explain(model, torch.randn(3, 4)))
"""
    run = run_without("rich", program)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("bn+relu\nnorm  pattern")
    assert "1 of 1 norms" in run.stdout


def test_a_missing_dependency_of_dynamo_is_named():
    run = run_without("sympy", "cudnnfuse.fuse(torch.nn.BatchNorm1d(4))")
    assert run.returncode != 0
    assert "sympy" in run.stderr.splitlines()[-1]
    assert "Look for a newer cudnnfuse" not in run.stderr
