"""Applies the table of rules to a graph."""

import enum
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..ir import nodes
from ..ir.printing import format_graph

_log = logging.getLogger("cudnnfuse")


class Refusal(Exception):
    """A rule has found its pattern and may not fuse it. It raises this before it edits anything."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def refuse_for(reason: str | None) -> None:
    if reason:
        raise Refusal(reason)


class Needs(enum.Flag):
    """What must hold of a graph for a rule to be tried."""

    NOTHING = 0
    KERNELS = enum.auto()  # the project's kernels can run; cuDNN alone serves fewer patterns
    NO_POLICY = enum.auto()  # no selective checkpoint's policy expects to see each operator
    REPLAY = enum.auto()  # it may be replayed as a CUDA graph
    GROUPED_CASTS = enum.auto()


class Rule(NamedTuple):
    """`apply(node, op)` is tried on each node that the root matches.

    The root is a class of ops, or a tuple of torch's functions and of the names of its methods.
    If `apply` returns a node, the stage's rules are tried on that one next. So a pattern can grow.
    """

    name: str
    root: Any
    apply: Callable[[Node, Any], Node | None]
    needs: Needs = Needs.NOTHING


class Stage(NamedTuple):
    name: str
    rules: Sequence[Rule]
    runs_backwards: bool = False


def apply_stages(graph: Graph, stages: Iterable[Stage], available: Needs) -> None:
    for stage in stages:
        apply_stage(graph, stage, available)
        log_graph(graph, stage.name)
    graph.lint()


def apply_stage(graph: Graph, stage: Stage, available: Needs) -> None:
    rules = [rule for rule in stage.rules if rule.needs in available]
    node: Node | None
    for node in list(reversed(graph.nodes) if stage.runs_backwards else graph.nodes):
        while node is not None:
            node = _apply_rules(node, rules)


def _apply_rules(node: Node, rules: list[Rule]) -> Node | None:
    for rule in rules:
        if not nodes.is_live(node):
            break
        op = nodes.facts(node).op
        if isinstance(op, rule.root) if isinstance(rule.root, type) else node.target in rule.root:
            try:
                if grown := rule.apply(node, op):
                    return grown
            except Refusal as refusal:
                nodes.facts(node).refusals[rule.name] = str(refusal)
    return None


def log_graph(graph: Graph, stage: str) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("the IR after the stage %r:\n%s", stage, format_graph(graph))
