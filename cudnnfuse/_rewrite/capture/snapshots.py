"""Skips a region's guards on its module's tree while that has not changed. Names here are private.

Dynamo checks about twelve things for each module, in a tree of C++ objects that does not fit the
CPU's cache. That is much of the host's time in a replayed step. A snapshot notices a change to the
same things in less time. It only lets calls pass: after a change, Dynamo's own guards decide.
"""

import re
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import chain, compress, filterfalse
from typing import Any

from torch import nn
from torch._C._dynamo import guards

from ..._torch_private import guard_for, is_plain_tensor
from ..watching import watch
from . import dict_versions, frames

CALLS_TO_PAY_OFF = 16

_TENSORS = "_parameters", "_buffers"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

# These depend only on what a snapshot compares. The same goes for the accessors.
_PLAIN_GUARDS = {
    *("TYPE_MATCH", "ID_MATCH", "EQUALS_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH"),
    *("LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS", "TENSOR_MATCH", "NO_TENSOR_ALIASING"),
    "DIMENSION_DYNAMIC_MARKING_GUARD",  # A mark that is added later changes no result.
}
_PLAIN_ACCESSORS = {"GetGenericDictGuardAccessor", "DictGetItemGuardAccessor"}


Fields = dict[tuple[str, ...], set[str]]
"""The attributes that guards read of each module, by the names that lead to it from the root."""


class Snapshot:
    """The modules' classes, the versions of their dicts, and the layouts of their tensors.

    Its loops all run in C, and its time goes to cache misses. So it reads the tables of
    children, tensors and hooks only if some dict in the process has changed.
    """

    def __init__(self, root: nn.Module, fields: Fields) -> None:
        modules = [reduce(_child, names, root) for names in fields]  # The root comes first.

        def tables(*kinds: str) -> list[Any]:
            pairs = zip(modules, fields.values(), strict=True)
            return [vars(module)[kind] for module, read in pairs for kind in kinds if kind in read]

        self._classes, self._attributes = list(map(type, modules)), _attribute_versions(modules)
        self._dicts, hooks = tables("_modules", *_TENSORS), tables(*_HOOKS)
        self._empty_hooks, self._hooks = list(filterfalse(None, hooks)), list(filter(None, hooks))
        for table in hooks:  # From now on a change to it is counted.
            dict_versions.version_of(table)
        # From Python 3.12 on, `dict.update` leaves an empty dict's version as it was.
        plain = (table for table in self._dicts + hooks if type(table) is not OrderedDict)
        self._empty = list(filterfalse(None, plain)) if sys.version_info >= (3, 12) else []
        self._contents = self._read_dicts()
        self._changes: int | None = None  # the count at which the dicts were last found unchanged
        self._values = [table.values() for table in tables(*_TENSORS) if table]
        values = list(chain.from_iterable(self._values))
        # Torch's guard fails if it sees a tensor twice.
        positions = {id(value): at for at, value in enumerate(values) if value is not None}
        self._is_checked = [positions.get(id(value)) == at for at, value in enumerate(values)]
        tensors = list(compress(values, self._is_checked))
        if not (tensors and all(map(is_plain_tensor, tensors))):
            raise TypeError("a snapshot needs plain tensors")
        self.tensor_ids, self._fits = positions.keys(), guard_for(tensors)
        self._modules = [watch(module, self._release) for module in modules]

    def _release(self) -> None:
        """A module that has died must not leave its weights behind."""
        self._classes, self._dicts, self._values = [], [], []
        self._empty, self._empty_hooks, self._hooks = [], [], []

    def _read_dicts(self) -> object:
        versions = sum(map(dict_versions.version_of, self._dicts))  # A version only ever grows.
        return versions, any(self._empty_hooks), list(map(len, self._hooks))

    def holds_for(self, root: nn.Module) -> bool:
        modules: list[Any] = list(map(weakref.ref.__call__, self._modules))
        return (
            modules[0] is root
            and list(map(type, modules)) == self._classes
            and _attribute_versions(modules) == self._attributes
            and self._has_same_dicts()
            and self._fits(*compress(chain.from_iterable(self._values), self._is_checked))
        )

    def _has_same_dicts(self) -> bool:
        if (changes := dict_versions.count_changes()) != self._changes:
            if self._read_dicts() != self._contents:
                return False
            self._changes = changes
        return not any(self._empty)


def _attribute_versions(modules: list[nn.Module]) -> list[int]:
    """A module's `__dict__` may refer to the module, so a snapshot must not hold on to it."""
    return list(map(dict_versions.version_of, map(vars, modules)))


def _child(module: Any, name: str) -> Any:
    return module._modules[name]


class Snapshots(weakref.WeakKeyDictionary["_Check", Snapshot]):
    """A fused model owns them, because the garbage collector cannot see what a guard holds."""

    def speed_up(self, verdict: frames.Verdict, scope: Mapping[str, Any]) -> None:
        """Call this before Dynamo gets the verdict. `scope` has the traced frame's locals."""
        name = next((name for name, x in scope.items() if issubclass(type(x), nn.Module)), None)
        if verdict.guarded_code is None or name is None or not dict_versions.are_reliable():
            return
        wrapper: Any = verdict.guarded_code.guard_manager
        whole, skipped = wrapper.root, set[str]()
        with suppress(AttributeError, TypeError):  # On a torch that differs, all the guards run.
            for manager in whole.get_child_managers():
                if manager.get_source() == f"L[{name!r}]":
                    _find_skipped(manager, name, skipped)
            if skipped:
                root: Any = guards.RootGuardManager()
                check = _Check(self, name, whole, skipped)
                root.add_lambda_guard(check, ["the region's guards"], None)
                wrapper.root, wrapper.check_verbose = root, whole.check_verbose


