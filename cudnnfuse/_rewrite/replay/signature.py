"""What tells a segment's calls apart, beyond what Dynamo's guards have checked."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph

from ..._planning import current_settings
from ..._torch_private import (
    current_own_mode,
    current_stream,
    has_saved_tensor_hooks,
    is_ordinary_call,
    kernel_settings,
)
from .. import dynamo
from ..ir.nodes import tensors_in
from .inputs import has_cached_cast, is_aligned, take_ownership

MIN_OPERATIONS = 8  # fewer launches cost less than the work around a replay
OPERATIONS = "cudnnfuse_operations"  # in a checkpoint's `meta`, the count for its block


class Key(NamedTuple):
    """All that a recording holds fixed, but the arguments' shapes."""

    addresses: tuple[int, ...]
    numbers: Hashable
    settings: Hashable


class Signature:
    """A segment's inputs by position: the call's tensors, numbers, and the model's tensors."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        inputs, self.device = list(enumerate(graph.find_nodes(op="placeholder"))), device
        self.arguments = [at for at, node in inputs if dynamo.is_call_input(node)]
        self._numbers = [at for at, node in inputs if not isinstance(dynamo.example(node), Tensor)]
        self.state = sorted({at for at, _ in inputs} - {*self.arguments, *self._numbers})

    def is_plain(self, inputs: Sequence[Any], needs_alignment: bool) -> bool:
        arguments = [inputs[at] for at in self.arguments]
        return (
            all(type(x) in (Tensor, nn.Parameter) for x in arguments)
            and all(isinstance(inputs[at], int | float) for at in self._numbers)
            and (not needs_alignment or all(map(is_aligned, arguments)))
        )

    def addresses(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, map(inputs.__getitem__, self.state)))

    def key(self, inputs: Sequence[Any]) -> Key:
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
        return Key(
            self.addresses(inputs),
            tuple([inputs[at] for at in self._numbers]),
            (current_stream(self.device.index), modes, current_settings(), kernel_settings()),
        )

    def shapes(self, inputs: Sequence[Any]) -> Hashable:
        return tuple(
            [
                (x.shape, x.stride(), x.dtype, x.requires_grad, has_cached_cast(x))
                for x in map(inputs.__getitem__, self.arguments)
            ]
        )


def device_of(graph: Graph) -> torch.device | None:
    return next((x.device for node in graph.nodes for x in tensors_in(dynamo.example(node))), None)


def count_operations(graph: Graph) -> int:
    calls = (node for node in graph.nodes if node.op.startswith("call_"))
    return sum(node.meta.get(OPERATIONS, 1) for node in calls if node.target is not take_ownership)


def is_short(graph: Graph) -> bool:
    return count_operations(graph) < MIN_OPERATIONS


def may_replay_now() -> bool:
    """Hooks on saved tensors belong to a checkpoint or to offloading, which save memory."""
    return is_ordinary_call() and not (
        has_saved_tensor_hooks()
        or current_own_mode()
        or torch.is_anomaly_enabled()
        or torch.cuda.is_current_stream_capturing()
    )
