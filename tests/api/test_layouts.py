"""Formats, strides and alignments, for each operand apart."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import cudnnfuse
from tests.api.operands import SHAPE, adds, formats, modes, norm, sample, samples
from tests.api.reference import check_layer, through_stages
from tests.support.oracle import laid_out


@modes
@pytest.mark.parametrize("shape", [(2, 8, 3, 3), (2, 3, 2, 1)], ids=str)
def test_every_mix_of_formats(target, shape, training):
    for *tensor_formats, grad_format in product([True, False], repeat=3):
        tensors = [sample(target, shape, channels_last=last) for last in tensor_formats]
        arrange = partial(laid_out, channels_last=grad_format)
        check_layer(target, [norm(target, shape, training)], tensors, arrange=arrange)


def with_junk_strides(tensor):
    """The same elements, with strides that say nothing along the dimensions of size 1."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [7 if size == 1 else step for size, step in steps]
    return tensor.detach().as_strided(tensor.shape, strides).requires_grad_(tensor.requires_grad)


@formats
@pytest.mark.parametrize("shape", [(2, 8, 1, 1), (1, 8, 1, 4), (3, 1, 4, 2)], ids=str)
def test_strides_of_size_one_dimensions_are_ignored(target, shape, channels_last):
    tensors = samples(target, 2, shape, channels_last=channels_last)
    check_layer(target, [norm(target, shape)], tensors)
    builds = cudnnfuse.cache_info().builds
    tensors = [with_junk_strides(tensor) for tensor in tensors]
    check_layer(target, [norm(target, shape)], tensors, arrange=with_junk_strides)
    assert cudnnfuse.cache_info().builds == builds


def transposed(first, second):
    return lambda values: values.transpose(first, second).contiguous().transpose(first, second)


def sliced(axis, channels_last):
    def view(values):
        doubled = laid_out(values.repeat_interleave(2, axis), channels_last)
        return doubled[(slice(None),) * axis + (slice(1, None, 2),)]

    return view


VIEWS = {
    "sides swapped": transposed(2, 3),
    "batch and channels swapped": transposed(0, 1),
    "every other channel": sliced(1, True),
    "every other image": sliced(0, True),
    "every other column": sliced(3, False),
    "half of the channels": lambda values: laid_out(values.repeat(1, 2, 1, 1), True)[:, :16],
}


@pytest.mark.parametrize("operand", range(3), ids=["input", "residual", "gradient"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(target, view, operand):
    tensors = samples(target, 2)
    if operand < 2:
        tensors[operand] = VIEWS[view](tensors[operand].detach()).requires_grad_()
    check_layer(target, [norm(target)], tensors, arrange=VIEWS[view] if operand == 2 else None)


@pytest.mark.parametrize("operand", [0, 1], ids=["input", "residual"])
def test_expanded_operands(target, operand):
    tensors = samples(target, 2)
    tensors[operand] = tensors[operand].detach()[:1].expand(SHAPE).requires_grad_()
    check_layer(target, [norm(target)], tensors)


@formats
@adds
@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_gradient_of_a_sum_has_stride_zero(target, activation, add, channels_last):
    tensors = samples(target, 1 + add, channels_last=channels_last)
    one = torch.ones((), dtype=torch.bfloat16, device=target.device)
    check_layer(target, [norm(target)], tensors, activation, arrange=lambda _: one.expand(SHAPE))


@formats
@pytest.mark.parametrize("operand", range(3), ids=["input", "residual", "gradient"])
def test_a_view_two_bytes_into_its_buffer_after_an_aligned_one(target, operand, channels_last):
    for offset in (0, 1):
        offsets = [offset * (index == operand) for index in range(3)]
        tensors = [sample(target, channels_last=channels_last, offset=o) for o in offsets[:2]]
        arrange = partial(laid_out, channels_last=channels_last, offset=offsets[2])
        check_layer(target, [norm(target)], tensors, arrange=arrange)


def shifted(vector):
    return torch.cat([vector[:1], vector])[1:]


def spread(vector):
    return vector.repeat_interleave(2)[::2]


@modes
@pytest.mark.parametrize("view", [shifted, spread])
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_per_channel_vectors_as_views(target, name, view, training):
    """As in the flat parameter buffers of sharded training."""
    bn = norm(target, training=training)
    check_layer(target, [bn], samples(target, 2))
    moved = view(getattr(bn, name).detach())
    setattr(bn, name, nn.Parameter(moved) if name in ("weight", "bias") else moved)
    check_layer(target, [bn], samples(target, 2))


def test_the_stages_on_misaligned_views(target):
    bn = norm(target)
    bn.weight, bn.bias = (nn.Parameter(shifted(p.detach())) for p in (bn.weight, bn.bias))
    bn.running_mean, bn.running_var = shifted(bn.running_mean), shifted(bn.running_var)
    tensors = samples(target, 2, dtype=torch.float32, offset=2)
    check_layer(target, [bn], tensors, call=through_stages)


@formats
def test_saved_tensors_come_back_in_another_format(target, channels_last):
    def offloading(norms, tensors, activation):
        def pack(tensor):
            values = tensor.detach()
            return laid_out(values, not channels_last) if values.dim() > 1 else shifted(values)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return cudnnfuse.apply_bn(norms[0], tensors[0], residual=tensors[1])

    tensors = samples(target, 2, channels_last=channels_last)
    check_layer(target, [norm(target)], tensors, call=offloading)
