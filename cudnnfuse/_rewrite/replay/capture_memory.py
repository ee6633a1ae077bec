"""Moves the memory that a capture allocates into the pool, and checks that nothing else owns it."""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.cuda.graphs import without_garbage_collection
from ..._torch_private import allocate_bytes, allocating_from, disown, free_bytes, is_plain_tensor
from . import allocator, capture_lock, memory
from .pool import Pool, Reservation, has_memory_for, lease_all

MIN_FIRST_BLOCK_BYTES = 32 << 20  # below this, the allocator's own segments are few enough
RESERVE_ATTEMPTS = 3


class TransientCaptureError(Exception):
    """The capture cannot be used, but a later one may succeed."""


class Unsuitable(Exception):
    """The segment cannot be replayed without a visible difference."""


class Fragmented(Exception):
    """The capture's pool is fragmented. Capturing again with a larger first block may help."""


class CaptureAllocations:
    """The blocks that have been allocated on a pool's streams since this object was made."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self._earlier = pool, self._allocated(pool)
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._of_forward: list[allocator.Block] | None = None

    @staticmethod
    def _allocated(pool: Pool) -> set[int]:
        return {block.address for block in pool.blocks() if not block.is_free}

    def addresses(self) -> set[int]:
        return self._allocated(self.pool) - self._earlier

    def end_forward(self) -> None:
        """Only a backward uses the blocks that the streams get from now on."""
        self._of_forward = [block for block in self.pool.blocks() if not block.is_small]

    def track(self, values: Iterable[Any]) -> None:
        """These tensors may outlive the capture. The pool takes ownership of their memory."""
        for value in values:
            if isinstance(value, Tensor) and is_plain_tensor(value):
                self._storages.add(value.untyped_storage())

    def move_to_pool(self, reservation: Reservation, max_bytes: float) -> None:
        addresses = self.addresses()
        for storage in list(self._storages):
            if storage.data_ptr() in addresses:
                disown(storage)
        # Whoever owns such a block could free it while the graphs still point into it.
        blocks = [block for block in self.pool.blocks() if block.address not in self._earlier]
        if left := [block for block in blocks if not block.is_free]:
            raise TransientCaptureError(f"{len(left)} of its allocations outlived the capture")
        if sum(block.size for block in blocks if not block.is_small) > max_bytes:
            raise Fragmented
        # If another thread frees a block meanwhile, it merges with its free neighbours.
        reserve = partial(self.pool.reserve_free_blocks, reservation, self._of_forward)
        if not any(reserve() for _ in range(RESERVE_ATTEMPTS)):
            raise TransientCaptureError("the allocator did not return the blocks that it used")


@contextmanager
def reserving(
    reservation: Reservation,
    expected_bytes: int = 0,
    reuses_blocks: bool = False,
    max_bytes: float = math.inf,
) -> Iterator[CaptureAllocations]:
    """Run captures on the pool's stream, and add the memory that they use to the reservation.

    With `reuses_blocks` they are served first from the blocks that it already has. If this raises,
    none of the captured graphs may be launched.
    """
    pool, device = reservation.pool, reservation.pool.device
    with ExitStack() as stack:
        is_alone = stack.enter_context(capture_lock.capturing_alone())
        if not (is_alone and stack.enter_context(pool.claimed_for_capture())):
            raise TransientCaptureError("another thread is using the graphs")
        # Select the GPU first. Otherwise leaving `torch.cuda.stream` opens a context on GPU 0.
        stack.enter_context(torch.cuda.device(device))
        stack.callback(lease_all().clear)
        # The pool's streams cannot use what the warm-up left cached, so that is freed. `cudaFree`
        # waits for the GPU. If memory allows, we capture first, while the GPU runs queued steps.
        if reuses_blocks and _has_room(reservation, expected_bytes):
            stack.callback(torch.cuda.empty_cache)
        else:
            torch.cuda.empty_cache()
        pool.stream.wait_stream(pool.users_stream)
        stack.callback(pool.users_stream.wait_stream, pool.stream)
        stack.enter_context(torch.cuda.stream(pool.stream))
        stack.enter_context(without_garbage_collection())
        _create_cublas_workspaces(pool)
        missing_bytes = expected_bytes - reservation.large_bytes
        if reuses_blocks:
            stack.enter_context(_reopened(reservation))
        allocations = CaptureAllocations(pool)
        _check_allocator(allocations)
        before = allocator.counters(device)
        if missing_bytes >= MIN_FIRST_BLOCK_BYTES and before.splits_large_blocks:
            # The capture's tensors are split off this one block, so each step allocates few blocks.
            free_bytes(allocate_bytes(missing_bytes, pool.stream.cuda_stream))
        yield allocations
        allocations.move_to_pool(reservation, max_bytes)
        is_freed = allocator.counters(device).device_frees != before.device_frees
        if is_freed or not has_memory_for(device, 0):
            raise torch.OutOfMemoryError("its graphs would leave too little memory")


def _has_room(reservation: Reservation, expected_bytes: int) -> bool:
    """True if the capture should fit in the reservation, and the GPU has as much again free.

    Any free block on the pool's streams would end up in the reservation, so there must be none.
    """
    pool, nbytes = reservation.pool, reservation.large_bytes
    if nbytes <= expected_bytes or any(block.is_free for block in pool.blocks()):
        return False
    return torch.cuda.memory_reserved(pool.device) + nbytes < memory.capacity(pool.device)


@contextmanager
def _reopened(reservation: Reservation) -> Iterator[None]:
    """Hand its blocks back to the allocator. The capture ends by reserving them all again."""
    has_blocks = bool(reservation.large or reservation.small)
    if not (lease := reservation.claim()):
        raise TransientCaptureError("its memory is in use, or has been freed")
    reservation.pool.forget(reservation.large, reservation.small)
    try:
        yield
    except BaseException:
        reservation.is_evicted |= has_blocks  # Earlier graphs point into memory that it has lost.
        raise
    finally:
        del lease


def _check_allocator(allocations: CaptureAllocations) -> None:
    """Caching can be turned off, and a `MemPool` can take over a thread's allocations."""
    probe = torch.UntypedStorage(1, device=allocations.pool.device)
    if probe.data_ptr() not in allocations.addresses():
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
