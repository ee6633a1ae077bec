"""Two real processes over gloo, on the CPU or sharing one GPU.

Starting them takes seconds, so each test runs several scenarios and reports all that fail.
"""

import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch loads this later, it pins the group, and exit may abort
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from tests.api.operands import SHAPE, buffers_of, leaf, norm, sample, samples
from tests.api.ranks import FORMAT_MIXES, check_rank, counting_collectives, own_rows, synchronised
from tests.api.reference import (
    Reference,
    assert_close,
    assert_same_bits,
    check_layer,
    through_apply_bn,
    through_module,
)


def checkpointed(norms, tensors, activation):
    return checkpoint(lambda *t: through_apply_bn(norms, t), *tensors, use_reentrant=False)


def every_rank_empty(target):
    bn, input = synchronised(norm(target)), sample(target, (0, *SHAPE[1:]))
    before = buffers_of(bn)
    with cudnnfuse.record() as plans:
        cudnnfuse.apply_bn(bn, input).sum().backward()
    target.assert_ran(plans)
    assert_same_bits([bn.weight.grad, bn.bias.grad], [torch.zeros_like(bn.weight)] * 2)
    assert_same_bits(buffers_of(bn)[:2], before[:2])


def eval_on_one_rank_alone(target):
    if dist.get_rank() == 0:
        for buffers in (True, False):
            bn = synchronised(norm(target, training=False, track_running_stats=buffers))
            with counting_collectives() as counts:
                check_layer(target, [bn], samples(target, 2))
            assert not counts


def a_group_for_each_rank(target):
    groups = [dist.new_group([rank]) for rank in range(2)]
    torch.manual_seed(dist.get_rank())
    check_rank(target, [4], group=groups[dist.get_rank()], collectives={})


def an_explicit_group(target):
    check_rank(target, [1, 4], group=dist.new_group([0, 1]))


def a_local_norm_beside_a_synchronised_one(target):
    """The shortcut's rows are the same on both ranks, so its own statistics are the batch's."""
    rows, stock = own_rows([4, 4]), [norm(target), norm(target, track_running_stats=False)]
    shortcut = sample(target)
    joined = [sample(target, (8, *SHAPE[1:])), leaf(shortcut.detach().repeat(2, 1, 1, 1), target)]
    reference = Reference(stock, joined)
    modules, input = [synchronised(stock[0]), stock[1]], leaf(joined[0].detach()[rows], target)
    grad = reference.random_grad()
    with cudnnfuse.record() as plans, counting_collectives() as counts:
        output = through_apply_bn(modules, [input, shortcut])
        output.backward(grad[rows])
    target.assert_ran(plans)
    assert counts == {"gather": 1, "reduce": 1}
    reference.assert_output(output, rows)
    reference.assert_buffers(modules)
    expected, scale = reference.gradients(grad)[0]
    assert_close(input.grad, expected[rows], "input's gradient", scale=scale[rows])
    local = Reference(stock[1:], [shortcut], None)
    expected, scale = local.gradients(grad[rows] * (output > 0))[0]
    assert_close(shortcut.grad, expected, "shortcut's gradient", scale=scale)


def under_ddp(target):
    rows, stock = own_rows([4, 1]), norm(target)
    joined = samples(target, 2, (5, *SHAPE[1:]))
    reference = Reference([stock], joined)
    grad, tensors = reference.random_grad(), [leaf(t.detach()[rows], target) for t in joined]
    module = cudnnfuse.BatchNormAct(stock)
    if target.device == "cuda":
        parallel = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(module))
    else:  # DDP refuses to wrap a SyncBatchNorm on the CPU; converting keeps the parameters
        parallel = DistributedDataParallel(module)
        nn.SyncBatchNorm.convert_sync_batchnorm(module)
    with cudnnfuse.record() as plans:
        output = parallel(*tensors)
        output.backward(grad[rows])
    target.assert_ran(plans)
    reference.assert_output(output, rows)
    totals = [parameter.grad * 2 for parameter in module.parameters()]  # DDP averages
    reference.assert_gradients(grad, [tensor.grad for tensor in tensors] + totals, rows)
    reference.assert_buffers([module.bn])


