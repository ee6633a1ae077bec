"""The host side of merge.cuh."""

from .._runtime.cuda.driver import Grid

MOMENTS_FLOATS = 3  # in the struct `Moments`

_COLUMNS, _THREADS = 16, 256
MERGE_CHECKS = f"static_assert(kMergeColumns == {_COLUMNS} && kMergeThreads == {_THREADS});"


def merge_grid(outputs: int, total_bytes: int) -> Grid:
    """For so many results, each of which is merged in a struct of that size."""
    return Grid(-(-outputs // _COLUMNS), _THREADS, _THREADS * total_bytes, starts_early=True)
