"""The three passes of a convolution with nothing fused into it, as cuDNN graphs and in torch.

They have cuDNN's names: fprop computes the output, dgrad the input's gradient, and wgrad the
weight's. A tensor and its gradient go by one name, since they have one shape.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import as_dense
from ..._planning.encoding import Fields, key_of
from ..._planning.problem import VECTOR_BYTES, Choice
from ..._runtime import BuildOptions, Knobs, Plan
from ..._runtime.cudnn import engines
from ..._runtime.cudnn.builder import Builder
from ..._runtime.cudnn.engines import Engine, Graph
from .. import convert
from .problem import WindowProblem

Name = Literal["input", "weight", "output"]
Run = Callable[[Tensor, Tensor], Tensor]

MAX_CANDIDATES = 24  # `cudnn.benchmark` tries ten, but on volumes the best is often a later one.
# Channels-first engines transpose their operands in the workspace, and wgrad keeps partial sums.
WORKSPACE_PER_OPERAND_BYTE, BASE_WORKSPACE_BYTES = 2, 64 << 20

# Torch bars only the first of these. The others lose precision or spread a NaN, and so must not
# win a race against an engine that does not.
_INEXACT = "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD"

_CONVOLUTIONS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]


class Flags(NamedTuple):
    """Torch's settings that limit the choice of an engine."""

    tf32: bool
    deterministic: bool

    @classmethod
    def now(cls, dtype: torch.dtype) -> "Flags":
        return cls(
            dtype == torch.float32 and _CONVOLUTIONS.fp32_precision == "tf32",
            torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
        )


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def layout_of(shape: tuple[int, ...], channels_last: bool, gap: int = 0) -> Layout:
    """With the strides that torch gives a new tensor, or a slice that leaves out `gap` channels."""
    order = convert.channels_last(len(shape)) if channels_last else tuple(range(len(shape)))
    return Layout(shape, convert.strides_in(order, (shape[0], shape[1] + gap, *shape[2:])))


