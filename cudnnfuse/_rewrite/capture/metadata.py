"""Tensor subclasses that only carry metadata, such as MONAI's. Dynamo's names here are private.

Dynamo is shown a plain tensor in place of each one, and a region computes on plain tensors. The
subclass's own `__torch_function__` then labels each result, as if the region were one operator. All
code outside the regions therefore sees the tensors that it sees in the stock model. A region ends
wherever the program could tell the difference.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch.fx import Graph, Node
from torch.overrides import has_torch_function_unary

from .. import dynamo
from ..dynamo import example
from ..ir import nodes
from ..lift import spellings
from ..replay import operators

CLASSES = {"monai.data.meta_tensor.MetaTensor"}
"""These never change a value, and give a result the metadata of the first operand that has any.
Only an operator that picks samples from the batch is an exception. No test of a class can show
that much, so they are listed by name. Their own subclasses are not included."""

NEEDS = (  # see `dynamo.NEEDS`
    "_C._EnableTorchFunction",
    "_dynamo.guards.GuardBuilder.TENSOR_MATCH",
    "_dynamo.variables.LazyVariableTracker.is_realized",
    "_dynamo.variables.LazyVariableTracker.peek_value",
    "_dynamo.variables.TensorVariable.as_proxy",
    "_dynamo.variables.VariableTracker.is_python_constant",
)

_ASKS_FOR_TYPE = "code that looks at a tensor's class or metadata"
_GRADIENT_IS_SPLIT = "a tensor with metadata would both leave the region and be used in it"
_ALL_SAMPLES = (slice(None), Ellipsis, None)


def is_carried_by(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, Tensor) and f"{kind.__module__}.{kind.__qualname__}" in CLASSES


def plain(tensor: Tensor) -> Tensor:
    with torch.enable_grad():  # A region may turn gradients on.
        return tensor.as_subclass(Tensor)


def labelled(result: Tensor, origin: Tensor) -> Tensor:
    """The result as an operator on `origin` would return it."""
    if not has_torch_function_unary(origin):  # the program has turned subclasses off
        return result
    kind: Any = type(origin)
    with torch.enable_grad():
        return kind.__torch_function__(_region, (kind,), (origin, result), {})  # type: ignore[no-any-return]


def as_in_forward(inputs: Iterable[object]) -> AbstractContextManager[Any]:
    """`loss.backward()` turns subclasses off if the loss is one. A checkpoint's recomputation would
    then compute plain tensors, whose regions may differ, and save other tensors than forward did.
    """
    has_metadata = any(map(is_carried_by, nodes.tensors_in(list(inputs))))
    return torch._C._EnableTorchFunction() if has_metadata else nullcontext()


def _region(origin: Tensor, result: Tensor) -> Tensor:
    """MONAI caches every function that it is given, so there is only this one."""
    return result


class StandIns:
    """The plain tensors that one trace is shown, and the checks that keep the program unaware."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by the original's id
        self._classes: set[type] = set()
        self._is_derived: dict[Node, bool] = {}

    def clear(self) -> None:
        self._stand_ins.clear()
        self._is_derived.clear()

    def shown_for(self, value: Any) -> Any:
        if not is_carried_by(value):
            return value
        if id(value) not in self._stand_ins:
            self._classes.add(type(value))
            self._stand_ins[id(value)] = value, _stand_in(value)
        return self._stand_ins[id(value)][1]

    def _is_stand_in(self, value: object) -> bool:
        return any(value is each for _, each in self._stand_ins.values())

    def revise_guards(self, output: Any) -> None:
        """A guard that is given no example takes the frame's own tensor, and so its class."""
        for guard in list(output.guards.inner) if self._stand_ins else ():
            given = getattr(guard.create_fn, "keywords", {}).get("value")
            if callable(given) and self._is_stand_in(given()):
                output.guards.inner.discard(guard)
                install_guard(guard.originating_source.make_guard(GuardBuilder.TENSOR_MATCH))

    def _may_carry(self, node: Node) -> bool:
        if node not in self._is_derived:
            if node.op != "placeholder":
                found = any(map(self._may_carry, node.all_input_nodes))
            elif argument := node.meta.get("grapharg"):
                found = self._is_stand_in(argument.example)
            else:  # an operand of a checkpoint
                found = not isinstance(example(node), nn.Parameter)
            self._is_derived[node] = found and nodes.yields_tensors(node)
        return self._is_derived[node]

    def _variable_may_carry(self, variable: Any) -> bool:
        kind = type(variable)
        if issubclass(kind, variables.LazyVariableTracker) and not variable.is_realized():
            is_constant = kind is not variables.LazyVariableTracker
            if is_constant or not is_carried_by(variable.peek_value()):
                return False  # Reading it would add a guard.
        variable = variable.realize()
        if not self._stand_ins or not isinstance(variable, variables.TensorVariable):
            return False
        return self._may_carry(variable.as_proxy().node)

    def objection_to_node(self, node: Node, result: object) -> str | None:
        if not self._stand_ins or not any(map(self._may_carry, node.all_input_nodes)):
            return None
        if next(nodes.tensors_in(result), None) is None or _passes_metadata_on(node):
            return None
        return f"`{nodes.name(node)}`, which may change a tensor's metadata"

    def objection_to_attribute(self, owner: Any, name: str, is_stored: bool) -> str | None:
        if not self._variable_may_carry(owner):
            return None
        return _ASKS_FOR_TYPE if is_stored or self._differs(name) else None

    def objection_to_call(self, function: Any, args: Sequence[Any]) -> str | None:
        name = _builtin_name(function) if args else None
        if name not in ("type", "vars", "dir", "isinstance", "getattr", "hasattr", "setattr"):
            return None
        if not self._variable_may_carry(args[0]):
            return None
        if name in ("isinstance", "getattr", "hasattr") and args[1].is_python_constant():
            asked = args[1].as_python_constant()
            if name != "isinstance":
                return _ASKS_FOR_TYPE if self._differs(asked) else None
            if len({issubclass(kind, asked) for kind in (Tensor, *self._classes)}) == 1:
                return None
        return _ASKS_FOR_TYPE

    def _differs(self, attribute: str) -> bool:
        """False for an attribute that the subclasses inherit from Tensor."""
        own = inspect.getattr_static(Tensor, attribute, None)
        if own is None or attribute in ("__class__", "__dict__"):
            return True
        return any(inspect.getattr_static(kind, attribute) is not own for kind in self._classes)

    def positions_in(self, inputs: Sequence[Any]) -> list[int]:
        return [at for at, each in enumerate(inputs) if self._is_stand_in(each)]


