"""From the arguments of a call to its problem.

Each call checks its operands, but works out its problem only for a kind of call that is new.
"""

import math
from collections.abc import Hashable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, Activation
from ..._kernels.layout import MAX_REMEMBERED, check_operand, is_channels_last, placed, readable
from ..._planning.cache import LruCache
from ..common import running
from ..common.epilogue import Epilogue, Residual, Window
from ..common.memo import Memo
from ..common.operands import Norm
from . import per_sample
from .outputs import ONE_OUTPUT, NormOutputs
from .problem import NormForward, Shift

Position = Literal["before_norm", "before_activation", "after_activation"]

_problems: LruCache[Hashable, NormForward] = LruCache(MAX_REMEMBERED)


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

    def problem(self, plain: NormForward, is_traced: bool = False) -> NormForward:
        """From the problem of its input, residual, norms, activation and pool alone."""
        channels = 0 if self.concat_buffer is None else self.concat_buffer.shape[1]
        if is_traced:  # symbolic sizes must not be cached
            return self._problem(plain, channels)
        absent = self.sample_scale is None, self.slopes is None
        key = plain.key, self.outputs, self.input_activation, self.position, absent, channels
        return _problems.find(key) or _problems.make(key, partial(self._problem, plain, channels))

    def _problem(self, plain: NormForward, buffer_channels: int) -> NormForward:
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


_forward_problems: Memo[tuple[NormForward, bool]] = Memo()


def recall(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    channels_last: bool | None = None,
    found: tuple[NormForward, bool] | None = None,
) -> tuple[NormForward, bool] | None:
    """What `describe` returned for an earlier call of this kind. `found` is stored first."""
    first, last, data = norms[0], norms[-1], (input, residual)
    sources = first.source if len(norms) == 1 else (first.source, last.source)
    key = (
        input.shape,
        channels_last,
        has_outside_moments(norms),
        residual is None,
        sources,
        activation,
        pool,
        (first.num_groups or last.num_groups or first.shifts or last.shifts)
        and _per_sample_key(norms),
    )
    vectors = first.tensors if len(norms) == 1 else first.tensors + last.tensors
    if found:
        _forward_problems.put(key, data, vectors, found)
    return _forward_problems.get(key, data, vectors)


def _per_sample_key(norms: tuple[Norm, ...]) -> Hashable:
    """The memo compares only the tensors that are present, so the key says which those are."""
    return tuple((norm.num_groups, *(x is None for x in norm.tensors)) for norm in norms)


def describe(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None = None,
    channels_last: bool | None = None,
) -> tuple[NormForward, bool, Tensor, Tensor | None]:
    """The problem, whether a plan can take the norms as they are, and tensors that it can read."""
    call = input, residual, norms, activation, pool, channels_last
    if found := recall(*call):
        return *found, input, residual
    _check_input(input, norms)
    channels_last = is_channels_last(input) if channels_last is None else channels_last
    if residual is not None:
        check_operand("residual", residual, input.shape, input.device)
        residual = readable(residual.to(input.dtype), channels_last)
    input = readable(input, channels_last)
    if input is not call[0] or residual is not call[1]:
        return describe(input, residual, norms, activation, pool, channels_last)
    dense = traced_problem(input, residual is not None, norms, activation, pool, channels_last)
    problem = placed(dense, input, residual)
    found = problem, (per_sample if problem.num_groups else running).are_plain(norms, problem)
    recall(*call, found)
    return *found, input, residual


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
