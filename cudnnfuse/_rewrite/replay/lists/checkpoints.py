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
    inputs = [operands[at] for at in checkpoint.inputs]
    state = _state_of(generator) if generator else None
    with saved.dropping([*inputs, state], checkpoint.note_saved):
        return block(*operands)


class _Recomputed(Exception):
    """The rest of the block saves nothing, and need not run."""


class _Checkpoint:
    """Repeats a block in backward. It holds no tensor, since it serves every call."""

    def __init__(
        self,
        block: Callable[..., Any],
        operands: Sequence[Any],
        saved: SavedTensors,
        generator: Generator | None,
    ) -> None:
        self._block, self._saved, self._generator = block, saved, generator
        tensors = {at: x for at, x in enumerate(operands) if isinstance(x, Tensor)}
        self._numbers = [None if at in tensors else x for at, x in enumerate(operands)]
        self._with_gradient = {at for at, x in tensors.items() if x.requires_grad}
        # As in stock, the block reads its parameters from the model, even if they have changed.
        positions = {at: saved.position_of(x) for at, x in tensors.items()}
        self._in_model = {at: each for at, each in positions.items() if each is not None}
        self.inputs = [at for at in tensors if at not in self._in_model]  # Forward saves these.
        # Autocast's cache would keep a tensor that the recording has allocated.
        self._modes = Modes.now()._replace(caches_casts=False)
        self._kinds: list[tuple[torch.Size, torch.dtype]] = []  # of the tensors that it saves

    def note_saved(self, tensor: Tensor) -> Callable[..., Tensor]:
        self._kinds.append((tensor.shape, tensor.dtype))
        return partial(self.unpack_hook, len(self._kinds) - 1)

    def unpack_hook(self, index: int, *kept: Any) -> Tensor:
        """Keep the name: `is_recomputing` finds it on the stack, so that statistics move once."""
        found = self._saved.running.recomputed
        if (self, index) not in found:
            found.update(((self, at), x) for at, x in enumerate(self._recompute(*kept)))
        return found.pop((self, index))

    def _recompute(self, *kept: Any) -> list[Tensor]:
        (*inputs, state), model = kept, self._saved.running.state
        tensors = {at: model[position] for at, position in self._in_model.items()}
        tensors.update(zip(self.inputs, inputs, strict=True))
        operands, found = list(self._numbers), list[Tensor]()
        for at, tensor in tensors.items():
            operands[at] = tensor.detach().requires_grad_(at in self._with_gradient)

        def pack(tensor: Tensor) -> None:
            found.append(tensor.detach())
            if len(found) == len(self._kinds):
                raise _Recomputed

        with (
            self._modes.applied(),
            _drawing_from(self._generator, state) if self._generator else nullcontext(),
            saved_tensors_hooks(pack, lambda _: torch.empty(0)),  # Nothing is unpacked.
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
