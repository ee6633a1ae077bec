"""The graph of each routine. plans.py binds tensors to the names used here.

A norm's names end in its index: "input0" is the input, and "input1" the residual.
"""

from collections.abc import Callable

from ..._problem import Problem
from .builder import Builder, Node

CONSTANTS = {"zero": 0.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6, "minus_half": -0.5}


def is_fused(problem: Problem, index: int) -> bool:
    """Whether a norm goes through cuDNN's batch-norm node, and not through pointwise ones."""
    return problem.sources[index] == "batch" and problem.stage == "whole"


def _is_all_fused(problem: Problem) -> bool:
    return all(is_fused(problem, index) for index in range(len(problem.sources)))


def has_reductions(problem: Problem) -> bool:
    if problem.routine != "gradient":
        return problem.routine in ("moments", "convolve_with_sums")
    return problem.stage != "apply" and not _is_all_fused(problem)


def _activation(b: Builder, value: Node) -> Node:
    g, (name, slope) = b.graph, b.problem.activation
    match name:
        case "relu":
            return g.relu(value)
        case "relu6":
            return g.relu(value, lower_clip=0.0, upper_clip=6.0)
        case "leaky_relu":
            return g.leaky_relu(value, negative_slope=slope)
        case "silu":
            return g.swish(value)
        case "hardswish":
            ramp = g.relu(g.add(value, b.scalar("three")), lower_clip=0.0, upper_clip=6.0)
            return g.mul(value, g.mul(ramp, b.scalar("sixth")))
    return value


def _activation_gradient(b: Builder, grad: Node, value: Node) -> Node:
    g, (name, slope) = b.graph, b.problem.activation
    match name:
        case "relu":
            return g.relu_backward(grad, value)
        case "relu6":
            return g.relu_backward(grad, value, lower_clip=0.0, upper_clip=6.0)
        case "leaky_relu":
            return g.leaky_relu_backward(grad, value, negative_slope=slope)
        case "silu":
            return g.swish_backward(grad, value)
        case "hardswish":  # the product rule, on value * ramp / 6
            shifted = g.add(value, b.scalar("three"))
            ramp = g.relu(shifted, lower_clip=0.0, upper_clip=6.0)
            inside = g.relu_backward(value, shifted, lower_clip=0.0, upper_clip=6.0)
            return g.mul(grad, g.mul(g.add(ramp, inside), b.scalar("sixth")))
    return grad


def _passes(b: Builder, value: Node, output: Node) -> Node:
    g, name, boolean = b.graph, b.problem.activation.name, b.cudnn.data_type.BOOLEAN
    # For ReLU, cuDNN's fused pattern compares the output.
    positive = g.cmp_gt(output if name == "relu" else value, b.scalar("zero"))
    if name != "relu6":
        return positive
    below_six = g.cmp_lt(value, b.scalar("six"))
    both = positive.set_data_type(boolean), below_six.set_data_type(boolean)
    return g.logical_and(*both, compute_data_type=boolean)


def _centred(b: Builder, index: int) -> Node:
    return b.graph.sub(b.tensor(f"input{index}"), b.vector(f"mean{index}"))


def _scale_bias(b: Builder, index: int) -> Node:
    scaled = b.graph.mul(_centred(b, index), b.vector(f"scale{index}"))
    return b.graph.add(scaled, b.vector(f"bias{index}"))


def _batch_norm(b: Builder, index: int) -> Node:
    value, *vectors = b.graph.batchnorm(
        b.tensor(f"input{index}"),
        *(b.vector(f"{name}{index}") for name in ("weight", "bias", "old_mean", "old_var")),
        b.scalar(f"eps{index}"),
        b.scalar(f"momentum{index}"),
    )
    for name, vector in zip(("mean", "invstd", "new_mean", "new_var"), vectors, strict=True):
        b.vector_result(f"{name}{index}", vector)
    return value


def _batch_norm_again(b: Builder, index: int) -> Node:
    vectors = (b.vector(f"{name}{index}") for name in ("mean", "invstd", "weight", "bias"))
    return b.graph.batchnorm_inference(b.tensor(f"input{index}"), *vectors)


def _preactivation(b: Builder, fused_norm: Callable[[Builder, int], Node]) -> Node:
    def branch(index: int) -> Node:
        if index == len(b.problem.sources):
            return b.tensor("input1")
        return (fused_norm if is_fused(b.problem, index) else _scale_bias)(b, index)

    return b.graph.add(branch(0), branch(1)) if b.problem.residual else branch(0)


def normalize(b: Builder) -> None:
    value = _preactivation(b, _batch_norm)
    output = _activation(b, value)
    b.tensor_result("output", output)
    if b.problem.gate == "mask":
        b.tensor_result("mask", _passes(b, value, output), b.cudnn.data_type.BOOLEAN)


def _selects(problem: Problem) -> bool:
    return problem.activation.name in ("relu", "relu6")


