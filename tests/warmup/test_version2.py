"""Files in version 2. Never regenerate them: every later release must open them."""

from pathlib import Path

from cudnnfuse._planning import tuned
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._warmup.manifest import read_manifest, write_manifest
from tests.support.fakes import CPU, problem

FILES = Path(__file__).parent / "version2"


def test_the_manifest_opens_whole_and_can_be_saved_again(tmp_path):
    problems = read_manifest(FILES / "manifest.toml", CPU)
    assert len(problems) == 202
    write_manifest(problems, tmp_path / "copy.toml", "")
    assert set(read_manifest(tmp_path / "copy.toml", CPU)) == set(problems)


def test_file_of_choices(monkeypatch):
    monkeypatch.setattr(tuned, "shipped_folder", lambda: FILES)
    posed = problem("backward", residual="plain", two_gradients=True)
    (choice,) = tuned.choices_for(posed, BuildOptions())
    assert (choice.backend, choice.knobs) == ("cuda", {"group_size": 2, "evict_first": True})
