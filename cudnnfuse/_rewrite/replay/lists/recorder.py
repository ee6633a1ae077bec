"""Writes down what one pass does to memory, while that pass runs as usual.

Each storage becomes a variable. Every tensor and every address in a kernel's operands is written in
terms of those, so views leave no statement behind. Whatever cannot be traced back to an input or to
a recorded allocation makes the recorder give up.
"""

import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._planning import PlanInfo, report
from ...._runtime.cuda.driver import checked
from ...._runtime.cuda.structs import DisplacedAddress, fields_of
from ...._runtime.cuda.tensor_maps import TensorMap
from ...._runtime.recording import Launcher
from ...._torch_private import (
    OwnMode,
    current_own_mode,
    empty_on_gpu,
    is_plain_tensor,
    tree_leaves,
)
from ... import dynamo
from ..capture_memory import Unsuitable
from .source import Geometry, LaunchList, Source, Statement

_REMEMBERED_MAPS = 8  # for one operand; the allocator soon settles on a few addresses
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READ_BY_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Buffer(NamedTuple):
    """A storage, and the tensor on it that a variable of the list holds."""

    name: str
    geometry: Geometry
    storage: weakref.ref[torch.UntypedStorage]
    address: int
    nbytes: int
    is_state: bool  # The model's tensors have the same addresses in every call.

    def is_alive_in_place(self) -> bool:
        storage = self.storage()
        return storage is not None and storage.data_ptr() == self.address