def called_twice_under_ddp(target, training):
    """DDP rewrites the buffers between the calls, which must not disturb the first's backward."""
    bn, pending = norm(target, training=training), []
    parallel = DistributedDataParallel(cudnnfuse.BatchNormAct(bn))
    torch.manual_seed(dist.get_rank())
    with cudnnfuse.record() as plans:
        for _ in range(2):
            input = sample(target)
            reference = Reference([bn], [input])
            pending.append((reference, reference.random_grad(), input, parallel(input)))
        sum((output * grad).sum() for _, grad, _, output in pending).backward()
    # For each parameter: the expected gradient and its scale, over the calls and the ranks.
    totals = sum(
        torch.stack([torch.stack(pair) for pair in reference.gradients(grad)[1:]])
        for reference, grad, _, _ in pending
    )
    dist.all_reduce(totals)
    target.assert_ran(plans)
    for reference, grad, input, _ in pending:
        expected, scale = reference.gradients(grad)[0]
        assert_close(input.grad, expected, "input's gradient", scale=scale)
    for parameter, (expected, scale) in zip(bn.parameters(), totals / 2, strict=True):
        assert_close(parameter.grad, expected, "parameter's gradient", scale=scale)


def a_resnet_unit(target):
    """An identity convolution, whose sums on each rank must still be merged."""
    conv = nn.Conv2d(32, 32, 1, bias=False).requires_grad_(False)
    nn.init.dirac_(conv.weight)
    conv.to(target.device, torch.float16, memory_format=torch.channels_last)

    def unit(norms, tensors, activation):
        return cudnnfuse.resnet_unit(conv, norms[0], tensors[0], residual=tensors[1])

    check_rank(target, [4, 4], (32, 8, 8), dtype=torch.float16, call=unit)


def sharing(*arguments, **options):
    return lambda target: check_rank(target, *arguments, **options)


SCENARIOS = {
    "batches": {
        "even": sharing([4, 4]),
        "uneven, no add, through the module": sharing([1, 4], inputs=1, call=through_module),
        "the first rank empty": sharing([0, 4]),
        "the last rank empty": sharing([4, 0], norms=[{"momentum": None}]),
        "every rank empty": every_rank_empty,
        "one value on each rank": sharing([1, 1], (16,)),
        "no parameters": sharing([4, 1], norms=[{"affine": False, "track_running_stats": False}]),
    },
    "formats": {
        f"{sizes} as {formats}": sharing([2, 2], sizes, formats=formats)
        for sizes in ((3, 2, 1), (8, 3, 3))
        for formats in FORMAT_MIXES
    }
    | {
        "another format on each rank": lambda target: check_rank(
            target, [2, 2], (8, 3, 3), formats=[dist.get_rank() == 0] * 3
        )
    },
    "units": {
        "two norms": sharing([4, 1], norms=[{}, {"eps": 0.1}]),
        "two norms, one rank empty": sharing([0, 4], norms=[{}, {"momentum": None}]),
        "a frozen shortcut": sharing([4, 1], norms=[{}, {"training": False}]),
        "a frozen main branch": sharing([4, 1], norms=[{"training": False}, {}]),
        "a local shortcut": a_local_norm_beside_a_synchronised_one,
        "resnet_unit": a_resnet_unit,
    },
    "values and training": {
        "over 65504 values in fp16": sharing([4, 1], (8, 130, 130), dtype=torch.float16),
        "mean 1e4 in fp32": sharing([4, 1], dtype=torch.float32, mean=1e4),
        "checkpoint": sharing([4, 1], call=checkpointed, collectives={"gather": 2, "reduce": 1}),
        "eval on one rank alone": eval_on_one_rank_alone,
        "a group for each rank": a_group_for_each_rank,
        "an explicit group": an_explicit_group,
        "DDP": under_ddp,
        "called twice under DDP": partial(called_twice_under_ddp, training=True),
        "called twice under DDP, frozen": partial(called_twice_under_ddp, training=False),
    },
}


def run_scenarios(rank, target, topic, folder):
    torch.set_num_threads(1)
    rendezvous, patience = f"file://{folder}/rendezvous", timedelta(seconds=90)
    dist.init_process_group("gloo", rendezvous, patience, world_size=2, rank=rank)
    outcomes = []
    with cudnnfuse.use_backend(target.backend):
        for name, scenario in SCENARIOS[topic].items():
            torch.manual_seed(0)
            try:
                scenario(target)
                outcomes.append("")
            except AssertionError:  # any other error may have left the ranks out of step
                outcomes.append(f"{name}, rank {rank}: {traceback.format_exc(limit=-3)}")
            except Exception as error:
                story = "\n".join([f"in scenario {name!r}", *filter(None, outcomes)])
                raise RuntimeError(story) from error
    torch.save(outcomes, folder / f"outcomes{rank}")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("topic", SCENARIOS)
def test_two_ranks_equal_one_process_on_the_joined_batch(target, topic, tmp_path):
    torch.multiprocessing.spawn(run_scenarios, (target, topic, tmp_path), nprocs=2)
    outcomes = [each for rank in range(2) for each in torch.load(tmp_path / f"outcomes{rank}")]
    assert len(outcomes) == 2 * len(SCENARIOS[topic])
    assert not any(outcomes), "\n".join(filter(None, outcomes))
