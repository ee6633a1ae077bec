"""Puts the units into the graph."""

import operator
from typing import Any

from torch.fx import Node

from ...._api import convolved
from ...._ops import IDENTITY, Norm
from ...._ops.conv_norm import Branch, Operands, Unit
from ...match import calls, spellings
from ...replay import segments
from .. import spans
from ..casts import grouped_cast
from .finding import Convolution, Found, names_of, value_of
from .sharing import Shares


def _call_before(node: Node, unit: Unit, branches: list[Branch], *others: Node | None) -> Node:
    def run_unit(branches: Any, *others: Any) -> Any:  # generated code cannot nest named tuples
        operands = Operands(tuple(map(Branch._make, branches)), *others)
        return convolved.convolve_and_normalize(unit, operands)

    return spans.call_before(node, run_unit, tuple(map(tuple, branches)), *others)


def _branch(convolution: Convolution, norm: Norm) -> Branch:
    return Branch._make((*convolution[1:4], norm))


class Builder:
    """Goes through the units in order. An earlier one may have changed a later one's operands."""

    def __init__(self, absorbed: set[Node]) -> None:
        self._absorbed = absorbed
        self._taps: dict[Node, Node] = {}
        self._subsampled: set[Node] = set()

    def build(self, node: Node, found: Found, shares: Shares) -> None:
        call, sources = calls.read(node), [each.node for each in found.convolutions]
        convolutions: list[Any] = list(map(Convolution.of, sources))
        first = convolutions[0]
        is_widened = value_of(node).dtype != first.dtype
        branches = list(map(_branch, convolutions, call.norms))
        residual: Any = call.residual if len(branches) == 1 else None
        if len(branches) == 2 and not found.is_one_product:
            residual = self._shortcut(node, convolutions[1], branches.pop(), is_widened)
        if len(branches) == 2 and sources[1] not in self._subsampled:
            pixels: Any = spans.call_before(
                node, convolved.subsampled, convolutions[1].window.stride, branches[1].input
            )
            branches[1] = branches[1]._replace(input=pixels)
        second: Any = "wide" if is_widened and shares.spread == 1 else "narrow"
        has_second = shares.second or not shares.narrow
        unit = Unit(
            first.window,
            first.dtype,
            call.activation,
            is_widened,
            shares.narrow,
            second if has_second else None,
            shares.spread,
            found.enlarges,
            shares.carries,
        )
        follower: Any = shares.follower and shares.follower.weight
        if follower and follower > node and (together := grouped_cast(follower)):
            for each in (together, *sorted(together.users)):
                node.prepend(each)
        others: Any = residual, call.sample_scale, self._taps.get(first.node), follower
        built = _call_before(node, unit, branches, *others)
        self._hand_out(node, built, unit, shares)
        inputs: Any = (call.input, call.residual)[: len(sources)]
        for each in dict.fromkeys((*inputs, *sources)):
            node.graph.erase_node(each)

    def _shortcut(
        self, node: Node, convolution: Convolution, branch: Branch, is_widened: bool
    ) -> Node:
        outputs: Any = (False, "wide") if is_widened else (True, None)
        unit = Unit(convolution.window, convolution.dtype, IDENTITY, is_widened, *outputs)
        built = _call_before(node, unit, [branch], None, None, self._taps.get(convolution.node))
        return spans.call_before(node, operator.getitem, built, 0, value=value_of(node))

    def _hand_out(self, node: Node, built: Node, unit: Unit, shares: Shares) -> None:
        result, names = value_of(node), names_of(node)
        second = result if unit.second == "wide" else result.to(unit.dtype)
        values = [result.to(unit.dtype)] * unit.narrow + [second] * bool(unit.second)
        items = [
            spans.call_before(node, operator.getitem, built, at, value=value)
            for at, value in enumerate(values + [values[0], ()] * bool(shares.follower))
        ]
        for name in names:
            for reader in list(name.users):
                reader.replace_input_with(
                    name, items[len(values) - 1 if reader in shares.second else 0]
                )
        if unit.spread > 1:
            self._subsampled.update(shares.second)
        if shares.follower:
            shares.follower.node.replace_input_with(items[0], items[-2])
            self._follow(shares.follower.node, items[-1])
        built.meta = node.meta
        for each in dict.fromkeys((*names, node)):
            segments.hand_over_end(each, items[-1])
            node.graph.erase_node(each)

    def _follow(self, convolution: Node, tap: Node) -> None:
        if convolution in self._absorbed:
            self._taps[convolution] = tap
        else:
            operands: Any = spellings.convolution(convolution)
            convolution.target, convolution.kwargs = convolved.follow, {}
            convolution.args = tap, *operands[:3]
