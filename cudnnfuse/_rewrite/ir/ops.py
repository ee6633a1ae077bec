"""What a node of the graph can compute. Nodes stand in for tensors in all these records."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch.fx import Node, map_arg
from typing_extensions import dataclass_transform

from ..._api.squeeze_excite import MeanLayout
from ..._ir import Expr
from ..._kernels.stream import PaddedGroups, Ties
from ..._ops import IDENTITY, Activation, Norm, Source, Window
from ..._ops.conv_norm import ConvNormConfig
from ..._ops.norm.call import traced_problem
from ..._ops.norm.outputs import NormOutputs, Span
from ..._ops.norm.problem import NormForward
from ..._ops.pool import Pooling
from ..._ops.resize import PadMode, Upsampling
from ..dynamo import example

Scalar = Node | float  # a number that changes between calls is a node


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """The base of all records. Each subclass is a frozen dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(frozen=True, kw_only=kw_only)(cls)

    def operands(self) -> list[Node]:
        """The nodes in the fields, in order and with repeats."""
        found: list[Node] = []
        map_arg(tuple(vars(self).values()), found.append)
        return found

    def written(self) -> list[Node]:
        """The operands that a rule's op changes. `lift` works out those of the program's calls."""
        return []


class Unknown(Op):
    """An input of the graph, or a call that no rule knows."""


class Output(Op):
    """The end of the graph. A rule that needs the whole graph is rooted here."""


class SegmentEnd(Op):
    """One CUDA graph of a replayed region ends here, so nothing may move across."""


# The program's own operations. Unless a rule replaces one, it runs as the program spelled it.


class Pointwise(Op):
    name: str
    args: tuple[Scalar, ...]
    in_place: bool = False  # it overwrites and returns its first argument


class Add(Pointwise):
    """The sum of two nodes."""

    args: tuple[Node, Node]

    def other(self, addend: Node) -> Node:
        return self.args[self.args[0] is addend]


class Activate(Pointwise):
    args: tuple[Node]
    activation: Activation = IDENTITY


class Unary(Op):
    input: Node


class IdleDropout(Unary):
    """A dropout in eval mode, or with a probability of zero."""


class Metadata(Unary):
    """It reads only the sizes, dtype or device of its input, as `size` and `new_zeros` do."""


class Reshape(Unary):
    """It keeps the dtype and the order of the elements."""


class Expand(Unary):
    pass


class Cast(Unary):
    pass


class Item(Unary):
    index: int


class ChannelSlice(Unary):
    span: Span


class ChannelSplit(Unary):
    spans: tuple[Span, ...]


class PRelu(Unary):
    slopes: Node


class Mean(Unary):
    axes: frozenset[int]


class Max(Unary):
    """The maximum over some axes. If the call gives indices too, its result is a pair."""

    axes: frozenset[int]
    ties: Ties


class AveragePool(Unary):
    """A pool of a batch, over one to three axes."""

    window: Pooling


class MaxPool(Unary):
    window: Window  # Each of its settings has a value for each of one to three axes.
    ceil_mode: bool


class Upsample(Unary):
    """Nearest upsampling by whole factors."""

    factors: tuple[int, ...]  # one for each spatial axis
    size: Any = None  # if sizes change, each call decides whether the factors give this one


class Interpolate(Unary):
    """Linear, bilinear or trilinear interpolation. Its sizes may be nodes."""

    upsampling: Upsampling


class Pad(Unary):
    """A padding of spatial axes, with the arguments of `F.pad`. Its margins may be nodes."""

    margins: tuple[Node | int, ...]
    mode: PadMode
    value: float


class Cat(Op):
    """A concatenation of images along their channels."""

    inputs: tuple[Node, ...]


class Convolution(Unary):
    """A convolution of any rank, transposed or not."""

    weight: Node
    bias: Node | None
    function: Callable[..., Any] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)  # the function's other arguments
    window: Window | None = None  # only for batched 2-D convolutions with constant settings
    is_inlined: bool = False  # it runs inside the `ConvNorm` that reads it
    is_subsampled: bool = False  # its input holds only the pixels that its stride picks
    proxy: Node | None = None  # the `ConvNorm` before it computes its input gradient, through this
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
    num_groups: int = 0
    shifts: tuple[Node, ...] = ()
    moments: Node | None = None

    @property
    def statistics(self) -> list[Node]:
        return [each for each in (self.mean, self.var) if each is not None]

    @property
    def buffers(self) -> list[Node]:
        return self.statistics + ([] if self.counter is None else [self.counter])

    def as_norm(self, convert: Callable[[Any], Any] = lambda node: node) -> Norm:
        own: Any = {name: getattr(self, name) for name in self._fields[1:]}
        return Norm(**map_arg(own, convert))


class NormOp(Unary):
    norms: tuple[NormOperands, ...]  # a second one normalises the residual

    @property
    def is_synchronised(self) -> bool:
        return any(norm.group is not None for norm in self.norms)

    def written(self) -> list[Node]:
        return [each for norm in self.norms if norm.source == "batch" for each in norm.buffers]


class TorchNorm(NormOp):
    """Torch's own batch, group or instance norm."""


# The ops that rules make. `lower.py` turns each into a call of `_api`.


