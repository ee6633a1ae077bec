"""Avoids the system calls that CPython makes to grow and shrink its stack in a deep recursion.

From 3.11 on, CPython keeps frames in chunks of 16 KB. It maps a new chunk when a call does not fit
in the present one, and unmaps it when that call returns. Dynamo's recursion crosses such a boundary
tens of thousands of times in one trace.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_FRAME_WORDS = 1 << 16  # This is 512 KB, for which CPython maps a chunk of 1 MB.


def with_large_chunk(function: Callable[[], Result]) -> Result:
    """Its own frame is so large that it gets a new chunk, whose other half holds its callees."""
    return function()


with_large_chunk.__code__ = with_large_chunk.__code__.replace(co_stacksize=_FRAME_WORDS)