class Recorder(dynamo.DispatchMode, OwnMode):
    skips_launches, paused = False, staticmethod(dynamo.without_dispatch_modes)

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._plans = device, list[PlanInfo]()
        self._refusal = ""  # why the pass cannot have a list
        self._source, self._names = Source(), (f"t{number}" for number in count())
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self._starts: list[int] = []
        self._by_address: list[Buffer] = []
        self._named: set[str] = set()  # by the statement that is being written
        self._workspace_bytes, self._checked = 0, self._source.constant(checked)
        self._gpu: Any = None
        self._returned_views: dict[object, str] | None = None  # while the result is being written

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            report.diverted(lambda: current_own_mode() is self) as self._plans,
            dynamo.under_dispatch_modes([self]),
        ):
            yield
        report.note(self._plans)

    def note_input(self, tensor: Tensor, place: str, is_state: bool = False) -> None:
        """`place` is the expression with which the list gets the tensor."""
        with self._writing():
            name = self._new_buffer(tensor, is_state).name
            self._add(f"{name} = {place}", allocates=name)

    def note_statement(self, text: str) -> None:
        self._add(text)

    def buffers(self) -> list[Buffer]:
        return list(self._buffers.values())

    def buffer_of(self, tensor: Tensor) -> Buffer:
        if not is_plain_tensor(tensor) or tensor.is_conj() or tensor.is_neg():
            raise Unsuitable("it holds a tensor whose values are not those in its storage")
        buffer = self._buffers.get(tensor.untyped_storage())
        if buffer is None or not buffer.is_alive_in_place():
            raise Unsuitable("it uses memory that it has neither been given nor allocated")
        return buffer

    def note_allocation(self, tensor: Tensor) -> None:
        with self._writing():
            self._allocate(tensor)

    def note_call(self, function: Callable[..., object], *args: Any) -> None:
        with self._writing():
            self._add(self._call(function, args, {}))

    def note_launch(self, launcher: Launcher, operands: Sequence[Any]) -> None:
        """The operands stay packed, and the list overwrites only their addresses."""
        with self._writing():
            packed = array("B", launcher.packer.pack(0, *operands))
            data = memoryview(packed)
            words = self._source.constant(data[: len(data) // 8 * 8].cast("Q"))
            lines = [f"{words}[0] = workspace"] if launcher.workspace_bytes else []
            fields = islice(fields_of(launcher.packer), 1, None)
            for (code, offset), value in zip(fields, operands, strict=True):
                if isinstance(value, TensorMap) and (address := self._address(value.address)):
                    encode = self._source.constant(lru_cache(_REMEMBERED_MAPS)(value.encode))
                    field = self._source.constant(data[offset : offset + len(value)])
                    lines.append(f"{field}[:] = {encode}({address})")
                elif code == "P" and value and (address := self._address(value)):
                    lines.append(f"{words}[{offset // 8}] = {address}")
                elif code in "Qq" and self._buffer_at(value):
                    raise Unsuitable("a kernel takes an address that is declared as a number")
            for call in map(self._source.constant, launcher.bound_to(packed)):
                lines.append(f"if (status := {call}())[0]: {self._checked}(status)")
            self._workspace_bytes = max(self._workspace_bytes, launcher.workspace_bytes)
            self._gpu = launcher.gpu
            self._add("\n".join(lines))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **kwargs or {})
        with self._writing():
            self._note_operator(op, args, kwargs or {}, result)
        return result

    def _note_operator(self, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if torch.Tag.inplace_view in op.tags or any(each.is_meta for each in tensors):
            return
        if _READ_BY_THE_HOST.intersection(op.tags):
            raise Unsuitable(f"the host reads the result of `{op}`")
        if op.overloadpacket.__name__ in _ALLOCATIONS and op.namespace == "aten":
            return self._allocate(result)
        call = self._call(op, args, kwargs)
        if not all(map(is_plain_tensor, tensors)):
            raise Unsuitable(f"`{op}` yields a tensor that has no plain storage")
        if any(map(self._is_new, tensors)):
            self._add(f"{self._targets(result)} = {call}")
        elif dynamo.may_hide_writes(op) or not tensors:
            self._add(call)

    def finish(self, parameters: Sequence[str], result: object) -> LaunchList:
        """The list that returns `result`. It raises `Unsuitable` if the recorder has given up."""
        if self._refusal:
            raise Unsuitable(self._refusal)
        source = self._source
        if self._workspace_bytes:  # The launches are in one stream, so they take turns with it.
            allocate = partial(self._gpu.empty, (self._workspace_bytes,), (1,), torch.uint8)
            text = f"scratch = {source.constant(allocate)}()\nworkspace = scratch.data_ptr()"
            source.statements.insert(0, Statement(text, frozenset()))
        self._returned_views = {}
        returned = Statement(self._expression(result), frozenset(self._named))
        return LaunchList(
            source.compiled(parameters, returned), self._device, self._gpu, self._plans
        )

    def _expression(self, value: object) -> str:
        """For a tensor, a buffer, a constant, or containers of those."""
        if isinstance(value, Buffer):
            self._named.add(value.name)
            return value.name
        if isinstance(value, Tensor):
            buffer, geometry = self.buffer_of(value), Geometry.of(value)
            self._named.add(buffer.name)
            if geometry == buffer.geometry:
                return buffer.name
            view_of = geometry.relative_to(buffer.geometry).view_of
            return self._once(f"{self._source.constant(view_of)}({buffer.name})", buffer, geometry)
        if isinstance(value, dict):
            items = (f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            return f"[{', '.join(map(self._expression, value))}]"
        return (
            repr(value) if type(value) in (int, bool, type(None)) else self._source.constant(value)
        )

    def _once(self, view: str, buffer: Buffer, geometry: Geometry) -> str:
        """Gives a view that is returned twice one name, so that both results are one object.

        Autograd copies a gradient that two parameters share only if it sees the same object twice.
        """
        if (views := self._returned_views) is None:
            return view
        if (key := (buffer.name, geometry)) in views:
            return views[key]
        views[key] = next(self._names)
        return f"({views[key]} := {view})"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Notes why a statement cannot be recorded, and lets the real pass go on."""
        try:
            yield
        except Unsuitable as error:
            self._refusal = self._refusal or str(error)
        finally:
            self._named = set()

    def _add(self, text: str, allocates: str = "") -> None:
        self._source.statements.append(Statement(text, frozenset(self._named), allocates))

    def _call(self, function: object, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        keywords = (f"{name}={self._expression(value)}" for name, value in kwargs.items())
        operands = ", ".join([*map(self._expression, args), *keywords])
        return f"{self._source.constant(function)}({operands})"

    def _is_new(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage() not in self._buffers

    def _targets(self, result: Any) -> str:
        if isinstance(result, tuple | list):
            return f"[{', '.join(map(self._targets, result))}]"
        name = self._new_buffer(result).name if self._is_new(result) else next(self._names)
        self._named.add(name)
        return name

    def _allocate(self, tensor: Tensor) -> None:
        name = self._new_buffer(tensor).name
        empty = empty_on_gpu if tensor.is_cuda else partial(_empty_on, tensor.device)
        allocate = partial(empty, tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self._add(f"{name} = {self._source.constant(allocate)}()", allocates=name)

    def _new_buffer(self, tensor: Tensor, is_state: bool = False) -> Buffer:
        if not is_plain_tensor(tensor):
            raise Unsuitable("it holds a tensor that has no plain storage")
        storage = tensor.untyped_storage()
        place = weakref.ref(storage), storage.data_ptr(), storage.nbytes()
        buffer = Buffer(next(self._names), Geometry.of(tensor), *place, is_state)
        self._buffers[storage] = buffer
        self._named.add(buffer.name)
        if buffer.nbytes:
            self._place(buffer)
        return buffer

    def _place(self, buffer: Buffer) -> None:
        """Index the buffer by address, in place of any freed buffers that began within it."""
        start, end = (bisect_left(self._starts, buffer.address + n) for n in (0, buffer.nbytes))
        others = filter(None, (self._buffer_at(buffer.address), *self._by_address[start:end]))
        if any(
            each.is_alive_in_place() and not (each.is_state and buffer.is_state) for each in others
        ):
            raise Unsuitable("two of its inputs share memory, and may not in another call")
        self._starts[start:end], self._by_address[start:end] = [buffer.address], [buffer]

    def _buffer_at(self, address: int) -> Buffer | None:
        if not (at := bisect_right(self._starts, address)):
            return None
        buffer = self._by_address[at - 1]
        return (
            buffer
            if address < buffer.address + buffer.nbytes and buffer.is_alive_in_place()
            else None
        )

    def _address(self, address: int) -> str:
        """An expression for the address in a later call. It is empty if that is the same."""
        inside = address.inside if isinstance(address, DisplacedAddress) else address
        if (buffer := self._buffer_at(inside)) is None:
            raise Unsuitable("a kernel uses memory that it has neither been given nor allocated")
        if buffer.is_state:
            return ""
        self._named.add(buffer.name)
        offset = address - buffer.address - buffer.geometry.offset_bytes
        return f"{buffer.name}.data_ptr()" + (f" + {offset}" if offset else "")


def _empty_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
