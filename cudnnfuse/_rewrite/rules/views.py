"""Who reads a batch of images, and which of its channels."""

from typing import NamedTuple

from torch.fx import Node

from ..._ops.norm.outputs import Span
from ..dynamo import example
from ..ir import effects, nodes, ops


class Use(NamedTuple):
    reader: Node
    view: Node
    span: Span


class Views(NamedTuple):
    spans: dict[Node, Span]  # the images themselves, and each slice of their channels
    inner: set[Node]  # the nodes that make those slices

    def uses(self) -> list[Use]:
        """In the order of the readers."""
        return sorted(
            Use(reader, view, span)
            for view, span in self.spans.items()
            for reader in view.users
            if reader not in self.inner
        )

    def are_only_read(self) -> bool:
        """True if nobody can change, hook or keep the images, or a slice of them."""
        return all(effects.only_reads(use.reader, use.view) for use in self.uses())

    def erase_unread(self) -> None:
        for node in sorted(self.inner, reverse=True):
            if not node.users:
                nodes.erase([node])


def views_of(node: Node) -> Views:
    views = Views({node: (0, example(node).shape[1])}, set())
    for user in node.users:
        if channels := nodes.match(user, ops.ChannelSlice):
            views.inner.add(user)
            views.spans[user] = channels.span
        elif split := nodes.match(user, ops.ChannelSplit):
            items = {each: item for each in user.users if (item := nodes.match(each, ops.Item))}
            if len(items) == len(user.users):
                views.inner.update((user, *items))
                views.spans.update({each: split.spans[item.index] for each, item in items.items()})
    return views
