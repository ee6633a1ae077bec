"""What a replayer counts for `status`, and its reasons for running a call eagerly."""

from dataclasses import dataclass

import torch

from ..._torch_private import has_saved_tensor_hooks, is_inside_backward

TURNED_OFF = "replay is turned off"
CHECKPOINT = "it holds a checkpoint, so it gets launch lists at most"
TOO_SHORT = "it has too few operations to repay the copies into and out of a CUDA graph"
NOT_PLAIN = "an argument is a tensor subclass, or is misaligned and meets a dropout"
OTHER_ALLOCATOR = "memory does not come from torch's own allocator"
WARMING_UP = "a call is captured only once the same shapes have come several times"
UNSTEADY = "the weights' addresses, a number or a setting keeps changing from call to call"
IN_USE = "its graphs still hold an earlier forward, whose backward has not run"
EVICTED = "the allocator has taken its memory back, so it must be captured again"
GPU_BOUND = "the host launches its kernels far faster than the GPU runs them, so it would not gain"
NO_MEMORY = "too little GPU memory is free for its graphs"
TOO_MANY_SHAPES = "it already has graphs for as many shapes as it may keep"
NEVER_PAID = "its graphs were dropped again and again before they had paid off"
ALIASED = "an argument shares memory with one of the model's parameters or buffers"
OBSERVED = "a replay would pass gradients to hooks or inputs that stock's backward does not reach"


@dataclass
class Tally:
    """The counts of one graph segment."""

    captures: int = 0
    replays: int = 0
    why_not: str = ""  # why the last call was not replayed; empty if it was


def why_not_now() -> str:
    """The state of this thread that forbids a replay, given that one does."""
    if is_inside_backward():
        return "it ran inside backward, as a checkpoint's recomputation does"
    if has_saved_tensor_hooks():
        return "it ran under hooks on saved tensors, as in a checkpoint"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    if torch.cuda.is_current_stream_capturing():
        return "the program is capturing a CUDA graph of its own"
    return "it ran under a dispatch mode or a torch.func transform"
