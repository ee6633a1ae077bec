"""The memory of CUDA graphs, which torch's allocator can take back between steps.

The allocator serves a stream only from blocks that were first allocated on that stream. Graphs are
captured on streams that nothing else uses, so no other tensor is ever placed in their memory, even
while that memory is free. A pool therefore allocates its blocks before a forward and frees them
after the backward. In between steps they are ordinary cached memory, which the allocator returns to
the driver when it runs out or when the user calls `empty_cache`. A graph is launched only while the
pool holds every address that the graph was captured with. Blocks that only a backward uses are
*deferred*: they are allocated as that begins, so the loss may have their memory if it needs it.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ..._runtime.cuda.driver import new_stream
from ..._torch_private import allocate_bytes, current_stream, free_bytes
from . import allocator, capture_lock, memory
from .allocator import Block

STEPS_TO_PAY_OFF = 16
EARLY_EVICTIONS_BEFORE_HOLDING = 2
MAX_OTHER_BLOCKS = 256

_pools: dict[tuple[torch.device, int], "Pool"] = {}


class Reservation:
    """The blocks that some graph instances point into. They leave the pool when this is dropped.

    A replay writes all that it later reads. So instances that take turns, such as those of
    different shapes, can all use the same blocks.
    """

    def __init__(self, pool: "Pool") -> None:
        self.pool, self.is_evicted, self.is_outgrown = pool, False, False
        self.expected_bytes = 0  # the most that a capture into it has saved for backward
        self.large: list[Block] = []
        # There are many small blocks, and allocating each at every step would cost the host too
        # much. They stay allocated.
        self.small: list[Block] = []
        self._lease: Callable[[], Lease | None] = lambda: None
        weakref.finalize(self, pool.forget, self.large, self.small).atexit = False

    @property
    def large_bytes(self) -> int:
        return sum(block.size for block in self.large)

    def claim(self) -> "Lease | None":
        """While the lease lives, the blocks hold what one forward has saved."""
        with self.pool.lock:
            if self.is_outgrown or self._lease() or not (lease := self.pool.lease(self)):
                return None
            self._lease = weakref.ref(lease)
            return lease

    def give_up(self) -> bool:
        """Free the blocks for a larger reservation. False if a forward is using them."""
        with self.pool.lock:
            if lease := self.claim():
                self.is_outgrown = True
                self.pool.forget(self.large, self.small)
            return lease is not None


class Lease:
    """While this object lives, the pool keeps its blocks allocated, so graphs may be launched."""

    def __init__(self, pool: "Pool", holds_blocks: bool) -> None:
        self.thread = threading.get_ident()
        weakref.finalize(self, pool.end_lease, holds_blocks).atexit = False


class Pool:
    """All graphs that are launched on one stream share a pool, and with it their capture streams.

    They cannot run at the same time, so they can also share cuBLAS's workspaces, of which each
    stream has its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.users_stream = device, torch.cuda.current_stream(device)
        self.stream, self.side = (
            torch.cuda.ExternalStream(new_stream(device), device) for _ in range(2)
        )
        self._has_expandable_segments = False
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._wanted: dict[int, Block] = {}  # the large blocks of all reservations, by address
        self._deferred: set[int] = set()  # those of them that no forward points into
        self._defers_blocks = True  # False once such a block has been lost in the middle of a step
        self._is_in_backward = False  # from a backward's start until the last lease has ended
        self._held: set[int] = set()
        self._holders = self._small_bytes = self._steps = self._early_evictions = 0
        self._holds_between_steps = False
        self._counters = memory.counters(device)
        self._capturing_thread: int | None = None
        self.lock = threading.RLock()  # garbage collection can end a lease at any point

    @staticmethod
    def current(device: torch.device) -> "Pool":
        key = device, current_stream(device.index)
        return _pools.get(key) or _pools.setdefault(key, Pool(device))

    def lease(self, reservation: Reservation | None = None) -> Lease | None:
        """None if the reservation was evicted, or while another thread captures into this pool."""
        with self.lock:
            if self._capturing_thread not in (None, threading.get_ident()):
                return None
            holds_blocks = reservation is None or bool(reservation.large)
            self._holders += holds_blocks
            self._leases.add(lease := Lease(self, holds_blocks))
            if holds_blocks and self._wanted and not self._held:
                self._reacquire()
            if reservation is None or self._holds_between_steps:
                self._hold_deferred()
            return None if reservation and reservation.is_evicted else lease

    def hold_for_backward(self) -> None:
        """Hold the deferred blocks too. The caller must hold a lease.

        If some are gone, the reservations that had them are evicted.
        """
        with self.lock:
            if self._holders:
                self._is_in_backward = True
                self._hold_deferred()

    def _hold_deferred(self) -> None:
        missing = self._deferred - self._held if self._holders else set()
        if not missing or self._allocate(map(self._wanted.__getitem__, missing)):
            return
        lost, self._defers_blocks = missing - self._held, False
        for reservation in list(self._reservations):
            if gone := [block for block in reservation.large if block.address in lost]:
                reservation.is_evicted = True
                reservation.large[:] = set(reservation.large).difference(gone)
                self.forget(gone, [])

    def _free_deferred(self) -> None:
        """Frees the blocks that only backward uses, which a capture during forward has held."""
        with self.lock:
            if not (self._is_in_backward or self._holds_between_steps):
                for address in self._deferred & self._held:
                    self._held.remove(address)
                    free_bytes(address)

    def end_lease(self, holds_blocks: bool) -> None:
        with self.lock:
            self._holders -= holds_blocks
            self._is_in_backward &= self._holders > 0
            if not (self._holders or self._holds_between_steps):
                self._free_held()

    def fence(self) -> None:
        """Call this after launching work on the pool's memory.

        `cudaFree` waits for the whole GPU, but before the allocator unmaps part of an expandable
        segment it waits only for the segment's own stream.
        """
        if self._has_expandable_segments and not torch.cuda.is_current_stream_capturing():
            with self.outside_capture():
                launched = torch.cuda.current_stream(self.device).record_event()
                self.stream.wait_event(launched)
                self.side.wait_event(launched)

    def outside_capture(self) -> AbstractContextManager[None]:
        """Wait for a capture on the pool's streams to end, before launching work on them.

        A lease only stops other threads from capturing. Its own thread may start a capture while a
        second thread runs the backward.
        """
        return capture_lock.outside_capture() if self._capturing_thread else nullcontext()

    def _free_held(self) -> None:
        while self._held:
            free_bytes(self._held.pop())

    def _reacquire(self) -> None:
        before, now = self._counters, memory.counters(self.device)
        self._counters = now
        has_grown = now.device_allocations != before.device_allocations
        may_keep = not has_grown or memory.may_keep(self.device, now.allocated - before.allocated)
        blocks = [block for at, block in self._wanted.items() if at not in self._deferred]
        try:
            if may_keep and self._allocate(blocks, now.device_allocations):
                self._steps += 1
                return
        except BaseException:
            self._free_held()  # `lease` assumes that all of forward's blocks are held, or none
            raise
        # A script that empties the cache every few steps would otherwise never be replayed.
        is_early = self._steps < STEPS_TO_PAY_OFF and now.retries == before.retries
        self._early_evictions = self._early_evictions + 1 if is_early else 0
        self._steps = 0
        self._free_held()
        self._wanted.clear()
        self._deferred.clear()
        for reservation in list(self._reservations):
            reservation.is_evicted |= bool(reservation.large)
            reservation.large.clear()

    def _allocate(self, blocks: Iterable[Block], device_allocations: int | None = None) -> bool:
        """Add exactly these blocks to the held ones. False if the allocator no longer has them.

        `device_allocations` is the allocator's count, if the caller has just read it.
        """
        missing = {block.address: block for block in sorted(blocks)}
        others: list[int] = []
        try:
            with torch.cuda.device(self.device):
                while missing:
                    block = next(iter(missing.values()))
                    address = allocate_bytes(block.size, block.stream)
                    if (found := missing.get(address)) and found.size == block.size:
                        self._held.add(missing.pop(address).address)
                        continue
                    # An eager backward leaves free blocks on the capture stream, and one of those
                    # may be served first. A `cudaMalloc` means that no cached block is left.
                    others.append(address)
                    if len(others) > MAX_OTHER_BLOCKS:
                        return False
                    if address not in self._deferred:
                        count = allocator.counters(self.device).device_allocations
                        if device_allocations not in (None, count):
                            return False
                        device_allocations = count
        except torch.OutOfMemoryError:
            return False
        finally:
            for address in others:
                free_bytes(address)
        return True

    def forget(self, large: list[Block], small: list[Block]) -> None:
        with self.lock:
            for block in large:
                del self._wanted[block.address]
                self._deferred.discard(block.address)
                if block.address in self._held:
                    self._held.remove(block.address)
                    free_bytes(block.address)
            for block in small:
                self._small_bytes -= block.size
                free_bytes(block.address)
            large.clear()
            small.clear()

    def blocks(self) -> list[Block]:
        return allocator.blocks((self.stream.cuda_stream, self.side.cuda_stream))

    @contextmanager
    def claimed_for_capture(self) -> Iterator[bool]:
        """Yields False if another thread holds a lease, since its backward may use the streams."""
        thread = threading.get_ident()
        try:
            with self.lock:
                is_alone = all(lease.thread == thread for lease in list(self._leases))
                self._capturing_thread = thread if is_alone else None
            yield is_alone
        finally:
            self._capturing_thread = None
            self._free_deferred()

    def reserve_free_blocks(
        self, reservation: Reservation, of_forward: Sequence[Block] | None = None
    ) -> bool:
        """Reserve every free block of the streams, since the new graphs may point into any of them.

        The caller must hold a lease. `of_forward` has the blocks that there were before a backward
        was captured.
        """
        free = [block for block in self.blocks() if block.is_free]
        large = [block for block in free if not block.is_small]
        small = [part for block in free if block.is_small for part in _in_small_parts(block)]
        with self.lock:
            now, held_before = allocator.counters(self.device), set(self._held)
            self._counters = now._replace(allocated=now.allocated - self.nbytes)
            if not self._allocate([*large, *small], now.device_allocations):
                for address in self._held - held_before:
                    self._held.remove(address)
                    free_bytes(address)
                return False
            self._held.difference_update(block.address for block in small)
            self._wanted.update((block.address, block) for block in large)
            if of_forward is not None and self._defers_blocks:
                self._deferred.update(_new_segments(large, of_forward))
            self._small_bytes += sum(block.size for block in small)
            reservation.large += large
            reservation.small += small
            self._reservations.add(reservation)
            self._has_expandable_segments |= any(block.is_expandable for block in free)
            fits = memory.may_hold_between_steps(self.device, graph_bytes(self.device))
            self._holds_between_steps = (
                fits and self._early_evictions >= EARLY_EVICTIONS_BEFORE_HOLDING
            )
        return True

    @property
    def nbytes(self) -> int:
        return self._small_bytes + sum(block.size for block in list(self._wanted.values()))


