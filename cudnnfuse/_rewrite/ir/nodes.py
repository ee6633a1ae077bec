"""Reads and edits the nodes of the graph. Every edit goes through here, to keep the facts true."""

import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakIdKeyDictionary

from ..._api.streaming import is_channels_last_image
from ..dynamo import example, fake_mode_of, set_example, stands_for_plain_tensor
from . import ops

OpType = TypeVar("OpType", bound=ops.Op)

_FACTS = "cudnnfuse"

# Many rules ask about the same example, and symbolic sizes make each answer slow to find.
_is_image = WeakIdKeyDictionary()


class Shared(enum.Enum):
    """Memory that a later call may share, as no guard says which inputs alias each other."""

    INPUTS = enum.auto()  # any input of the graph, parameters and buffers included
    ARGUMENTS = enum.auto()  # an input that is no attribute of a module
    BUFFERS = enum.auto()  # an argument that has the shape of a norm's running statistics


SHARED = frozenset(Shared)

Memory = frozenset[int | Shared | None]
"""A set of storages. None stands for a storage that cannot be identified."""


class Effects(NamedTuple):
    reads: Memory = frozenset()
    writes: Memory = frozenset()
    exposes: Memory = frozenset()  # others can reach this memory through the node, as by a view
    is_barrier: bool = False  # it may switch a mode, or change tensors that it is not given
    updates_statistics: bool = False
    computes_tensors: bool = False
    is_collective: bool = False


@dataclass
class Facts:
    op: ops.Op
    effects: Effects
    aliases: Memory
    is_laid_out: bool = False  # the layout pass hides its strides from the program
    refusals: dict[str, str] = field(default_factory=dict)  # the reason, by the rule's name


def facts(node: Node) -> Facts:
    found: Facts = node.meta[_FACTS]
    return found


def declare(node: Node, op: ops.Op, effects: Effects, aliases: Memory) -> None:
    node.meta[_FACTS] = Facts(op, effects, aliases)


def is_live(node: Node) -> bool:
    """False for a node that has been erased, or was never lifted."""
    return _FACTS in node.meta


def match(node: object, kind: type[OpType]) -> OpType | None:
    """The node's op, if it is of that kind."""
    found = node.meta.get(_FACTS) if isinstance(node, Node) else None
    return found.op if found and isinstance(found.op, kind) else None


def op_of(node: Node, kind: type[OpType]) -> OpType:
    """The op of a node that is known to be of that kind."""
    op = facts(node).op
    assert isinstance(op, kind)
    return op


def name(node: Node) -> str:
    """The name by which a user knows the node's operation."""
    if match(node, ops.NormConv):
        return "conv2d"
    if fused := match(node, ops.FusedNorm):
        if not (groups := fused.norms[0].num_groups):
            return "batch_norm"
        is_instance_norm = str(groups) == str(example(fused.input).shape[1])
        return "instance_norm" if is_instance_norm else "group_norm"
    call = match(node, ops.Call) or match(node, ops.Convolution)
    return getattr(call.function if call else node.target, "__name__", str(node.target))


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)


def yields_tensors(node: Node) -> bool:
    return next(tensors_in(example(node)), None) is not None


def needs_gradient(node: Node | None) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(example(node)))


def is_image(node: Node) -> bool:
    """True for a batch of floating-point images that are channels-last and not also contiguous."""
    value = example(node)
    if not stands_for_plain_tensor(value):
        return False
    if value not in _is_image:
        _is_image[value] = is_channels_last_image(value)
    return bool(_is_image[value])


def has_fixed_channels(node: Node) -> bool:
    """`is_image`, with a number of channels that is the same in every call."""
    return is_image(node) and type(example(node).shape[1]) is int


def has_shape(node: Node, shape: Sequence[Any]) -> bool:
    own = example(node).shape
    return len(own) == len(shape) and all(map(statically_known_true, map(operator.eq, own, shape)))


