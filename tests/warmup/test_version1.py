"""Files as the first release wrote them. Never regenerate them: every release must open them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from cudnnfuse._formats.migration import migrate_row
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._planning import Settings, prepare, tuned
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._runtime import store as _store
from cudnnfuse._warmup.manifest import read_manifest, tomllib
from cudnnfuse._warmup.rows import problems_of
from tests.support.fakes import CPU, problem
from tests.support.problems import EVERY_KIND

FILES = Path(__file__).parent / "version1"


@pytest.fixture
def old_store(cache):
    cache.mkdir(mode=0o755)
    for path in (FILES / "store").iterdir():
        shutil.copyfile(path, cache / path.name)


def test_manifest():
    problems = read_manifest(FILES / "manifest.toml", CPU)
    assert len(problems) == 30
    assert set(problems) <= set(EVERY_KIND)


def test_store_entry(old_store, cache):
    stamp = {"gpu": "Example", "nvrtc": "13.0"}
    assert _store.load("cubin", "kernel<1>", stamp) == b"\x7fELF\r\n\x00\xff"
    assert [found.state for found in _store.inspect(cache)] == ["ok", "ok"]


def test_stored_choice(old_store, fake):
    fake.cuda.times[2] = 1.0
    assert prepare(problem(), Settings()).info.reason == "tuned (cache): 12.5 us"
    assert fake.cuda.asked == [{"tile": 2}]


def test_file_of_choices(fake, monkeypatch):
    monkeypatch.setattr(tuned, "shipped_folder", lambda: FILES)
    fake.cudnn.times[3] = 1.0
    prepare(problem("backward", residual="plain", two_gradients=True), Settings())
    assert fake.cudnn.asked == [{"tile": 3}]
    assert prepare(problem(), Settings(spare_sms=8)).info.reason.endswith("example.toml): 7.0 us")


def rows_in(name, table):
    return tomllib.loads((FILES / name).read_text("utf-8"))[table]


def problems_of_old(row):
    return [each for current in migrate_row(row) for each in problems_of(current, CPU)]


def tunable_problems():
    """Those of every_op.toml whose ops could be tuned in version 1."""
    ops = ("batch_norm_act", "scale_bias_add_relu", "bn_stats", "conv_norm_act")
    return [each for each in read_manifest(FILES / "every_op.toml", CPU) if each.op in ops]


def loosely(value):
    """The same row, with every key and value spelled in another way that version 1 allows."""
    if isinstance(value, dict):
        return {key.upper().replace("_", "-"): loosely(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(loosely, value))
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return str(value).title().replace("_", " ")


@pytest.mark.parametrize("row", rows_in("every_op.toml", "problem"), ids=lambda row: row["op"])
def test_a_row_of_any_op_opens_in_any_spelling(row):
    problems = problems_of_old(row)
    directions = {"forward", "backward"} if row["direction"] == "both" else {row["direction"]}
    if row["op"] == "upsample_add":  # Only the forward's row describes the whole of backward.
        directions.add("backward")
    assert {each.direction for each in problems} == directions
    assert problems_of_old(loosely(row)) == problems


def test_tunable_problems_compute_what_they_did():
    found = [f"{each.op} {each.direction} {each.pattern}" for each in tunable_problems()]
    assert found == (FILES / "every_op" / "patterns.txt").read_text("utf-8").splitlines()


@pytest.mark.parametrize("place", ["file", "cache"])
def test_every_tuned_choice_reaches_its_problem(place, monkeypatch):
    if place == "file":
        monkeypatch.setattr(tuned, "shipped_folder", lambda: FILES / "every_op")
    else:
        for row in rows_in("every_op/tuned/choices.toml", "choice"):
            key = "v1 " + json.dumps(row["problem"], sort_keys=True, separators=(",", ":"))
            _store.save("tuned", key, {"gpu": "cpu"}, json.dumps(row).encode())
    for index, each in enumerate(tunable_problems()):
        (choice,) = tuned.choices_for(each, BuildOptions())
        assert choice.reason.endswith(f": {index}.0 us")
        assert choice.knobs == (None if each.op == "conv_norm_act" else {"group_size": 2})


def test_a_new_choice_comes_before_a_stored_one_of_version_1(old_store):
    tuned.store(tuned.Tuned(problem().fields(), "cpu", "cuda", None, 3.0))
    reasons = [choice.reason for choice in tuned.choices_for(problem(), BuildOptions())]
    assert reasons == ["tuned (cache): 3.0 us", "tuned (cache): 12.5 us"]


ROW = {"shape": [4, 16, 6, 4], "dtype": "bf16", "memory_format": "nhwc"}


def test_flags_at_their_defaults_change_nothing():
    flags = ("two_gradients", "post_add", "learned_slope", "adds_first", "cat", "residual")
    assert problems_of_old(ROW | dict.fromkeys(flags, False) | {"pieces": 0}) == problems_of(
        ROW, CPU
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"post_add": True, "residual": "plain"}, "post_add goes with no residual"),
        ({"post_add": True, "adds_first": True}, "no other add"),
        ({"learned_slope": True, "slope": 0}, "learned_slope needs leaky_relu"),
        ({"pieces": 1, "two_gradients": True}, "do not go together"),
        ({"parts": 2**40}, "up to 4 parts"),
        ({"parts": 1}, "2 to 4 of 'slice'"),
    ],
)
def test_a_row_that_version_1_refused_is_still_refused(keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        problems_of_old(ROW | keys)
