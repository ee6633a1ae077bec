"""Every way in which a region's guards differ from `torch.compile`'s. Dynamo's names are private.

A guard is removed only where another one implies it. Values that a region merely passes on have
no guard to remove, because Dynamo is kept from reading them.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, LocalSource
from torch._guards import Guard

from ..._torch_private import (
    has_global_hooks,
    has_hooks,
    has_saved_tensor_hooks,
    is_inside_backward,
)
from .. import dynamo

# By default Dynamo saves time by leaving out the guards for these changes to a model.
SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # a hook is added
    "skip_tensor_guards_with_matching_dict_tags": False,  # a tensor is swapped through `.data`
    "skip_no_tensor_aliasing_guards_on_parameters": False,  # two layers come to share a tensor
    "skip_guards_on_constant_func_defaults": False,  # a function gets other default arguments
    "use_recursive_dict_tags_for_guards": False,  # a function's attributes are rebound
}
NEEDS = (  # see `dynamo.NEEDS`
    *(
        f"_dynamo.guards.GuardBuilder.{name}"
        for name in (
            "EMPTY_NN_MODULE_HOOKS_DICT",
            "TYPE_MATCH",
            "add_python_lambda_leaf_guard_to_root",
        )
    ),
    *(
        f"_dynamo.variables.{name}"
        for name in (
            "ConstDictVariable",
            "LazyVariableTracker",
            "ListVariable",
            "TupleVariable",
            "UserDefinedObjectVariable",
            "VariableTracker",
        )
    ),
)
_GLOBAL_HOOK_TABLES = (
    "._global_forward_hooks",
    "._global_forward_pre_hooks",
    "._global_backward_hooks",
    "._global_backward_pre_hooks",
)


def is_non_reentrant_recomputation() -> bool:
    """True while a non-reentrant checkpoint repeats its forward pass in backward."""
    return is_inside_backward() and has_saved_tensor_hooks()


def global_hooks_are_due() -> bool:
    """A recomputation ignores new global hooks, because it must save what its forward pass did."""
    return has_global_hooks() and not is_non_reentrant_recomputation()


def hide_unread_values(tx: Any) -> None:
    """Before a graph ends, replace each value that it only passes on by where that comes from.

    Dynamo would now read all live values and guard on each, such as on the number of boxes for a
    loss. A variable with nothing but a source cannot be folded into a constant, so the generated
    code must load it anew at every call. Whatever is not replaced keeps all its guards.
    """
    visited: set[int] = set()
    tx.stack[:] = [None if item is None else _hidden(item, visited) for item in tx.stack]
    tx.prune_dead_locals()
    for name, variable in tx.symbolic_locals.items():
        tx.symbolic_locals[name] = _hidden(variable, visited)


def _hidden(variable: Any, visited: set[int]) -> Any:
    # `isinstance` would make Dynamo read a lazy variable.
    variable = variable.unwrap()
    kind, source = type(variable), variable.source
    sequences = variables.ListVariable, variables.TupleVariable
    if source is not None:
        containers = *sequences, variables.ConstDictVariable, variables.UserDefinedObjectVariable
        guard = Guard(source, GuardBuilder.TYPE_MATCH)
        if issubclass(kind, (variables.LazyVariableTracker, *containers)) and guard.is_local():
            # The program may have branched on whether an item or attribute exists, and Dynamo
            # leaves that to the guard on its value.
            if not isinstance(source, LocalSource):
                install_guard(guard)
            return variables.VariableTracker(source=source)
    elif id(variable) not in visited:  # the region built it, and it may contain itself
        visited.add(id(variable))
        if kind in sequences:
            variable.items[:] = [_hidden(item, visited) for item in variable.items]
        elif kind is variables.ConstDictVariable:
            for key, item in variable.items.items():
                variable.items[key] = _hidden(item, visited)
    return variable


def revise_hook_guards(output: Any, module: nn.Module) -> None:
    """Replace some of Dynamo's guards on hooks, in a graph of the module that has just ended."""
    guards = output.guards.inner
    empty = {
        guard.name for guard in guards if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    }
    for guard in list(guards):
        # A table of the hooks that take keywords lists a subset of the table of all hooks.
        table, suffix, rest = guard.name.rpartition("_with_kwargs")
        is_implied = suffix and not rest and table in empty
        # Tracing only starts without global hooks, and our own guard checks that there are none.
        # Dynamo's guard would also reject a checkpoint's recomputation.
        if is_implied or guard.name.endswith(_GLOBAL_HOOK_TABLES):
            guards.discard(guard)
    install_guard(_guard_on(_check_of_hooks(module, output.compile_subgraph_reason.graph_break)))


def _check_of_hooks(module: nn.Module, ends_early: bool) -> Callable[[], bool]:
    """Dynamo guards on the number and the functions of the hooks that it traces, and no more."""
    hooked = [
        (weakref.ref(each), dynamo.hook_options(each))
        for each in dynamo.all_modules(module)
        if has_hooks(each)
    ]

    def hooks_still_fit() -> bool:
        if has_global_hooks():
            return is_non_reentrant_recomputation()
        for reference, traced in hooked:
            child = reference()
            present = [] if child is None else dynamo.hook_options(child)
            has_other_options = len(present) == len(traced) and present != traced
            # A hook that cannot be traced ends the graph before its module's call. Once that hook
            # is removed, a new capture reaches further.
            if has_other_options or (ends_early and len(present) < len(traced)):
                return is_non_reentrant_recomputation()
        return True

    return hooks_still_fit


def _guard_on(condition: Callable[[], bool]) -> Guard:
    def build(builder: Any, guard: Guard) -> None:
        code = [f"{condition.__name__}()"]
        scope = {condition.__name__: condition}
        builder.add_python_lambda_leaf_guard_to_root(code, code, scope, is_epilogue=False)

    return Guard(GlobalStateSource(), build)
