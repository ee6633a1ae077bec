"""What a node of the graph can compute. Nodes stand in for tensors in all these records."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ..._api.blocks import MeanLayout
from ..._ir import Expr
from ..._ops import IDENTITY, Activation, Norm, Source, Window
from ..._ops.conv_norm import Unit
from ..._ops.epilogue import Steps
from ..._ops.norm.call import traced_problem
from ..._ops.norm.joined import Outlets, Span
from ..._ops.norm.problem import NormForward
from ..._ops.pool import Pooling
from ..dynamo import example

Scalar = Node | float  # a number that changes between calls is a node
Factors = tuple[int, int]  # how often each pixel is repeated down and across


@dataclass(frozen=True)
class Op:
    """The base of all records. On its own it is an input, or a call that no rule knows."""

    def operands(self) -> list[Node]:
        """The nodes in the fields, in order and with repeats."""
        found: list[Node] = []
        map_arg(tuple(vars(self).values()), found.append)
        return found

    def written(self) -> list[Node]:
        """The operands that a rule's op changes. `lift` works out those of the program's calls."""
        return []


@dataclass(frozen=True)
class Output(Op):
    """The end of the graph. A rule that needs the whole graph is rooted here."""


@dataclass(frozen=True)
class SegmentEnd(Op):
    """One CUDA graph of a replayed region ends here, so nothing may move across."""


# The program's own operations. Unless a rule replaces one, it runs as the program spelled it.


@dataclass(frozen=True)
class Pointwise(Op):
    name: str
    args: tuple[Scalar, ...]
    in_place: bool = False  # it overwrites and returns its first argument


@dataclass(frozen=True)
class Add(Pointwise):
    """The sum of two nodes."""

    args: tuple[Node, Node]

    def other(self, addend: Node) -> Node:
        return self.args[self.args[0] is addend]


@dataclass(frozen=True)
class Activate(Pointwise):
    args: tuple[Node]
    activation: Activation = IDENTITY


@dataclass(frozen=True)
class Unary(Op):
    input: Node


@dataclass(frozen=True)
class IdleDropout(Unary):
    """A dropout in eval mode, or with a probability of zero."""


@dataclass(frozen=True)
class Metadata(Unary):
    """It reads only the sizes, dtype or device of its input, as `size` and `new_zeros` do."""


@dataclass(frozen=True)
class Reshape(Unary):
    """It keeps the dtype and the order of the elements."""


@dataclass(frozen=True)
class Expand(Unary):
    pass


@dataclass(frozen=True)
class Cast(Unary):
    pass


@dataclass(frozen=True)
class Item(Unary):
    index: int


@dataclass(frozen=True)
class ChannelSlice(Unary):
    span: Span


@dataclass(frozen=True)
class ChannelSplit(Unary):
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class PRelu(Unary):
    slopes: Node


@dataclass(frozen=True)
class Mean(Unary):
    axes: frozenset[int]


@dataclass(frozen=True)
class AveragePool(Unary):
    window: Pooling


@dataclass(frozen=True)
class MaxPool(Unary):
    window: Window
    ceil_mode: bool


@dataclass(frozen=True)
class Upsample(Unary):
    """Nearest upsampling by whole factors."""

    factors: Factors


@dataclass(frozen=True)
class Cat(Op):
    """A concatenation of images along their channels."""

    inputs: tuple[Node, ...]


@dataclass(frozen=True)
class Convolution(Unary):
    """A convolution of any rank, transposed or not."""

    weight: Node
    bias: Node | None
    function: Callable[..., Any] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)  # the function's other arguments
    window: Window | None = None  # only for batched 2-D convolutions with constant settings
    is_inlined: bool = False  # it runs inside the `ConvNorm` that reads it
    is_subsampled: bool = False  # its input holds only the pixels that its stride picks
    tap: Node | None = None  # the `ConvNorm` before it computes its input gradient, through this
    saved_slice: tuple[Node, int] | None = None  # a tensor and channel where its input also lies

    @property
    def parameters(self) -> list[Node]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


@dataclass(eq=False)
class Site:
    """One call of a norm in the program. It follows the norm through all rules, for `explain`."""

    owner: int | None  # the `id` of the module that made the call
    is_written_out: bool = False  # the program spelled it as arithmetic
    stop: str = ""  # why its pattern ends, or why it was left alone


class NormOperands(NamedTuple):
    """The fields of a `Norm`, as nodes."""

    site: Site
    source: Source
    weight: Node | None = None
    bias: Node | None = None
    mean: Node | None = None
    var: Node | None = None
    counter: Node | None = None
    momentum: Scalar | None = 0.0
    eps: Scalar = 0.0
    group: Node | None = None

    @property
    def statistics(self) -> list[Node]:
        return [each for each in (self.mean, self.var) if each is not None]

    @property
    def buffers(self) -> list[Node]:
        return self.statistics + ([] if self.counter is None else [self.counter])

    def as_norm(self, convert: Callable[[Any], Any] = lambda node: node) -> Norm:
        names = set(self._fields) - {"site"}
        return Norm(**{name: convert(getattr(self, name)) for name in names})


@dataclass(frozen=True)
class NormOp(Unary):
    norms: tuple[NormOperands, ...]  # a second one normalises the residual

    @property
    def is_synchronised(self) -> bool:
        return any(norm.group is not None for norm in self.norms)

    def written(self) -> list[Node]:
        return [each for norm in self.norms if norm.source == "batch" for each in norm.buffers]


@dataclass(frozen=True)
class BatchNorm(NormOp):
    """Torch's own batch norm."""


