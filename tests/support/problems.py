"""One problem of every kind that a call can pose."""

import torch

from cudnnfuse._ir.activations import PRELU
from cudnnfuse._ops import IDENTITY, RELU, Activation, Epilogue, Window
from cudnnfuse._ops.norm.problem import Shift
from cudnnfuse._warmup.rows import problems_of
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
        epilogue=Epilogue(None, Activation("silu"), post_add=True),
        extra_outputs=1,
        concat=True,
        pitched=True,
    ),
    _IMAGES.replace(epilogue=Epilogue(None, RELU, Window((2, 2), (2, 2), (0, 0))), extra_outputs=1),
    _IMAGES.replace(pre_add=True),
    _IMAGES.replace(splits=2),
    _IMAGES.replace(input_activation=Activation("leaky_relu", 0.25)),
]
JOINED = [
    *_JOINED,
    *(each.backward() for each in _JOINED),
    _JOINED[2].backward().replace(extra_outputs=2),
]
_GROUPS = problem(shape=(3, 24, 4, 4), num_groups=2, activation=Activation("silu"))
_PER_SAMPLE = [
    _GROUPS.replace(shifts=(Shift(False, False), Shift(True, True)), sample_affine=True),
    _GROUPS.replace(shifts=(Shift(False, False),), pre_add=True),
    _GROUPS.replace(channels_last=False),
    problem(
        shape=(2, 16, 3, 4, 2),
        dtype=torch.float16,
        num_groups=16,
        activation=Activation("leaky_relu", 0.25),
        residual="plain",
    ),
]
PER_SAMPLE = [*_PER_SAMPLE, *(each.backward() for each in _PER_SAMPLE)]


def streaming(op, **keys):
    """The problems of a manifest's row."""
    data = {"shape": [4, 16, 16, 8], "dtype": "bfloat16", "memory_format": "channels_last"}
    return problems_of({"op": op, **data, **keys}, CPU)


FLOAT32, BIAS = {"dtype": "float32"}, {"axes": "c"}
DOUBLED = "upsample({}, down=2, across=2)".format
STREAMING = [
    *streaming("cat", computes="a"),
    *streaming(
        "cat",
        computes="a + b + c",
        operands={"c": BIAS | FLOAT32},
        dense_copy=True,
        incoming_gradients=["bfloat16"] * 3,
    ),
    *streaming("cat", computes=DOUBLED("a")),
    *streaming("cat", computes="a + b", operands={"b": BIAS | FLOAT32}),
    *streaming("bias"),
    *streaming("max_pool", max_pool={"size": 5, "stride": 1, "padding": 2}),
    *streaming("avg_pool", window={"size": 2}),
    *streaming("upsample_add", computes=f"relu(a + {DOUBLED('b')})", operands={"b": FLOAT32}),
    *(
        problem
        for dtype in ("bfloat16", "float32")
        for problem in streaming(
            "lateral",
            computes=f"a + b + {DOUBLED('c')}",
            operands={"b": BIAS, "c": {"dtype": dtype}},
            incoming_gradients=["bfloat16", dtype],
        )
    ),
    *streaming("pointwise", computes="silu(a + b)", operands={"b": BIAS}),
    *streaming(
        "norm_pointwise",
        computes="a * b + c",
        operands={"b": BIAS | FLOAT32, "c": FLOAT32},
        result=FLOAT32,
    ),
    *streaming("dense_layer", added=8),
    *streaming("dilated_conv", dilation=[12, 24]),
    *streaming("pad_groups", group_width=12),
    *streaming("padded_norm", padded_output={"width": 8, "padded_width": 16}),
    *streaming("squeeze", activation="silu"),
    *streaming("squeeze", padded_input={"width": 8, "padded_width": 16}),
    *streaming("excite", activation="silu"),
]
DEPTHWISE = {"size": 3, "stride": 2, "padding": 1, "filters": 16, "groups": 16}
EVERY_KIND = [
    *TUNABLE,
    *JOINED,
    *PER_SAMPLE,
    *STREAMING,
    *streaming("norm_conv", filters=8, activation="silu", excitation=True),
    streaming("norm_conv", filters=8, output_statistics=True)[0],
    *streaming("conv_stats", filters=8, direction="forward"),
    *(
        problem
        for load in ({}, {"statistics": "batch", "activation": "silu", "output_statistics": True})
        for problem in streaming("depthwise", convolution=DEPTHWISE, **load)
    ),
    *(
        streaming("depthwise", convolution=DEPTHWISE, **later)[1]
        for later in (
            {"output_activation": "none"},
            {"output_activation": "leaky_relu", "output_slope": 0.5},
        )
    ),
    *(
        problem(direction, (1, 8), op="bn_finalize", dtype=torch.float32)
        for direction in ("forward", "backward")
    ),
    problem(op="resnet_unit", window=POOL._replace(filters=16, groups=2)),
]
