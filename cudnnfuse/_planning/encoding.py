"""Version 1 of a problem as plain values: the form that keys, manifests and tuned choices share.

These names outlive `Problem`'s own. A field at its default is left out, so that adding one later
changes no stored key. The device is left out too.
"""

import json
from typing import Any

from .._backends import BuildOptions
from .._problem import Problem, Window
from .._problem.layout import VECTOR_BYTES

VERSION = 1
NORMALIZING_OPS = ("batch_norm_act", "scale_bias_add_relu")

Fields = dict[str, Any]


def problem_fields(problem: Problem) -> Fields:
    fields: Fields = {
        "op": problem.op,
        "direction": problem.direction,
        "shape": list(problem.shape),
        "dtype": str(problem.dtype).removeprefix("torch."),
        "memory_format": "channels_last" if problem.channels_last else "channels_first",
    }
    if problem.op in NORMALIZING_OPS:
        name = problem.activation.name
        fields["activation"] = "none" if name == "identity" else name
        if name == "leaky_relu":
            fields["slope"] = problem.activation.slope
    if problem.source == "running":  # the other two follow from the op
        fields["statistics"] = "running"
    if problem.residual:
        fields["residual"] = problem.residual
    if problem.window:
        name = "convolution" if problem.op == "resnet_unit" else "max_pool"
        fields[name] = _window_fields(problem.window)
    if problem.stage != "whole":
        fields["stage"] = problem.stage
    if problem.two_gradients:
        fields["two_gradients"] = True
    if problem.alignment != VECTOR_BYTES:
        fields["alignment"] = problem.alignment
    return fields


def _window_fields(window: Window) -> Fields:
    fields: Fields = {
        "size": list(window.size),
        "stride": list(window.stride),
        "padding": list(window.padding),
    }
    if window.filters:
        fields |= {
            "dilation": list(window.dilation),
            "filters": window.filters,
            "groups": window.groups,
        }
    return fields


def launch_fields(problem: Problem, options: BuildOptions) -> Fields:
    """The problem, and the options that change how fast a plan for it runs."""
    fields = problem_fields(problem)
    if options.spare_sms:
        fields["spare_sms"] = options.spare_sms
    if not options.cooperative:
        fields["cooperative"] = False
    return fields


def key_of(fields: Fields) -> str:
    return f"v{VERSION} {json.dumps(fields, sort_keys=True, separators=(',', ':'))}"
