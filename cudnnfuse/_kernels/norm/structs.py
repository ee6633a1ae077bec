"""The host side of the structs that the kernels take."""

from functools import cache
from struct import Struct

from ..._runtime.cuda.structs import CStruct
from ..structs import NORM
from .geometry import COEFFICIENTS, GEOMETRY
from .tiling import MAX_THREADS

MAX_RANGES = 4
MAX_SHIFTS = 2

_IMAGE = CStruct(
    "Image", taps_offset="Q", height="I", width="I", pooled_height="I", pooled_width="I"
)
_RANGE = CStruct("ChannelRange", data="P", pitch="Q", first_channel="I", channels="I")
DIVISOR = CStruct("Divisor", value="Q", of_32_bits="2I")
_SHIFT = CStruct("Shift", data="P", pitch="I", is_16_bit="I")
_EXTRAS = CStruct(
    "Extras",
    **dict.fromkeys(("sample_scale", "slopes", "sum"), "P"),
    ranges=MAX_RANGES * _RANGE.format,
    sample_rows=DIVISOR.format,
    line_rows=DIVISOR.format,
    affine_pitch="i",
    shifts=MAX_SHIFTS * _SHIFT.format,
)
_OPERANDS = {
    "forward": CStruct(
        "ForwardOperands",
        workspace="P",
        tensors="2P",
        output="P",
        reserve="P",
        norms=2 * NORM.format,
        image=_IMAGE.format,
        gaps="3I",
        extras=_EXTRAS.format,
    ),
    "backward": CStruct(
        "BackwardOperands",
        workspace="P",
        grads="2P",
        tensors="2P",
        output="P",
        reserve="P",
        tensor_grads="2P",
        means="P",
        weights="2P",
        norm_grads="4P",
        image=_IMAGE.format,
        grad_gaps="2I",
        tensor_gaps="2I",
        output_gap="I",
        extras=_EXTRAS.format,
    ),
}


@cache
def operand_packer(direction: str, has_extras: bool) -> Struct:
    """Without extras, padding takes their place, which costs a launch no time to pack."""
    operands = _OPERANDS[direction]
    if has_extras:
        return operands.packer
    return Struct(f"{operands.format.removesuffix(_EXTRAS.format)}0Q{_EXTRAS.packer.size}x")


def static_checks(direction: str) -> str:
    structs = GEOMETRY, NORM, _IMAGE, _RANGE, DIVISOR, _SHIFT, _EXTRAS, _OPERANDS[direction]
    constants = f"kMaxThreads == {MAX_THREADS} && kCoefficients == {COEFFICIENTS}"
    return "".join(each.checks for each in structs) + f"static_assert({constants});\n"
