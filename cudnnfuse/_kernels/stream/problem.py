"""The base of every streaming op's problem. It has all three backends."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from typing_extensions import Self

from ..._ir import Expr
from ..._planning import Problem, Settings, prepare
from ..._planning.problem import VECTOR_BYTES, Choice
from ..._runtime.plan import BuildOptions, Refusal
from ..layout import check_operand, empty_channels_last, gap_of, is_dense_channels_last
from . import cuda, reference
from .declaration import Outputs, Pass, Precision, operand_of
from .groups import PaddedGroups

MAX_PIXELS = 2**31 - 1  # the kernels count pixels, and the channels of all samples, in 32 bits

Arguments = dict[str, Any]
"""Tensors and numbers by name. A plan allocates each output that is missing, and adds it.

An output that is given is written in place, and one that is None is not computed.
"""


def _is_channels_first(images: Tensor) -> bool:
    return images.is_contiguous() and not is_dense_channels_last(images)


def in_either_format(own: Pass, images: Expr) -> list[Pass]:
    """The pass, and a twin that runs in its place if that input is dense and channels-first.

    The loss decides a gradient's format, which no manifest can know, so a plan holds both.
    """
    name = repr(images)
    return [
        replace(own, runs_if=lambda given: not _is_channels_first(given[name])),
        replace(
            own, channels_first=[images], runs_if=lambda given: _is_channels_first(given[name])
        ),
    ]


class _Expected(NamedTuple):
    """What a kernel assumes of an input."""

    shape: tuple[int, ...]  # with the axis in front, if it is a stack
    dtype: torch.dtype
    device: torch.device
    alignment: int  # of an image's rows, and 0 for a vector
    may_be_channels_first: bool  # a pass reads that format too

    def fitted(self, name: str, tensor: Tensor) -> Tensor:
        shape, dtype, device, alignment, may_be_channels_first = self
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            check_operand(name, tensor, shape, device)
            tensor = tensor.to(dtype)
        if not alignment or (may_be_channels_first and _is_channels_first(tensor)):
            return tensor.contiguous()
        gap = gap_of(shape, tensor.stride())
        if gap is None or (tensor.data_ptr() | gap * dtype.itemsize) % alignment:
            return empty_channels_last(shape, dtype, device).copy_(tensor)
        return tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamProblem(Problem[Callable[[Arguments], Arguments]]):
    """Its images are channels-last, of rank 3 to 5 and not empty."""

    direction: Literal["forward", "backward"] = "forward"  # type: ignore[misc]

    @abstractmethod
    def forward_passes(self) -> list[Pass]: ...

    @abstractmethod
    def backward_passes(self) -> list[Pass]: ...

    @cached_property
    def passes(self) -> list[Pass]:
        """In order. A pass may read the outputs of those before it."""
        own = self.forward_passes() if self.direction == "forward" else self.backward_passes()
        return [replace(each, padded=self.padded) for each in own] if self.padded else own

    @property
    def padded(self) -> Mapping[str, PaddedGroups]:
        """`Pass.padded`, for all its passes."""
        return {}

    @cached_property
    def backward(self) -> Self:
        return self.replace(direction="backward")

    def dtype_of(self, precision: Precision) -> torch.dtype:
        named = {"data": self.dtype, "float32": self.compute_dtype}
        return named.get(precision) or getattr(torch, precision)

    def run(self, settings: Settings, arguments: Arguments) -> Arguments:
        return prepare(self, settings).run(self.fitted(arguments))

    def run_in_torch(self, arguments: Arguments, outputs: Outputs | None = None) -> Arguments:
        """Differentiable, and for tensors of any kind. `outputs` replaces the problem's passes."""
        passes = self.passes if outputs is None else [Pass(outputs, self.shape, padded=self.padded)]
        for name, expected in self._inputs.items():
            if (tensor := arguments.get(name)) is not None:
                check_operand(name, tensor, expected.shape, expected.device)
        return reference.run(self, passes, arguments)

    def fitted_input(self, name: str, tensor: Any) -> Any:
        """`fitted`, for one of the inputs. It may be None."""
        return None if tensor is None else self._inputs[name].fitted(name, tensor)

    def fitted(self, arguments: Arguments) -> Arguments:
        """Checks the inputs, and puts a copy in the place of each that a kernel cannot read."""
        for name, expected in self._inputs.items():
            if (tensor := arguments.get(name)) is not None:
                arguments[name] = expected.fitted(name, tensor)
        return arguments

    @cached_property
    def _inputs(self) -> dict[str, _Expected]:
        found, written = {}, {name for each in self.passes for name in each.output_names}
        planar = {node for each in self.passes for node in each.channels_first}
        for each in self.passes:
            lanes = each.lanes(self.alignment // self.dtype.itemsize)
            for node in each.inputs:
                operand, dtype = operand_of(node), self.dtype_of(operand_of(node).precision)
                if operand.axes and operand.name not in written:
                    row_bytes = min(lanes * dtype.itemsize, VECTOR_BYTES) * (operand.axes == "nchw")
                    shape, stack = each.shape_of(node), (operand.rows,) * bool(operand.rows)
                    found[operand.name] = _Expected(
                        stack + shape, dtype, self.device, row_bytes, node in planar
                    )
        return found

    def rule(self) -> Choice:
        return Choice("cuda", "only the kernels fuse this pattern")

    def backend(self, name: str) -> Any:
        build = {"cuda": cuda.build, "torch": reference.build, "cudnn": _refuse}[name]
        return SimpleNamespace(forward=build, backward=build)


def _refuse(problem: StreamProblem, options: BuildOptions) -> NoReturn:
    raise Refusal(f"it has no graph for {problem.pattern}")
