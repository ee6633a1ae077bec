"""A thin layer over `cudnn.pygraph` in which tensors are known by name."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from .frontend import frontend

Node = Any  # a tensor of the graph


class Problem(Protocol):
    """What a graph needs to know of the problem that it serves."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def channels_last(self) -> bool: ...
    @property
    def alignment(self) -> int: ...
    @property
    def output_shape(self) -> tuple[int, ...]: ...
    def fields(self) -> dict[str, Any]: ...


def uid_of(name: str) -> int:
    """Stable across processes, so that a stored plan can be bound without its graph."""
    return zlib.crc32(name.encode()) + 2**32  # clear of the small ones that the frontend hands out


def _layout(shape: tuple[int, ...], channels_last: bool) -> tuple[list[int], list[int]]:
    """Sizes and strides as cuDNN wants them: always four."""
    batch, channels, *sides = shape
    height, width = sides if len(sides) == 2 else (math.prod(sides), 1)
    inner = [1, width * channels, channels] if channels_last else [height * width, width, 1]
    return [batch, channels, height, width], [channels * height * width, *inner]


class Builder:
    def __init__(self, problem: Problem, **options: Any) -> None:
        self.cudnn = frontend()
        self.problem = problem
        self._float = self.cudnn.data_type.FLOAT
        self.graph = self.cudnn.pygraph(
            io_data_type=problem.dtype,
            intermediate_data_type=self._float,
            compute_data_type=self._float,
            **options,
        )
        self._inputs: dict[str, Node] = {}

    def _input(
        self, name: str, layout: tuple[list[int], list[int]], dtype: Any, **more: Any
    ) -> Node:
        if name not in self._inputs:
            self._inputs[name] = self.graph.tensor(
                *layout, data_type=dtype, name=name, uid=uid_of(name), **more
            )
        return self._inputs[name]

    def tensor(self, name: str, dtype: Any = None, shape: tuple[int, ...] | None = None) -> Node:
        layout = _layout(shape or self.problem.shape, self.problem.channels_last)
        return self._input(name, layout, dtype or self.problem.dtype)

    def strided(self, name: str, shape: Sequence[int], strides: Sequence[int]) -> Node:
        return self._input(name, (list(shape), list(strides)), self.problem.dtype)

    def vector(self, name: str) -> Node:
        return self._input(name, self._vector_layout(), self._float)

    def scalar(self, name: str) -> Node:
        """A float passed by value, so that it is no part of the plan."""
        return self._input(name, ([1] * 4, [1] * 4), self._float, is_pass_by_value=True)

    def tensor_result(self, name: str, node: Node, dtype: Any = None) -> None:
        layout = _layout(self.problem.output_shape, self.problem.channels_last)
        _mark(name, node, layout, dtype or self.problem.dtype)

    def strided_result(
        self, name: str, node: Node, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        _mark(name, node, (list(shape), list(strides)), self.problem.dtype)

    def vector_result(self, name: str, node: Node) -> None:
        _mark(name, node, self._vector_layout(), torch.float32)

    def sum_result(self, name: str, node: Node) -> None:
        """The sum over everything but the channels. cuDNN adds with atomics, in no fixed order."""
        self.vector_result(name, self.graph.reduction(node, mode=self.cudnn.reduction_mode.ADD))

    def _vector_layout(self) -> tuple[list[int], list[int]]:
        return _layout((1, self.problem.output_shape[1]), channels_last=True)


def _mark(name: str, node: Node, layout: tuple[list[int], list[int]], dtype: Any) -> None:
    node.set_output(True).set_data_type(dtype).set_dim(layout[0]).set_stride(layout[1])
    node.set_uid(uid_of(name))
