"""The norm's cuDNN graphs. cudnn.py binds tensors to the names used here.

A norm's names end in its index: "input0" is the input, and "input1" the residual.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..._ir import Expr, constant, substitute
from ..._ir.activations import IDENTITY, SLOPE, X
from ..._ir.cudnn import add_nodes, constants
from ..._runtime import Refusal
from ..._runtime.cudnn.builder import Builder, Node
from ..._runtime.cudnn.engines import Graph
from .formula import GRAD, MASK, NORMALIZED, OUTPUT, RESIDUAL, formula_of
from .problem import NormProblem

Either = NormProblem[Any]


class _Epilogue(NamedTuple):
    """The formula's expressions, with the slope as a constant."""

    output: Expr
    preactivation_grad: Expr
    mask: Expr


def graph(problem: Either) -> Graph:
    epilogue, row = problem.epilogue, problem.epilogue.activation.row
    if problem.extra_outputs or problem.splits or problem.pre_add:
        raise Refusal("its batch-norm graphs have one output, and take one gradient")
    if problem.input_activation != IDENTITY:
        raise Refusal("its batch-norm graphs take no activation before the norm")
    if epilogue.pool:
        raise Refusal("its batch-norm graphs cannot end in a max-pool")
    if epilogue.has_steps:
        raise Refusal("its batch-norm graphs take no scale for each sample, late add or PReLU")
    if problem.num_groups:
        _check_instance_norm(problem)
    formula, slope = formula_of(epilogue), {SLOPE: constant(epilogue.activation.slope)}
    mask = OUTPUT > 0  # cuDNN's fused pattern compares a ReLU's output
    if row.passes and not (row.selects and row.output_passes):
        mask = row.passes(X)
    roots = formula.output, formula.preactivation_grad(problem.gradient_from), mask
    own = _Epilogue(*(substitute(root, slope) for root in roots))
    is_backward = problem.direction == "backward"
    reduces = is_backward and problem.stage != "apply" and not _is_all_fused(problem)
    build = partial(_backward if is_backward else _forward, problem, own)
    return Graph(problem, build, constants(*own), reduces)


def _check_instance_norm(problem: Either) -> None:
    if not problem.is_instance_norm:
        raise Refusal("it has no graph for a group norm")
    if problem.shifts or problem.sample_affine or len(problem.sources) > 1:
        raise Refusal("its instance-norm graphs take one norm, with no vector for each sample")


def is_fused(problem: Either, index: int) -> bool:
    """Whether a norm goes through one of cuDNN's norm nodes, and not through pointwise ones."""
    return problem.sources[index] == "batch" and problem.stage == "whole"


def _is_all_fused(problem: Either) -> bool:
    return all(is_fused(problem, index) for index in range(len(problem.sources)))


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


def _sample_vector(b: Builder, name: str) -> Node:
    return b.tensor(name, b.cudnn.data_type.FLOAT, b.problem.shape[:2])


def _instance_norm(b: Builder, index: int) -> Node:
    value, *vectors = b.graph.instancenorm(
        norm_forward_phase=b.cudnn.norm_forward_phase.TRAINING,
        input=b.tensor(f"input{index}"),
        scale=b.vector(f"weight{index}"),
        bias=b.vector(f"bias{index}"),
        epsilon=b.scalar(f"eps{index}"),
    )
    batch, channels = b.problem.shape[:2]
    inner = channels if b.problem.channels_last else 1
    for name, vector in zip(("mean", "invstd"), vectors, strict=True):
        b.vector_result(f"{name}{index}", vector)
        vector.set_dim([batch, channels, 1, 1]).set_stride([channels, 1, inner, inner])
    return value


def _instance_norm_again(b: Builder, index: int) -> Node:
    """It has no node that takes known statistics."""
    g = b.graph
    centred = g.sub(b.tensor(f"input{index}"), _sample_vector(b, f"mean{index}"))
    unit = g.mul(centred, _sample_vector(b, f"invstd{index}"))
    return g.add(g.mul(unit, b.vector(f"weight{index}")), b.vector(f"bias{index}"))


