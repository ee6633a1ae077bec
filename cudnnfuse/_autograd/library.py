"""The one `torch.library` adapter: an op's two passes as a pair of pure operators."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .._ops.common.op import Op, PureOp, Tensors
from .._planning import Settings, current_settings
from .._runtime import source
from . import function

REVISION = source.digest("**/*.py", "**/*.cuh")[:8]
"""torch.compile's disk caches key on a graph's text, not on the code behind its operators, and
would reuse what an earlier release compiled. So every graph that gets cached contains this hash."""

# Backward must run under the settings that its forward saw. They are kept outside the graph, since
# a constant would go stale and a CPU tensor would keep the operator out of Inductor's CUDA graphs.
_settings: WeakKeyDictionary[UntypedStorage, Settings] = WeakKeyDictionary()


class Registered:
    """Defines `cudnnfuse::{name}` and `cudnnfuse::{name}_backward`."""

    def __init__(self, name: str, kind: Callable[..., PureOp], first_saved: int) -> None:
        """`first_saved` is the index, among forward's results, of the first saved tensor."""

        @lru_cache(maxsize=1024)
        def parse(text: str) -> PureOp:
            return kind(*_frozen(json.loads(text))[1])

        def forward(tensors: Sequence[Tensor | None], op: str) -> list[Tensor]:
            settings = current_settings()
            results = parse(op).forward(tensors, settings)
            _settings[results[first_saved].untyped_storage()] = settings
            return results

        def backward(
            grads: Sequence[Tensor], saved: Sequence[Tensor | None], op: str
        ) -> list[Tensor]:
            assert saved[0] is not None
            # If a saved-tensor hook has moved the tensor, the current settings are used.
            settings = _settings.get(saved[0].untyped_storage()) or current_settings()
            return parse(op).backward(grads, saved, settings)

        define: Any = torch.library.custom_op
        self.forward = define(f"cudnnfuse::{name}", forward, mutates_args=())
        self.backward = define(f"cudnnfuse::{name}_backward", backward, mutates_args=())
        self.forward.register_fake(lambda tensors, op: parse(op).empty_forward(tensors))
        self.backward.register_fake(lambda grads, saved, op: parse(op).empty_backward(grads, saved))

    def run(
        self, op: Op, operands: Tensors, pure: PureOp, tensors: Tensors
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """`function.run`, with `pure` on `tensors` in place of plans, and all its results."""
        text, results = describe(pure), []

        def forward(_: Tensors) -> list[Tensor]:
            results.extend(self.forward(list(tensors), text))
            return results

        def backward(grads: Sequence[Tensor], saved: Tensors) -> Any:
            return self.backward(list(grads), list(saved), text)

        return function.run(op, operands, function.Passes(forward, backward)), results


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def describe(pure: PureOp) -> str:
    return json.dumps([REVISION, pure])
