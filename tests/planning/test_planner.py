"""What a new process finds on the disk. `clear_plans` stands for starting one."""

import pytest
import torch

import cudnnfuse
from cudnnfuse._ops import Activation, Epilogue, Window
from cudnnfuse._ops.norm.problem import Shift
from cudnnfuse._planning import Settings, clear_plans, prepare, tuned
from cudnnfuse._planning.backends import sample_operands
from cudnnfuse._planning.encoding import key_of
from cudnnfuse._planning.planner import forget
from cudnnfuse._runtime import BuildOptions, Refusal
from cudnnfuse._runtime import store as _store
from cudnnfuse._runtime.store import entry
from cudnnfuse._warmup.manifest import read_manifest
from tests.support.fakes import CPU, problem

AUTO, CUDNN = Settings(), Settings("cudnn")


def in_new_process(settings=AUTO):
    clear_plans()
    return prepare(problem(), settings)


def choice(backend="cuda", tile=2, gpu="cpu", cudnn=None):
    return tuned.Tuned(problem().fields(), gpu, backend, {"tile": tile}, 12.5, cudnn)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    folder = tmp_path / "plans"
    (folder / "tuned").mkdir(parents=True)
    monkeypatch.setattr(tuned, "shipped_folder", lambda: folder)
    return (folder / "tuned" / "gpu.toml").write_text


def test_each_look_up_is_a_build_a_disk_hit_or_a_hit(fake):
    before = cudnnfuse.cache_info()
    assert not in_new_process().from_disk
    assert in_new_process().from_disk
    prepare(problem(), AUTO)
    assert [now - then for now, then in zip(cudnnfuse.cache_info(), before, strict=True)][:3] == [
        1
    ] * 3


@pytest.mark.parametrize("damage", ["truncated", "flipped", "wrongly stamped"])
def test_a_bad_entry_is_rebuilt(fake, cache, damage):
    in_new_process()
    (path,) = cache.glob("*.cudnnfuse")
    whole = path.read_bytes()
    label, payload = entry.decode(whole)
    damaged = {
        "truncated": whole[:-3],
        "flipped": whole[:-1] + bytes([whole[-1] ^ 4]),
        "wrongly stamped": entry.encode(label._replace(stamp={"gpu": "other"}), payload),
    }
    path.write_bytes(damaged[damage])
    assert _store.inspect(cache)[0].state == "damaged"
    assert not in_new_process().from_disk
    assert path.read_bytes() == whole


def test_a_forbidden_miss_names_the_problem_and_leaves_the_buffers(fake, monkeypatch):
    bn, input = torch.nn.BatchNorm2d(8), torch.randn(4, 8, 5, 3)
    cudnnfuse.apply_bn(bn, input)
    clear_plans()
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    cudnnfuse.apply_bn(bn, input)
    with pytest.raises(RuntimeError, match=r"forward \(bn\+relu, 2x8x5x3, float32.*ON_MISS=error"):
        cudnnfuse.apply_bn(bn, input[:2])
    assert bn.num_batches_tracked == 2


def test_a_refusal_is_stored_for_that_version_of_cudnn(fake):
    fake.cudnn.refusal = Refusal("C must be even")
    for _ in range(2):
        info = in_new_process(CUDNN).info
        assert (info.backend, info.reason) == ("cuda", "cuDNN refused: C must be even")
    assert len(fake.cudnn.asked) == 1
    fake.cudnn.refusal, fake.cudnn.version = None, "2"
    assert in_new_process(CUDNN).info.backend == "cudnn"


def test_a_refusal_at_run_time_is_stored(fake):
    fake.cudnn.late_refusal = Refusal("not now")
    operands = sample_operands(problem())
    in_new_process(CUDNN).run(*operands)
    assert operands[2][0].counter == 4
    assert in_new_process(CUDNN).info.reason == "cuDNN refused: not now"


def test_a_stored_refusal_serves_a_job_of_several_ranks(fake):
    fake.cudnn.refusal = Refusal("no engine")
    in_new_process(CUDNN)
    plan = in_new_process(Settings("cudnn", spare_sms=8, cooperative=False))
    assert (plan.info.reason, len(fake.cudnn.asked)) == ("cuDNN refused: no engine", 1)


def test_a_refusal_about_the_machine_is_asked_again(fake, cache):
    fake.cudnn.refusal = Refusal("a library is missing", about_machine=True)
    assert in_new_process(CUDNN).info.backend == "cuda"
    fake.cudnn.missing = "no cuDNN"
    assert in_new_process(CUDNN).info.reason == "cuDNN refused: no cuDNN"
    assert sorted(found.label.kind for found in _store.inspect(cache)) == ["cubin", "mishap"]
    fake.cudnn.refusal = fake.cudnn.missing = None
    assert in_new_process(CUDNN).info.backend == "cudnn"


def test_a_refusal_for_determinism_binds_nobody_else(fake):
    fake.cudnn.refusal = Refusal("not repeatable")
    torch.use_deterministic_algorithms(True)
    try:
        assert in_new_process(CUDNN).info.backend == "cuda"
    finally:
        torch.use_deterministic_algorithms(False)
    fake.cudnn.refusal = None
    assert in_new_process(CUDNN).info.backend == "cudnn"