def _norm_backward(problem: Either, b: Builder, grad: Node, index: int) -> list[Node]:
    """The gradients of the input, the weight and the bias."""
    input, weight = b.tensor(f"input{index}"), b.vector(f"weight{index}")
    names = f"mean{index}", f"invstd{index}"
    if not problem.num_groups:
        return list(b.graph.batchnorm_backward(grad, input, weight, *map(b.vector, names)))
    mean, invstd = (_sample_vector(b, name) for name in names)
    return list(
        b.graph.instancenorm_backward(
            grad=grad, input=input, scale=weight, mean=mean, inv_variance=invstd
        )
    )


def _batch_norm_again(b: Builder, index: int) -> Node:
    vectors = (b.vector(f"{name}{index}") for name in ("mean", "invstd", "weight", "bias"))
    return b.graph.batchnorm_inference(b.tensor(f"input{index}"), *vectors)


def _preactivation(problem: Either, b: Builder, fused: Callable[[Builder, int], Node]) -> Node:
    def branch(index: int) -> Node:
        if index == len(problem.sources):
            return b.tensor("input1")
        return (fused if is_fused(problem, index) else _scale_bias)(b, index)

    branches = {NORMALIZED: branch(0)} | (
        {RESIDUAL: branch(1)} if problem.epilogue.residual else {}
    )
    return add_nodes(b, formula_of(problem.epilogue).preactivation, branches)


def _forward(problem: Either, epilogue: _Epilogue, b: Builder) -> None:
    known = {X: _preactivation(problem, b, _instance_norm if problem.num_groups else _batch_norm)}
    known[OUTPUT] = add_nodes(b, epilogue.output, known)
    b.tensor_result("output", known[OUTPUT])
    if problem.gradient_from == "mask":
        b.tensor_result("mask", add_nodes(b, epilogue.mask, known), b.cudnn.data_type.BOOLEAN)


def _preactivation_grad(problem: Either, epilogue: _Epilogue, b: Builder) -> Node:
    g, known = b.graph, {GRAD: b.tensor("grad")}
    if problem.gradient_from == "mask":
        known[MASK] = b.tensor("mask", b.cudnn.data_type.BOOLEAN)
    elif problem.gradient_from == "output":
        known[OUTPUT] = b.tensor("output")
    elif problem.gradient_from == "input":
        again = _instance_norm_again if problem.num_groups else _batch_norm_again
        known[X] = _preactivation(problem, b, again)
    selects = problem.gradient_from != "nothing" and problem.epilogue.activation.row.selects
    if not (selects and problem.gradient_from == "mask"):
        grad = add_nodes(b, epilogue.preactivation_grad, known)
    elif _is_all_fused(problem) and not problem.num_groups:
        # Only in this fused pattern does inf times a clear bit give 0.
        grad = g.mul(known[GRAD], known[MASK])
    else:
        grad = g.relu_backward(known[GRAD], g.identity(known[MASK]))
    # The data's dtype holds a selected gradient exactly, and the fused patterns ask for it.
    return grad.set_data_type(b.problem.dtype) if selects else grad


def _backward(problem: Either, epilogue: _Epilogue, b: Builder) -> None:
    g, grad = b.graph, _preactivation_grad(problem, epilogue, b)
    if (
        problem.epilogue.residual == "plain"
        and problem.gradient_from != "nothing"
        and problem.stage != "sums"
    ):
        # Nodes that follow an output see it rounded, so an inexact one gets a node of its own.
        is_exact = problem.epilogue.activation.row.selects
        b.tensor_result("input_grad1", grad if is_exact else g.identity(grad))
    for index, source in enumerate(problem.sources):
        if is_fused(problem, index):
            input_grad, weight_grad, bias_grad = _norm_backward(problem, b, grad, index)
            b.tensor_result(f"input_grad{index}", input_grad)
            b.vector_result(f"weight_grad{index}", weight_grad)
            b.vector_result(f"bias_grad{index}", bias_grad)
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
