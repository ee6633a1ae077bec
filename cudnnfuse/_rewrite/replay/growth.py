"""Adds the memory that captures use to a pool, and checks that nothing else can claim it."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.cuda.graphs import without_garbage_collection
from ..._torch_private import allocate_bytes, allocating_from, disown, free_bytes, is_plain_tensor
from . import allocator, exclusion
from .pool import Pool, Reservation, has_room, lease_all

MIN_FIRST_BLOCK_BYTES = 32 << 20  # below this, the allocator's own segments are few enough
ADOPTION_ATTEMPTS = 3


class Disturbed(Exception):
    """The capture cannot be used, but a later one may succeed."""


class Unsuitable(Exception):
    """The segment cannot be replayed without a visible difference."""


class Growth:
    """The memory that has been allocated on a pool's streams since the growth began."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self._earlier = pool, self._allocated(pool)
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @staticmethod
    def _allocated(pool: Pool) -> set[int]:
        return {block.address for block in pool.blocks() if not block.is_free}

    def addresses(self) -> set[int]:
        return self._allocated(self.pool) - self._earlier

    def keep(self, values: Iterable[Any]) -> None:
        """These tensors may outlive the growth. The pool then owns their memory in their place."""
        for value in values:
            if isinstance(value, Tensor) and is_plain_tensor(value):
                self._storages.add(value.untyped_storage())

    def hand_over(self, reservation: Reservation) -> None:
        addresses = self.addresses()
        for storage in list(self._storages):
            if storage.data_ptr() in addresses:
                disown(storage)
        # Whoever owns such a block could free it while the graphs still point into it.
        if left := self.addresses():
            raise Disturbed(f"{len(left)} of its allocations outlived the capture")
        # If another thread frees a block meanwhile, it merges with its free neighbours.
        if not any(self.pool.adopt_free_blocks(reservation) for _ in range(ADOPTION_ATTEMPTS)):
            raise Disturbed("the allocator did not return the blocks that it used")


@contextmanager
def growing(reservation: Reservation, expected_bytes: int = 0) -> Iterator[Growth]:
    """The block runs on the pool's stream. If it raises, none of its graphs may be launched."""
    pool, device = reservation.pool, reservation.pool.device
    with ExitStack() as stack:
        is_alone = stack.enter_context(exclusion.capturing_alone())
        if not (is_alone and stack.enter_context(pool.claimed_for_capture())):
            raise Disturbed("another thread is using the graphs")
        # Leaving the stream's block selects the earlier device, which would open a context there.
        stack.enter_context(torch.cuda.device(device))
        stack.callback(lease_all().clear)
        torch.cuda.empty_cache()  # the pool's streams cannot use what the warm-up left cached
        pool.stream.wait_stream(pool.users_stream)
        stack.callback(pool.users_stream.wait_stream, pool.stream)
        stack.enter_context(torch.cuda.stream(pool.stream))
        stack.enter_context(without_garbage_collection())
        _create_cublas_workspaces(pool)
        growth = Growth(pool)
        _check_allocator(growth)
        before = allocator.counters(device)
        if expected_bytes >= MIN_FIRST_BLOCK_BYTES and before.splits_large_blocks:
            # The capture carves its tensors from this block, so a step has few blocks to allocate.
            free_bytes(allocate_bytes(expected_bytes, pool.stream.cuda_stream))
        yield growth
        growth.hand_over(reservation)
        is_freed = allocator.counters(device).device_frees != before.device_frees
        if is_freed or not has_room(device, 0):
            raise torch.OutOfMemoryError("its graphs would leave too little memory")


def _check_allocator(growth: Growth) -> None:
    """Caching can be turned off, and a `MemPool` can take over a thread's allocations."""
    probe = torch.UntypedStorage(1, device=growth.pool.device)
    if probe.data_ptr() not in growth.addresses():
        raise Unsuitable("memory does not come from the caching allocator's default pool")


@cache
def _workspace_pool(pool: Pool) -> Any:
    return torch.cuda.graph_pool_handle()


def _create_cublas_workspaces(pool: Pool) -> None:
    """torch keeps a workspace for each thread and stream, and any program can make it drop them.

    Ours come from a private pool that is never released and serves nothing else. A workspace that
    torch has dropped therefore stays valid for the graphs that point to it.
    """

    def multiply(*_: object) -> None:
        square = torch.zeros(8, 8, device=pool.device, dtype=torch.float32)
        F.linear(square, square)  # cuBLAS
        F.linear(square, square, square[0])  # cuBLASLt

    with allocating_from(pool.device.index, _workspace_pool(pool)):
        multiply()
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device=pool.device, requires_grad=True)
            result = leaf.neg()
            result.register_hook(multiply)  # which runs on autograd's thread
            torch.autograd.grad(result, leaf)
