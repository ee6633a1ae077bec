import pytest
import torch
from torch.utils._pytree import tree_leaves

from cudnnfuse._kernels.layout import placed
from cudnnfuse._planning import Settings, prepare, timing, tuning
from cudnnfuse._planning.backends import sample_operands
from cudnnfuse._planning.tuning import is_right, results_of, tune
from cudnnfuse._runtime import Plan, Refusal
from cudnnfuse._runtime import store as _store
from cudnnfuse._warmup.warm import warm
from tests.support.fakes import problem, reference_plan
from tests.support.problems import EVERY_KIND, STREAMING, TUNABLE

AUTO = Settings()


def right_results(problem):
    return results_of(reference_plan(problem), problem)


# Only a problem that can be tuned, or run on cuDNN, needs sample operands.
CONVOLUTIONS = "resnet_unit", "depthwise", "norm_conv", "conv_stats"
SAMPLED = [x for x in EVERY_KIND if x not in STREAMING and x.op not in CONVOLUTIONS]


@pytest.mark.parametrize("problem", SAMPLED, ids=str)
def test_sampled_operands_fit_the_problem(problem):
    state = torch.get_rng_state()
    leaves = [leaf for leaf in tree_leaves(sample_operands(problem)) if torch.is_tensor(leaf)]
    data = [leaf for leaf in leaves if leaf.shape in (problem.shape, problem.output_shape)]
    assert placed(problem, *data) == problem
    assert all(result.isfinite().all() for result in right_results(problem))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("problem", TUNABLE, ids=str)
def test_the_check_passes_a_right_plan_and_notices_one_wrong_element_in_any_result(problem):
    expected = right_results(problem)
    assert is_right(right_results(problem), expected)
    for at in range(len(expected)):
        results = right_results(problem)
        results[at][(-1,) * results[at].dim()] += 0.05 * (results[at].abs().max() + 1)
        assert not is_right(results, expected), at


def test_the_check_reads_the_running_buffers():
    run = reference_plan(problem()).run
    twice = Plan(lambda *operands: run(*operands) and run(*operands))
    assert not is_right(results_of(twice, problem()), right_results(problem()))


def test_a_plan_cannot_pass_on_the_memory_of_the_one_before():
    results, expected = right_results(problem()), right_results(problem())
    assert [is_right(results, expected) for _ in range(2)] == [True, False]


def test_the_fastest_right_candidate_is_used_at_once(fake):
    fake.cuda.times |= {1: 95.0, 2: 10.0, 3: 80.0}
    fake.cuda.wrong = {2}
    assert prepare(problem(), AUTO).info.reason == "by rule"
    with pytest.warns(RuntimeWarning, match=r"cuda with \{'tile': 2\}: wrong results"):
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
    assert fake.cudnn.compiled == tuning.CUDNN_PLANS
    assert [found.label.kind for found in _store.inspect(cache)].count("cudnn_plan") == 1


def test_tuning_does_without_cudnn(fake):
    fake.rule, fake.cudnn.missing = "cudnn", "no cuDNN"
    assert tune(problem(), AUTO).winner.backend == "cuda"


def test_nothing_is_chosen_when_nothing_is_right(fake, cache):
    fake.cuda.wrong, fake.cudnn.refusal = {None}, Refusal("no")
    with pytest.raises(RuntimeError, match=r"no candidate computes .* wrong results"):
        tune(problem(), AUTO)
    assert "tuned" not in [found.label.kind for found in _store.inspect(cache)]


def test_a_problem_too_large_to_check_is_still_warmed(fake, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuning, "results_of", exhaust)
    with pytest.warns(RuntimeWarning, match="not tuned"):
        assert warm(problem(), tune=True).info.reason == "by rule"


@pytest.mark.parametrize(("megabytes", "l2", "copies"), [(1, 50, 200), (30, 96, 13), (400, 50, 2)])
def test_timed_inputs_outgrow_l2(megabytes, l2, copies):
    operand = torch.empty(megabytes << 20, dtype=torch.uint8, device="meta")
    assert timing.copies_needed(((operand,), None), l2 << 20) == copies
