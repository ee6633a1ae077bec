"""Compiles a new region's kernels in parallel, which its first call would compile one by one.

Only running the region tells which kernels it needs. So it first runs forward and backward with
every launch skipped: tensors are allocated and nothing is computed. Each kernel that is not in the
cache starts to compile in the background. A wrong guess costs a compilation and changes no result.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from .._planning import current_settings, report
from .._runtime.cuda import compiler
from .._runtime.cuda.driver import is_nvidia
from .._torch_private import OwnMode, current_own_mode, tree_map_only
from . import dynamo
from .call_stack import with_large_chunk
from .ir import effects, nodes
from .modes import Modes
from .replay.inputs import StaticInputs
from .replay.signature import may_replay_now

MIN_OPERATIONS = 32  # a smaller region has too few kernels to gain
MAX_LAUNCHES_IF_WARM = 24  # If so many need no compilation, the cache is taken to have the rest.

_log = logging.getLogger("cudnnfuse")


def is_worthwhile(graph: Graph) -> bool:
    """For a graph that has not been lowered. It must do nothing but compute on tensors."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    tensors = nodes.tensors_in([dynamo.example(x) for x in graph.find_nodes(op="placeholder")])
    others = (x for x in calls if not (dynamo.switches_mode(x) or dynamo.is_usage_log(x)))
    return (
        len(calls) >= MIN_OPERATIONS
        and any(is_nvidia(tensor.device) for tensor in tensors)
        and all(map(dynamo.stands_for_plain_tensor, tensors))
        and not any(
            effects.has_hidden_effects(x) or effects.of(x).is_collective or dynamo.is_checkpoint(x)
            for x in others
        )
    )


def before_first_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose first call starts to compile its kernels before it runs."""
    is_first = threading.Lock()

    def run(*inputs: Any) -> Any:
        if is_first.acquire(blocking=False):
            with_large_chunk(lambda: _start_compilations(function, inputs))
        return function(*inputs)

    return run


def _start_compilations(function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    if current_settings().backend not in ("auto", "cuda") or not may_replay_now():
        return
    mode, before = _SkipLaunches(), Modes.now()
    try:
        torch.set_autocast_cache_enabled(False)  # It would keep casts that have no values.
        own = StaticInputs(inputs, arguments=())
        with (
            report.diverted(lambda: current_own_mode() is mode),
            dynamo.under_dispatch_modes([mode]),
        ):
            outputs = [x for x in function(*own.values) if getattr(x, "grad_fn", None) is not None]
            if outputs:
                leaves = [leaf for leaf in own.leaves.values() if leaf.requires_grad]
                grads = list(map(torch.empty_like, outputs))
                with torch.autocast(outputs[0].device.type, enabled=False):
                    torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
    except Exception as error:  # If the error is the model's own, the real call raises it.
        _log.debug("the search for kernels to compile has ended early: %s", error)
    finally:
        before.restore()


class _SkipLaunches(dynamo.DispatchMode, OwnMode):
    """Views are made as usual. Any other operator only allocates the results that it would have."""

    skips_launches, paused = True, staticmethod(dynamo.without_dispatch_modes)

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode, self._launches = dynamo.new_fake_mode(), 0
        self._compilations = compiler.pending_compilations()

    def note_allocation(self, tensor: Tensor) -> None:
        pass

    def note_launch(self, launcher: object, operands: Sequence[Any]) -> None:
        self._launches += 1
        is_warm = compiler.pending_compilations() <= self._compilations
        if is_warm and self._launches > MAX_LAUNCHES_IF_WARM:
            raise RuntimeError("the kernels are already compiled")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":
            raise RuntimeError(f"`{op}` may do more than compute")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        with self._fake_mode:
            fake_args, fake_kwargs = tree_map_only(Tensor, _empty_like, (args, kwargs))
            result = op(*fake_args, **fake_kwargs)
        if dynamo.may_hide_writes(op) and isinstance(result, Tensor):
            return kwargs.get("out", args[0])
        return tree_map_only(Tensor, _empty_like, result)


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
