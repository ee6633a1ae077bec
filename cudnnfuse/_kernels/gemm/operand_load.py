"""The host side of operand_load.cuh."""

from typing import NamedTuple

from torch import Tensor

from ..._ir import cpp
from ..._ir.activations import Activation, X
from ..._runtime.cuda.structs import CStruct, addresses
from ..structs import divider

LOAD = CStruct("LoadOperands", table="P", scale="P", by_pixels="II")
NO_LOAD = (0, 0, 0, 0)


class OperandLoad(NamedTuple):
    """`activation(norm(operand))`, times any scale for each feature map."""

    activation: Activation
    has_scale: bool


def load_in_cpp(load: OperandLoad | None) -> tuple[str, str]:
    """The struct's name and source."""
    if load is None:
        return "NoLoad", LOAD.checks
    lines = [
        f"static constexpr bool kExists = true, kHasScale = {load.has_scale:d};",
        *cpp.method("float activate(float x)", {X: "x"}, load.activation(X)),
    ]
    return "NormLoad", "\n".join([*cpp.block("struct NormLoad", lines, ";"), LOAD.checks])


def pack_load(table: Tensor, scale: Tensor | None, pixels: int) -> tuple[int, ...]:
    return *addresses(table, scale), *divider(pixels)