class Fused(Op):
    """Its results are new tensors, and it changes nothing but what `written` lists."""


class Call(Fused):
    """`function(*args)`, which no later rule looks into. Every streaming op is one of these."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    writes: tuple[Node, ...] = ()

    def written(self) -> list[Node]:
        return list(self.writes)


class Convert(Call, kw_only=True):
    """A call of `_api.convert.convert`: the same values in another layout, and perhaps cast."""

    reason: str  # for `explain`
    is_entry: bool = False  # it makes its input channels-last, and does not restore stock's layout

    @property
    def input(self) -> Node:
        input: Node = self.args[0]
        return input

    @property
    def dtype(self) -> torch.dtype | None:
        """None if it does not cast."""
        return next((each for each in self.args if isinstance(each, torch.dtype)), None)


class Result(Fused):
    """One result of a fused op that has several."""

    source: Node
    index: int


class Upcast(Fused):
    """The promotion of 16-bit data for a written-out norm, or by autocast for a group norm."""

    input: Node
    dtype: torch.dtype


class FusedNorm(NormOp, Fused):
    """`activation(sample_scale * norms[0](input) + norms[1](residual)) + post_add`"""

    residual: Node | None = None
    activation: Activation = IDENTITY
    sample_scale: Node | None = None  # of shape (N, 1, ...) and any dtype
    post_add: Node | None = None  # there is then no residual
    slopes: Node | None = None  # with these the activation is a PReLU
    concat_buffer: Node | None = None  # its first full-size result is written into this
    proxies: Node | None = None  # the `Depthwise` before it computes its input gradient, from these

    @property
    def has_steps(self) -> bool:
        return any((self.sample_scale, self.post_add, self.slopes))

    @property
    def normalised(self) -> list[Node]:
        """The input of each norm."""
        return [self.input, self.residual] if self.residual and self.norms[1:] else [self.input]


class Normalize(FusedNorm):
    pool: Window | None = None
    input_activation: Activation = IDENTITY
    addend: Node | None = None  # it is added to the input first, and the sum is a result too
    outputs: NormOutputs | None = None
    has_two_aliases: bool = False  # backward adds the gradients of two aliases of the result
    padding: int = 0  # the input ends in so many channels of zeros, which have no parameters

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

    @property
    def is_batch_norm_and_activation(self) -> bool:
        return self.is_norm_and_activation and not self.norms[0].num_groups

    def problem(self) -> NormForward:
        """The problem that it will run if its operands are as traced, and aligned."""
        norms = tuple(norm.as_norm(example) for norm in self.norms)
        has_residual = self.residual is not None
        plain = traced_problem(example(self.input), has_residual, norms, self.activation, self.pool)
        epilogue = plain.epilogue._replace(
            sample_scale=bool(self.sample_scale),
            post_add=bool(self.post_add),
            learned_slope=bool(self.slopes),
        )
        return plain.replace(epilogue=epilogue)


class ConvNorm(FusedNorm):
    """The input of each norm is an inlined `Convolution`."""

    residual_upsampling: int = 1
    config: ConvNormConfig | None = None  # set once the readers have been looked at
    consumer_weight: Node | None = None  # of the 1x1 convolution whose input gradient it computes


class NormConv(FusedNorm, kw_only=True):
    """A convolution of `activation(norm(input))`. Unless it is `Depthwise`, it is 1x1."""

    weight: Node
    takes_moments: bool = False  # its second result is then the first one's moments


class Depthwise(NormConv, kw_only=True):
    """It has one norm, or none."""

    window: Window
    output_activation: Activation | None = None  # of the norm whose `proxies` are its third result


class NormExpression(FusedNorm, kw_only=True):
    """The formula's first symbol stands for the normalised input, and the rest for `others`."""

    formula: Expr
    others: tuple[Node, ...] = ()


class DenseLayer(FusedNorm, kw_only=True):
    """The input holds only the new channels. The results are the output and the longer block."""

    block: Node | None
    capacity: int
    prepends: bool


class Squeeze(FusedNorm, kw_only=True):
    """The results are the mean over each feature map, and the state that `Excite` needs."""

    layout: MeanLayout
    padded_input: PaddedGroups | None = None


class PaddedNorm(FusedNorm, kw_only=True):
    """A norm and its activation, which read or write the padded groups of a convolution."""

    padded_input: PaddedGroups | None = None
    padded_output: PaddedGroups | None = None


class NormMax(FusedNorm, kw_only=True):
    """The maximum over each feature map of the norm's activation."""

    ties: Ties
    layout: MeanLayout


class Excite(Fused):
    """`activation(the squeezed feature maps * scale + residual)`"""

    squeezed: Node
    scale: Node  # of shape (N, C, 1, ...)
    site: Site = field(repr=False)
    residual: Node | None = None
    activation: Activation = IDENTITY
    has_two_aliases: bool = False
    concat_buffer: Node | None = None
    concat_offset: int = 0
    weight: Node | None = None  # the result is then a 1x1 convolution of the product
    takes_moments: bool = False  # of that convolution, as a second result


class Concatenate(Fused):
    """A concatenation that upsamples its inputs, adds their biases, or finds them in its buffer."""

    inputs: tuple[Node, ...]
    upsamplings: tuple[Upsampling, ...]
    buffer: Node | None = None