def _new_segments(blocks: Iterable[Block], earlier: Sequence[Block]) -> Iterator[int]:
    """The addresses of the `blocks` that lie in none of the `earlier` ones.

    Blocks of an expandable segment are left out, as the allocator cannot release them separately.
    """
    for block in blocks:
        is_old = any(0 <= block.address - each.address < each.size for each in earlier)
        if not (is_old or block.is_expandable):
            yield block.address


def _in_small_parts(block: Block) -> Iterator[Block]:
    for offset in range(0, block.size, allocator.MAX_SMALL_BYTES):
        size = min(block.size - offset, allocator.MAX_SMALL_BYTES)
        yield block._replace(address=block.address + offset, size=size)


def _pools_of(device: torch.device) -> list[Pool]:
    return [pool for pool in list(_pools.values()) if pool.device == device]


def graph_bytes(device: torch.device) -> int:
    return sum(pool.nbytes for pool in _pools_of(device))


def has_memory_for(device: torch.device, more_bytes: int) -> bool:
    small_bytes = sum(pool._small_bytes for pool in _pools_of(device))
    may_keep_small = memory.may_hold_between_steps(device, small_bytes)
    return may_keep_small and memory.has_memory_for(device, graph_bytes(device) + more_bytes)


def lease_all() -> list[Lease | None]:
    """While the returned leases live, `empty_cache` cannot free any pool's memory."""
    return [pool.lease() for pool in list(_pools.values())]
