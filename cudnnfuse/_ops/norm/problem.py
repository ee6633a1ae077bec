"""The norm's two problems, and the signatures of their plans."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from ..._ir.activations import IDENTITY, RELU, Activation
from ..._kernels.layout import P, fits_both_formats, strides_of
from ..._kernels.norm.structs import MAX_RANGES
from ..._planning import Problem
from ..._planning.encoding import Fields
from ..._runtime.plan import Run
from ..common.epilogue import Epilogue
from ..common.operands import Norm, Source
from .reserve import GradientFrom, ReserveLayout

Stage = Literal["whole", "sums", "apply"]
"""A pass is split into "sums" and "apply" when its per-channel sums come from elsewhere."""


MAX_EXTRA_OUTPUTS, MAX_SPLITS = 2, MAX_RANGES


class ChannelRange(NamedTuple):
    """Some of the channels of a result or a gradient, as a channels-last tensor of their own."""

    tensor: Tensor
    first_channel: int = 0


class Extras(NamedTuple):
    """The operands that only some problems have. Vectors are dense, and in the compute dtype."""

    sample_scale: Tensor | None = None
    slopes: Tensor | None = None
    ranges: tuple[ChannelRange, ...] = ()  # the extra or the split outputs, or their gradients
    sum: Tensor | None = None  # dense: the result of the add before the norm, or its gradient


NO_EXTRAS = Extras()


class Saved(NamedTuple):
    """What forward keeps for backward."""

    reserve: Tensor
    input: Tensor  # before any activation, and after any add
    residual: Tensor | None = None
    output: Tensor | None = None
    weight: Tensor | None = None
    residual_weight: Tensor | None = None
    sample_scale: Tensor | None = None
    slopes: Tensor | None = None
    joint_count: Tensor | None = None  # of a synchronised norm's values on all ranks
    residual_joint_count: Tensor | None = None


def aligned_to(problem: P, byte_offsets: Sequence[int]) -> P:
    bits = reduce(operator.or_, byte_offsets, problem.alignment)
    return problem.replace(alignment=bits & -bits)


class Normalize(Protocol):
    def __call__(
        self,
        input: Tensor,
        residual: Tensor | None,
        norms: tuple[Norm, ...],
        extras: Extras = NO_EXTRAS,
        *,
        out: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """The output, which is `out` if that is given, and the reserve."""


class Gradient(Protocol):
    def __call__(
        self,
        grads: tuple[Tensor, ...],
        saved: Saved,
        means: Tensor | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> list[Tensor]:
        """Gradients: `tensor_gradients` of them, then `vector_gradients`.

        `means` serves the "apply" stage: (2 * norms, C), the vectors' gradients over the whole
        batch divided by its count.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class NormProblem(Problem[Run]):
    is_tunable = True

    source: Source = "batch"
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    stage: Stage = "whole"
    input_activation: Activation = IDENTITY
    # Forward normalises the sum of its input and its residual, and writes that sum too. Backward
    # takes the sum as its input, and adds the sum's own gradient to the one that it computes.
    pre_add: bool = False
    # Forward writes one range of channels besides its output, and backward adds the gradients of
    # up to two. With a max-pool, they are ranges of the pool's input.
    extra_outputs: int = 0
    # The result, or its gradient, exists only as so many consecutive ranges of channels. A plan
    # gets the first range in place of the whole tensor too, and ignores it there.
    splits: int = 0

    @property
    def op(self) -> str:
        return "scale_bias_add_relu" if self.source == "given" else "batch_norm_act"

    @property
    def pattern(self) -> str:
        norms = ["scale" if source == "given" else "bn" for source in self.sources]
        norms[1:1] = ["mul"] * self.epilogue.sample_scale
        before = ["add"] * self.pre_add + Epilogue(activation=self.input_activation).words()
        words = before + norms + self.epilogue.words()
        words[-1:-1] = ["skip"] * self.keeps_pool_input
        return "+".join(words + ["split"] * (self.splits > 0))

    @property
    def keeps_pool_input(self) -> bool:
        """Whether the pool's input is a result too, as for a U-Net's skip connection."""
        return self.epilogue.pool is not None and self.extra_outputs > 0

    @cached_property
    def has_extras(self) -> bool:
        return self.epilogue.has_steps or self.extra_outputs + self.splits > 0 or self.pre_add

    def shape_with(self, channels: int) -> tuple[int, ...]:
        return self.shape[0], channels, *self.shape[2:]

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        pool = self.epilogue.pool
        return pool.output_shape(self.shape) if pool else self.shape

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """One entry for each norm: the input's, then the residual's if it has one."""
        second = self.epilogue.residual
        return (self.source,) if second is None or second == "plain" else (self.source, second)

    @cached_property
    def gradient_from(self) -> GradientFrom:
        """It depends on the problem alone, so any backend's backward can follow any forward."""
        epilogue, activation = self.epilogue, self.epilogue.activation
        if activation == IDENTITY:
            return "nothing"
        if epilogue.residual is None or epilogue.learned_slope or not activation.row.passes:
            return "input"
        # A residual with a norm is saved anyway, so backward can recompute the preactivation. With
        # a scale for each sample too, that would spill registers.
        is_plain = epilogue.residual == "plain"
        if self.channels_last and self.channels % 8 == 0 and (is_plain or epilogue.sample_scale):
            return "mask"
        output_tells = is_plain and activation.row.output_passes and activation.slope >= 0
        return "output" if output_tells else "input"

    @cached_property
    def keeps_residual(self) -> bool:
        """Whether backward reads the residual. It always reads the input, and the reserve."""
        return len(self.sources) == 2 or (
            self.gradient_from == "input" and bool(self.epilogue.residual)
        )

    @cached_property
    def keeps_more_than_torch(self) -> Literal["residual", "output"] | None:
        """A tensor that backward reads, and that a stock program may overwrite before then."""
        if self.gradient_from == "output":
            return None if self.epilogue.activation == RELU else "output"
        return "residual" if self.keeps_residual and len(self.sources) == 1 else None

    @cached_property
    def reserve(self) -> ReserveLayout:
        pools = self.epilogue.pool is not None
        return ReserveLayout(
            self, len(self.sources), self.gradient_from, pools, not self.keeps_pool_input
        )

    @property
    def reserve_bytes(self) -> int:
        return self.reserve.total_bytes

    def own_fields(self) -> Fields:
        frozen = {"statistics": "running"} if self.source == "running" else {}
        stage = {} if self.stage == "whole" else {"stage": self.stage}
        add = {"residual": "plain", "residual_position": "before_norm"} if self.pre_add else {}
        outputs = {} if self.outputs == ["full"] else {"outputs": self.outputs}
        activation = Epilogue(activation=self.input_activation).fields()
        if self.input_activation != IDENTITY:
            add |= {f"input_{key}": value for key, value in activation.items()}
        return self.epilogue.fields() | add | frozen | stage | outputs

    @property
    def outputs(self) -> list[str]:
        """The results that forward writes, or that backward gets a gradient for."""
        extra = "pool_input" if self.epilogue.pool else "slice"
        return ["slice"] * self.splits or ["full", *[extra] * self.extra_outputs]

    def remarks(self) -> list[str]:
        stage = [f"{self.stage} alone"] * (self.stage != "whole")
        outputs = [f"outputs {' + '.join(self.outputs)}"] * (len(self.outputs) > 1)
        return ["frozen"] * ("running" in self.sources) + stage + outputs + super().remarks()


