"""A trace's frames lie in one chunk of CPython's stack. Page faults are counted, not timed."""

import pytest

from cudnnfuse._rewrite.call_stack import with_large_chunk

resource = pytest.importorskip("resource")

ROUNDS = 200


def descend(depth):
    return depth and 1 + descend(depth - 1)


def test_a_deep_recursion_maps_no_memory_again():
    def page_faults():
        assert descend(500) == 500  # This touches the pages.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(ROUNDS):
            descend(500)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    # Another thread may fault meanwhile, so the best attempt counts.
    assert min(with_large_chunk(page_faults) for _ in range(5)) < ROUNDS


def test_an_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        with_large_chunk(lambda: 1 / 0)
