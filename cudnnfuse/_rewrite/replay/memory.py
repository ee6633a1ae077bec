"""Decides how much memory the graphs of one GPU may take.

A replayed step needs more memory than an eager one, so there are graphs only where plenty is left.
"""

from collections import defaultdict

import torch

from . import allocator

# These are shares of what the process can get.
MAX_GRAPH_FRACTION = 0.25
MAX_TOTAL_FRACTION = 0.8  # the graphs, and on top of them the most that the job has ever needed
MAX_RETAINED_FRACTION = 0.1  # graph memory that the allocator cannot take back

_peaks: defaultdict[torch.device, int] = defaultdict(int)


def counters(device: torch.device) -> allocator.Counters:
    """Also remembers the peak, because the user may reset torch's record of it at any time."""
    found = allocator.counters(device)
    _peaks[device] = max(_peaks[device], found.peak)
    return found


def peak(device: torch.device) -> int:
    return _peaks[device]


def capacity(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed)


def has_memory_for(device: torch.device, graph_bytes: int) -> bool:
    most = capacity(device)
    needed = graph_bytes + _peaks[device]
    return graph_bytes <= MAX_GRAPH_FRACTION * most and needed <= MAX_TOTAL_FRACTION * most


def may_keep(device: torch.device, grown_bytes: int) -> bool:
    """True if existing graphs still fit after the job has grown. The peak already counts them."""
    return _peaks[device] + max(grown_bytes, 0) <= MAX_TOTAL_FRACTION * capacity(device)


def may_hold_between_steps(device: torch.device, nbytes: int) -> bool:
    return nbytes <= MAX_RETAINED_FRACTION * capacity(device)