# The ops that rules make. `lower.py` turns each into a call of `_api`.


@dataclass(frozen=True)
class Fused(Op):
    """Its results are new tensors, and it changes nothing but what `written` lists."""


@dataclass(frozen=True)
class Call(Fused):
    """`function(*args)`, which no later rule looks into. Every streaming op is one of these."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    writes: tuple[Node, ...] = ()

    def written(self) -> list[Node]:
        return list(self.writes)


@dataclass(frozen=True)
class Result(Fused):
    """One result of a fused op that has several."""

    source: Node
    index: int


@dataclass(frozen=True)
class Upcast(Fused):
    """The promotion that a written-out norm applies to 16-bit data."""

    input: Node
    dtype: torch.dtype


@dataclass(frozen=True)
class FusedNorm(NormOp, Fused):
    """`activation(sample_scale * norms[0](input) + norms[1](residual)) + post_add`"""

    residual: Node | None = None
    activation: Activation = IDENTITY
    sample_scale: Node | None = None  # of shape (N, 1, ...) and any dtype
    post_add: Node | None = None  # there is then no residual
    slopes: Node | None = None  # with these the activation is a PReLU
    concat_buffer: Node | None = None  # its first full-size result is written into this

    @property
    def steps(self) -> Steps:
        return Steps(self.sample_scale, self.post_add, self.slopes)

    @property
    def has_steps(self) -> bool:
        return any(operand is not None for operand in self.steps)

    @property
    def normalised(self) -> list[Node]:
        """The input of each norm."""
        return [self.input, self.residual] if self.residual and self.norms[1:] else [self.input]


@dataclass(frozen=True)
class Normalize(FusedNorm):
    pool: Window | None = None
    input_activation: Activation = IDENTITY
    addend: Node | None = None  # it is added to the input first, and the sum is a result too
    outputs: Outlets | None = None
    has_two_aliases: bool = False  # backward adds the gradients of two aliases of the result

    @property
    def is_affine(self) -> bool:
        """True if it is a norm, with at most a scale for each sample."""
        return self.residual is None and self.activation == IDENTITY and self.pool is None

    @property
    def is_bare(self) -> bool:
        return self.is_affine and self.sample_scale is None

    @property
    def is_norm_and_activation(self) -> bool:
        """True if it is one norm on this rank's data, with at most an activation."""
        plain = Normalize(self.input, self.norms, activation=self.activation)
        return self == plain and self.norms[0].source != "given" and not self.is_synchronised

    def problem(self) -> NormForward:
        """The problem that it will run if its operands are as traced, and aligned."""
        norms = tuple(norm.as_norm() for norm in self.norms)
        has_residual = self.residual is not None
        plain = traced_problem(example(self.input), has_residual, norms, self.activation, self.pool)
        return plain.replace(epilogue=plain.epilogue.with_steps(self.steps))


@dataclass(frozen=True)
class ConvNorm(FusedNorm):
    """The input of each norm is an inlined `Convolution`."""

    residual_upsampling: int = 1
    unit: Unit | None = None  # the outputs, once the readers have been looked at
    consumer_weight: Node | None = None  # of the 1x1 convolution whose input gradient it computes


@dataclass(frozen=True, kw_only=True)
class NormExpression(FusedNorm):
    """The formula's first symbol stands for the normalised input, and the rest for `others`."""

    formula: Expr
    others: tuple[Node, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DenseLayer(FusedNorm):
    """The input holds only the new channels. The results are the output and the longer block."""

    block: Node | None
    capacity: int
    prepends: bool


@dataclass(frozen=True, kw_only=True)
class Squeeze(FusedNorm):
    """The results are the mean over each feature map, and the state that `Excite` needs."""

    layout: MeanLayout


@dataclass(frozen=True)
class Excite(Fused):
    """`activation(the squeezed feature maps * scale + residual)`"""

    squeezed: Node
    scale: Node  # of shape (N, C, 1, 1)
    site: Site = field(repr=False)
    residual: Node | None = None
    activation: Activation = IDENTITY
    has_two_aliases: bool = False
    concat_buffer: Node | None = None
    concat_offset: int = 0


@dataclass(frozen=True)
class Concatenate(Fused):
    """A concatenation that upsamples its inputs, adds their biases, or finds them in its buffer."""

    inputs: tuple[Node, ...]
    factors: tuple[Factors, ...]
    buffer: Node | None = None
