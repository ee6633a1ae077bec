"""The norm's plans on cuDNN: allocations, and the execution of a graph from graphs.py."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._kernels.layout import new_tensor, new_vector
from ..._runtime import BuildOptions, Knobs, Plan
from ..._runtime.cudnn import engines
from ..._runtime.cudnn.engines import Engine, Operands
from ..common import formulas, running
from ..common.cudnn import Buffers, aligned
from ..common.operands import Norm
from .copies import copying_slices, unpitched
from .graphs import Either, graph, is_fused
from .problem import NO_EXTRAS, Extras, Gradient, Normalize, NormBackward, NormForward, Saved
from .reference import stored_statistics


def candidates(problem: Either, options: BuildOptions) -> list[Knobs]:
    return engines.candidates(graph(unpitched(problem)), options)


def _norm_operands(problem: Either, index: int, norm: Norm, statistics: Tensor) -> Operands:
    mean, invstd = statistics
    operands: Operands = {f"mean{index}": mean, f"invstd{index}": invstd}
    if problem.direction == "forward" or problem.gradient_from == "input":
        operands[f"bias{index}"] = aligned(problem, norm.bias)
    if is_fused(problem, index):
        operands[f"weight{index}"] = aligned(problem, norm.weight, 1.0)
    else:
        operands[f"scale{index}"] = formulas.scale_of(norm, invstd)
    return operands


@copying_slices
def forward(problem: NormForward, options: BuildOptions) -> Plan[Normalize]:
    engine, layout = Engine(graph(problem), options), problem.reserve

    def run(
        input: Tensor,
        residual: Tensor | None,
        norms: tuple[Norm, ...],
        extras: Extras = NO_EXTRAS,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        output = new_tensor(problem, problem.shape) if out is None else out
        reserve = layout.allocate()
        operands: Operands = {"input0": input, "input1": residual, "output": output}
        if problem.gradient_from == "mask":
            operands["mask"] = layout.mask(reserve)
        # The buffers are updated last: if cuDNN refuses the call, the kernel will update them.
        updates: list[Callable[[], None]] = []
        for index, (norm, saved) in enumerate(zip(norms, layout.statistics(reserve), strict=True)):
            if problem.num_groups:
                operands[f"eps{index}"] = norm.eps
                if norm.mean is not None:  # its node keeps no running statistics
                    mean, var = formulas.group_mean_and_var(
                        formulas.widened(input), problem.channels
                    )
                    updates.append(partial(running.update, norm, mean, var, problem.pixels))
            elif is_fused(problem, index):
                buffers = Buffers(problem, norm)
                operands |= buffers.operands(index)
                operands |= {f"eps{index}": norm.eps, f"momentum{index}": norm.momentum}
                updates.append(buffers.commit)
            elif norm.moments is not None:
                count, mean, var = formulas.merge_moments(norm.moments)
                saved.copy_(torch.stack([mean, (var + norm.eps).rsqrt()]))
                updates.append(partial(running.update, norm, mean, var, count))
            else:
                saved.copy_(torch.stack(stored_statistics(norm, input)))
            operands |= _norm_operands(problem, index, norm, saved)
        layout.keep_biases(reserve, norms)
        engine(operands)
        for update in updates:
            update()
        return output, reserve

    return Plan(run, engine.workspace_bytes, engine.from_disk)


@copying_slices
def backward(problem: NormBackward, options: BuildOptions) -> Plan[Gradient]:
    engine, layout = Engine(graph(problem), options), problem.reserve

    def run(
        grads: tuple[Tensor, ...],
        saved: Saved,
        means: Tensor | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> list[Tensor]:
        reserve, weights = saved.reserve, (saved.weight, saved.residual_weight)
        grad = grads[0] + grads[1] if problem.two_gradients else grads[0]
        is_unchanged = problem.epilogue.residual == "plain" and problem.gradient_from == "nothing"
        results = [
            grad if index and is_unchanged else new_tensor(problem, problem.shape)
            for index in range(problem.tensor_gradients)
        ]
        operands: Operands = {"input0": saved.input, "input1": saved.residual}
        operands |= {"grad": grad, "output": saved.output}
        operands |= {f"input_grad{index}": result for index, result in enumerate(results)}
        if problem.gradient_from == "mask":
            operands["mask"] = layout.mask(reserve)
        for index, statistics in enumerate(layout.statistics(reserve)):
            bias = layout.biases(reserve)[index] if problem.gradient_from == "input" else None
            if bias is not None and problem.num_groups:
                bias = bias[0]  # every sample's copy is the same
            norm = Norm(problem.sources[index], weights[index], bias)
            operands |= _norm_operands(problem, index, norm, statistics)
            for row, name in enumerate(("weight_grad", "bias_grad"), 2 * index):
                if means is None:  # cuDNN's reductions add to what is there
                    sums = new_vector(problem)
                    results.append(sums if is_fused(problem, index) else sums.zero_())
                    operands[f"{name}{index}"] = sums
                else:
                    operands[f"{name}_mean{index}"] = aligned(problem, means[row])
        engine(operands)
        return results

    sum_bytes = problem.two_gradients * problem.numel * problem.dtype.itemsize
    return Plan(run, engine.workspace_bytes + sum_bytes, engine.from_disk)
