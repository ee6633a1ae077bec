"""Writes the C++ of a pass: its operand struct, and the bodies that stream.cuh calls.

Each expression is computed at the coarsest level that it allows. What depends on no image is
computed once for each channel, before the loop. What depends on a sum is computed after it.
"""

from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, get_args

import torch

from ..._ir import Expr, nodes
from ..._ir.cpp import Statements, block
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import CStruct
from ..structs import ELEMENTS
from .declaration import (
    POSITION,
    SHAPE,
    Load,
    Operand,
    Pass,
    Precision,
    Store,
    operand_of,
    spatial_max,
    sum_pool,
    sums_in,
    varies_by_pixel,
)
from .groups import PaddedGroups
from .tiling import MERGE, RESIDENT, SIDES, THREADS, TILING

_MAX_RESIDENT_FLOATS = 56  # of a thread's 128 registers, those that live across its loop

_FORMATS = {"Rows": "PQ", "Slice": "PQ2I", "Padded": "PQ4I", "float": "f"}
_ELEMENTS = ELEMENTS | {torch.uint8: "UInt8"}
_PRECISIONS: tuple[Precision, ...] = get_args(Precision)

FieldType = Literal["Rows", "Slice", "Padded", "float"]


class _Loader(NamedTuple):
    type: str
    operands: str  # each with a comma in front


def source_of(
    name: str, declared: Pass, dtype_of: Callable[[Precision], torch.dtype], lanes: int
) -> "Source":
    """`lanes` is the widest vector that the alignment of the data allows."""
    return _source_for_any_size(
        name,
        tuple(declared.outputs.items()),
        frozenset(declared.slices),
        frozenset(declared.padded),
        frozenset(declared.last_use),
        frozenset(declared.channels_first),
        bool(declared.geometry.source),
        tuple(map(dtype_of, _PRECISIONS)),
        declared.lanes(lanes),
    )


@lru_cache(1024)  # Every new shape asks, and deriving the code is slow.
def _source_for_any_size(
    name: str,
    outputs: tuple[tuple[Expr, Any], ...],
    sliced: Set[str],
    padded: Set[str],
    last_use: Set[Expr],
    channels_first: Set[Expr],
    is_resized: bool,
    dtypes: tuple[torch.dtype, ...],
    lanes: int,
) -> "Source":
    slices, shape = dict.fromkeys(sliced, range(lanes)), (1, lanes, 1)
    declared = Pass(dict(outputs), shape, slices, last_use, channels_first, shape * is_resized)
    declared = replace(declared, padded=dict.fromkeys(padded, PaddedGroups(lanes, lanes)))
    return Source(name, declared, dict(zip(_PRECISIONS, dtypes, strict=True)).__getitem__, lanes)