@dataclass(frozen=True, eq=False, kw_only=True)
class BareConvolution(WindowProblem[Run]):
    """Its plan takes the two tensors that `operands` names, and returns the third."""

    op, is_tunable, is_optional = "convolution", True, True
    operands: ClassVar[tuple[Name, Name]]
    result: ClassVar[Name]

    tf32: bool = False
    deterministic: bool = False

    def rule(self) -> Choice:
        return Choice("torch", "only a tuned plan is faster than torch's call")

    def own_fields(self) -> Fields:
        flags = {"tf32": self.tf32, "deterministic": self.deterministic}
        return {
            **super().own_fields(),
            **({"gradient_of": self.result} if self.direction == "backward" else {}),
            **{key: True for key, is_set in flags.items() if is_set},
        }

    @cached_property
    def stored_key(self) -> str:
        return key_of(self.fields())

    def remarks(self) -> list[str]:
        size = "x".join(map(str, self.window.size))
        return [f"{self.window.filters} filters of {size}"]

    @cached_property
    def layouts(self) -> dict[Name, Layout]:
        return {
            "input": layout_of(self.shape, self.channels_last),
            "weight": layout_of(self.weight_shape, self.channels_last),
            "output": layout_of(self.output_shape, self.channels_last),
        }

    def empty(self, name: Name, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_strided(
            *self.layouts[name], dtype=dtype or self.dtype, device=self.device
        )

    def backend(self, name: str) -> Any:
        build = _cudnn_plan if name == "cudnn" else _torch_plan
        return SimpleNamespace(
            forward=build, backward=build, graph=_graph, candidates=_candidates, sample=_sample
        )

    def reference_plan(self) -> Plan[Run]:
        """In fp64, because the engine that torch picks may be less exact than a candidate."""

        def run(first: Tensor, second: Tensor) -> Tensor:
            return in_torch(self, first.double(), second.double()).to(self.dtype)

        return Plan(run)


class Fprop(BareConvolution):
    pattern, operands, result = "fprop", ("input", "weight"), "output"


class Dgrad(BareConvolution):
    direction = "backward"
    pattern, operands, result = "dgrad", ("output", "weight"), "input"


class Wgrad(BareConvolution):
    direction = "backward"
    pattern, operands, result = "wgrad", ("input", "output"), "weight"


def _graph(problem: BareConvolution) -> Graph:
    def add_nodes(b: Builder) -> None:
        window, layouts = problem.window, problem.layouts
        settings = {key: list(getattr(window, key)) for key in ("padding", "stride", "dilation")}
        operands = [b.strided(name, *layouts[name]) for name in problem.operands]
        node = getattr(b.graph, f"conv_{problem.pattern}")(*operands, **settings)
        b.strided_result(problem.result, node, *layouts[problem.result])

    barred = [*_INEXACT, "RUNTIME_COMPILATION"]  # A compilation takes a second for each shape.
    barred += ["NONDETERMINISTIC"] * problem.deterministic
    barred += ["TENSOR_CORE"] * (problem.dtype == torch.float32 and not problem.tf32)
    nbytes = problem.dtype.itemsize * sum(math.prod(x.shape) for x in problem.layouts.values())
    most = BASE_WORKSPACE_BYTES + WORKSPACE_PER_OPERAND_BYTE * nbytes
    return Graph(problem, add_nodes, barred_notes=barred, max_workspace_bytes=most)


def _candidates(problem: BareConvolution, options: BuildOptions) -> list[Knobs]:
    return engines.candidates(_graph(problem), options, MAX_CANDIDATES)


def _cudnn_plan(problem: BareConvolution, options: BuildOptions) -> Plan[Run]:
    engine = Engine(_graph(problem), options)

    def readable(tensor: Tensor) -> Tensor:
        """Given a slice, cuDNN would copy it into the workspace, and more slowly."""
        dense = as_dense(tensor, problem.channels_last)
        return dense.clone() if dense.data_ptr() % VECTOR_BYTES else dense

    def run(*operands: Tensor) -> Tensor:
        named = zip(problem.operands, map(readable, operands), strict=True)
        result = problem.empty(problem.result)
        engine({problem.result: result, **dict(named)})
        return result

    return Plan(run, engine.workspace_bytes, engine.from_disk)


def in_torch(problem: BareConvolution, *operands: Tensor) -> Tensor:
    given = dict(zip(problem.operands, operands, strict=True))
    if problem.result == "output":
        with torch.autocast(problem.device.type, enabled=False):
            return problem.window.convolve(given["input"], given["weight"])
    # Of the tensor whose gradient it computes, torch reads only the shape and the format.
    given[problem.result] = problem.empty(problem.result, operands[0].dtype)
    needs = problem.result == "input", problem.result == "weight", False
    found = problem.window.gradients(given["output"], given["input"], given["weight"], needs)
    return found[needs.index(True)]


def _torch_plan(problem: BareConvolution, options: BuildOptions) -> Plan[Run]:
    def run(*operands: Tensor) -> Tensor:
        with _using_flags(Flags(problem.tf32, problem.deterministic), problem.dtype):
            return in_torch(problem, *operands)

    return Plan(run, from_disk=True)  # There is nothing to build.


@contextmanager
def _using_flags(wanted: Flags, dtype: torch.dtype) -> Iterator[None]:
    """Sets torch's flags to a problem's, since a process that tunes a manifest may have others."""
    now, cudnn = Flags.now(dtype), torch.backends.cudnn
    with ExitStack() as stack:
        if now.deterministic != wanted.deterministic:
            stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = wanted.deterministic
        if now.tf32 != wanted.tf32:
            stack.callback(setattr, _CONVOLUTIONS, "fp32_precision", _CONVOLUTIONS.fp32_precision)
            _CONVOLUTIONS.fp32_precision = "tf32" if wanted.tf32 else "ieee"
        yield


def _sample(problem: BareConvolution) -> list[Tensor]:
    """Small multiples of 1/16. Every dtype holds them, and fp32 sums their products exactly, so
    all right engines agree, however long the sum."""
    generator = torch.Generator(problem.device).manual_seed(0)
    tensors = map(problem.empty, problem.operands)
    return [each.normal_(0, 4, generator=generator).round_().div_(16) for each in tensors]
