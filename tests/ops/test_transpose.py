"""The kernel that converts between the memory formats gives the bits of torch's copy."""

import itertools

import pytest
import torch

from cudnnfuse._kernels import transpose
from cudnnfuse._runtime.cuda import compiler, driver
from tests.support.oracle import laid_out

DTYPES = torch.float16, torch.bfloat16, torch.float32
SHAPES = [(2, 3, 17, 19), (3, 70, 3, 3), (1, 65, 67), (2, 21, 3, 5, 7), (2, 300, 2), (2, 2, 2)]
SHAPES += [(2, 40, 9, 11), (1, 9, 61, 63), (2, 130, 3, 3, 3)]
GUARD = 64


def test_a_list_of_copies(kernels):
    targets, sources, storages = [], [], []
    formats = (False, True), (True, False), (False, True), (False, False), (True, True)
    cases = zip(itertools.product(SHAPES + SHAPES[:2], formats), itertools.cycle(range(9)))
    for (shape, (is_last, ends_last)), pair in cases:  # more than one launch takes
        source = laid_out(torch.randn(shape).to(kernels.device, DTYPES[pair // 3]), is_last)
        source[0, 0, 0] = torch.inf
        strides = laid_out(source, ends_last).stride()
        storage = source.new_full((source.numel() + 2 * GUARD,), 7, dtype=DTYPES[pair % 3])
        target = storage.as_strided(shape, strides, GUARD)
        how = transpose.transposition_for(target, source)
        assert (how is None) == (is_last == ends_last)
        targets.append(target)
        sources.append((source, how or transpose.flat_copy(source, target.dtype)))
        storages.append(storage)
    transpose.Transposer(driver.gpu(source.device)).prepared(sources)(targets)
    for target, (source, _), storage in zip(targets, sources, storages, strict=True):
        assert torch.equal(target, source.to(target.dtype))
        assert (storage[:GUARD] == 7).all() and (storage[-GUARD:] == 7).all()


def test_other_copies_are_left_to_torch():
    first = torch.empty(2, 4, 3, 3)
    last = laid_out(first, True)
    assert transpose.transposition_for(last, first)
    for target, source in [
        (first, first),
        (last, first.double()),
        (first[:, :2].contiguous(), last[:, :2]),
        (last, first.transpose(2, 3)),
        (last, first[:1].expand(2, 4, 3, 3)),
    ]:
        assert transpose.transposition_for(target, source) is None


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
def test_it_compiles_without_spills(architecture):
    pytest.importorskip("cuda.bindings")
    options = ["--ptxas-options=-v"] + ["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")
    log = compiler.compile_variant(transpose.VARIANT, architecture, *options).log
    assert "warning" not in log
    assert "0 bytes stack frame, 0 bytes spill stores" in log
