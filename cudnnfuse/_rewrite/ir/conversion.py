"""The op that the layout pass inserts."""

from torch.fx import Node

from . import ops


class Convert(ops.Call, kw_only=True):
    """A call of `_api.convert.convert`: the same values in another layout, and perhaps cast."""

    reason: str  # for `explain`
    is_entry: bool = False  # it makes its input channels-last, and does not restore stock's layout

    @property
    def input(self) -> Node:
        input: Node = self.args[0]
        return input
