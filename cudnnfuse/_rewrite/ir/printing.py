"""Prints the graph, one node a line."""

from dataclasses import fields

from torch import Tensor
from torch.fx import Graph, Node

from ..._ops import is_channels_last
from ..dynamo import example
from . import ops
from .nodes import SHARED, facts, name


def format_graph(graph: Graph) -> str:
    owners: dict[object, str] = {}  # each storage goes by the first node that holds it
    lines = []
    for node in graph.nodes:
        own = facts(node)
        aliases = {owners.setdefault(each, node.name) for each in own.aliases - SHARED}
        notes = [
            *(f"aliases {each}" for each in sorted(aliases - {node.name})),
            *sorted({f"writes {owners[each]}" for each in own.effects.writes & owners.keys()}),
            *["barrier"] * own.effects.is_barrier,
            *(f"{rule} refused: {reason}" for rule, reason in own.refusals.items()),
        ]
        line = f"{node.name}: {_type(example(node))} = {_call(node, own.op)}"
        lines.append(f"{line}  # {'; '.join(notes)}" if notes else line)
    return "\n".join(lines)


def _type(value: object) -> str:
    if isinstance(value, Tensor):
        layout = " channels_last" if value.dim() > 3 and is_channels_last(value) else ""
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{layout}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_type, value))})"
    return type(value).__name__


def _call(node: Node, op: ops.Op) -> str:
    if not fields(op):
        label = name(node) if node.op.startswith("call_") else node.op
        return f"{label}({', '.join(each.name for each in node.all_input_nodes)})"
    shown = [each for each in fields(op) if each.repr and getattr(op, each.name) != each.default]
    arguments = (f"{each.name}={_field(getattr(op, each.name))}" for each in shown)
    return f"{type(op).__name__}({', '.join(arguments)})"


def _field(value: object) -> str:
    if isinstance(value, ops.NormOperands):
        given = {key: each for key, each in value._asdict().items() if each is not None}
        return f"Norm({', '.join(f'{key}={each}' for key, each in given.items() if key != 'site')})"
    if type(value) is tuple:
        return f"({', '.join(map(_field, value))})"
    return getattr(value, "__name__", str(value))
