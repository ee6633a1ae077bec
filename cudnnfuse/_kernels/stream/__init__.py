"""The streaming skeleton: one pass over channels-last images, with no barrier between its blocks.

An op declares each `Pass` as expressions. A pass loads its operands, computes in fp32, stores its
outputs, and may sum over the pixels. A small second kernel then adds the blocks' partial sums in a
fixed order. The kernels and the torch reference are both made from that declaration.
"""

from .declaration import (
    COUNT,
    PIXELS,
    SHAPE,
    Load,
    Operand,
    Outputs,
    Pass,
    Precision,
    ScaleFactors,
    channel_sum,
    counter,
    image,
    operand_of,
    per_channel,
    per_sample_channel,
    rows,
    scalar,
    spatial_sum,
    sum_pool,
    upsample,
    upsampling,
    varies_by_pixel,
)
from .problem import MAX_PIXELS, Arguments, StreamProblem

__all__ = [
    "COUNT",
    "MAX_PIXELS",
    "PIXELS",
    "SHAPE",
    "Arguments",
    "Load",
    "Operand",
    "Outputs",
    "Pass",
    "Precision",
    "ScaleFactors",
    "StreamProblem",
    "channel_sum",
    "counter",
    "image",
    "operand_of",
    "per_channel",
    "per_sample_channel",
    "rows",
    "scalar",
    "spatial_sum",
    "sum_pool",
    "upsample",
    "upsampling",
    "varies_by_pixel",
]
