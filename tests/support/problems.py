"""One problem of every kind that a call can pose."""

import torch

from cudnnfuse._ops import IDENTITY, RELU, Activation, Epilogue, Window
from cudnnfuse._ops.bias.problem import BiasBackward, BiasForward
from cudnnfuse._ops.epilogue import PRELU
from cudnnfuse._ops.lateral.problem import LateralBackward
from cudnnfuse._ops.levels.problem import LevelsForward, Term
from cudnnfuse._ops.maximum.problem import MaximumBackward, MaximumForward
from cudnnfuse._ops.piece.problem import PieceBackward, PieceForward
from tests.support.fakes import CPU, problem

POOL = Window((3, 3), (2, 2), (1, 1))
_FUSIONS = [
    {},
    {"residual": "plain"},
    {"residual": "plain", "activation": IDENTITY},
    {"residual": "plain", "channels_last": False, "dtype": torch.float16},
    {"residual": "plain", "activation": Activation("silu"), "dtype": torch.float32},
    {"residual": "batch", "activation": Activation("relu6")},
    {"residual": "running", "source": "running", "activation": Activation("hardswish")},
    {"activation": Activation("leaky_relu", 0.2), "alignment": 2, "shape": (9, 3)},
    {"pool": POOL, "shape": (4, 8, 9, 7)},
    {"residual": "plain", "pitched": True, "alignment": 4},
    {"stage": "apply", "residual": "batch"},
    {"source": "given", "residual": "given"},
]
TUNABLE = [
    *(problem(direction, **fusion) for fusion in _FUSIONS for direction in ("forward", "backward")),
    problem("backward", residual="plain", two_gradients=True),
    problem("backward", pool=POOL, shape=(4, 8, 9, 7), two_gradients=True),
    problem("backward", stage="sums"),
    problem(op="bn_stats"),
    problem(op="bn_stats", pitched=True),
    problem("backward", op="bn_stats"),
]
_IMAGES = problem(shape=(4, 16, 6, 4))
_JOINED = [
    _IMAGES.replace(epilogue=Epilogue("plain", RELU, sample_scale=True)),
    _IMAGES.replace(epilogue=Epilogue(None, PRELU, learned_slope=True)),
    _IMAGES.replace(
        epilogue=Epilogue(None, Activation("silu"), post_add=True), pieces=1, cat=True, pitched=True
    ),
    _IMAGES.replace(epilogue=Epilogue(None, RELU, Window((2, 2), (2, 2), (0, 0))), pieces=1),
    _IMAGES.replace(adds_first=True),
    _IMAGES.replace(parts=2),
]
JOINED = [*_JOINED, *(each.backward() for each in _JOINED), _JOINED[2].backward().replace(pieces=2)]
PIECES = [
    kind((4, 16, 6, 4), torch.bfloat16, CPU, pitched=True, **own)
    for own in ({"factors": (2, 2)}, {"adds_bias": True}, {})
    for kind in (PieceForward, PieceBackward)
]
BIASES = [kind((4, 16, 6, 4), torch.bfloat16, CPU) for kind in (BiasForward, BiasBackward)]
MAXIMA = [
    kind((4, 16, 6, 4), torch.bfloat16, CPU, window=window, ceil_mode=window == POOL)
    for window in (Window((5, 5), (1, 1), (2, 2)), POOL)
    for kind in (MaximumForward, MaximumBackward)
]
_PYRAMID = LevelsForward(
    (4, 16, 6, 4), torch.bfloat16, CPU, terms=(Term(), Term(2, 2, wide=True)), relu=True
)
LEVELS = [_PYRAMID, *_PYRAMID.backwards.values()]
LATERALS = [
    LateralBackward((4, 16, 6, 4), torch.bfloat16, CPU, gradients=("narrow", width), coarser=width)
    for width in ("narrow", "wide")
]
EVERY_KIND = [
    *TUNABLE,
    *JOINED,
    *PIECES,
    *BIASES,
    *MAXIMA,
    *LEVELS,
    *LATERALS,
    *(
        problem(direction, (1, 8), op="bn_finalize", dtype=torch.float32)
        for direction in ("forward", "backward")
    ),
    problem(op="resnet_unit", window=POOL._replace(filters=16, groups=2)),
]
