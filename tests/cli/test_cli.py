import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cudnnfuse
from cudnnfuse._cli import info
from cudnnfuse._planning import backends, clear_plans, tuned
from cudnnfuse._rewrite import fused_for_now
from cudnnfuse._runtime import Refusal
from cudnnfuse._runtime import store as _store
from cudnnfuse._warmup import manifest, models
from cudnnfuse._warmup.dry_run import QUICK_CONVOLUTIONS, with_cuda_s_autocast
from tests.support.fakes import CPU, problem
from tests.warmup.networks import Tiny

NETWORKS = "tests.warmup.networks"
TINY = ("--model", f"{NETWORKS}:Tiny", "--input-size", "3x8x8")


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.toml"
    manifest.write_manifest([problem("forward"), problem("backward")], path, "")
    return path


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_dry_run_predicts_the_problems_of_a_real_step(cli, tmp_path):
    saved = tmp_path / "tiny.toml"
    spelled = ("--dtype", "torch.BFloat16", "--memory-format", "NHWC")
    result = cli("warmup", *TINY, *spelled, "--batch-size", 7, 3, "--dry-run", "--save", saved)
    model = cudnnfuse.fuse(Tiny().to(memory_format=torch.channels_last))
    with cudnnfuse.record() as plans:
        for batch in (7, 3):
            with torch.autocast("cpu", torch.bfloat16):
                output = model(torch.randn(batch, 8, 8, 3).movedim(-1, 1))
            output.sum().backward()
    real = {plan._problem for plan in plans}
    assert any(p.epilogue.pool and p.two_gradients for p in real if p.direction == "backward")
    assert any(p.shape == (28, 8) for p in real)
    assert set(manifest.read_manifest(saved, CPU)) == real
    assert set(result.out.splitlines()) == {*map(str, real), f"{len(real)} problems"}


def test_a_dry_run_predicts_the_units_that_pay_at_each_batch_size(cli):
    model = ("--model", f"{NETWORKS}:widening", "--input-size", "16x32x32")
    result = cli("warmup", *model, "--batch-size", 4, 1024, "--dry-run", "--json")
    found = {(row["op"], row["shape"][0]) for row in json.loads(result.out)["problems"]}
    units = {("gram", 1024), ("conv_norm_act", 1024)}
    assert found == {("batch_norm_act", 4), ("batch_norm_act", 1024), *units}


def test_eval_lists_frozen_forward_problems_and_stdout_holds_data_alone(cli):
    flags = ("--eval", "--dtype", "fp32", "--memory-format", "NCHW", "--batch-size", "1,2")
    model = ("--model", f"{NETWORKS}:talkative", "--input-size", "3,4,4")
    result = cli("warmup", *model, *flags, "--dry-run", "--json")
    assert "loading weights" in result.err
    assert json.loads(result.out)["problems"] == [
        {
            "op": "batch_norm_act",
            "direction": "forward",
            "shape": [batch, 3, 4, 4],
            "dtype": "float32",
            "memory_format": "channels_first",
            "activation": "none",
            "statistics": "running",
        }
        for batch in (1, 2)
    ]


def test_a_shipped_manifest_is_what_the_tool_writes_today(cli, tmp_path):
    model = ("--model", "torchvision:resnet18", "--batch-size", 256, 32)
    assert cli("warmup", *model, "--dry-run", "--save", tmp_path / "new.toml").code == 0
    new, shipped = tmp_path / "new.toml", manifest.find_manifest("resnet18")
    assert set(manifest.read_manifest(new, CPU)) == set(manifest.read_manifest(shipped, CPU))
    assert new.read_text().splitlines()[0] == shipped.read_text().splitlines()[0]


