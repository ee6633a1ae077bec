import pytest
import torch
from torch.utils._pytree import tree_leaves

from cudnnfuse import _store
from cudnnfuse._backends import BuildOptions, Plan, Refusal
from cudnnfuse._backends import torch as torch_backend
from cudnnfuse._planning import Settings, prepare
from cudnnfuse._planning.tuning import sample_operands, search, stopwatch, tune
from cudnnfuse._planning.tuning.exam import exam_for
from cudnnfuse._planning.tuning.operands import copied
from cudnnfuse._problem import ReserveLayout, alignment_of
from cudnnfuse._warmup.warm import warm
from tests.warmup.fakes import problem
from tests.warmup.problems import EVERY_KIND, POOL, TUNABLE

AUTO = Settings()


def right_plan(problem):
    return torch_backend.build(problem, BuildOptions())


def spoiled(problem, spoil):
    def run(*operands):
        results = right_plan(problem).run(*operands)
        spoil(operands, results)
        return results

    return Plan(run)


@pytest.mark.parametrize("problem", EVERY_KIND, ids=str)
def test_sampled_operands_fit_the_problem(problem):
    state = torch.get_rng_state()
    operands = copied(sample_operands(problem), problem)
    tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
    assert alignment_of(*tensors) == problem.alignment
    with torch.no_grad():
        results = tree_leaves(right_plan(problem).run(*operands))
    assert all(result.isfinite().all() for result in results if result is not None)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("problem", TUNABLE, ids=str)
@torch.no_grad()
def test_the_exam_passes_a_right_plan_and_notices_one_wrong_element_in_any_result(problem):
    exam = exam_for(problem)
    assert exam.fault_of(right_plan(problem)) is None
    results = tree_leaves(right_plan(problem).run(*copied(exam.operands, problem)))
    for at, result in enumerate(results):
        if result is not None and result.is_floating_point():

            def spoil(operands, results, at=at):
                result = tree_leaves(results)[at]
                result[(-1,) * result.dim()] += 0.05 * (result.abs().max() + 1)

            assert exam.fault_of(spoiled(problem, spoil)), at


@pytest.mark.parametrize(
    ("part", "changes", "fault"),
    [
        ("statistics", {}, "saved statistics"),
        ("mask", {"residual": "plain"}, "mask"),
        ("winners", {"window": POOL}, "winners"),
        ("places", {"window": POOL}, "places"),
    ],
)
def test_the_exam_reads_the_reserve(part, changes, fault):
    posed = problem(**changes)
    view = getattr(ReserveLayout(posed), part)
    plan = spoiled(posed, lambda operands, results: view(results[1]).add_(1))
    assert fault in exam_for(posed).fault_of(plan)


def test_the_exam_reads_the_running_buffers():
    twice = spoiled(problem(), lambda operands, results: right_plan(problem()).run(*operands))
    assert exam_for(problem()).fault_of(twice) == "wrong running mean, running variance, counter"


def test_a_plan_cannot_pass_on_the_memory_of_the_one_before():
    exam, kept = exam_for(problem()), []
    assert exam.fault_of(spoiled(problem(), lambda _, results: kept.append(results))) is None
    assert "output" in exam.fault_of(Plan(lambda *operands: kept[0]))


def test_the_fastest_right_candidate_is_used_at_once(fake):
    fake.cuda.times |= {1: 95.0, 2: 10.0, 3: 80.0}
    fake.cuda.wrong = {2}
    assert prepare(problem(), AUTO).info.reason == "by rule"
    with pytest.warns(RuntimeWarning, match=r"cuda with \{'tile': 2\}: wrong output"):
        warmed = warm(problem(), tune=True)
    assert warmed.info.reason == "tuned (cache): 80.0 us"
    assert warmed.tuning.untuned_microseconds == 100
    assert fake.cuda.asked[-1] == {"tile": 3}


@pytest.mark.parametrize("rule", ["cuda", "cudnn"])
def test_the_rule_keeps_a_problem_against_a_lead_within_noise(fake, rule):
    fake.rule, fake.cuda.times[1] = rule, 99.0
    winner = tune(problem(), AUTO).winner
    assert (winner.backend, winner.knobs, winner.microseconds) == (rule, None, 100)


def test_a_distant_cudnn_gets_one_try_and_leaves_no_plan(fake, cache):
    fake.cudnn.times = {None: 116.0, 0: 116.0, 1: 1.0}
    assert tune(problem(), AUTO).winner.backend == "cuda"
    assert fake.cudnn.asked == [None]
    assert {found.label.kind for found in _store.inspect(cache)} == {"cubin", "tuned"}


def test_a_close_cudnn_gets_a_few_tries_and_leaves_only_the_winner(fake, cache):
    fake.cudnn.times = {None: 110.0, 0: 110.0, 1: 105.0, 2: 90.0, 3: 95.0, 4: 1.0}
    warmed = warm(problem(), tune=True)
    assert (warmed.info.backend, warmed.tuning.winner.knobs) == ("cudnn", {"tile": 2})
    assert warmed.from_disk
    assert fake.cudnn.compiled == search.CUDNN_PLANS
    assert [found.label.kind for found in _store.inspect(cache)].count("cudnn_plan") == 1


def test_tuning_does_without_cudnn(fake):
    fake.rule, fake.cudnn.missing = "cudnn", "no cuDNN"
    assert tune(problem(), AUTO).winner.backend == "cuda"


def test_nothing_is_chosen_when_nothing_is_right(fake, cache):
    fake.cuda.wrong, fake.cudnn.refusal = {None}, Refusal("no")
    with pytest.raises(RuntimeError, match=r"no candidate computes .* wrong output"):
        tune(problem(), AUTO)
    assert "tuned" not in [found.label.kind for found in _store.inspect(cache)]


def test_a_problem_too_large_to_check_is_still_warmed(fake, monkeypatch):
    def exhaust(problem):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(search, "exam_for", exhaust)
    with pytest.warns(RuntimeWarning, match="not tuned"):
        assert warm(problem(), tune=True).info.reason == "by rule"


@pytest.mark.parametrize(("megabytes", "l2", "copies"), [(1, 50, 200), (30, 96, 13), (400, 50, 2)])
def test_timed_inputs_outgrow_l2(megabytes, l2, copies):
    operand = torch.empty(megabytes << 20, dtype=torch.uint8, device="meta")
    assert stopwatch.copies_needed(((operand,), None), l2 << 20) == copies