class Source:
    """All the code of one pass, for one dtype."""

    def __init__(
        self, name: str, declared: Pass, dtype_of: Callable[[Precision], torch.dtype], lanes: int
    ) -> None:
        self._name, self._pass, self._dtype_of = name, declared, dtype_of
        reduced = {operand.name for operand, value in declared.stores if sums_in(value)}
        later = [store for store in declared.stores if store.operand.name in reduced]
        others = [store for store in declared.stores if store.operand.name not in reduced]
        self._images = [store for store in others if store.operand.axes == "nchw"]
        self._vectors = [store for store in others if store.operand.axes != "nchw"]
        self.merges = {
            axes: stores
            for axes in ("c", "nc")
            if (stores := [store for store in later if store.operand.axes == axes])
        }
        self.sums = [x for x in sums_in(*_values(later)) if varies_by_pixel(x.args[-1])]
        maxima = [f"Maximum<Ties::{x.attribute.ties}>" for x in self.sums if x.op is spatial_max]
        (self._reduction,) = maxima or ["Sum"]
        self._windows = [value for value in _values(self._images) if value.op is sum_pool]
        per_pixel = [x.args[0] if x.op is sum_pool else x for x in _values(self._images)]
        self._per_pixel = [*per_pixel, *(each.args[0] for each in self.sums)]
        self.lanes = self._lanes(lanes)

    @cached_property
    def fields(self) -> dict[str, tuple[FieldType, Operand]]:
        """The members of the operand struct, in order."""
        inputs = [operand_of(node) for node in self._pass.inputs if node not in (SHAPE, POSITION)]
        found: dict[str, tuple[FieldType, Operand]] = {}
        for operand in (*inputs, *(store.operand for store in self._pass.stores)):
            is_number = (operand.axes, operand.precision) == ("", "float32")
            kind: FieldType = "Slice" if operand.name in self._pass.slices else "Rows"
            kind = "Padded" if operand.name in self._pass.padded else kind
            found[operand.name] = "float" if is_number else kind, operand
        return dict(sorted(found.items(), key=lambda item: item[1][0] == "float"))

    @cached_property
    def struct(self) -> CStruct:
        own = {name: _FORMATS[kind] for name, (kind, _) in self.fields.items()}
        return CStruct("Operands", workspace="P", **own, partials="P", sides=SIDES.format)

    @cached_property
    def coefficients(self) -> list[Expr]:
        """The largest subexpressions of the loop that read vectors and no image."""
        found = nodes(*self._per_pixel, leaves=self._loads)
        candidates = [arg for node in found if varies_by_pixel(node) for arg in node.args]
        return [
            node
            for node in dict.fromkeys((*candidates, *self._per_pixel))
            if not varies_by_pixel(node) and any(x.axes for x in _operands_in(node))
        ]

    @cached_property
    def _loads(self) -> list[Expr]:
        """The nodes whose values come from the loop's reads of global memory."""
        special = self._pass.loads
        found = nodes(*self._per_pixel, leaves=special)
        return [x for x in found if x in special or (not x.args and varies_by_pixel(x))]

    @property
    def has_loop(self) -> bool:
        return bool(self._per_pixel)

    @cached_property
    def is_per_sample(self) -> bool:
        """Whether each block keeps to one sample. If not, the batch is one tall image."""
        is_planar = bool(self._pass.channels_first)
        is_resized = bool(self._pass.geometry.source)
        return is_planar or is_resized or any(x.axes == "nc" for _, x in self.fields.values())

    def _lanes(self, lanes: int) -> int:
        images = [operand for _, operand in self.fields.values() if operand.axes == "nchw"]
        widest = max((self._dtype_of(each.precision).itemsize for each in images), default=1)
        lanes = self._pass.lanes(min(lanes, 16 // widest))
        resident = len(self.coefficients) + len(self.sums) + len(self._windows)
        while lanes > 1 and lanes * resident > _MAX_RESIDENT_FLOATS:
            lanes //= 2
        return lanes

    @cached_property
    def loop(self) -> Variant:
        loaders = {node: self._loader(node) for node in self._loads}
        members = {call: f"load{at}" for at, call in enumerate(dict.fromkeys(loaders.values()))}
        constants = {
            "kLanes": self.lanes,
            "kCoefficients": len(self.coefficients),
            "kSums": len(self.sums),
            "kWindowSums": len(self._windows),
            "kDown": self._pass.window.down,
            "kAcross": self._pass.window.across,
            "kDeep": self._pass.window.deep,
        }
        loads = " + ".join(f"{loader.type}::kLoads" for loader in members)
        calls = (f"{loader.type}::load(p.sides, at{loader.operands})" for loader in members)
        lines = [
            *(f"static constexpr int {name} = {value};" for name, value in constants.items()),
            f"static constexpr int kLoads = {loads or 1};",
            *block("struct Loaded", (f"{x.type} {name};" for x, name in members.items()), ";"),
            *self._coefficients_method(),
            *_method("Loaded load", "Pixel at", block("return", (f"{x}," for x in calls), ";")),
            *self._compute_method({node: members[call] for node, call in loaders.items()}),
            *_method(
                "void store_windows",
                "Pixel at, const Lanes<kLanes>* windows",
                (
                    self._store(operand, f"windows[{self._windows.index(value)}]")
                    for operand, value in self._images
                    if value.op is sum_pool
                ),
            ),
        ]
        headers = {node.op.header for node in self._loads if isinstance(node.op, Load)}
        return self._variant("stream", lines, TILING, headers)

    def _loader(self, node: Expr) -> _Loader:
        images = [each for each in node.args or [node] if each is not SHAPE]
        first, options = operand_of(images[0]), ""
        if node is POSITION:
            loader, images = "Position", []
        elif isinstance(node.op, Load):
            loader = node.op.loader(node.attribute)
            options = ", true" * (images[0] in self._pass.channels_first)
        elif node in self._pass.channels_first:
            loader = "Planar"
        else:
            is_optional = first.default is not None or first.name in self._pass.slices
            loader = f"Direct<{node in self._pass.last_use:d}, {is_optional:d}>"
        operands = "".join(f", p.{each}" for each in images)
        return _Loader(f"{loader}::Of<{self._element(first)}, kLanes{options}>", operands)

    def _coefficients_method(self) -> list[str]:
        code = self._on_vectors(self.coefficients + _values(self._vectors), {})
        values = ", ".join(f"float({code.value(node)})" for node in self.coefficients)
        shared = len(code.lines)
        stores = [self._store(operand, code.value(value)) for operand, value in self._vectors]
        once = block("if (leads)", code.lines[shared:] + stores) if stores else []
        lines = [*code.lines[:shared], *once, f"return {{{values}}};"]
        return _method("Floats<kCoefficients> coefficients", "Channel at, bool leads", lines)

    def _compute_method(self, members: dict[Expr, str]) -> list[str]:
        inputs = {node: f"p.{node}" for node in self._pass.inputs}
        inputs |= {x: f"coefficients[{at}][lane]" for at, x in enumerate(self.coefficients)}
        for node, name in members.items():
            inputs[node] = f"in.{name}{getattr(node.op, 'member', '')}[lane]"
        code, results = Statements(inputs), list[str]()
        if terms := ", ".join(code.value(each.args[0]) for each in self.sums):
            results.append(f"add_to_lane<Reduction, kSums>(sums, lane, {{{{{terms}}}}});")
        results += (
            f"windows[{at}][lane] += {code.value(each.args[0])};"
            for at, each in enumerate(self._windows)
        )
        stored = [store for store in self._images if store.value.op is not sum_pool]
        results += (f"out[{at}][lane] = {code.value(x)};" for at, (_, x) in enumerate(stored))
        return _method(
            "void compute",
            "Pixel at, const Loaded& in, const Lanes<kLanes>* coefficients, Lanes<kLanes>* sums, "
            "Lanes<kLanes>* windows",
            [
                *[f"Lanes<kLanes> out[{len(stored)}];"] * bool(stored),
                *block("UNROLL for (int lane = 0; lane < kLanes; ++lane)", code.lines + results),
                *(self._store(operand, f"out[{at}]") for at, (operand, _) in enumerate(stored)),
            ],
        )

    @cached_property
    def merge_kernels(self) -> dict[str, Variant]:
        return {axes: self._merge(axes) for axes in self.merges}

    def _merge(self, axes: str) -> Variant:
        """The kernel for the outputs with these axes. A sum of vectors runs over the batch."""
        sums = sums_in(*_values(self.merges[axes]))
        terms = self._on_vectors([x.args[0] for x in sums if x not in self.sums], {})
        values = [
            f"merge.partial(p.partials, {self.sums.index(each)}, output, entry)"
            if each in self.sums
            else terms.value(each.args[0])
            for each in sums
        ]
        totals = {each: f"sums.of[{at}]" for at, each in enumerate(sums)}
        finish = self._on_vectors(_values(self.merges[axes]), totals)
        stores = [self._store(operand, finish.value(value)) for operand, value in self.merges[axes]]
        lines = [
            f"static constexpr int kSums = {len(sums)};",
            *_method(
                "Floats<kSums> terms",
                "const Merge& merge, Channel at, u32 output, u32 entry",
                [*terms.lines, f"return {{{', '.join(values)}}};"],
            ),
            *_method("void finish", "Channel at, Floats<kSums> sums", finish.lines + stores),
        ]
        return self._variant("merge_sums", lines, MERGE, ())

    def _on_vectors(self, roots: list[Expr], known: dict[Expr, str]) -> Statements:
        """Begins with every load that the roots need, since no load can be moved past a store."""
        code = Statements(known)
        for node in nodes(*roots, leaves=known):
            if isinstance(operand := node.attribute, Operand):
                value = self._access("load", operand, "") if operand.axes else f"p.{node}"
                if operand.default is not None:
                    value = f"p.{node}.has(at) ? {value} : {float(operand.default)}f"
                code.define(node, value)
        return code

    def _store(self, operand: Operand, value: str) -> str:
        if operand.precision == "int64":
            return f"if (p.{operand}.has(at) && at.channel == 0) p.{operand}.increment();"
        return f"if (p.{operand}.has(at)) {self._access('store', operand, f', {value}')};"

    def _access(self, method: str, operand: Operand, value: str) -> str:
        index = {"nchw": "at", "nc": "at.in_batch(p.sides)"}.get(operand.axes, "at.channel")
        row = "" if operand.axes == "nchw" else f"{operand.row}, "
        return f"p.{operand}.{method}<{self._element(operand)}>({row}{index}{value})"

    def _element(self, operand: Operand) -> str:
        return _ELEMENTS[self._dtype_of(operand.precision)]

    def _variant(
        self, kernel: str, body: list[str], grid: CStruct, headers: Iterable[str]
    ) -> Variant:
        members = [f"{kind} {name};" for name, (kind, _) in self.fields.items()]
        body = ["using Arguments = Operands;", f"using Reduction = {self._reduction};", *body]
        members = ["void* workspace;", *members, "float* partials;", "Sides sides;"]
        lines = [
            *(f'#include "{header}"' for header in sorted(headers)),
            *block("struct Operands", members, ";"),
            *block(f"struct {self._name}", body, ";"),
            f"static_assert(kThreads == {THREADS} && kResident == {RESIDENT});",
            self.struct.checks + SIDES.checks + grid.checks,
        ]
        return Variant("stream.cuh", f"{kernel}<{self._name}>", "\n".join(lines))


def _values(stores: Iterable[Store]) -> list[Expr]:
    return [store.value for store in stores]


def _operands_in(root: Expr) -> list[Operand]:
    return [node.attribute for node in nodes(root) if isinstance(node.attribute, Operand)]


def _method(name: str, parameters: str, lines: Iterable[str]) -> list[str]:
    return block(f"static DEVICE {name}(const Operands& p, {parameters})", lines)
