"""Guesses from its bytecode whether a function runs a norm, so that losses are never traced.

A false negative costs only speed, as the modules that the function calls are still regions.
"""

import dis
import inspect
import weakref
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import nn

from ..._torch_private import BatchNorm, InstanceNorm
from .. import dynamo
from . import frames

_TORCH = str(Path(torch.__file__).parent)
_TORCH_LAYERS = str(Path(inspect.getfile(nn.Module)).parent)
_OURS = str(Path(__file__).parents[2])
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NORM_FUNCTIONS = frozenset(("batch_norm", "group_norm", "instance_norm"))
_ANY_CHILD = _NORM_FUNCTIONS | {"getattr", "children", "named_children", "_modules"}

SAMPLE_NORMS = (nn.GroupNorm, InstanceNorm)
NORMS = (BatchNorm, *SAMPLE_NORMS)


def modules_with_norms(model: nn.Module) -> list[nn.Module]:
    """The model's norms and the modules that contain one."""
    holds: dict[nn.Module, bool] = {}
    _visit(model, holds)
    return [module for module, does in holds.items() if does]


def _visit(module: nn.Module, holds: dict[nn.Module, bool]) -> bool:
    """As a closure, this would refer to itself and keep the model alive until a collection."""
    if module not in holds:
        holds[module] = False  # a child may refer to its parent
        children = [_visit(child, holds) for child in module.children()]
        holds[module] = _is_norm(module) or any(children)
    return holds[module]


def _is_norm(module: nn.Module) -> bool:
    """A frozen norm is no subclass of torch's, so it is recognised by its buffer."""
    buffers = dict(module.named_buffers(recurse=False))
    return isinstance(module, NORMS) or "running_var" in buffers


def may_have_a_norm(model: nn.Module) -> bool:
    """True if the model holds a norm, or if a method of one of its modules names a norm."""
    classes = {base for module in dynamo.all_modules(model) for base in type(module).__mro__}
    methods = (each for kind in classes for each in vars(kind).values() if inspect.isfunction(each))
    codes = (getattr(inspect.unwrap(each), "__code__", each.__code__) for each in methods)
    return bool(modules_with_norms(model)) or any(_mentions(x, _NORM_FUNCTIONS) for x in codes)


class Outline:
    """A model's mode and its tree of modules, none of which it keeps alive."""

    def __init__(self, model: nn.Module) -> None:
        modules = dynamo.all_modules(model)
        self._training, self._children = model.training, dynamo.ids_of_children(modules)
        self._modules = list(map(weakref.ref, modules))

    def fits(self, model: nn.Module) -> bool:
        """Its loops all run in C, since it is called at every step."""
        modules: list[Any] = list(map(weakref.ref.__call__, self._modules))
        if model.training != self._training or None in modules:
            return False
        return dynamo.ids_of_children(modules) == self._children


def attributes_to_norms(module: nn.Module) -> frozenset[str]:
    """The names by which code could get from the module to a norm."""
    found = set(modules_with_norms(module))
    return _ANY_CHILD.union(
        name for holder in found for name, child in holder.named_children() if child in found
    )


def is_model_code(code: CodeType) -> bool:
    """False for torch's machinery: `Module` itself, DDP, FSDP, checkpoints and decorators."""
    file = code.co_filename
    if file.startswith(_TORCH_LAYERS):
        return code.co_name == "forward"
    return not Path(file).is_relative_to(_TORCH)


def is_library_code(code: CodeType) -> bool:
    """True for torch's machinery and for cudnnfuse."""
    return not is_model_code(code) or Path(code.co_filename).is_relative_to(_OURS)


def _can_be_a_region(code: CodeType) -> bool:
    return is_model_code(code) and frames.can_redirect(code)


def may_run_a_norm(code: CodeType, module: nn.Module) -> bool:
    """The code is that of a function which has the module among its arguments."""
    if not _can_be_a_region(code) or code.co_name.startswith("__") or _reads_its_frame(code):
        return False
    if code.co_name == "forward":
        return True
    if Path(code.co_filename).is_relative_to(_OURS):
        return False
    is_method = code.co_varnames[:1] == ("self",)
    return (
        not is_method
        or isinstance(module, _CONTAINERS)
        or _mentions(code, attributes_to_norms(module))
    )


def methods(model: nn.Module) -> list[str]:
    """`forward`, and the model's other methods that take an argument and may run a norm."""
    names, found = attributes_to_norms(model), ["forward"]
    members = {k: v for kind in reversed(type(model).__mro__) for k, v in vars(kind).items()}
    for name, member in members.items():
        if not inspect.isfunction(member):
            continue
        code = getattr(inspect.unwrap(member), "__code__", member.__code__)
        is_own = not hasattr(nn.Module, name) and not name.startswith("__")
        if is_own and code.co_argcount > 1 and _can_be_a_region(code):
            found += [name] * _mentions(code, names - _ANY_CHILD)
    return found


def _reads_its_frame(code: CodeType) -> bool:
    """Such code cannot be traced, since Dynamo drops the variables that it sees no one read."""
    names = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return not {"eval", "exec", "locals"}.isdisjoint(names)


def _mentions(code: CodeType, names: frozenset[str]) -> bool:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return not names.isdisjoint(code.co_names) or any(_mentions(each, names) for each in nested)