@dataclass(frozen=True, eq=False, kw_only=True)
class NormForward(NormProblem[Normalize]):
    concat: bool = False  # its full-size result goes straight into a concatenation

    @property
    def pattern(self) -> str:
        return super().pattern + "+cat" * self.concat

    def own_fields(self) -> Fields:
        return super().own_fields() | ({"concat": True} if self.concat else {})

    @cached_property
    def dense_strides(self) -> tuple[int, ...]:
        return strides_of(self, self.shape)

    @cached_property
    def takes_extra_operands(self) -> bool:
        return self.has_extras or self.concat

    @cached_property
    def keeps_strides(self) -> bool:
        """On a GPU, torch's norm and ReLU6 keep the strides of images that fit both formats."""
        steps = (Epilogue(), Epilogue(activation=Activation("relu6")))
        is_image = self.device.type == "cuda" and len(self.shape) > 3 and not self.pitched
        return is_image and fits_both_formats(self.shape) and self.epilogue in steps

    def backward(self, two_gradients: bool = False) -> "NormBackward":
        values = self.replace(stage="whole").values()
        del values["concat"]
        return NormBackward(**values, two_gradients=two_gradients)


@dataclass(frozen=True, eq=False, kw_only=True)
class NormBackward(NormProblem[Gradient]):
    direction = "backward"

    two_gradients: bool = False  # it adds two incoming gradients as it reads them

    @cached_property
    def tensor_gradients(self) -> int:
        """The input's, and the residual's unless that is the incoming one unchanged."""
        epilogue = self.epilogue
        skips_activation = epilogue.post_add or (
            epilogue.residual == "plain" and self.gradient_from == "nothing"
        )
        is_unchanged = skips_activation and not (self.two_gradients or self.extra_outputs)
        return 0 if self.stage == "sums" else 2 if epilogue.adds and not is_unchanged else 1

    @property
    def vector_gradients(self) -> int:
        """The weight's and the bias's, for each norm in turn, then any learned slopes'."""
        return 0 if self.stage == "apply" else 2 * len(self.sources) + self.epilogue.learned_slope

    @cached_property
    def stages(self) -> tuple["NormBackward", "NormBackward"]:
        return self.replace(stage="sums"), self.replace(stage="apply")

    @property
    def outputs(self) -> list[str]:
        return ["full"] * self.two_gradients + super().outputs
