"""The unit as cuDNN's convolution with an epilogue."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import aligned_dense
from ..._runtime import BuildOptions, Knobs, Plan, Refusal
from ..._runtime.cudnn import engines
from ..._runtime.cudnn.builder import Builder, Node
from ..._runtime.cudnn.engines import Engine, Graph
from ..epilogue import Epilogue, Window
from ..epilogue.cudnn import EpilogueNodes
from .problem import (
    POINTWISE,
    Branch,
    Convolve,
    Gate,
    Gradient,
    Incoming,
    Residual,
    Results,
    UnitBackward,
    UnitForward,
    Width,
)
from .reference import affine

Either = UnitForward | UnitBackward

MAX_SHAPES = 8  # for one convolution, as each takes over a second to compile
_shapes: defaultdict[Either, set[tuple[int, ...]]] = defaultdict(set)


def _dtype(problem: Either, width: Residual | None) -> torch.dtype:
    return torch.float32 if width == "wide" else problem.dtype


def _convolution(b: Builder, input: Node, weight: Node, window: Window) -> Node:
    settings = {name: list(getattr(window, name)) for name in ("padding", "stride", "dilation")}
    return b.graph.conv_fprop(input, weight, **settings)


def _forward_graph(problem: UnitForward) -> Graph:
    if problem.projection or problem.spread > 1:
        raise Refusal("its graphs hold one convolution, and cannot enlarge a residual")
    if "halves" in (problem.residual, problem.outputs):
        raise Refusal("its graphs cannot cut an fp32 value in halves, or join them")
    nodes = EpilogueNodes(Epilogue(None, problem.activation), "mask" if problem.mask else "open")

    def add_nodes(b: Builder) -> None:
        g, weight = b.graph, b.tensor("weight", shape=problem.weight_shape)
        value = _convolution(b, b.tensor("input"), weight, problem.window)
        value = g.add(g.mul(value, b.vector("scale")), b.vector("shift"))
        if problem.residual:
            dtype = _dtype(problem, problem.residual)
            value = g.add(value, b.tensor("residual", dtype, problem.output_shape))
        output = nodes.forward(
            b, value, problem.dtype if problem.outputs == "narrow" else torch.float32
        )
        if problem.outputs == "both":
            b.tensor_result("copy", g.identity(output))

    return Graph(problem, add_nodes, nodes.constants)


def _backward_graph(problem: UnitBackward) -> Graph:
    if problem.recomputes or problem.spread > 1:
        raise Refusal("its graphs cannot compute a gate again, or spread a gradient")
    if problem.second_scale:
        raise Refusal("its graphs have one scale for each channel")
    if problem.gated == "wide":  # seen with cuDNN 9.19 on an H100
        raise Refusal("such a graph has given a wrong fp32 gradient")

    def add_nodes(b: Builder) -> None:
        g, terms = b.graph, []
        if depth := problem.follower:
            grad = b.tensor("follower", shape=problem.with_channels(depth))
            weight = b.tensor("weight", shape=(problem.channels, depth, 1, 1))
            terms.append(_convolution(b, grad, weight, POINTWISE))
        terms += [b.tensor("first")] if problem.first else []
        terms += [b.tensor("second", _dtype(problem, problem.second))] if problem.second else []
        total = terms[0] if problem.follower else g.identity(terms[0])
        for term in terms[1:]:
            total = g.add(total, term)
        if problem.has_mask:
            closed = b.scalar("zero") if problem.activation.row.selects else None
            mask = b.tensor("mask", b.cudnn.data_type.BOOLEAN)
            total = g.binary_select(total, closed or g.mul(total, b.scalar("slope")), mask)
        if problem.gated:
            b.tensor_result("gated", g.identity(total))
        if problem.channel_scale:
            b.tensor_result("scaled", g.mul(total, b.vector("scale")))

    return Graph(problem, add_nodes, {"zero": 0.0, "slope": problem.activation.slope})


def graph(problem: Either) -> Graph:
    if problem.sample_scale:
        raise Refusal("its graphs have no scale for each sample")
    return _forward_graph(problem) if isinstance(problem, UnitForward) else _backward_graph(problem)


def candidates(problem: Either, options: BuildOptions) -> list[Knobs]:
    return engines.candidates(graph(problem), options)


def _check_enabled() -> None:
    if not torch.backends.cudnn.enabled:
        raise Refusal("torch.backends.cudnn.enabled is off", about_machine=True)


def _engine(problem: Either, options: BuildOptions) -> Engine:
    _check_enabled()
    described, shapes = graph(problem), _shapes[problem.replace(shape=(0, problem.channels, 0, 0))]
    if len(shapes) >= MAX_SHAPES and problem.shape not in shapes:
        raise Refusal("the shape keeps changing, and it compiles for each", about_machine=True)
    engine = Engine(described, options)
    if not engine.from_disk:
        shapes.add(problem.shape)
    return engine


def _new(problem: Either, width: Width) -> Tensor:
    options = {"device": problem.device, "memory_format": torch.channels_last}
    return torch.empty(problem.output_shape, dtype=_dtype(problem, width), **options)  # type: ignore[call-overload,no-any-return]


def forward(problem: UnitForward, options: BuildOptions) -> Plan[Convolve]:
    engine = _engine(problem, options)

    def run(branches: tuple[Branch, ...], residual: Any, _: Tensor | None) -> Results:
        _check_enabled()
        input, weight = map(aligned_dense, branches[0][:2])
        scale, shift = affine(branches[0])
        narrow = None if problem.outputs == "wide" else _new(problem, "narrow")
        wide = None if problem.outputs == "narrow" else _new(problem, "wide")
        mask = input.new_empty(problem.reserve_bytes, dtype=torch.uint8) if problem.mask else None
        given = {"input": input, "weight": weight, "scale": scale, "shift": shift}
        made = {"output": narrow if wide is None else wide, "copy": narrow, "mask": mask}
        engine({**given, "residual": residual, **made})
        return Results(narrow, wide, mask, scale)

    return Plan(run, engine.workspace_bytes, engine.from_disk)


def backward(problem: UnitBackward, options: BuildOptions) -> Plan[Gradient]:
    engine = _engine(problem, options)

    def run(incoming: Incoming, gate: Gate) -> tuple[Tensor | None, Tensor | None]:
        _check_enabled()
        gated = _new(problem, "narrow") if problem.gated else None
        scaled = _new(problem, "narrow") if problem.is_scaled else None
        given = {"first": incoming.first, "second": incoming.second, "mask": gate.mask}
        if incoming.follower:  # as a forward convolution, which cuDNN always runs repeatably
            given["follower"] = aligned_dense(incoming.follower[0])
            given["weight"] = aligned_dense(incoming.follower[1].transpose(0, 1))
        engine({**given, "scale": gate.scale, "gated": gated, "scaled": scaled})
        return gated, scaled

    return Plan(run, engine.workspace_bytes, engine.from_disk)
