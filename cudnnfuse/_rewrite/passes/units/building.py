"""Puts the units into the graph."""

import operator
from typing import Any

from torch.fx import Node

from ...._api import convolved
from ...._ops import IDENTITY, Norm
from ...._ops.matrix import every
from ...._ops.unit.passes import Operands, Unit
from ...._ops.unit.problem import Branch
from ...match import calls, spellings
from ...replay import pieces
from .. import spans
from .finding import Convolution, names_of, value_of
from .sharing import Shares, grouped_cast


def _call_before(node: Node, unit: Unit, branches: list[Branch], *others: Node | None) -> Node:
    def run_unit(branches: Any, *others: Any) -> Any:  # generated code cannot nest named tuples
        operands = Operands(tuple(map(Branch._make, branches)), *others)
        return convolved.convolve_and_normalize(unit, operands)

    return spans.call_before(node, run_unit, tuple(map(tuple, branches)), *others)


class Builder:
    """Goes through the units in order. An earlier one may have changed a later one's operands."""

    def __init__(self, absorbed: set[Node]) -> None:
        self._absorbed = absorbed
        self._taps: dict[Node, Node] = {}
        self._subsampled: set[Node] = set()

    def build(self, node: Node, sources: list[Node], shares: Shares) -> None:
        call = calls.read(node)
        convolutions: list[Any] = list(map(Convolution.of, sources))
        first, is_frozen = convolutions[0], call.norms[0].source == "running"
        is_widened = value_of(node).dtype != first.dtype
        branches = [
            self._branch(node, *each) for each in zip(convolutions, call.norms, strict=True)
        ]
        residual: Any = call.residual if len(branches) == 1 else None
        if is_frozen and len(branches) == 2:
            residual = self._shortcut(node, convolutions[1], branches.pop(), is_widened)
        second: Any = "wide" if is_widened else "narrow"
        has_second = shares.second or not shares.narrow
        unit = Unit(
            first.window,
            first.dtype,
            call.activation,
            is_widened,
            shares.narrow,
            second if has_second else None,
            shares.spread,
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

    def _branch(self, node: Node, convolution: Convolution, norm: Norm) -> Branch:
        input, stride = convolution.input, convolution.window.stride
        if norm.source == "batch" and stride != (1, 1) and convolution.node not in self._subsampled:
            input = spans.call_before(node, every, stride, input)
        operands: Any = input, convolution.weight, convolution.bias
        return Branch(*operands, norm)  # type: ignore[call-arg]

    def _shortcut(
        self, node: Node, convolution: Convolution, branch: Branch, is_widened: bool
    ) -> Node:
        outputs: Any = (False, "wide") if is_widened else (True, None)
        unit = Unit(convolution.window, convolution.dtype, IDENTITY, is_widened, *outputs)
        built = _call_before(node, unit, [branch], None, None, self._taps.get(convolution.node))
        return spans.call_before(node, operator.getitem, built, 0, value=value_of(node))

    def _hand_out(self, node: Node, built: Node, unit: Unit, shares: Shares) -> None:
        result, names = value_of(node), names_of(node)
        values = [result.to(unit.dtype)] * unit.narrow + [result] * bool(unit.second)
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
            pieces.hand_over_end(each, items[-1])
            node.graph.erase_node(each)

    def _follow(self, convolution: Node, tap: Node) -> None:
        if convolution in self._absorbed:
            self._taps[convolution] = tap
        else:
            operands: Any = spellings.convolution(convolution)
            convolution.target, convolution.kwargs = convolved.follow, {}
            convolution.args = tap, *operands[:3]
