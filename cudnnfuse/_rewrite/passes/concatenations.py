"""Concatenations that are filled in place, and that enlarge their pieces or add their biases."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ..._api import blocks, joins
from ..._ops.concat import Entry
from ..._ops.norm.joined import Span
from ..dynamo import example, stands_for_plain_tensor
from ..match import readers, spellings


def is_image(value: Any) -> bool:
    """Channels-last beyond doubt, with a known number of channels."""
    return (
        stands_for_plain_tensor(value)
        and value.dim() == 4
        and type(value.shape[1]) is int
        and blocks.are_maps(value)
    )


class Concatenation:
    """A `cat` on its way to becoming a call of `joins.concatenate`."""

    def __init__(
        self, node: Node, sources: list[Node], entries: list[Entry], biased: set[Node]
    ) -> None:
        self.node, self._entries, self._biased = node, entries, biased
        self._widths: list[int] = [example(source).shape[1] for source in sources]
        self._room: Node | None = None
        node.args, node.kwargs = (sources, 1), {}

    @classmethod
    def adopt(cls, node: Node, is_near: Callable[[Node, Node], bool]) -> "Concatenation | None":
        """Takes in the upsamplings that it alone reads. Autocast would have widened those."""
        if not (pieces := spellings.concatenated(node)) or not is_image(example(node)):
            return None
        waiting = {piece for piece in pieces if readers.can_wait(piece) and is_near(piece, node)}
        taken = {
            piece: upsampling
            for piece in pieces
            if piece in waiting and (upsampling := spellings.nearest_upsampling(piece))
        }
        sources = [taken[piece][0] if piece in taken else piece for piece in pieces]
        if not all(is_image(example(source)) for source in sources):
            return None
        dtypes = {example(source).dtype for source in sources}
        if dtypes not in ({example(node).dtype}, {readers.read_as(node)}):
            return None
        entries = [
            Entry(*taken[piece][1]) if piece in taken else Entry(1, 1, _is_own_convolution(piece))
            for piece in pieces
        ]
        concatenation = cls(node, sources, entries, set(filter(_has_plain_bias, waiting)))
        for piece in taken:
            node.graph.erase_node(piece)
        return concatenation

    @property
    def sources(self) -> list[Node]:
        given: Any = self.node.args[0]
        return list(given)

    def run_of(self, spans: dict[Node, Span], channels: int) -> slice | None:
        """The first neighbouring pieces that make up all of a value's channels, in order."""
        start = covered = 0
        for at, (source, entry) in enumerate(zip(self.sources, self._entries, strict=True)):
            first, count = spans[source] if source in spans and entry == Entry() else (-1, 0)
            if first == 0:
                start, covered = at, 0
            covered = covered + count if first == covered else 0
            if covered == channels:
                return slice(start, at + 1)
        return None

    def give_place(self, run: slice, call: Node, result: Node) -> tuple[Node, int]:
        """Put one of the call's results in the run's stead. Returns the room and the place."""
        if self._room is None:
            with call.graph.inserting_before(call):
                arguments = call.args[0], sum(self._widths)
                self._room = call.graph.call_function(joins.new_room, arguments)
        sources = self.sources
        sources[run], self._entries[run] = [result], [Entry()]
        self._widths[run] = [sum(self._widths[run])]
        self.node.args = sources, 1
        return self._room, sum(self._widths[: run.start])

    def finish(self) -> None:
        """With nothing in place and nothing to enlarge, torch's one launch is best."""
        if self._room is not None or any(entry[:2] != (1, 1) for entry in self._entries):
            biases = [
                spellings.convolution_parameters(source)[1] if source in self._biased else None
                for source in self.sources
            ]
            self.node.target = joins.concatenate
            self.node.args = self.sources, biases, tuple(self._entries), self._room
            for convolution in self._biased:
                spellings.drop_bias(convolution)


def _is_own_convolution(piece: Node) -> bool:
    return len(piece.users) == 1 and bool(spellings.convolution_parameters(piece))


def _has_plain_bias(piece: Node) -> bool:
    return len(piece.users) == 1 and spellings.channel_bias(piece) is not None
