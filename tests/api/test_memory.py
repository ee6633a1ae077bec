"""A layer holds no more for backward than eager does, plus one bit per element."""

import gc
import weakref

import pytest
import torch

import cudnnfuse
from tests.api.operands import adds, formats, norm, sample, samples
from tests.api.reference import in_stock_torch, through_apply_bn


def bytes_kept(layer, *operands):
    """In the storages of the output and of every tensor saved for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = layer(*operands)
    storages = [tensor.untyped_storage() for tensor in (output, *saved)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@formats
@pytest.mark.parametrize("activation", [None, "relu", "relu6", "silu"])
@adds
def test_saved_tensors(target, add, activation, channels_last):
    tensors = samples(target, 1 + add, channels_last=channels_last)
    operands = [norm(target)], tensors, activation
    with cudnnfuse.record() as plans:
        kept = bytes_kept(through_apply_bn, *operands)
    target.assert_ran(plans)
    assert kept <= bytes_kept(in_stock_torch, *operands) + tensors[0].numel() // 8


def test_nothing_is_kept_once_backward_has_run(target):
    input = sample(target) * 1
    storage = weakref.ref(input.untyped_storage())
    with cudnnfuse.record() as plans:
        output = cudnnfuse.apply_bn(norm(target), input)
        del input
        assert storage() is not None
        output.sum().backward()
    target.assert_ran(plans)
    assert storage() is None


def requested_bytes(which="current"):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def held_and_peak_bytes(layer, norms, tensors):
    """What forward leaves allocated, and the most that it has allocated at once."""
    layer(norms, tensors)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = requested_bytes()
    output = layer(norms, tensors)
    assert output.requires_grad
    return requested_bytes() - before, requested_bytes("peak") - before


LARGE = (32, 2048, 7, 7)


@pytest.mark.gpu
@adds
def test_by_the_allocators_count(target, add):
    target = target._replace(device="cuda")
    operands = [norm(target, LARGE)], samples(target, 1 + add, LARGE)
    with cudnnfuse.record() as plans:
        held, peak = held_and_peak_bytes(through_apply_bn, *operands)
    target.assert_ran(plans)
    input, plan = operands[1][0], plans[-1]
    assert held == input.nbytes + plan.reserve_bytes
    assert held <= held_and_peak_bytes(in_stock_torch, *operands)[0] + input.numel() // 8
    if target.backend != "torch":  # a few per-channel vectors may come on top of the workspace
        assert peak <= held + plan.workspace_bytes + 8 * 4 * LARGE[1]


@pytest.mark.gpu
def test_the_normalised_shortcut_is_never_written(target):
    target = target._replace(device="cuda")
    norms, tensors = [norm(target, LARGE), norm(target, LARGE)], samples(target, 2, LARGE)
    with cudnnfuse.record() as plans:
        held, peak = held_and_peak_bytes(through_apply_bn, norms, tensors)
    target.assert_ran(plans)
    weight_copies = sum(each.weight.nbytes for each in norms)
    assert held == tensors[0].nbytes + plans[-1].reserve_bytes + weight_copies
    if target.backend != "torch":
        assert peak - held - plans[-1].workspace_bytes < tensors[1].nbytes // 2
