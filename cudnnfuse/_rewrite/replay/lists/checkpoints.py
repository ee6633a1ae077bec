"""A checkpoint in a call that is being recorded, whose recomputation joins the backward's list.

Torch's checkpoint cannot serve there. It moves the generator's state without the dispatcher, so the
list would miss that. And it keeps records of each backward for as long as the autograd graph lives,
whereas a recorded graph serves any number of calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from ...._runtime.recording import current_recorder
from ...modes import Modes
from ..saved import SavedTensors

_saved: ContextVar[SavedTensors | None] = ContextVar("saved", default=None)


@contextmanager
def recording(saved: SavedTensors) -> Iterator[None]:
    """Wrap the recorded forward in this. `saved` gets the inputs of its checkpoints."""
    token = _saved.set(saved)
    try:
        yield
    finally:
        _saved.reset(token)


def is_recording() -> bool:
    return _saved.get() is not None


def run(block: Callable[..., Any], operands: Sequence[Any], draws_on: torch.device | None) -> Any:
    """`draws_on` is the device whose random numbers the recomputation must draw again."""
    saved = _saved.get()
    assert saved is not None
    generator = _default_generator(draws_on) if draws_on else None
    checkpoint = _Checkpoint(block, operands, saved, generator)
    inputs = [operands[at] for at in checkpoint.needs_gradient]
    state = _state_of(generator) if generator else None
    with saved.dropping([*inputs, state], checkpoint.note_saved):
        return block(*operands)


class _Recomputed(Exception):
    """The rest of the block saves nothing, and need not run."""


class _Checkpoint:
    """It holds none of the call's own tensors, since each call has others."""

    def __init__(
        self,
        block: Callable[..., Any],
        operands: Sequence[Any],
        saved: SavedTensors,
        generator: Generator | None,
    ) -> None:
        self._block, self._saved, self._generator = block, saved, generator
        # As in stock, the block reads its parameters from the model, even if they have changed.
        self.needs_gradient = {  # for each other tensor, by position
            at: x.requires_grad
            for at, x in enumerate(operands)
            if isinstance(x, Tensor) and not saved.is_state(x)
        }
        self._others = [None if at in self.needs_gradient else x for at, x in enumerate(operands)]
        self._modes = Modes.now()._replace(caches_casts=False)  # A cached cast outlives the list.
        self._kinds: list[tuple[torch.Size, torch.dtype]] = []  # of the tensors that it saves

    def note_saved(self, tensor: Tensor) -> Callable[..., Tensor]:
        self._kinds.append((tensor.shape, tensor.dtype))
        return partial(self.unpack_hook, len(self._kinds) - 1)

    def unpack_hook(self, index: int, *kept: Any) -> Tensor:
        """`is_recomputing` knows a checkpoint by this name."""
        found = self._saved.recomputed
        if (self, index) not in found:
            found.update(((self, at), x) for at, x in enumerate(self._recompute(*kept)))
        return found.pop((self, index))

    def _recompute(self, *kept: Any) -> list[Tensor]:
        *inputs, state = kept
        operands, found = list(self._others), list[Tensor]()
        for (at, needs_gradient), input in zip(self.needs_gradient.items(), inputs, strict=True):
            operands[at] = input.detach().requires_grad_(needs_gradient)

        def pack(tensor: Tensor) -> None:
            found.append(tensor.detach())
            if len(found) == len(self._kinds):
                raise _Recomputed

        with (
            self._modes.applied(),
            _drawing_from(self._generator, state) if self._generator else nullcontext(),
            saved_tensors_hooks(pack, lambda _: torch.empty(0)),  # This graph never runs.
            suppress(_Recomputed),
        ):
            self._block(*operands)
        if [(each.shape, each.dtype) for each in found] != self._kinds:
            raise CheckpointError("a recomputed block saved other tensors than it first did")
        return found


def _default_generator(device: torch.device) -> Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


@contextmanager
def _drawing_from(generator: Generator, state: Tensor) -> Iterator[None]:
    earlier = _state_of(generator)
    _set_state(generator, state)
    try:
        yield
    finally:
        _set_state(generator, earlier)


def _state_of(generator: Generator) -> Tensor:
    state = generator.get_state()
    if recorder := current_recorder():
        recorder.note_allocation(state)
        recorder.note_call(lambda into: into.copy_(generator.get_state()), state)
    return state


def _set_state(generator: Generator, state: Tensor) -> None:
    generator.set_state(state)
    if recorder := current_recorder():
        recorder.note_call(generator.set_state, state)