def _gated_gradient(b: Builder) -> Node:
    g, problem, grad = b.graph, b.problem, b.tensor("grad")
    if problem.gate == "open":
        return grad
    if problem.gate == "mask":
        mask = b.tensor("mask", b.cudnn.data_type.BOOLEAN)
        if not _selects(problem):
            gated = g.binary_select(grad, g.mul(grad, b.scalar("slope")), mask)
        elif _is_all_fused(problem):
            gated = g.mul(grad, mask)  # here, and only here, inf at a closed gate gives 0
        else:
            gated = g.relu_backward(grad, g.identity(mask))
    elif problem.gate == "output":
        gated = _activation_gradient(b, grad, b.tensor("output"))
    else:
        gated = _activation_gradient(b, grad, _preactivation(b, _batch_norm_again))
    if _selects(problem):
        gated.set_data_type(problem.dtype)  # exact, and what the fused pattern asks for
    return gated


def gradient(b: Builder) -> None:
    g, problem, grad = b.graph, b.problem, _gated_gradient(b)
    if problem.residual == "plain" and problem.gate != "open" and problem.stage != "sums":
        # Nodes that follow an output see it rounded, so an inexact one gets a node of its own.
        b.tensor_result("input_grad1", grad if _selects(problem) else g.identity(grad))
    for index, source in enumerate(problem.sources):
        if is_fused(problem, index):
            vectors = (b.vector(f"{name}{index}") for name in ("weight", "mean", "invstd"))
            results = g.batchnorm_backward(grad, b.tensor(f"input{index}"), *vectors)
            b.tensor_result(f"input_grad{index}", results[0])
            b.vector_result(f"weight_grad{index}", results[1])
            b.vector_result(f"bias_grad{index}", results[2])
            continue
        if problem.stage != "apply" or source == "batch":
            unit = g.mul(_centred(b, index), b.vector(f"invstd{index}"))
        if problem.stage != "apply":
            b.sum_result(f"weight_grad{index}", g.mul(grad, unit))
            b.sum_result(f"bias_grad{index}", grad)
        if problem.stage != "sums":
            rest = grad
            if source == "batch":
                rest = g.sub(grad, b.vector(f"bias_grad_mean{index}"))
                rest = g.sub(rest, g.mul(unit, b.vector(f"weight_grad_mean{index}")))
            b.tensor_result(f"input_grad{index}", g.mul(rest, b.vector(f"scale{index}")))


def moments(b: Builder) -> None:
    """Sums about a centre that the caller picks: raw ones lose the variance of offset data."""
    centred = _centred(b, 0)
    b.sum_result("sum", centred)
    b.sum_result("squares", b.graph.mul(centred, centred))


def finalize(b: Builder) -> None:
    g, mean = b.graph, b.vector("mean")
    invstd = g.rsqrt(g.add(b.vector("var"), b.scalar("eps")))
    scale = g.mul(invstd, b.vector("weight"))
    b.vector_result("invstd", invstd)
    b.vector_result("scale", scale)
    b.vector_result("folded_bias", g.sub(b.vector("bias"), g.mul(scale, mean)))
    for name in ("mean", "var"):
        kept = g.mul(b.vector(f"old_{name}"), b.scalar("keep"))
        b.vector_result(
            f"new_{name}", g.add(kept, g.mul(b.vector(name), b.scalar(f"{name}_share")))
        )


def finalize_gradient(b: Builder) -> None:
    g, invstd, weight, bias_grad = b.graph, *map(b.vector, ("invstd", "weight", "bias_grad"))
    through_scale = g.sub(b.vector("scale_grad"), g.mul(bias_grad, b.vector("mean")))
    through_invstd = g.add(g.mul(through_scale, weight), b.vector("invstd_grad"))
    cube = g.mul(g.mul(invstd, invstd), invstd)
    b.vector_result("mean_grad", g.neg(g.mul(g.mul(bias_grad, invstd), weight)))
    b.vector_result("var_grad", g.mul(g.mul(through_invstd, cube), b.scalar("minus_half")))
    b.vector_result("weight_grad", g.mul(through_scale, invstd))


def convolve_with_sums(b: Builder) -> None:
    window = b.problem.window
    assert window is not None
    filters = (window.filters, b.problem.channels // window.groups, *window.size)
    output = b.graph.conv_fprop(
        b.tensor("input"),
        b.tensor("weight", shape=filters),
        padding=list(window.padding),
        stride=list(window.stride),
        dilation=list(window.dilation),
    )
    b.tensor_result("output", output)
    for name, node in zip(("sum", "squares"), b.graph.genstats(output), strict=True):
        b.vector_result(name, node)


GRAPHS: dict[str, Callable[[Builder], None]] = {
    graph.__name__: graph
    for graph in (normalize, gradient, moments, finalize, finalize_gradient, convolve_with_sums)
}
