"""Without a private name of torch, its feature steps aside, warns once, and the model is right."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cudnnfuse import _rewrite
from cudnnfuse._torch_private import LACKS, NEEDS

ROOT = Path(__file__).parent.parent
FUSED = ["bn+add+relu"]

# What each case leaves: the layer's patterns, the model's, whether it may replay, and the warning.
NOTHING_LOST = FUSED, FUSED, True, None
NO_PLANS = [], [], False, "everything runs unfused"
NO_FUSE = FUSED, [], False, "leave models unfused"
NO_REPLAY = FUSED, FUSED, False, "nothing is replayed"
CASES = {
    "compiler._is_exporting_flag fuse": NOTHING_LOST,
    "_C._profiler._RecordFunctionFast fuse": NOTHING_LOST,
    "utils._pytree.tree_leaves fuse": NO_REPLAY,
    "_C._current_graph_task_id fuse": NO_PLANS,
    "_C._dynamo.guards.TensorGuards backend": NO_PLANS,
    "_foreach_copy_ fuse": NO_FUSE,
    "_dynamo.guards.GuardManagerWrapper fuse": NO_FUSE,
    "_dynamo.hooks.Hooks backend": NO_FUSE,
    "_dynamo.symbolic_convert.InstructionTranslatorBase.speculate fuse": NO_FUSE,
    "_inductor.list_mode_options inductor": (FUSED, ["bn"], False, "without what follows"),
    "autograd._is_checkpoint_valid fuse": NO_REPLAY,
}
EVERY_MODULE_NAME = {
    f"{path} fuse": expected
    for feature, expected in (("plans", NO_PLANS), ("fuse", NO_FUSE), ("replay", NO_REPLAY))
    for path in NEEDS[feature]
    if not path.startswith(("Tensor.", "nn.BatchNorm2d."))  # torch itself fails without these
}


@pytest.mark.parametrize(
    "cases", [CASES, pytest.param(EVERY_MODULE_NAME, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_a_lost_name_costs_only_its_feature(cases):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "CUDNNFUSE_REPLAY": ""}
    command = sys.executable, "-m", "tests.support.newer_torch", *cases
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    outcomes = dict(map(json.loads, lines))
    assert outcomes.keys() == cases.keys()
    for case, (layer, model, replays, warning) in cases.items():
        found = outcomes[case]
        assert "error" not in found, f"{case}: {found['error']}"
        assert (found["layer"], found["model"]) == (layer, model), case
        assert found.get("replays", False) == replays, case
        assert len(found["warnings"]) == bool(warning), (case, found["warnings"])
        if warning:
            assert warning in found["warnings"][0], case
            assert case.split()[0].rpartition(".")[2] in found["warnings"][0], case


def test_this_torch_lacks_nothing():
    assert not any(LACKS.values()), LACKS
    assert not _rewrite._lack