def test_the_users_choice_comes_before_a_shipped_one_and_that_before_the_rule(fake, ship):
    fake.cuda.times |= {2: 1.0, 3: 1.0}
    ship(tuned.as_toml([choice(tile=3)]))
    assert in_new_process().info.reason == "tuned (plans/tuned/gpu.toml): 12.5 us"
    tuned.store(choice(tile=2))
    assert in_new_process().info.reason == "tuned (cache): 12.5 us"
    assert fake.cuda.asked == [{"tile": 3}, {"tile": 2}]


def test_knobs_that_no_longer_fit_give_way(fake, ship):
    ship(tuned.as_toml([choice(tile=3)]))
    tuned.store(choice(tile=2))
    assert in_new_process().info.reason == "by rule"
    assert fake.cuda.asked == [{"tile": 2}, {"tile": 3}, None]


def test_a_tuned_plan_that_is_refused_at_run_time_gives_way(fake):
    fake.cudnn.times[2], fake.cudnn.late_refusal = 1.0, Refusal("not now")
    tuned.store(choice("cudnn", cudnn="1"))
    plan = in_new_process()
    assert plan.info.backend == "cudnn"
    plan.run(*sample_operands(problem()))
    assert (plan.info.backend, plan.info.reason) == ("cuda", "by rule")


@pytest.mark.parametrize(
    "settings",
    [Settings(tuned=False), Settings("cuda"), Settings(spare_sms=8), Settings(cooperative=False)],
)
def test_other_settings_ignore_a_tuned_choice(fake, settings):
    fake.cuda.times[2] = 1.0
    tuned.store(choice())
    in_new_process(settings)
    assert fake.cuda.asked == [None]


def test_a_shape_that_nobody_tuned_costs_no_look_up_on_disk(fake, monkeypatch):
    fake.cuda.times[2] = 1.0
    tuned.store(choice())
    assert in_new_process().info.reason.startswith("tuned")
    kinds, load = [], _store.load
    monkeypatch.setattr(_store, "load", lambda kind, *key: kinds.append(kind) or load(kind, *key))
    other = problem(shape=(4, 8, 7, 3))
    assert prepare(other, AUTO).info.reason == "by rule"
    assert _store.TUNED not in kinds
    tuned.store(choice()._replace(problem=other.fields()))
    forget(other)
    assert prepare(other, AUTO).info.reason.startswith("tuned")


def test_a_choice_outlives_the_compiler_but_not_the_gpu_or_its_cudnn(fake):
    fake.cuda.times[2] = fake.cudnn.times[2] = 1.0
    tuned.store(choice(gpu="another"))
    assert in_new_process().info.reason == "by rule"
    tuned.store(choice("cudnn", cudnn="1"))
    assert in_new_process().info.backend == "cudnn"
    fake.cudnn.version = "2"
    assert in_new_process().info.reason == "by rule"
    tuned.store(choice())
    fake.cuda.version = "2"
    assert in_new_process().info.reason.startswith("tuned")


def test_unreadable_choices_do_not_stop_a_job(fake, ship):
    ship("version = 1\n[[choice]]\ngpu = 3")
    _store.save("tuned", key_of(problem().fields()), {"gpu": "cpu"}, b"[]")
    with pytest.warns(RuntimeWarning, match=r"gpu\.toml"):
        assert in_new_process().info.reason == "by rule"


def test_keys_tell_every_field_apart_but_the_device():
    changes = {
        "op": "bn_stats",
        "pitched": True,
        "direction": "backward",
        "shape": (4, 8, 3, 5),
        "dtype": torch.float16,
        "channels_last": False,
        "alignment": 8,
        "activation": Activation("leaky_relu", 0.2),
        "source": "running",
        "residual": "plain",
        "pool": Window((3, 3), (2, 2), (1, 1)),
        "stage": "apply",
        **dict.fromkeys(("sample_scale", "post_add", "learned_slope", "concat", "pre_add"), True),
        "input_activation": Activation("silu"),
        "extra_outputs": 1,
        "splits": 2,
        "num_groups": 2,
        "sample_affine": True,
        "shifts": (Shift(per_sample=False, is_16_bit=False),),
        "device": torch.device("cuda", 3),
    }
    assert {*changes, "epilogue"} == {"op", "direction", *problem().values(), *Epilogue._fields}
    assert problem("backward", two_gradients=True).fields() != problem("backward").fields()
    assert BuildOptions._fields == ("knobs", "spare_sms", "cooperative", "deterministic")
    for field, value in changes.items():
        keys = {key_of(p.fields()) for p in (problem(), problem(**{field: value}))}
        assert len(keys) == (1 if field == "device" else 2), field


def test_shipped_choices_are_for_problems_of_the_shipped_manifests():
    folder = tuned.shipped_folder()
    listed = [p for path in folder.glob("*.toml") for p in read_manifest(path, CPU)]
    choices = [choice for path in folder.glob("tuned/*.toml") for choice in tuned.read_file(path)]
    assert listed
    assert {key_of(c.problem) for c in choices} <= {key_of(p.fields()) for p in listed}
