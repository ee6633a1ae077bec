"""From the arguments of a call to its problem.

Each call checks its operands, but works out its problem only for a kind of call that is new.
"""

import math
from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, Activation
from ..._kernels.layout import check_operand, is_channels_last, placed, readable
from ..common import running
from ..common.epilogue import Epilogue, Residual, Window
from ..common.memo import Memo
from ..common.operands import Norm
from . import per_sample
from .outputs import ONE_OUTPUT, NormOutputs
from .problem import NormForward, Shift

Position = Literal["before_norm", "before_activation", "after_activation"]


class Call(NamedTuple):
    """`pool(activation(sample_scale * norms[0](input_activation(input)) + norms[1](residual)))`."""

    input: Tensor
    residual: Tensor | None
    norms: tuple[Norm, ...]
    activation: Activation
    pool: Window | None = None
    outputs: NormOutputs = ONE_OUTPUT
    saves_without_copy: bool = False  # nobody overwrites the residual or output before backward
    input_activation: Activation = IDENTITY  # backward reads the input, and recomputes this
    # A residual with no norm may be added elsewhere. A sum before the norm is the first output.
    position: Position = "before_activation"
    sample_scale: Tensor | None = None
    slopes: Tensor | None = None  # these make the activation a PReLU
    concat_buffer: Tensor | None = None

    @property
    def epilogue(self) -> Epilogue:
        is_added = self.residual is not None and self.position == "before_activation"
        return Epilogue(
            _residual_of(self.norms, is_added),
            self.activation,
            self.pool,
            sample_scale=self.sample_scale is not None,
            post_add=self.position == "after_activation",
            learned_slope=self.slopes is not None,
        )

    def problem(self, plain: NormForward) -> NormForward:
        """From the problem of its input, residual, norms, activation and pool alone."""
        buffer_channels = 0 if self.concat_buffer is None else self.concat_buffer.shape[1]
        single = plain.replace(
            epilogue=self.epilogue,
            pre_add=self.position == "before_norm",
            input_activation=self.input_activation,
        )
        return self.outputs.problem(single, buffer_channels)

    def extra_operands(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The scale, the slopes and the buffer, as plans take them. Differentiable."""
        input, scale, slopes = self.input, self.sample_scale, self.slopes
        dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
        if scale is not None:  # a copy, since torch saves it only if the norm needs a gradient
            scale = scale.flatten().to(dtype, copy=True)
            check_operand("the scale for each sample", scale, input.shape[:1], input.device)
        if slopes is not None:
            slopes = slopes.flatten()
            slopes = slopes.expand(input.shape[1]) if slopes.shape[0] == 1 else slopes
            check_operand("the PReLU's weight", slopes, input.shape[1:2], input.device)
            slopes = slopes.to(dtype).contiguous()
        return scale, slopes, self.concat_buffer


def _residual_of(norms: tuple[Norm, ...], has_residual: bool) -> Residual | None:
    return norms[1].source if len(norms) == 2 else "plain" if has_residual else None


def traced_problem(
    input: Tensor,
    has_residual: bool,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    channels_last: bool | None = None,
) -> NormForward:
    """The problem for dense, aligned tensors. The input may be fake, with symbolic sizes."""
    return NormForward(
        tuple(input.shape),
        input.dtype,
        input.device,
        is_channels_last(input) if channels_last is None else channels_last,
        source=norms[0].source,
        epilogue=Epilogue(_residual_of(norms, has_residual), activation, pool),
        stage="apply" if has_outside_moments(norms) else "whole",
        num_groups=norms[0].num_groups,
        sample_affine=norms[0].num_groups > 0 and any(map(_has_sample_affine, norms)),
        shifts=tuple(
            Shift(shift.dim() == 2, shift.dtype == input.dtype and input.itemsize == 2)
            for shift in norms[0].shifts
        ),
    )


def _has_sample_affine(norm: Norm) -> bool:
    return any(vector is not None and vector.dim() == 2 for vector in (norm.weight, norm.bias))


def has_outside_moments(norms: tuple[Norm, ...]) -> bool:
    """True if statistics come from an earlier kernel or from other ranks."""
    first, last = norms[0], norms[-1]
    return not (first.moments is last.moments is None and first.group is last.group is None)


class Description(NamedTuple):
    problem: NormForward
    is_plain: bool  # a plan can take the norms' tensors as they are


_descriptions: Memo[Description] = Memo()


def recall(
    call: Call, channels_last: bool | None = None, found: Description | None = None
) -> Description | None:
    """What `describe` found for an earlier call of this kind. `found` is stored first."""
    input, residual, norms, activation, pool, outputs, _, before, position, *extras = call
    first, last, (scale, slopes, buffer) = norms[0], norms[-1], extras
    is_per_sample = first.num_groups or last.num_groups or first.shifts or last.shifts
    key = (
        input.shape,
        channels_last,
        has_outside_moments(norms),
        first.source,
        last.source,
        len(norms),
        is_per_sample and _per_sample_key(norms),
        residual is None or position,
        activation,
        before,
        pool,
        outputs,
        scale is None,
        slopes is None,
        buffer is None,
    )
    data, others = (input, residual), (*first.tensors, scale, slopes, buffer)
    if len(norms) == 2:
        others += last.tensors
    if found:
        _descriptions.put(key, data, others, found)
    return _descriptions.get(key, data, others)


def _per_sample_key(norms: tuple[Norm, ...]) -> Hashable:
    """The memo compares only the tensors that are present, so the key says which those are."""
    return tuple((norm.num_groups, *(x is None for x in norm.tensors)) for norm in norms)


def describe(call: Call, channels_last: bool | None = None) -> tuple[Description, Call]:
    """Also the call, with a copy of each tensor that a plan cannot read in place."""
    if found := recall(call, channels_last):
        return found, call
    input, residual, norms, activation, pool = call[:5]
    _check_input(input, norms)
    layout = is_channels_last(input) if channels_last is None else channels_last
    if residual is not None:
        check_operand("residual", residual, input.shape, input.device)
        residual = readable(residual.to(input.dtype), layout)
    input = readable(input, layout)
    if input is not call.input or residual is not call.residual:
        return describe(call._replace(input=input, residual=residual), layout)
    dense = traced_problem(input, residual is not None, norms, activation, pool, layout)
    problem = call.problem(placed(dense, input, residual))
    are_plain = per_sample.are_plain if problem.num_groups else running.are_plain
    recall(call, channels_last, found := Description(problem, are_plain(norms, problem)))
    return found, call


def _check_input(input: Tensor, norms: tuple[Norm, ...]) -> None:
    """The public functions check the input, but a captured graph has only predicted it."""
    groups = norms[0].num_groups
    needs_two = not groups and any(norm.source == "batch" and norm.group is None for norm in norms)
    if (
        input.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64)
        or input.dim() < 2
        or (groups and input.shape[1] % groups)
        or (needs_two and input.shape[0] * math.prod(input.shape[2:]) == 1)
    ):
        raise RuntimeError(f"input has changed: it is {input.dtype}, of shape {tuple(input.shape)}")
