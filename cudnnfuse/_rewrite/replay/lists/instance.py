"""A segment recorded for one set of shapes and addresses: its autograd graph, and its lists."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._autograd import held_by_ops, history
from ...._kernels.copies import copy_all
from ...._torch_private import version_of
from .. import bridge
from ..capture_memory import Unsuitable
from ..inputs import is_aligned, with_own_memory
from ..recorded import MAX_KINDS_OF_BACKWARD, RecordedCall, differentiate, sources_of
from ..requests import Grads, ObservedBackward, Request
from ..saved import Saved, changed_in_place
from ..saved_forward import FREED, SavedForward
from ..signature import Signature
from . import checkpoints
from .kept import Bindings, KeptTensors, release_storage
from .recorder import Recorder
from .source import LaunchList

# A call keeps the tensors of its unused results for as long as any of its results has a history.
# So a loop that sums its losses without detaching them would pile those up.
MAX_UNFINISHED_CALLS = 3


class Backward(NamedTuple):
    run: LaunchList
    reads: frozenset[int]  # the parameters and buffers that it needs, by position
    reads_kept: frozenset[int | None]
    frees: list[int]  # the kept tensors that no other backward of the call can need


class ListInstance(RecordedCall):
    def __init__(
        self, inputs: Sequence[Any], signature: Signature, observed: ObservedBackward
    ) -> None:
        super().__init__(inputs, signature.arguments, observed)
        self.signature, self.addresses = signature, signature.addresses(inputs)
        self.refusal, self.runs = "", 0
        self.backwards: dict[Request, Backward | None] = {}
        self.lock = threading.RLock()  # Its autograd graph serves one backward at a time.
        self._forward: LaunchList | None = None
        # The calls that have had a backward, and still hold tensors for another.
        self.after_backward: weakref.WeakSet[SavedForward] = weakref.WeakSet()

    def record(self, function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        """Run the call. It computes on copies of its arguments, so that no two share memory."""
        own, saved = self.static_inputs, self.saved_tensors
        recorder = Recorder(self.signature.device)
        own.copy_in(inputs)
        for at, leaf in own.leaves.items():
            recorder.note_input(leaf, f"inputs[{at}]", is_state=at in own.state)
        try:
            with saved.noting(), checkpoints.recording(saved), recorder.recording():
                results = list(function(*own.values))
        finally:
            torch.clear_autocast_cache()  # which would keep the casts of our own leaves
        self._note_results(results)
        self.note_writes(inputs)
        results = [x.detach().clone() if isinstance(x, Tensor) else x for x in self.results]
        try:
            kept = self._finish_forward(recorder)
        except Unsuitable as error:  # The autograd graph then keeps this call's memory itself.
            self.refusal, self.bindings, kept = str(error), Bindings(recorder, (), ()), []
        forward = _KeptForward(self, inputs, list(kept), {}) if self.live else None
        # Only the recording shows whether one node would be noticed, and this call has run by now.
        node_per_output = bridge.would_be_noticed(self, inputs)
        return bridge.connected(self, inputs, results, forward, node_per_output)

    def _finish_forward(self, recorder: Recorder) -> list[Tensor]:
        held = held_by_ops(history.nodes_behind(self.outputs))
        self.bindings = bindings = Bindings(recorder, self.saved_tensors.all, held)
        self._forward = recorder.finish(["inputs"], [self.results, list(bindings.indices)])
        tensors = {at: x for at, x in enumerate(self.results) if isinstance(x, Tensor)}

        def indices_of(named: dict[int, Tensor]) -> dict[int, int]:
            buffers = {at: recorder.buffer_of(x) for at, x in named.items()}
            return {at: bindings.indices[x] for at, x in buffers.items() if x in bindings.indices}

        self._kept_arguments = indices_of(self.static_inputs.buffers)
        self._kept_results, self._tensor_results = indices_of(tensors), list(tensors)
        self._recorded_storages = [each.storage for each in recorder.buffers() if not each.is_state]
        kept = bindings.take_ownership()
        release_storage([*tensors.values(), *self.static_inputs.tensors_of_arguments()])
        return kept

    def is_ready(self) -> bool:
        """False until the recorded call's memory is freed, which shows that all of it is bound."""
        if (
            self._forward
            and self._recorded_storages
            and not any(each() for each in self._recorded_storages)
        ):
            self._recorded_storages = []
        is_recorded = self._forward is not None and not self._recorded_storages
        return is_recorded and len(self.after_backward) < MAX_UNFINISHED_CALLS

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        assert self._forward is not None
        self.runs += 1
        results, kept = self._forward(inputs)
        self.note_writes(inputs)
        # Each result gets a version counter of its own, and its history stays off the kept tensors.
        for at in self._tensor_results:
            results[at] = results[at].data
        if not self.live:
            return bridge.connected(self, inputs, results, None)
        for at, index in self._kept_arguments.items():
            kept[index] = inputs[at].detach()
        shared = {index: [kept[index]] for index in self._kept_arguments.values()}
        for at, index in self._kept_results.items():
            shared.setdefault(index, []).append(results[at].detach())
        return bridge.connected(self, inputs, results, _KeptForward(self, inputs, kept, shared))

    def is_of_argument(self, index: int) -> bool:
        return index in self._kept_arguments.values()

    def gradients(self, seeds: Grads, unrequested: frozenset[int]) -> Grads:
        """The gradients of grouped casts get their weights' dtype and layout together."""
        grads = list(differentiate(self.outputs, self._ends, seeds, unrequested))
        targets, sources = [], []
        for at, grad in enumerate(grads):
            if grad is not None and self._ends[at] is not self.leaves[at]:
                shape, strides, dtype = self._layout_of_gradient(at, grad)
                grads[at] = target = grad.new_empty_strided(shape, strides, dtype=dtype)
                targets.append(target)
                sources.append(grad)
        copy_all(targets, sources)
        return grads