def test_quick_convolutions_touch_one_model_for_the_length_of_a_dry_run():
    model, other = (
        torch.nn.Sequential(torch.nn.Conv2d(2, 1, 1, bias=False), torch.nn.BatchNorm2d(1)).eval()
        for _ in range(2)
    )
    for each in (model, other):  # their difference is lost in bf16
        each[0].weight.data = torch.tensor([1025.0, -1024.0]).view(1, 2, 1, 1)
    input = torch.ones(1, 2, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        with fused_for_now(model, QUICK_CONVOLUTIONS):
            assert (model(input).item(), model(input).dtype) == (1, torch.bfloat16)
            assert other(input).item() == 0
        assert model(input).item() == 0


def test_timm_models_are_found():
    assert type(models.load_model("timm:test_resnet")).__module__ == "timm.models.resnet"


def test_warmup_builds_once_and_reports_each_plan(cli, fake, job):
    result = cli("warmup", job, job)
    assert result.code == 0
    heading, _, *rows, summary = result.out.splitlines()
    assert heading.split() == [
        "problem",
        "backend",
        "reason",
        "workspace",
        "reserve",
        "build",
        "time",
    ]
    assert [row.split("  ")[0].strip() for row in rows] == [
        str(problem()),
        str(problem("backward")),
    ]
    assert "2 built, 0 from" in summary
    assert "2/2" in result.err
    clear_plans()
    plans = json.loads(cli("warmup", job, "--json").out)["plans"]
    assert [plan["from_disk"] for plan in plans] == [True, True]
    assert plans[0]["problem"] == problem().fields()
    assert (plans[0]["workspace_bytes"], plans[0]["reserve_bytes"]) == (64, 96)


def test_a_model_is_warmed_by_a_real_step(cli, fake):
    result = cli("warmup", *TINY, "--batch-size", 5, "--json")
    plans = json.loads(result.out)["plans"]
    assert {plan["problem"]["shape"][0] for plan in plans} == {5, 20}
    assert fake.cuda.compiled == len(plans) == 7


def test_a_manifest_warms_the_kernel_when_cudnn_refuses_to_run(cli, fake, job):
    fake.rule, fake.cudnn.late_refusal = "cudnn", Refusal("[not] now")
    assert cli("warmup", job).out.count("cuDNN refused: [not] now") == 2
    assert fake.cuda.compiled == 2


def test_tuned_choices_can_be_shipped(cli, fake, job, tmp_path, monkeypatch):
    fake.cuda.times[1] = 50.0
    (tmp_path / "tuned").mkdir()
    result = cli("warmup", job, "--tune", "--save-tuned", tmp_path / "tuned" / "gpu.toml", "--json")
    measured = [plan["tuning"] for plan in json.loads(result.out)["plans"]]
    assert [(m["microseconds"], m["untuned_microseconds"]) for m in measured] == [(50, 100)] * 2
    assert "100.0 us" in cli("warmup", job, "--tune").out
    cli("cache", "clear")
    clear_plans()
    monkeypatch.setattr(tuned, "shipped_folder", lambda: tmp_path)
    assert cli("warmup", job).out.count("tuned (plans/tuned/gpu.toml): 50.0 us") == 2


def test_a_missing_plan_fails_the_run_but_not_the_other_plans(cli, fake, job, monkeypatch):
    cli("warmup", job)
    manifest.write_manifest([problem(shape=(2, 8)), problem()], job, "")
    clear_plans()
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    result = cli("warmup", job, "--json")
    data = json.loads(result.out)
    assert (result.code, len(data["plans"]), len(data["errors"])) == (1, 1, 1)
    assert "2x8" in result.err


def test_plans_that_cannot_be_stored_fail_the_run(cli, fake, job, monkeypatch):
    def fill_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_disk)
    result = cli("warmup", job)
    assert result.code == 1
    assert result.err.count("No space left") == 1


