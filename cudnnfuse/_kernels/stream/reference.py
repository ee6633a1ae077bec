"""Runs passes as torch operations: for CPU tensors, fp64 and higher derivatives."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir import Expr, evaluate
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from ..layout import strides_of
from .declaration import POSITION, Operand, Pass, operand_of

if TYPE_CHECKING:
    from .problem import Arguments, StreamProblem


def build(problem: "StreamProblem", options: BuildOptions) -> Plan[Any]:
    return Plan(partial(run, problem, problem.passes))


def run(problem: "StreamProblem", passes: list[Pass], arguments: "Arguments") -> "Arguments":
    """The outputs that it allocates can be differentiated."""
    for each in filter(lambda each: each.is_wanted(arguments), passes):
        values = {node: _loaded(problem, each, operand_of(node), arguments) for node in each.inputs}
        # An output may overwrite an input, so all are computed before any is stored.
        results = {
            output: _computed(each, output, values)
            for output in each.outputs
            if arguments.get(repr(output), True) is not None
        }
        for output, result in results.items():
            _store(problem, operand_of(output), result, arguments)
    return arguments


def _loaded(problem: "StreamProblem", each: Pass, operand: Operand, arguments: "Arguments") -> Any:
    """As a tensor of the pass's rank in the compute dtype, over the channels of the pass."""
    sides = each.shape[2:]
    if operand == operand_of(POSITION):
        kind: Any = {"dtype": problem.compute_dtype, "device": problem.device}
        return torch.arange(each.numbers["pixels"], **kind).view(1, 1, *sides)
    value = (each.numbers | arguments).get(operand.name)
    if value is None and operand.axes == "nchw":  # A sum must still count each of its pixels.
        return torch.zeros((), dtype=problem.compute_dtype, device=problem.device).expand(
            each.shape
        )
    if not isinstance(value, Tensor):
        return operand.default if value is None else value
    value = (value[operand.row] if operand.rows else value).to(problem.compute_dtype)
    if operand.axes != "nchw":
        batch = len(value) if operand.axes == "nc" else 1
        value = value.reshape(batch, value.shape[-1], *[1] * len(sides))
    if (channels := each.slices.get(operand.name)) is not None:
        value = F.pad(value, (*[0, 0] * len(sides), channels.start, each.shape[1] - channels.stop))
    return each.padded[operand.name].unpadded(value) if operand.name in each.padded else value


def _computed(each: Pass, output: Expr, values: dict[Expr, Any]) -> Tensor:
    formula, channels = each.outputs[output], each.slices.get(repr(output))
    shape, ones = each.shape_of(output), [1] * len(each.shape[2:])
    padded = {"c": (1, *shape, *ones), "nc": (*shape, *ones)}.get(operand_of(output).axes, shape)
    results = []
    for row in formula if isinstance(formula, tuple) else [formula]:
        result = evaluate(row, values)
        if channels is not None:
            result = result.narrow(1, channels.start, len(channels))
        if groups := each.padded.get(repr(output)):
            result = groups.padded(result.expand(each.shape))
        results.append(result.expand(padded).reshape(shape))
    return torch.stack(results) if each.stack_of(output) else results[0]


def _store(
    problem: "StreamProblem", operand: Operand, result: Tensor, arguments: "Arguments"
) -> None:
    dtype, given = problem.dtype_of(operand.precision), arguments.get(operand.name)
    if given is not None and operand.precision == "int64":
        given.add_(1)
    elif given is not None:
        given.data.copy_(result)  # as in a kernel, the tensor's version stays the same
    elif is_plain_tensor(result):
        arguments[operand.name] = _new(problem, operand, tuple(result.shape)).copy_(result)
    else:  # a batch of gradients
        arguments[operand.name] = result.to(dtype)


def _new(problem: "StreamProblem", operand: Operand, shape: tuple[int, ...]) -> Tensor:
    kind: Any = {"dtype": problem.dtype_of(operand.precision), "device": problem.device}
    if operand.axes == "nchw":
        return torch.empty_strided(shape, strides_of(problem, shape), **kind)
    return torch.empty(shape, **kind)