def _stand_in(tensor: Tensor) -> Tensor:
    """It is no view of the tensor, because Dynamo would then examine the view's base."""
    stand_in = plain(tensor).detach().requires_grad_(tensor.requires_grad)
    if tensor.is_leaf:
        return stand_in
    with torch.enable_grad():
        return _NoLeaf.apply(stand_in)  # type: ignore[no-any-return]


class _NoLeaf(torch.autograd.Function):
    """Only a tensor that is no leaf may be changed in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()


def _builtin_name(function: Any) -> str | None:
    if "Builtin" not in type(function).__name__ or not function.is_python_constant():
        return None
    return getattr(function.as_python_constant(), "__name__", None)


def _passes_metadata_on(node: Node) -> bool:
    if node.target is operator.getitem:
        indexed, index = node.args
        if not isinstance(example(indexed), Tensor):
            return True  # it picks one of several results
        first = index[0] if isinstance(index, tuple) and index else index
        return bool(example(indexed).dim()) and first in _ALL_SAMPLES
    is_ordinary = operators.is_ordinary(node) and "out" not in node.kwargs
    return is_ordinary and operators.name_of(node) != "unbind"


class Origins:
    """Which input's metadata each result of a graph has. The graph must be as it was captured."""

    def __init__(self, graph: Graph, carriers: Sequence[int]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        found = _origins(graph, {inputs[at]: at for at in carriers}) if carriers else {}
        self._carriers, self._of_results = carriers, found.get(graph.output_node(), [])
        self.obstacle = _GRADIENT_IS_SPLIT if found and _splits_a_gradient(graph, found) else ""

    def labelling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` runs the graph on plain tensors."""
        return (lambda *inputs: self._run(function, inputs)) if self._carriers else function

    def _run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        operands = [plain(x) if at in self._carriers else x for at, x in enumerate(inputs)]
        # An operator may return its operand itself, which must then stay one object.
        known = {(id(operands[at]), at): inputs[at] for at in self._carriers}
        results = list(zip(function(*operands), self._of_results, strict=True))
        for result, at in results:
            if (id(result), at) not in known:
                known[id(result), at] = result if at is None else labelled(result, inputs[at])
        return [known[id(result), at] for result, at in results]


def _origins(graph: Graph, of_inputs: dict[Node, Any]) -> dict[Node, Any]:
    """Each node's input with metadata, by position, or None. Graphs have one for each result."""
    found = dict(of_inputs)
    for node in graph.nodes:
        operands = [found.get(each) for each in node.all_input_nodes]
        if node.op == "output":
            found[node] = [found.get(each) for each in node.args[0]]
        elif dynamo.is_checkpoint(node):
            body = dynamo.checkpoint_body(node).graph
            passed = zip(body.find_nodes(op="placeholder"), node.args[1:], strict=True)
            inner = _origins(body, {own: found.get(outer) for own, outer in passed})
            found[node] = inner[body.output_node()]
        elif node.target is operator.getitem and isinstance(operands[0], list):
            found[node] = operands[0][node.args[1]]
        elif node.op != "placeholder" and nodes.yields_tensors(node):
            found[node] = next((each for each in operands if each is not None), None)
    return found


def _splits_a_gradient(graph: Graph, origins: dict[Node, Any]) -> bool:
    """A labelled result is an alias, which gets no gradient from the region's own later nodes.

    The program would notice that through a tensor hook or `autograd.grad`, as in Grad-CAM.
    """
    results = graph.output_node().all_input_nodes
    visible = {id(example(each)) for each in results if origins.get(each) is not None}
    visible -= {id(example(each)) for each in graph.find_nodes(op="placeholder")}
    used: set[int] = set()
    for node in filter(nodes.needs_gradient, graph.nodes):
        operands = {
            id(example(each)) for each in node.all_input_nodes if nodes.needs_gradient(each)
        }
        used |= operands - {id(example(node))}
        if spellings.asks_for_in_place(node):  # earlier nodes used a value that is now gone
            used.discard(id(example(node)))
    return not visible.isdisjoint(used)