def have_one_shape(first: Node, second: Node) -> bool:
    """True for plain tensors on one device, which a pointwise operation need not broadcast."""
    own, other = example(first), example(second)
    are_plain = stands_for_plain_tensor(own) and stands_for_plain_tensor(other)
    return are_plain and own.device == other.device and has_shape(first, other.shape)


def are_alike(first: Node, second: Node) -> bool:
    return have_one_shape(first, second) and example(first).dtype == example(second).dtype


def sole_reader(node: Node, kind: type[OpType]) -> tuple[Node, OpType] | None:
    """The node's reader and its op, if there is only one and it is of that kind."""
    reader = next(iter(node.users)) if len(node.users) == 1 else None
    return (reader, op) if reader and (op := match(reader, kind)) else None


def as_dtype(node: Node, dtype: torch.dtype) -> Tensor:
    """The node's example in another dtype. It needs a gradient if the node does."""
    with torch.enable_grad():
        value: Tensor = example(node).to(dtype)
    return value


def memory(nodes: Iterable[Node]) -> Memory:
    return frozenset().union(*[node.meta[_FACTS].aliases for node in nodes])


def rewrite(node: Node, op: ops.Op, replaced: Iterable[Node] = ()) -> Node:
    """Make the node compute `op`, and erase the nodes whose work that includes."""
    operands, written = op.operands(), op.written()
    node.op, node.target, node.args, node.kwargs = "call_function", type(op), tuple(operands), {}
    own = facts(node)
    own.op, own.effects = (
        op,
        Effects(
            memory(operands),
            memory(written) - SHARED,
            is_barrier=isinstance(op, ops.SegmentEnd),
            updates_statistics=bool(written),
            computes_tensors=yields_tensors(node),
            is_collective=isinstance(op, ops.NormOp) and op.is_synchronised,
        ),
    )
    erase(each for each in replaced if each is not node)
    return node


def update(node: Node, **fields: Any) -> Node:
    """Change some fields of the node's op."""
    return rewrite(node, replace(facts(node).op, **fields))


def insert(before: Node, op: ops.Op, value: object = (), aliases: Memory | None = None) -> Node:
    """A new node, whose example is `value`. By default it shares memory with no other node."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(type(op))
    set_example(node, value)
    fresh = frozenset(map(id, tensors_in(value)))
    declare(node, op, Effects(), fresh if aliases is None else aliases)
    return rewrite(node, op)


def compute(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    """A new call of a pure function, which is run on the examples to find its own."""
    with torch.set_grad_enabled(needs_gradient(before)), fake_mode_of(before):
        value = function(*map_arg(args, example))
    return insert(before, ops.Call(function, args), value)


def split(node: Node, values: Sequence[object]) -> list[Node]:
    """Give a fused node several results. The caller redirects the node's readers to them.

    Each value is the result's example, or another node, whose place the result then takes.
    """
    set_example(node, tuple(map(example, values)))
    after, results = node.next, []
    for index, value in enumerate(values):
        aliases = facts(node).aliases if isinstance(value, Tensor) else frozenset()
        results.append(insert(after, ops.Result(node, index), example(value), aliases))
    for value, result in zip(values, results, strict=True):
        if isinstance(value, Node):
            replace_uses(value, result)
    return results


def redirect(reader: Node, old: Node, new: Node) -> None:
    """Make the reader use another node that holds the same values."""
    reader.replace_input_with(old, new)
    own = facts(reader)
    fields: Any = map_arg(vars(own.op), lambda node: new if node is old else node)
    own.op = replace(own.op, **fields)
    if not (aliases := facts(new).aliases) <= own.effects.reads:
        own.effects = own.effects._replace(reads=own.effects.reads | aliases)


def replace_uses(old: Node, new: Node) -> None:
    """Erase a node, and give its readers another. Whatever wrote to the old one writes to that."""
    facts(new).aliases |= facts(old).aliases
    for reader in list(old.users):
        redirect(reader, old, new)
    erase([old])


def erase(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        node.graph.erase_node(node)
        del node.meta[_FACTS]
