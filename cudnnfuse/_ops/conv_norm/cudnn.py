"""The op as a cuDNN graph: a convolution, and the epilogue's expressions as pointwise nodes."""

from collections import defaultdict
from typing import Any

import torch

from ... import _ir
from ..._ir import cudnn as pointwise
from ..._ir.activations import SLOPE
from ..._kernels.gemm.epilogue import ACCUMULATOR, SCALE, SHIFT, GemmEpilogue
from ..._kernels.gemm.matrices import aligned_dense
from ..._runtime import BuildOptions, Knobs, Plan, Refusal
from ..._runtime.cudnn import engines
from ..._runtime.cudnn.builder import Builder, Node
from ..._runtime.cudnn.engines import Engine, Graph
from .problem import (
    MASK,
    POINTWISE,
    Branch,
    ConvNormBackward,
    ConvNormForward,
    Gradients,
    Named,
    Results,
)
from .reference import affine

Either = ConvNormForward | ConvNormBackward

MAX_SHAPES = 8  # for one convolution, as each takes over a second to compile
_shapes: defaultdict[Either, set[tuple[int, ...]]] = defaultdict(set)


def _check_served(problem: Either) -> None:
    if isinstance(problem, ConvNormForward):
        if problem.shortcut_channels or problem.saves == "convolution":
            raise Refusal("its graphs hold one convolution, and do not store its output")
    elif problem.needs_preactivation or problem.frozen_norms == 2:
        raise Refusal("its graphs cannot compute the activation's input again, or scale a shortcut")
    elif torch.float32 in (problem.preactivation_gradient, problem.summed_gradient):
        raise Refusal("such a graph has given a wrong fp32 gradient")  # cuDNN 9.19 on an H100
    epilogue = problem.epilogue()
    for each in (*epilogue.loads, *epilogue.stores):
        if each.layout != "dense" or each.dtype == torch.int16:
            raise Refusal(f"its graphs take only dense tensors of floats, and {each} is not one")


def _epilogue(problem: Either) -> GemmEpilogue:
    """With a constant slope, and the form of a ReLU's mask that cuDNN's fused pattern expects."""
    stores, activation = problem.epilogue().stores, problem.activation
    if MASK in stores and activation.row.selects and activation.row.output_passes:
        stores[MASK] = activation(problem.preactivation(ACCUMULATOR)) > 0
    slope = {SLOPE: _ir.constant(activation.slope)}
    return GemmEpilogue({each: _ir.substitute(root, slope) for each, root in stores.items()})


def _convolution(b: Builder, problem: Either) -> Node:
    """A consumer's input gradient is a forward convolution too, which cuDNN runs repeatably."""
    if isinstance(problem, ConvNormForward):
        window, input_shape, weight_shape = problem.window, problem.shape, problem.weight_shape
    else:
        (batch, channels, *sides), k_size = problem.shape, problem.k_size
        window, input_shape = POINTWISE, (batch, k_size, *sides)
        weight_shape = channels, k_size, 1, 1
    settings = {name: list(getattr(window, name)) for name in ("padding", "stride", "dilation")}
    operands = b.tensor("input", shape=input_shape), b.tensor("weight", shape=weight_shape)
    return b.graph.conv_fprop(*operands, **settings)


def graph(problem: Either) -> Graph:
    _check_served(problem)
    epilogue = _epilogue(problem)
    symbols, (*_, last) = _ir.symbols(*epilogue.roots), epilogue.stores

    def add_nodes(b: Builder) -> None:
        def dtype_of(dtype: torch.dtype) -> Any:
            return b.cudnn.data_type.BOOLEAN if dtype == torch.bool else dtype

        known = {each: b.vector(repr(each)) for each in (SCALE, SHIFT) if each in symbols}
        for each in epilogue.loads:
            known[each.load()] = b.tensor(each.name, dtype_of(each.dtype), problem.output_shape)
        if ACCUMULATOR in symbols:
            known[ACCUMULATOR] = _convolution(b, problem)
        else:  # this widens the first gradient to fp32
            first = next(each for each in epilogue.loads if each != MASK).load()
            known[first] = b.graph.identity(known[first])
        for node in epilogue.shared:
            known[node] = pointwise.add_nodes(b, node, known)
        for each, root in epilogue.stores.items():
            # A node that is stored gets that dtype, so only a copy of it may be rounded early.
            node = pointwise.add_nodes(b, root, known)
            node = node if each in (MASK, last) else b.graph.identity(node)
            b.tensor_result(each.name, node, dtype_of(each.dtype))

    return Graph(problem, add_nodes, pointwise.constants(*epilogue.roots))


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


def forward(problem: Either, options: BuildOptions) -> Plan[Any]:
    engine, stores = _engine(problem, options), problem.epilogue().stores
    images: Any = {"device": problem.device, "memory_format": torch.channels_last}

    def execute(tensors: Named) -> Named:
        _check_enabled()
        for each in stores:
            tensors[each.name] = (
                torch.empty(problem.reserve_bytes, dtype=torch.uint8, device=problem.device)
                if each == MASK
                else torch.empty(problem.output_shape, dtype=each.dtype, **images)
            )
        engine(tensors)
        return tensors

    def run_forward(branches: tuple[Branch, ...], tensors: Named) -> Results:
        ((input, weight, *_),), (scale, shift) = branches, affine(branches[0])
        own = {"input": aligned_dense(input), "weight": aligned_dense(weight)}
        known = execute({**tensors, **own, "scale": scale, "shift": shift})
        known["coefficients"] = torch.cat((scale, shift))
        return Results._make(map(known.get, Results._fields))

    def run_backward(tensors: Named) -> Gradients:
        tensors = {**tensors, "scale": tensors.get("scale_and_shift")}
        if "weight" in tensors:
            tensors["input"] = aligned_dense(tensors["input"])
            tensors["weight"] = aligned_dense(tensors["weight"].transpose(0, 1))
        return Gradients._make(map(execute(tensors).get, Gradients._fields))

    run = run_forward if problem.direction == "forward" else run_backward
    return Plan(run, engine.workspace_bytes, engine.from_disk)


backward = forward