class _KeptForward(SavedForward):
    instance: ListInstance
    frees_in_parts = True

    def __init__(
        self,
        instance: ListInstance,
        inputs: Sequence[Any],
        kept: KeptTensors,
        shared: dict[int, list[Tensor]],
    ) -> None:
        """`shared` has the arguments and results on each kept storage, which a user may change."""
        super().__init__(instance, inputs)
        self._kept = kept
        self._shared = {at: [(x, version_of(x)) for x in each] for at, each in shared.items()}

    def _changed(self, index: int | None) -> tuple[Tensor, int] | None:
        pairs = self._shared.get(index, ()) if index is not None else ()
        return next(((x, then) for x, then in pairs if version_of(x) != then), None)

    def replay_backward(self, request: Request, grads: Grads) -> Grads | None:
        instance, kind = self.instance, request._replace(is_last=False)
        instance.after_backward.add(self)
        if instance.refusal or instance.signature.addresses(self._state) != instance.addresses:
            return None
        if kind not in instance.backwards and len(instance.backwards) < MAX_KINDS_OF_BACKWARD:
            return self._record_backward(request, grads)
        backward, kept = instance.backwards.get(kind), list(self._kept)
        if (
            backward is None
            or not backward.reads.isdisjoint(self._overwritten())
            or any(map(self._changed, backward.reads_kept.intersection(self._shared)))
            or any(kept[at] is None for at in backward.reads_kept if at is not None)
        ):
            return None
        if request.is_last:
            self._free(backward.frees)
        seeds = [x if x is None or is_aligned(x) else with_own_memory(x) for x in grads]
        found: Grads = backward.run(self._state, kept, seeds)
        return found

    def _free(self, indices: list[int]) -> None:
        for index in indices:
            self._kept[index] = None
            self._shared.pop(index, None)

    def _record_backward(self, request: Request, grads: Grads) -> Grads:
        instance, bindings = self.instance, self.instance.bindings
        seeds = [x if x is None else with_own_memory(x) for x in grads]
        recorder = self._recorder_for(seeds)
        with (
            self._in_eager_backward(),
            self._reading_the_model(),
            instance.saved_tensors.watched() as read,
            bindings.freeing(self._kept, read, instance.outputs)
            if request.is_last
            else nullcontext(),
            recorder.recording(),
        ):
            found = instance.gradients(seeds, request.unrequested)
        try:
            run = recorder.finish(["inputs", "kept", "seeds"], found)
            needs = sources_of(read), frozenset(map(bindings.index_of, read))
            backward = Backward(run, *needs, bindings.last_read_by(read))
        except Unsuitable:
            backward = None
        instance.backwards[request._replace(is_last=False)] = backward
        return found

    def _recorder_for(self, seeds: Grads) -> Recorder:
        recorder = Recorder(self.instance.signature.device)
        for at, leaf in self.instance.static_inputs.state.items():
            for tensor in (leaf, self._state[at]):
                recorder.note_input(tensor, f"inputs[{at}]", is_state=True)
        for name, tensors in (("kept", self._kept), ("seeds", seeds)):
            for at, each in enumerate(tensors):
                if each is not None:
                    recorder.note_input(each, f"{name}[{at}]")
        recorder.note_statement("kept.clear()")  # Each is then freed after its last use.
        return recorder

    @contextmanager
    def _in_eager_backward(self) -> Iterator[None]:
        self.instance.after_backward.add(self)
        with self.instance.lock, self.instance.bindings.bound_to(self._kept):
            yield

    def _read_own(self, saved: Saved) -> Tensor:
        if (index := self.instance.bindings.index_of(saved)) is None:
            return saved.tensor
        if self._kept[index] is None:
            raise RuntimeError(FREED)
        # An op can tell for itself whether it needs its input, but not that its output has changed.
        is_ignored = history.ignores_versions.get() and self.instance.is_of_argument(index)
        if (changed := self._changed(index)) and not is_ignored:
            raise changed_in_place(*changed)
        return saved.tensor