class _Check:
    """The one guard that stands for all of a graph's."""

    def __init__(self, owner: Snapshots, name: str, whole: Any, skipped: set[str]) -> None:
        self._owner, self._name, self._whole = weakref.ref(owner), name, whole
        self._rest = whole.clone_manager(lambda manager: manager.get_source() not in skipped)
        self._fields = _fields_read(whole, name)
        self._patience, self._passes = 1, 0  # Passes count from a snapshot's start, or its end.
        self._tensor_ids = ids = set[int]()
        for manager in _managers(self._rest):
            # Dynamo's guard against aliases now sees only the tensors that are left.
            if "NO_TENSOR_ALIASING" in _guard_names(manager) and not _is_state(manager, name):
                manager.add_lambda_guard(lambda x: id(x) not in ids, ["is not the model's"], None)

    def __call__(self, scope: Mapping[str, Any]) -> bool:
        if (owner := self._owner()) is None:
            return bool(self._whole.check(scope))
        if (snapshot := owner.get(self)) and self._rest.check(scope):
            if snapshot.holds_for(scope[self._name]):
                self._passes += 1
                return True
            # A model that sets an attribute in every call must not pay for a snapshot each time.
            self._patience = 1 if self._passes >= CALLS_TO_PAY_OFF else 2 * self._patience
            self._passes, snapshot = 0, None
            owner.pop(self, None)
        if not self._whole.check(scope):
            return False
        self._passes += 1
        if snapshot is None and self._passes >= self._patience:
            self._take_snapshot(owner, scope[self._name])
        return True

    def _take_snapshot(self, owner: Snapshots, module: nn.Module) -> None:
        self._passes = 0
        try:
            snapshot = Snapshot(module, self._fields)
        except (
            AttributeError,
            TypeError,
            KeyError,
            RuntimeError,
        ):  # as for a scripted child or a sparse buffer
            self._patience *= 2
        else:
            self._tensor_ids.clear()
            self._tensor_ids.update(snapshot.tensor_ids)
            owner[self] = snapshot


def _find_skipped(manager: Any, name: str, skipped: set[str]) -> bool:
    """True if a snapshot implies all the guards from here down. Adds each such source."""
    if not _is_compared(manager, name):
        return False
    if isinstance(manager, guards.DictGuardManager):
        # The dict's version implies its keys, and their order.
        pairs = manager.get_key_value_managers().values()
        found = [value is None or _find_skipped(value, name, skipped) for _, value in pairs]
    else:
        found = [
            type(accessor).__name__ in _PLAIN_ACCESSORS and _find_skipped(child, name, skipped)
            for accessor, child in zip(manager.get_accessors(), _children(manager), strict=True)
            if _guard_names(child) or _children(child)  # Dynamo leaves some that check nothing.
        ]
    # The children's guards can be skipped even if this manager keeps one, such as OBJECT_ALIASING.
    if is_implied := all(found) and _guard_names(manager) <= _PLAIN_GUARDS:
        skipped.add(manager.get_source())
    return is_implied


def _split_source(manager: Any, name: str) -> re.Match[str] | None:
    """The way down to a module of the tree, and then the way from there to the guarded value."""
    return re.fullmatch(rf"L\['{name}'\]((?:\._modules\['[^']*'\])*)(.*)", manager.get_source())


def _fields_read(whole: Any, name: str) -> Fields:
    fields: Fields = {(): set()}
    for found in filter(None, (_split_source(each, name) for each in _managers(whole))):
        names = tuple(re.findall(r"\['([^']*)'\]", found[1]))
        for depth in range(len(names)):
            fields.setdefault(names[:depth], set()).add("_modules")
        fields.setdefault(names, set()).update(re.findall(r"^\.(\w+)", found[2]))
    return fields


def _path(manager: Any, name: str) -> str | None:
    found = _split_source(manager, name)
    return found[2] if found else None


def _is_state(manager: Any, name: str) -> bool:
    return bool(re.fullmatch(r"\._(parameters|buffers)\['[^']*'\]", _path(manager, name) or ""))


def _is_compared(manager: Any, name: str) -> bool:
    if (path := _path(manager, name)) is None:
        return False
    if path[1:] in ("_modules", *_TENSORS):  # An OrderedDict's version ignores its order.
        return manager.get_type_of_guarded_value() is dict
    if path[1:] in _HOOKS:
        return _guard_names(manager) == {"DICT_LENGTH"} and not _children(manager)
    is_tensor = "TENSOR_MATCH" in _guard_names(manager)  # Dynamo may count one as immutable.
    is_constant = path[1:].isidentifier() and manager.is_guarded_value_immutable() and not is_tensor
    return path in ("", ".__dict__") or is_constant or _is_state(manager, name)


def _guard_names(manager: Any) -> set[str]:
    return {type(guard).__name__ for guard in manager.get_leaf_guards()}


def _children(manager: Any) -> list[Any]:
    is_dict = isinstance(manager, guards.DictGuardManager)
    pairs = manager.get_key_value_managers().values() if is_dict else ()
    return [*filter(None, chain.from_iterable(pairs)), *manager.get_child_managers()]


def _managers(manager: Any) -> Iterator[Any]:
    yield manager
    for child in _children(manager):
        yield from _managers(child)
