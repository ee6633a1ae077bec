"""The norm's two problems, and the signatures of their plans."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, RELU, Activation
from ..._kernels.layout import P, fits_both_formats, strides_of
from ..._kernels.norm.structs import MAX_RANGES
from ..._kernels.norm.tiling import MAX_GROUP_CHANNELS, MAX_STATISTICS
from ..._planning import Problem
from ..._planning.encoding import Fields
from ..._planning.problem import Choice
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


class Shift(NamedTuple):
    """A vector that is added to the input of a group or instance norm."""

    per_sample: bool  # (N, C), and not (C,)
    is_16_bit: bool  # in the input's dtype, and not the compute dtype


class VectorKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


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
    # Statistics are taken for each sample, over so many groups of channels. 0 is a batch norm.
    num_groups: int = 0
    sample_affine: bool = False  # the weights and the biases are (N, C)
    shifts: tuple[Shift, ...] = ()  # with `pre_add`, they are part of the sum that is written

    @property
    def is_instance_norm(self) -> bool:
        return self.num_groups > 0 and self.num_groups == self.channels

    def _kind(self, per_sample: bool, is_16_bit: bool = False) -> VectorKind:
        shape = self.shape[:2] if per_sample else self.shape[1:2]
        return VectorKind(shape, self.dtype if is_16_bit else self.compute_dtype)

    @cached_property
    def affine_kind(self) -> VectorKind:
        return self._kind(self.sample_affine)

    @cached_property
    def shift_kinds(self) -> tuple[VectorKind, ...]:
        return tuple(self._kind(*shift) for shift in self.shifts)

    def torch_only(self) -> Choice | None:
        if (choice := super().torch_only()) or not self.num_groups:
            return choice
        if self.channels // self.num_groups > MAX_GROUP_CHANNELS:
            return Choice("torch", f"a group has more than {MAX_GROUP_CHANNELS} channels")
        if self.shape[0] * self.channels > MAX_STATISTICS:
            return Choice("torch", f"the samples have more than {MAX_STATISTICS} channels in all")
        return None

    @property
    def op(self) -> str:
        if self.num_groups:
            return "instance_norm_act" if self.is_instance_norm else "group_norm_act"
        return "scale_bias_add_relu" if self.source == "given" else "batch_norm_act"

    @property
    def pattern(self) -> str:
        word = "in" if self.is_instance_norm else "gn" if self.num_groups else "bn"
        norms = ["scale" if source == "given" else word for source in self.sources]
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
        norms, has_winners = len(self.sources), not self.keeps_pool_input
        return ReserveLayout(
            self, norms, self.gradient_from, pools, has_winners, per_sample=self.num_groups > 0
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
        return self._sample_fields() | self.epilogue.fields() | add | frozen | stage | outputs

    def _sample_fields(self) -> Fields:
        shifts = [
            {"axes": "nc"[-len(shape) :], "dtype": str(dtype).removeprefix("torch.")}
            for shape, dtype in self.shift_kinds
        ]
        fields = {
            "num_groups": 0 if self.is_instance_norm else self.num_groups,
            "sample_affine": self.sample_affine,
            "shifts": shifts,
        }
        return {key: value for key, value in fields.items() if value}

    @property
    def outputs(self) -> list[str]:
        """The results that forward writes, or that backward gets a gradient for."""
        extra = "pool_input" if self.epilogue.pool else "slice"
        return ["slice"] * self.splits or ["full", *[extra] * self.extra_outputs]

    def remarks(self) -> list[str]:
        stage = [f"{self.stage} alone"] * (self.stage != "whole")
        outputs = [f"outputs {' + '.join(self.outputs)}"] * (len(self.outputs) > 1)
        own = {
            "frozen": "running" in self.sources,
            f"{self.num_groups} groups": self.num_groups and not self.is_instance_norm,
            "affine for each sample": self.sample_affine,
            "shifted": self.shifts,
        }
        return [text for text, holds in own.items() if holds] + stage + outputs + super().remarks()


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
        is_batch_norm = is_image and not self.num_groups
        return is_batch_norm and fits_both_formats(self.shape) and self.epilogue in steps

    @property
    def is_recomputable(self) -> bool:
        """True if what backward saves is enough to compute the output again."""
        return (
            self.epilogue.residual != "plain"  # Backward does not save it.
            and set(self.sources) == {"batch"}  # Running statistics may have moved by then.
            and self.stage == "whole"
            and not (self.epilogue.pool or self.takes_extra_operands or self.pitched)
        )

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
    def vector_gradients(self) -> list[VectorKind]:
        """The weight's and the bias's for each norm, any learned slopes', then the shifts'."""
        if self.stage == "apply":
            return []
        slopes = [self._kind(per_sample=False)] * self.epilogue.learned_slope
        return [*[self.affine_kind] * 2 * len(self.sources), *slopes, *self.shift_kinds]

    @cached_property
    def stages(self) -> tuple["NormBackward", "NormBackward"]:
        return self.replace(stage="sums"), self.replace(stage="apply")

    @property
    def outputs(self) -> list[str]:
        return ["full"] * self.two_gradients + super().outputs
