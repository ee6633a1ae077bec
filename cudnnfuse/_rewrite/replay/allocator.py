"""What replay asks of torch's caching allocator."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch_private import storage_at

MAX_SMALL_BYTES = 1 << 20  # the allocator serves requests up to this size from separate segments


class Block(NamedTuple):
    stream: int  # only allocations on this stream are served from the block
    address: int
    size: int
    is_free: bool
    is_small: bool
    is_expandable: bool


class Counters(NamedTuple):
    allocated: int
    allocated_large: int
    peak: int
    device_allocations: int
    device_frees: int
    retries: int  # times that the allocator ran out of memory and emptied its cache
    splits_large_blocks: bool


def is_native() -> bool:
    """False for cudaMallocAsync and for pluggable allocators, which have no blocks to inspect."""
    return torch.cuda.get_allocator_backend() == "native"


def counters(device: torch.device) -> Counters:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allocated = stats["allocated_bytes"]
    return Counters(
        allocated=allocated["all"]["current"],
        allocated_large=allocated["large_pool"]["current"],
        peak=allocated["all"]["peak"],
        device_allocations=stats["num_device_alloc"],
        device_frees=stats["num_device_free"],
        retries=stats["num_alloc_retries"],
        splits_large_blocks=stats["max_split_size"] < 0,
    )


def blocks(streams: Collection[int]) -> list[Block]:
    """The blocks of these streams in the allocator's default pool."""
    return [
        Block(
            segment["stream"],
            block["address"],
            block["size"],
            is_free=block["state"] == "inactive",
            is_small=segment["segment_type"] == "small",
            is_expandable=segment["is_expandable"],
        )
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] in streams and not any(segment["segment_pool_id"])
        for block in segment["blocks"]
    ]


def address_of(tensor: Tensor) -> int:
    """The address of the tensor's storage, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def non_owning(tensor: Tensor) -> Tensor:
    """A tensor on the same memory, which does not keep that memory allocated."""
    owner = tensor.untyped_storage()
    storage = storage_at(owner.data_ptr(), tensor.device, owner.nbytes())
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(storage, *place)
