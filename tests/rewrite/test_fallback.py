"""If a pass raises, its region runs as stock, with one warning."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._rewrite import backend, fallback
from cudnnfuse._rewrite.rules import driver

from .twins import BLOCK, Net, Twins, block, patterns, sample

WARNING = "cudnnfuse could not rewrite a region"
WRAPS = {"fuse": cudnnfuse.fuse, "backend": partial(torch.compile, backend="cudnnfuse")}

# By the time that each runs, earlier passes have changed the graph.
PASSES = {  # where each is called, and for a stage of rules its name
    "matching": (driver, "apply_stage", "epilogues"),
    "convolutions": (driver, "apply_stage", "convolutions"),
    "lowering": (backend, "lower", None),
}


def break_pass(monkeypatch, name, when=lambda graph: True):
    owner, function, stage = PASSES[name]
    original = getattr(owner, function)

    def broken(graph, *others):
        is_due = (stage is None or others[0].name == stage) and when(graph)
        original(graph, *others)
        if is_due:
            raise KeyError("on purpose")

    monkeypatch.setattr(owner, function, broken)
    monkeypatch.setattr(fallback, "_reported", set())


@pytest.fixture(params=PASSES)
def broken_pass(request, monkeypatch):
    break_pass(monkeypatch, request.param)


@pytest.fixture
def caught():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in found if "fuse" in str(each.message)]


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_region_runs_as_stock_with_one_warning(device, broken_pass, wrap, caught):
    twins = Twins(Net(block).to(device), WRAPS[wrap])
    for batch in (4, 4, 3):
        assert twins.check(sample((batch, 8, 6, 5), device)) == []
    (warning,) = caught()
    assert all(words in warning for words in (WARNING, "KeyError", "on purpose", "report"))


def test_with_inductor(monkeypatch, caught):
    break_pass(monkeypatch, "matching")
    assert Twins(Net(block), partial(cudnnfuse.fuse, inductor=True)).check(sample()) == []
    assert len(caught()) == 1


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("suppresses", [False, True])
def test_in_this_suite_the_warning_is_an_error(broken_pass, wrap, suppresses):
    model = WRAPS[wrap](Net(block))
    with torch._dynamo.config.patch(suppress_errors=suppresses):
        for _ in range(2):
            with pytest.raises(UserWarning, match=WARNING):
                model(sample())


def test_other_regions_stay_fused(monkeypatch, caught):
    def body(n, x):
        x = n.c(x).sin()
        print(end="")
        return block(n, x)

    break_pass(
        monkeypatch, "convolutions", lambda graph: "sin" in [node.target for node in graph.nodes]
    )
    assert patterns(Twins(Net(body)).check(sample())) == BLOCK
    assert len(caught()) == 1


def test_a_checkpoint_is_restored_too_and_keeps_its_random_state(broken_pass, caught):
    def body(n, x):
        return checkpoint(lambda x: F.dropout(block(n, x)), n.c(x), use_reentrant=False)

    assert Twins(Net(body).double()).check(sample(dtype=torch.float64)) == []
    assert len(caught()) == 1


def test_a_cumulative_average_still_counts_its_batches(broken_pass, caught):
    twins = Twins(Net(block, settings={"momentum": None}))
    for _ in range(2):
        assert patterns(twins.check(sample())) == {"bn": 2}
    assert len(caught()) == 1


def test_explain_says_so(broken_pass, caught):
    model = Net(block)
    before = copy.deepcopy(model.state_dict())
    report = cudnnfuse.explain(model, sample())
    assert [(row.pattern, "a pass raised" in row.reason) for row in report.rows] == [
        ("", True),
        ("", True),
        ("", False),
    ]
    (region,) = report.regions
    assert region.norms == 0
    assert "KeyError" in region.ending
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("raises", [False, True])
def test_the_copied_graph_keeps_no_tensor_alive(monkeypatch, raises, caught):
    break_pass(monkeypatch, "convolutions", lambda graph: raises)
    model, input = cudnnfuse.fuse(Net(block)), sample()
    model(input)
    reference = weakref.ref(input)
    del input
    gc.collect()
    assert reference() is None
    assert len(caught()) == raises
