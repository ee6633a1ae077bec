"""Norms that were written out as arithmetic, and are in no unit."""

from typing import Any

import torch
from torch.fx import Node

from ...._api import registered
from ...._ops import Norm
from ...dynamo import example, set_example
from ...match import calls, frozen, readers
from .. import spans
from .finding import value_of
from .sharing import reads_as


def ease(node: Node) -> None:
    """Such a norm need not widen for convolutions, and may not save a buffer: DDP overwrites
    those at every call."""
    call, result = calls.read(node), value_of(node)
    if result.requires_grad:
        norms = tuple(_with_own_weight(norm, node) for norm in call.norms)
        call = call._replace(norms=norms)
    source = frozen.before_widening(call.input)
    widening, dtype = call.input, example(source).dtype
    if (
        source is not widening
        and call.residual is None
        and not (call.has_steps or result.requires_grad)
        and readers.is_only_read(node)
        and all(reads_as(dtype, reader, [node]) for reader in node.users)
    ):
        call = call._replace(input=source)
        set_example(node, result.to(dtype))
    if call != calls.read(node):
        node.args = registered.pack(*call)
    if not widening.users:
        node.graph.erase_node(widening)


def _with_own_weight(norm: Norm, node: Node) -> Norm:
    weight: Any = norm.weight
    if weight is None or not frozen.is_written_out(norm):
        return norm
    copy: Any = spans.call_before(node, torch.clone, weight, value=example(weight).clone())
    return norm._replace(weight=copy)
