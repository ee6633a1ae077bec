"""Which instance of the kernel templates serves a problem, and the structs that it takes."""

import math
from struct import Struct

from ..._kernels.structs import ELEMENTS, NORM
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import CStruct
from ..epilogue.description import BRANCHES
from .geometry import COEFFICIENTS, GEOMETRY
from .problem import MOST_PARTS, NormBackward
from .tiling import MOST_THREADS
from .work import Work

IMAGE = CStruct(
    "Image", places_offset="Q", height="I", width="I", pooled_height="I", pooled_width="I"
)
PIECE = CStruct("Piece", data="Q", pitch="Q", first_channel="I", channels="I")
DIVISOR = CStruct("Divisor", value="Q", of_32_bits="2I")
EXTRAS = CStruct(
    "Extras",
    sample_scale="Q",
    slopes="Q",
    total="Q",
    pieces=MOST_PARTS * PIECE.format,
    sample_rows=DIVISOR.format,
    line_rows=DIVISOR.format,
)
OPERANDS = {
    "forward": CStruct(
        "ForwardOperands",
        workspace="Q",
        tensors="2Q",
        output="Q",
        reserve="Q",
        norms=2 * NORM.format,
        image=IMAGE.format,
        gaps="3I",
        extras=EXTRAS.format,
    ),
    "backward": CStruct(
        "BackwardOperands",
        workspace="Q",
        grads="2Q",
        tensors="2Q",
        output="Q",
        reserve="Q",
        tensor_grads="2Q",
        means="Q",
        weights="2Q",
        norm_grads="4Q",
        image=IMAGE.format,
        grad_gaps="2I",
        tensor_gaps="2I",
        output_gap="I",
        input_grad_gap="I",
        extras=EXTRAS.format,
    ),
}
WITHOUT_EXTRAS = {  # zeros in their place, which cost a launch no time to pack
    direction: Struct(f"{operands.format.removesuffix(EXTRAS.format)}0Q{EXTRAS.packer.size}x")
    for direction, operands in OPERANDS.items()
}
_CONSTANTS = f"static_assert(kMostThreads == {MOST_THREADS} && kCoefficients == {COEFFICIENTS});\n"


def variant_for(work: Work) -> Variant:
    """Sizes take no part, beyond the index type, so that new shapes reuse compiled code."""
    problem, tiling, direction = work.problem, work.tiling, work.problem.direction
    epilogue, activation_check = problem.epilogue.in_cpp(problem.gate)
    largest = max(problem.numel, math.prod(problem.output_shape))
    indexed_together = 1 if tiling.kind == "OddPlanes" else tiling.lanes
    two_gradients = isinstance(problem, NormBackward) and problem.two_gradients
    joins = problem.pieces, problem.adds_first, problem.parts
    arguments = (
        ELEMENTS[problem.dtype],
        str(tiling.lanes),
        tiling.kind,
        "u32" if largest // indexed_together < 2**31 else "u64",
        BRANCHES[problem.source],
        epilogue,
        f"Stage::k{problem.stage.title()}",
        str(two_gradients and not problem.epilogue.pool).lower(),
        str(problem.pitched).lower(),
        *(f"{number:d}" for number in joins if any(joins)),
    )
    structs = GEOMETRY, NORM, IMAGE, PIECE, DIVISOR, EXTRAS, OPERANDS[direction]
    checks = "".join(each.checks for each in structs)
    kernel = f"{direction}<Op<{', '.join(arguments)}>>"
    return Variant(f"{direction}.cuh", kernel, checks + _CONSTANTS + activation_check)
