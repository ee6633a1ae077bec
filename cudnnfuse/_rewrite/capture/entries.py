"""The instance attributes that route a module's calls to us. Copies of the module drop them."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from .. import dynamo
from ..watching import watch
from . import frames

CALL = dynamo.CALL_OVERRIDE
_ANNOTATIONS = "__annotations__"
_COPIERS = ("__reduce_ex__", "_replicate_for_data_parallel")
_ABSENT = object()


class Attachment:
    """What has been put in one module's instance dict, and what was there before.

    It refers to the module weakly, because a cycle would keep a dropped model's memory in use.
    """

    def __init__(self, module: nn.Module) -> None:
        self._class, self._state = type(module), vars(module)
        self._replaced: dict[str, Any] = {}
        self.is_undone = False  # once it is, entries that the user has kept call the stock methods
        self.reference = watch(module, self.detach)
        if CALL in (annotations := _annotations_for_torchscript(module)):
            # TorchScript fails on this annotation, but passes over an attribute that has none.
            self._put(_ANNOTATIONS, {k: v for k, v in annotations.items() if k != CALL})
        self.add(CALL, Entry)
        for name in _COPIERS:
            self.add(name, _OnStockCopy)

    def __reduce__(self) -> Any:
        """`functools.wraps` copies it from an entry onto other objects, which pickle it as None."""
        return type(None), ()

    def enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def steps_aside(self, name: str, callback: object) -> bool:
        """True if the call runs as stock, or under the compiler that owns the frame callback."""
        raise NotImplementedError

    def note_outer_compiler(self) -> None:
        raise NotImplementedError

    def add(self, name: str, kind: type["StandIn"]) -> None:
        self._put(name, kind(self, name))

    def _put(self, name: str, value: object) -> None:
        self._replaced[name] = self._state.get(name, _ABSENT)
        self._state[name] = value

    def detach(self) -> None:
        for name, earlier in self._replaced.items():
            current = self._state.get(name)
            if name == _ANNOTATIONS or (isinstance(current, StandIn) and current.owner is self):
                self._state[name] = earlier
                if earlier is _ABSENT or (isinstance(earlier, StandIn) and earlier.owner.is_undone):
                    del self._state[name]
        self._replaced = {}

    def module(self) -> nn.Module:
        """A method may outlive its module, as in `fuse(Net()).forward(x)`."""
        module = self.reference()
        return _with_state(self._class, self._state) if module is None else module

    def stock_copy(self) -> nn.Module:
        state = {
            name: value
            for name, value in self._state.items()
            if name != _ANNOTATIONS and not _stands_in_for(name, value)
        }
        return _with_state(type(self.module()), state)


def _annotations_for_torchscript(owner: Any) -> dict[str, Any]:
    """TorchScript reads the first annotations that are not empty, from the instance upwards."""
    try:
        found = inspect.get_annotations(owner)
    except Exception:  # Python 3.14 evaluates them only now, and a name in them may be undefined
        return {}
    bases = owner.__bases__ if isinstance(owner, type) else (type(owner),)
    return found or next(filter(None, map(_annotations_for_torchscript, bases)), {})


def _stands_in_for(name: str, value: object) -> bool:
    """A stand-in that is stored under another name is the user's own reference to a method."""
    return isinstance(value, StandIn) and value.name == name


def drop_inherited(module: nn.Module) -> bool:
    """Remove the entries that were copied with another module's `__dict__`. True if it had any."""
    state = vars(module)
    entry = state.get(CALL)
    if not isinstance(entry, Entry) or entry.owner.reference() is module:
        return False
    for name in [name for name, value in state.items() if _stands_in_for(name, value)]:
        del state[name]
    return True


def _with_state(kind: type[nn.Module], state: dict[str, Any]) -> nn.Module:
    module = object.__new__(kind)
    object.__setattr__(module, "__dict__", state)
    return module


def attachment_of(value: object) -> Any:
    """None unless the value is a module with an entry."""
    entry = vars(value).get(CALL) if issubclass(type(value), nn.Module) else None
    return entry.owner if isinstance(entry, Entry) else None


def stock_method(module: nn.Module, name: str) -> Callable[..., Any]:
    if name == CALL:
        return dynamo.hooks_and_forward(module)
    return inspect.getattr_static(type(module), name).__get__(module, type(module))  # type: ignore[no-any-return]


class StandIn:
    """Looks like the bound method that it hides to any code that inspects, copies or pickles it."""

    def __new__(cls, owner: Any, name: Any) -> Any:
        """`weakref.WeakMethod` rebuilds a method as `type(method)(function, instance)`."""
        return super().__new__(cls) if isinstance(owner, Attachment) else MethodType(owner, name)

    def __init__(self, owner: Attachment, name: str) -> None:
        self.owner, self.name = owner, name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return stock_method(self.owner.module(), self.name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if self.name == CALL else MethodType

    def __getattr__(self, name: str) -> Any:
        if self.name == CALL and not name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return None if self.name == CALL else copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> Any:
        return (
            (type(None), ()) if self.name == CALL else (getattr, (self.owner.module(), self.name))
        )


class _OnStockCopy(StandIn):
    def __call__(self, *args: Any) -> Any:
        return stock_method(self.owner.stock_copy(), self.name)(*args)


class Entry(StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            dynamo.at_trace_time(_note_outer_compiler)
        else:
            callback = frames.set_callback(None)
            try:
                if (
                    self.name == CALL
                    and (copied := _module_with_copied_entry(sys._getframe(1))) is not None
                ):
                    return copied(*args, **kwargs)
                if not self.owner.is_undone and not self.owner.steps_aside(self.name, callback):
                    return self.owner.enter(self.name, args, kwargs)
            finally:
                frames.set_callback(callback)
        module = self.owner.module()
        if self.name == CALL:
            return dynamo.hooks_and_forward(module)(*args, **kwargs)
        return getattr(type(module), self.name)(module, *args, **kwargs)


def _module_with_copied_entry(caller: FrameType) -> nn.Module | None:
    """The module that is being called, if it was made from another's `__dict__`."""
    module = caller.f_locals["self"] if caller.f_code is nn.Module.__call__.__code__ else None
    return module if module is not None and drop_inherited(module) else None


def _note_outer_compiler(context: Any) -> None:
    dynamo.local_at_trace_time(context, "self").owner.note_outer_compiler()


for _function in (Entry.__call__, Attachment.module, dynamo.hooks_and_forward):
    frames.hide(_function)


def captured_by(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents
