"""When cuDNN refuses, the kernel runs the call. Any other failure is raised."""

from itertools import permutations

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._planning import clear_plans
from tests.api.operands import buffers_of, norm, sample, samples
from tests.api.reference import Reference, assert_same_bits, check_layer, through_apply_bn
from tests.support.backends import CUDA, CUDNN

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def asking_for_cudnn():
    with cudnnfuse.use_backend("cudnn"):
        yield


class Executions:
    """Counts cuDNN's executions, and makes them raise `error` while it is set."""

    count = 0
    error = None


@pytest.fixture
def executions(monkeypatch, tmp_path):
    import cudnn

    state, execute = Executions(), cudnn.pygraph.execute

    def execute_or_raise(*arguments, **options):
        state.count += 1
        if state.error:
            raise state.error
        return execute(*arguments, **options)

    monkeypatch.setattr(cudnn.pygraph, "execute", execute_or_raise)
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path))  # refusals are stored
    clear_plans()
    yield state
    clear_plans()


def not_supported():
    import cudnn

    return cudnn.cudnnGraphNotSupportedError("CUDNN_STATUS_NOT_SUPPORTED; Reason: injected")


def backends(plans):
    return [plan.backend for plan in plans]


def test_58_channels_in_bf16_are_refused_once():
    shape = (3, 58, 7, 7)
    plans = check_layer(CUDNN, [norm(CUDNN, shape)], samples(CUDNN, 2, shape))
    assert backends(plans) == ["cuda", "cuda"]
    for plan in plans:
        assert plan.reason.removeprefix("cuDNN refused: ").strip()
        assert "\n" not in plan.reason
    before = cudnnfuse.cache_info()
    assert check_layer(CUDNN, [norm(CUDNN, shape)], samples(CUDNN, 2, shape)) == plans
    assert cudnnfuse.cache_info() == before._replace(hits=before.hits + 2)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_refusal_at_execution_updates_the_statistics_once(executions, momentum):
    bn = norm(CUDNN, momentum=momentum)
    assert backends(check_layer(CUDNN, [bn], samples(CUDNN, 2))) == ["cudnn", "cudnn"]

    executions.error = not_supported()
    plans = check_layer(CUDA, [bn], samples(CUDNN, 2))
    for plan in plans:
        assert plan.reason.startswith("cuDNN refused: ")
        assert "injected" in plan.reason

    attempts, (input, residual) = executions.count, samples(CUDNN, 2)
    assert check_layer(CUDA, [bn], [input, residual]) == plans
    assert executions.count == attempts
    assert cudnnfuse.plan_for(input, residual=residual) == plans[0]


def test_a_late_refusal_of_backward_alone(executions):
    bn, tensors = norm(CUDNN), samples(CUDNN, 2)
    reference = Reference([bn], tensors)
    grad = reference.random_grad()
    with cudnnfuse.record() as plans:
        output = through_apply_bn([bn], tensors)
        executions.error = not_supported()
        gradients = torch.autograd.grad(output, reference.leaves, grad)
    assert backends(plans) == ["cudnn", "cuda"]
    reference.assert_gradients(grad, gradients)
    reference.assert_buffers([bn])


@pytest.mark.parametrize(
    "error",
    [RuntimeError("CUDNN_STATUS_EXECUTION_FAILED"), torch.OutOfMemoryError("out of memory")],
    ids=["execution", "memory"],
)
def test_any_other_failure_is_raised(executions, error):
    bn = norm(CUDNN)
    before, executions.error = buffers_of(bn), error
    with cudnnfuse.record() as plans, pytest.raises(type(error), match=str(error)):
        cudnnfuse.apply_bn(bn, sample(CUDNN))
    assert plans == []
    assert_same_bits(buffers_of(bn), before)
    executions.error = None
    assert backends(check_layer(CUDNN, [bn], [sample(CUDNN)])) == ["cudnn", "cudnn"]


@pytest.mark.parametrize("operands", [1, 2], ids=["bare", "add"])
@pytest.mark.parametrize(("first", "second"), list(permutations(["cudnn", "cuda", "torch"], 2)))
def test_backward_reads_the_reserve_of_another_backend(first, second, operands):
    """A checkpoint recomputes under the later setting, and backward follows the earlier one."""
    bn, tensors = norm(CUDNN), samples(CUDNN, operands)
    reference = Reference([bn], tensors)
    grad = reference.random_grad()
    with cudnnfuse.record() as plans:
        with cudnnfuse.use_backend(first):
            output = checkpoint(lambda *t: through_apply_bn([bn], t), *tensors, use_reentrant=False)
        with cudnnfuse.use_backend(second):
            gradients = torch.autograd.grad(output, reference.leaves, grad)
    assert backends(plans) == [first, second, first]
    reference.assert_gradients(grad, gradients)
    reference.assert_buffers([bn])
