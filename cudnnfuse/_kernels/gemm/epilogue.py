"""A GEMM's epilogue as expressions, and the C++ struct that gemm.cuh takes for it."""

from collections import Counter
from typing import Literal, NamedTuple

import torch

from ... import _ir
from ..._ir import Expr, cpp
from ..._ir.activations import SLOPE
from ..merge import MOMENTS_FLOATS
from ..structs import ELEMENTS

# The skeleton provides these: the GEMM's result, and the scale and shift of its norm.
ACCUMULATOR, SCALE, SHIFT = map(_ir.symbol, ("accumulator", "scale", "shift"))

# GEMMs that are added to the first have a second norm, but share the accumulator. Then
# ACCUMULATOR * SCALE is their sum, each times its norm's scale, and the first times its sample's.
SECOND_SHIFT = _ir.symbol("second_shift")

LOW_PART = torch.int16
"""As a dtype, the bits of an fp32 value that its rounding to bf16 leaves out."""

_ELEMENTS = {**ELEMENTS, torch.bool: "Bit", LOW_PART: "LowPart"}

Layout = Literal["dense", "pitched", "upsampled", "strided", "per_sample", "per_channel"]


class Operand(NamedTuple):
    """A tensor that an epilogue loads or stores. gemm_epilogue.cuh explains the layouts."""

    name: str
    dtype: torch.dtype = torch.float32  # bool stands for a bit mask
    layout: Layout = "dense"

    def __str__(self) -> str:
        return self.name

    def load(self) -> Expr:
        return _ir.symbol(self)

    @property
    def cpp_layout(self) -> str:
        return f"Layout::k{self.layout.title().replace('_', '')}"


class GemmEpilogue(NamedTuple):
    """It may have one pitched operand, and one per-channel operand or SECOND_SHIFT."""

    stores: dict[Operand, Expr]
    sums: tuple[Expr, ...] = ()  # each is summed over the rows, before any rounding
    takes_moments: bool = False  # of its one store, which has 16 bits; there are then no sums

    def __hash__(self) -> int:
        return hash((frozenset(self.stores.items()), self.sums, self.takes_moments))

    @property
    def floats_per_column(self) -> int:
        """What a thread, and then its block, leaves of each column for a later merge."""
        return MOMENTS_FLOATS if self.takes_moments else len(self.sums)

    @property
    def roots(self) -> list[Expr]:
        return [*self.stores.values(), *self.sums]

    @property
    def shared(self) -> list[Expr]:
        """The numbers that several roots compute, each after its arguments."""
        counts = Counter(node for root in self.roots for node in _ir.nodes(root) if node.args)
        return [node for node, count in counts.items() if count > 1 and not node.op.is_boolean]

    @property
    def loads(self) -> list[Operand]:
        names = (symbol.attribute for symbol in _ir.symbols(*self.roots))
        return [name for name in names if isinstance(name, Operand)]

    @property
    def vector(self) -> Operand | None:
        return next((each for each in self.loads if each.layout == "per_channel"), None)

    @property
    def reads_vector(self) -> bool:
        return self.vector is not None or SECOND_SHIFT in set(_ir.symbols(*self.roots))

    @property
    def slots(self) -> list[Operand]:
        """The operands in `EpilogueOperands::tensors`."""
        return [each for each in (*self.loads, *self.stores) if each != self.vector]

    @property
    def stores_float32(self) -> bool:
        return any(each.dtype == torch.float32 for each in self.stores)

    def in_cpp(self, name: str) -> str:
        loads = [each for each in self.loads if each != self.vector]
        sample_scale = next((at for at, x in enumerate(loads) if x.layout == "per_sample"), -1)
        images = [x for x in loads if x.layout != "per_sample" and x.dtype != torch.bool]
        constants = {
            "kHasSums": self.floats_per_column > 0,
            "kHasVector": self.vector is not None,
            "kReadsVector": self.reads_vector,
            "kNeedsWholeWarp": self.stores_float32,
            "kSampleScaleSlot": sample_scale,
            "kLoadedBytes": sum(each.dtype.itemsize for each in images),
        }
        members = (f"Fragment<{_ELEMENTS[x.dtype]}, {x.cpp_layout}> {x};" for x in loads)
        calls = (f"own.load(inputs.{each}, {slot}, row);" for slot, each in enumerate(loads))
        sums = "ColumnMoments" if self.takes_moments else f"ColumnSums<{len(self.sums)}>"
        lines = [
            f"using Sums = {sums};",
            *(f"static constexpr int {key} = {value:d};" for key, value in constants.items()),
            *cpp.block("struct Inputs", members, ";"),
            *cpp.block(_LOAD, ["Inputs inputs{};", *calls, "return inputs;"]),
            *cpp.block(_APPLY, self._apply_in_cpp()),
        ]
        return "\n".join([*cpp.block(f"struct {name}", lines, ";"), ""])

    def _apply_in_cpp(self) -> list[str]:
        inputs = {each.load(): f"inputs.{each}[lane]" for each in self.loads}
        code = cpp.Statements(
            inputs
            | {
                ACCUMULATOR: "accumulator[lane]",
                SCALE: "channel.scale[lane]",
                SHIFT: "channel.shift[lane]",
                self.vector.load() if self.vector else SECOND_SHIFT: "channel.vector[lane]",
                SLOPE: "own.io.slope",
            }
        )
        arrays = {root: f"result{at}" for at, root in enumerate(self.roots)}
        assignments = [f"{array}[lane] = {code.value(root)};" for root, array in arrays.items()]
        stores = {
            each: f"own.store<{each.cpp_layout}>({_ELEMENTS[each.dtype]}{{}}, "
            f"{self.slots.index(each)}, row, {arrays[root]});"
            for each, root in self.stores.items()
        }
        sums = [f"sums.add({at}, {arrays[root]});" for at, root in enumerate(self.sums)]
        if self.takes_moments:
            ((output, root),) = self.stores.items()
            sums = [f"sums.add({_ELEMENTS[output.dtype]}{{}}, {arrays[root]});"]
        return [
            *(f"{'bool' if x.op.is_boolean else 'float'} {arrays[x]}[8];" for x in arrays),
            *cpp.block("UNROLL for (int lane = 0; lane < 8; ++lane)", code.lines + assignments),
            *(store for each, store in stores.items() if each.dtype == torch.float32),
            "if (!own.exists(row)) return;",  # only the fp32 stores need the whole warp
            *(store for each, store in stores.items() if each.dtype != torch.float32),
            *sums,
        ]


_LOAD = "static DEVICE Inputs load(const ThreadColumns& own, u32 row)"
_APPLY = (
    "static DEVICE void apply(const ThreadColumns& own, u32 row, const float (&accumulator)[8], "
    "const Inputs& inputs, const ChannelFragments& channel, Sums& sums)"
)
