"""Under a checkpoint, all three buffers end a step as they would without one."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import cudnnfuse
from tests.api.operands import norm, sample, samples
from tests.api.reference import (
    assert_close,
    assert_same_bits,
    check_layer,
    through_apply_bn,
    through_batch_norm_act,
    through_stages,
    wide,
)

reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


def nested(outer, inner):
    return lambda function, *tensors: outer(partial(inner, function), *tensors)


def selective(saves):
    def policy(context, op, *arguments, **options):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(non_reentrant, context_fn=partial(create_selective_checkpoint_contexts, policy))


CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "nested": nested(non_reentrant, non_reentrant),
    "nested reentrant": nested(reentrant, reentrant),
    "nested, mixed": nested(reentrant, non_reentrant),
    "selective, recomputed": selective(lambda op: op is torch.ops.aten.convolution.default),
    "selective, saved": selective(lambda op: op.namespace == "cudnnfuse"),
}
checkpoints = pytest.mark.parametrize("kind", CHECKPOINTS)


def checkpointed(kind, call):
    return lambda norms, tensors, activation: CHECKPOINTS[kind](
        lambda *inputs: call(norms, inputs, activation), *tensors
    )


@checkpoints
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("norms", [1, 2])
def test_recomputation_updates_the_statistics_once(target, norms, momentum, kind):
    """MXNet needed a lock for this, and stock PyTorch moves the averages twice."""
    modules = [norm(target, momentum=momentum) for _ in range(norms)]
    call = checkpointed(kind, through_apply_bn)
    plans = check_layer(target, modules, samples(target, 2), call=call)
    if kind != "selective, saved":
        assert [plan.direction for plan in plans].count("forward") > 1, "nothing was recomputed"


@checkpoints
@pytest.mark.parametrize("call", [through_batch_norm_act, through_stages])
def test_the_other_functions_too(target, call, kind):
    tensors = samples(target, 2, dtype=torch.float32)
    check_layer(target, [norm(target)], tensors, call=checkpointed(kind, call))


@checkpoints
def test_a_module_that_is_really_called_twice_updates_twice(target, kind):
    def train(wrapper):
        torch.manual_seed(0)
        bn, input = norm(target), sample(target)
        with cudnnfuse.record() as plans:
            for _ in range(2):
                output = wrapper(lambda x: cudnnfuse.apply_bn(bn, cudnnfuse.apply_bn(bn, x)), input)
                output.square().sum().backward()
        target.assert_ran(plans)
        assert bn.num_batches_tracked.item() == 3 + 4
        return bn, input.grad

    bn, gradient = train(CHECKPOINTS[kind])
    plain_bn, plain_gradient = train(lambda function, input: function(input))
    assert_same_bits(gradient, plain_gradient)
    # Under a dispatch mode the update is an op of its own, which rounds in another order.
    assert_close(bn.running_mean, wide(plain_bn.running_mean))
    assert_close(bn.running_var, wide(plain_bn.running_var))


def test_a_backward_run_twice_recomputes_twice_and_still_updates_once(target):
    def with_an_extra_backward(norms, tensors, activation):
        output = checkpointed("non-reentrant", through_apply_bn)(norms, tensors, activation)
        torch.autograd.grad(output.sum(), tensors, retain_graph=True)
        return output

    plans = check_layer(target, [norm(target)], samples(target, 2), call=with_an_extra_backward)
    assert [plan.direction for plan in plans].count("forward") == 3


@pytest.mark.parametrize("call", [through_apply_bn, through_batch_norm_act, through_stages])
@pytest.mark.parametrize("kind", [None, "reentrant", "non-reentrant"])
def test_a_forward_in_a_gradient_hook_is_no_recomputation(target, call, kind):
    """The hook is on a tensor inside the checkpoint, if there is one."""
    bn, input = norm(target), sample(target, dtype=torch.float32).detach()
    stock = copy.deepcopy(bn).double()
    stock(input.double())

    def hook(grad):
        call([bn], [input], "relu")

    def hooked(x):
        if (y := x.sin()).requires_grad:
            y.register_hook(hook)
        return y.cos()

    start = torch.ones(3, device=target.device, requires_grad=True)
    with cudnnfuse.record() as plans:
        (CHECKPOINTS[kind](hooked, start) if kind else hooked(start)).sum().backward()
    target.assert_ran(plans)
    assert bn.num_batches_tracked.item() == stock.num_batches_tracked.item()
    assert_close(bn.running_mean, wide(stock.running_mean))
    assert_close(bn.running_var, wide(stock.running_var))