def test_building_without_a_gpu_has_its_own_exit_code(cli, job, no_gpu):
    result = cli("warmup", job, "--json")
    assert (result.code, result.out) == (3, "")
    assert "--dry-run" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("warmpu", "invalid choice"),
        ("cache clear everything", "unexpected argument 'everything'"),
        ("warmup", "name a manifest or a --model"),
        ("warmup resnet05", "did you mean 'resnet50'?"),
        ("warmup resnet50 --dryrun", "did you mean '--dry-run'?"),
        ("warmup resnet50 --batch-size 8", "--batch-size needs --model"),
        ("warmup resnet50 --memory-format nchw", "--memory-format needs --model"),
        ("warmup resnet50 --tune --dry-run", "cannot be a --dry-run"),
        ("warmup resnet50 --save-tuned t.toml", "needs --tune"),
        ("warmup resnet50 --dry-run --save nowhere/m.toml", "there is no folder nowhere"),
        ("warmup --model resnet50", "such as 'torchvision:resnet50'"),
        ("warmup --model torchvision:resnet_50", "did you mean 'resnet50'?"),
        ("warmup --model torchvison:resnet50", "did you mean 'torchvision'?"),
        ("warmup --model timm:efficientnet-b0", "did you mean 'efficientnet_b0'?"),
        (f"warmup --model {NETWORKS}:Tini", "did you mean 'Tiny'?"),
        (f"warmup --model {NETWORKS}:Block", "calling it raised TypeError"),
        (f"warmup --model {NETWORKS}:not_a_model", "not a Module"),
        (f"warmup --model {NETWORKS}:Tiny --input-size 5x8x8 --dry-run", "--input-size 5x8x8"),
        (f"warmup --model {NETWORKS}:Fickle --input-size 3x4x4 --dry-run", "cannot predict"),
        ("warmup --model a:b --dtype bf61", "--dtype: unknown dtype 'bf61'"),
        ("warmup --model a:b --batch-size 0", "--batch-size: expected a whole number"),
        ("warmup --model a:b --batch-size 1,024", "no thousands separator"),
        ("warmup --model a:b --input-size 3xx4", "--input-size: expected a whole number"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    result = cli(*arguments.split())
    assert (result.code, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert message in line


def test_cache_commands(cli, cache):
    assert [cli("cache", action).code for action in ("list", "verify", "clear")] == [0] * 3
    assert not cache.exists()
    _store.save("cubin", "kernel<[bold]>", {"gpu": "H100"}, b"code")
    (entry,) = cache.glob("*.cudnnfuse")
    _store.save("tuned", "choice", {"gpu": "H100"}, b"{}")
    others = [cache / "notes.txt", cache / "model.cudnnfuse", cache / f"{entry.name}.bak"]
    for other in others:
        other.write_text("mine")
    assert "kernel<[bold]>" in cli("cache", "list").out
    listed = json.loads(cli("cache", "list", "--json").out)["entries"]
    assert [(row["kind"], row["state"]) for row in listed] == [("cubin", "ok"), ("tuned", "ok")]

    entry.write_bytes(entry.read_bytes()[:-1])
    result = cli("cache", "verify", "--json")
    assert result.code == 1
    assert [bad["file"] for bad in json.loads(result.out)["bad"]] == [entry.name]
    assert f"{entry} is damaged" in result.err
    assert json.loads(cli("cache", "clear", "--json").out)["removed"] == 2
    assert set(cache.iterdir()) == set(others)


def test_info_says_why_a_backend_does_not_work(cli, fake, monkeypatch):
    fake.cudnn.missing = "nvidia-cudnn-frontend is not installed"
    monkeypatch.setattr(info, "missing_gpu", lambda: None)
    monkeypatch.setattr(info, "fingerprint", backends.fingerprint)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    result = cli("info")
    assert result.code == 0
    assert "does not work: nvidia-cudnn-frontend is not installed" in result.out
    assert "works, gpu fake, version 1" in result.out


def test_the_module_runs_info_with_no_gpu(cache):
    output = subprocess.check_output(
        [sys.executable, "-m", "cudnnfuse", "info", "--json"],
        cwd=Path(cudnnfuse.__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    data = json.loads(output)
    assert (data["gpus"], data["cache"]["folder"]) == ([], str(cache))
    assert data["versions"]["torch"] == torch.__version__
    assert [backend["works"] for backend in data["backends"].values()] == [False, False, True]


def test_a_dry_run_has_cuda_s_autocast_while_it_lasts():
    def dtypes():
        x = torch.ones(1, 2, 3, 3, dtype=torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            upsampled = torch.nn.functional.interpolate(x, scale_factor=2)
            padded = torch.nn.functional.pad(x, (1, 1, 1, 1), "reflect")
            return upsampled.dtype, torch.group_norm(x, 1).dtype, padded.dtype

    before = dtypes()
    with with_cuda_s_autocast():
        assert dtypes() == (torch.float32, torch.float32, torch.bfloat16)
    assert dtypes() == before
