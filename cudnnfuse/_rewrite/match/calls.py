"""A fused call as a node of the graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ..._api import registered
from ..._ops import IDENTITY, Activation, Norm, Window
from ..._ops.epilogue import NO_STEPS, Steps
from ..._ops.norm.passes import traced_problem
from ..._ops.norm.problem import NormForward
from .. import dynamo

_OWNERS = "cudnnfuse_owners"


class Call(NamedTuple):
    """The arguments of `routing.normalize`, then the `Steps`, with nodes in place of tensors."""

    input: Node
    residual: Node | None
    norms: tuple[Norm, ...]
    activation: Activation = IDENTITY
    pool: Window | None = None
    sample_scale: Node | None = None  # (N, 1, ...), of any dtype; it scales the first norm alone
    post_add: Node | None = None  # added after the activation; there is then no residual
    slopes: Node | None = None  # with these the activation is a PReLU, whatever its name

    @property
    def steps(self) -> Steps:
        return Steps(self.sample_scale, self.post_add, self.slopes)

    @property
    def has_steps(self) -> bool:
        return self.steps != NO_STEPS

    @property
    def is_affine(self) -> bool:
        """True if it is a norm, and at most a scale for each sample."""
        return self.residual is None and self.activation == IDENTITY and self.pool is None

    @property
    def is_bare(self) -> bool:
        return self.is_affine and self.sample_scale is None

    @property
    def is_synchronised(self) -> bool:
        return any(norm.group is not None for norm in self.norms)

    @property
    def buffers(self) -> list[Node]:
        fields: list[Any] = [field for norm in self.norms for field in norm[3:6]]
        return [field for field in fields if field is not None]

    def problem(self) -> NormForward:
        """What the call will run if its operands are as traced, and aligned."""
        input, has_residual = dynamo.example(self.input), self.residual is not None
        plain = traced_problem(input, has_residual, self.norms, self.activation, self.pool)
        return plain.replace(epilogue=plain.epilogue.with_steps(self.steps))


def is_call(node: Node) -> bool:
    return node.target in (registered.FUSED_NORM, registered.FUSED_NORM_TWICE)


def read(node: Node) -> Call:
    return Call(*registered.unpack(node.args), *registered.unpack_steps(node.args))


def with_examples(norm: Norm) -> Norm:
    """The norm with fake tensors in place of nodes."""
    return Norm(*map(dynamo.example, norm))


def owners(node: Node) -> tuple[int | None, ...]:
    """For each norm of the node, the `id` of the module that called it."""
    count = len(read(node).norms) if is_call(node) else 1
    found: tuple[int | None, ...] = node.meta.get(_OWNERS) or (
        (dynamo.calling_module_id(node),) * count
    )
    return found


def replace(last: Node, call: Call, norms: Sequence[Node], between: Sequence[Node] = ()) -> Node:
    """Put the call in the place of a pattern's last node, and drop its norms and those between."""
    graph = last.graph
    with graph.inserting_before(last):
        fused = graph.call_function(registered.FUSED_NORM, registered.pack(*call))
    fused.meta = {**last.meta, _OWNERS: tuple(owner for node in norms for owner in owners(node))}
    last.replace_all_uses_with(fused)
    for node in dict.fromkeys((last, *reversed(between), *norms)):
        graph.erase_node(node)
    return fused
