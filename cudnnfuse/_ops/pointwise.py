"""Any expression of images and of vectors that broadcast over them, with its derived backward.

The ops that have no backward of their own are expressions for this one.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import ClassVar

from torch import Tensor
from typing_extensions import Self

from .._ir import Expr, Operator, constant, gradients, nodes, substitute, symbol, symbols
from .._ir.activations import RELU, relu
from .._ir.operators import add
from .._kernels.layout import MAX_REMEMBERED, fits_both_formats
from .._kernels.stream import (
    SHAPE,
    Arguments,
    Load,
    Operand,
    Pass,
    Precision,
    ScaleFactors,
    StreamProblem,
    channel_sum,
    geometry_of,
    image,
    in_either_format,
    operand_of,
    spatial_sum,
    sum_pool,
    upsampling,
)
from .._planning import Settings
from .._planning.encoding import Fields
from . import resize
from .common.op import Op, Tensors

NAMES = "abcdef"  # of the operands. With more, their loads would not fit in registers.

# Torch finds the nearest pixel with a float's reciprocal, which is exact for these factors.

_SUM_OVER: dict[str, Operator] = {"c": channel_sum, "nc": spatial_sum}


def typed(expression: Expr, types: Iterable[Operand]) -> Expr:
    """Gives each symbol its type, and a name by its position, so that equal ops share a kernel."""
    operands = (symbol(own._replace(name=name)) for own, name in zip(types, NAMES, strict=False))
    return substitute(expression, dict(zip(symbols(expression), operands, strict=True)))


def loads(expression: Expr) -> list[Expr]:
    return [node for node in nodes(expression) if isinstance(node.op, Load)]


def has_one_format(expression: Expr, shape: Sequence[int]) -> bool:
    """False if the images fit both formats, so that torch's result could have either.

    An interpolation takes them too. It reads channels-first data as images of one channel.
    """
    return expression.op is resize.interpolation or not fits_both_formats(shape)


def obstacle(expression: Expr, shape: Sequence[int], has_norm: bool) -> str | None:
    """Why no plan computes a typed expression with a result of that shape."""
    found = loads(expression)
    direct = nodes(expression, leaves=found)
    if has_norm and image("a") not in direct:
        return "the norm's input must be an image of the result's shape, in the dtype of the data"
    for node in found:
        if node.op is not upsampling and node.op not in resize.LOADS:
            return f"{node.op.name} is an op of its own"
        (source,) = node.args
        if source.args or source in direct or getattr(source.attribute, "axes", "") != "nchw":
            return f"{node.op.name} needs an image that is read in no other way"
        if node.op is upsampling:
            reason = _obstacle_to_upsampling(node.attribute, shape)
        elif has_norm or node not in _terms(expression):
            # Its backward gathers from a tensor, so the result's gradient must reach it unchanged.
            reason = f"{node.op.name} can only be the result, or a term of it if that is a sum"
        else:
            reason = resize.obstacle(node, shape)
        if reason:
            return reason
    if len({node.args for node in found}) < len(found):
        return "an image can be resized in only one way"
    if sum(node.op in resize.LOADS for node in found) > 1:
        return "only one image can be interpolated or padded"
    is_broadcast = not expression.args and symbols(expression)
    has_image = any(operand_of(each).axes == "nchw" for each in symbols(expression))
    return None if has_image or is_broadcast else "an operand must be an image"


def _obstacle_to_upsampling(factors: ScaleFactors, shape: Sequence[int]) -> str | None:
    if not all(type(each) is int and each in resize.SCALE_FACTORS for each in factors):
        return f"each scale factor must be one of {resize.SCALE_FACTORS}"
    own = factors.of_rank(len(shape))
    if math.prod(own) != math.prod(factors) or any(map(operator.mod, shape[2:], own)):
        return "the scale factors must divide the sides"
    return None


def _terms(expression: Expr) -> list[Expr]:
    """The terms of a sum that no other part of it reads too."""
    terms, pending = [], [expression]
    while pending:
        node = pending.pop()
        if node.op is add:
            pending += node.args
        else:
            terms.append(node)
    inner = nodes(*(arg for term in terms for arg in term.args))
    return [term for term in terms if terms.count(term) == 1 and term not in inner]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(StreamProblem):
    forwards_gradient: ClassVar[bool] = True  # a gradient that equals the result's is not written

    op: str = "pointwise"
    expression: Expr
    result: Precision = "data"
    incoming: tuple[Precision, ...] = ()  # the gradients that backward adds, if not one as `result`
    constants: tuple[str, ...] = ()  # the operands that get no gradient

    @cached_property
    def operands(self) -> list[Expr]:
        return symbols(self.expression)

    @cached_property
    def key(self) -> str:
        return repr((self, *map(operand_of, self.operands)))

    @property
    def pattern(self) -> str:
        def word(node: Expr) -> str:
            axes = [getattr(arg.attribute, "axes", "") for arg in node.args]
            return "bias" if node.op is add and "c" in axes else node.op.name

        applied = [node for node in nodes(self.expression) if node.args]
        applied.sort(key=lambda node: not isinstance(node.op, Load))
        is_broadcast = not applied and operand_of(self.expression).axes != "nchw"
        words = ["broadcast"] if is_broadcast else dict.fromkeys(map(word, applied))
        return "+".join(words)

    def own_fields(self) -> Fields:
        operands = {
            each.name: own
            for each in map(operand_of, self.operands)
            if (own := _present(axes=each.axes != "nchw" and each.axes, **_dtype(each.precision)))
        }
        incoming = [str(self.dtype_of(each)).removeprefix("torch.") for each in self.incoming]
        return _present(
            computes=repr(self.expression),
            operands=operands,
            result=_dtype(self.result),
            incoming_gradients=incoming,
            constants=list(self.constants),
        )

    def remarks(self) -> list[str]:
        wider = [str(x) for x in self.operands if operand_of(x).precision == "float32"]
        wider += ["the result"] * (self.result == "float32")
        types = [f"{' and '.join(wider)} in float32"] * bool(wider)
        return [repr(self.expression), *types, *super().remarks()]

    @cached_property
    def output(self) -> Expr:
        return image("output", self.result)

    @cached_property
    def kept(self) -> Mapping[Expr, Expr]:
        """Further outputs of forward, each with the expression that backward reads it for."""
        return {}

    def forward_passes(self) -> list[Pass]:
        images = [each for each in self.operands if operand_of(each).axes == "nchw"]
        last_use = images if len(images) == 1 else ()
        return [Pass({self.output: self.expression}, self.shape, last_use=last_use)]

    @cached_property
    def incoming_gradients(self) -> list[Expr]:
        return [image(f"grad{at}", own) for at, own in enumerate(self.incoming or [self.result])]

    @cached_property
    def gradients(self) -> dict[Expr, Expr]:
        """The expression of each operand's gradient, if it gets one."""
        return self.derived_gradients()

    def derived_gradients(self) -> dict[Expr, Expr]:
        root, grad = self.expression, reduce(add, self.incoming_gradients)
        if root.op is relu:
            # As in torch, its mask is read from the output, so its input need not be kept.
            root, grad = root.args[0], RELU.backward(grad, self.output)
        found, kept = {}, {value: name for name, value in self.kept.items()}
        for each, own in zip(self.operands, gradients(root, grad, self.operands), strict=True):
            if own is not constant(0) and repr(each) not in self.constants:
                total = _SUM_OVER.get(operand_of(each).axes)
                found[each] = substitute(total(own) if total else own, kept)
        return found

    @cached_property
    def gradient_outputs(self) -> dict[Expr, Expr]:
        """The output for each operand's gradient. Operands whose gradients are equal share one."""
        outputs: dict[tuple[Expr, Precision], Expr] = {}
        found = {}
        for each, own in self.gradients.items():
            operand = operand_of(each)
            output = symbol(operand._replace(name=f"{each}_grad"))
            found[each] = outputs.setdefault((own, operand.precision), output)
        return found

    def backward_passes(self) -> list[Pass]:
        passes = self.passes_for({self.gradient_outputs[x]: y for x, y in self.gradients.items()})
        is_lone = self.expression.op is resize.interpolation and self.op != "cat"
        if passes and is_lone and not fits_both_formats(self.shape):
            # A model often ends with this, and most losses give a channels-first gradient.
            return in_either_format(passes[0], self.incoming_gradients[0])
        return passes

    def passes_for(self, outputs: Mapping[Expr, Expr]) -> list[Pass]:
        """One pass for each size of window. The first also writes all that sums over none.

        The gradient of an interpolated or padded image takes a pass over that image's own pixels.
        """
        windows = list(dict.fromkeys(x.attribute for x in outputs.values() if x.op is sum_pool))
        groups: list[dict[Expr, Expr]] = [{} for _ in windows or [None]]
        gathers = []
        for output, own in outputs.items():
            if geometry := geometry_of(own):
                gathers.append(Pass({output: own}, (*self.shape[:2], *geometry.target)))
            else:
                groups[windows.index(own.attribute) if own.op is sum_pool else 0][output] = own
        return [Pass(group, self.shape) for group in groups if group] + gathers

    @cached_property
    def saved(self) -> list[str]:
        """The names of the operands and the outputs that backward reads."""
        return self.read_by(*self.gradients.values())

    def read_by(self, *roots: Expr) -> list[str]:
        given = *self.incoming_gradients, SHAPE
        return list(dict.fromkeys(repr(each) for each in symbols(*roots) if each not in given))

    @lru_cache(MAX_REMEMBERED)  # noqa: B019  The problems are cached for as long anyway.
    def backward_for(self, needs: tuple[bool, ...]) -> Self:
        """The whole backward's kernels serve any `needs`, unless they would read more."""
        names = (repr(x) for x, needed in zip(self.operands, needs, strict=True) if not needed)
        own = self.backward.replace(constants=tuple(names))
        return self.backward if set(own.saved) == set(self.saved) else own

    @lru_cache(MAX_REMEMBERED)  # noqa: B019
    def gradient_names(self, needs: tuple[bool, ...]) -> tuple[list[str | None], Arguments]:
        """Where each needed gradient is found after backward, and the outputs to decline."""
        names: list[str | None] = []
        for each, is_needed in zip(self.operands, needs, strict=True):
            own = self.gradients.get(each) if is_needed else None
            incoming = image("grad0", operand_of(each).precision)
            is_unchanged = self.forwards_gradient and own is incoming
            names.append(
                repr(own if is_unchanged else self.gradient_outputs[each]) if own else None
            )
        outputs = map(repr, self.gradient_outputs.values())
        return names, {name: None for name in outputs if name not in names}


def _present(**fields: object) -> Fields:
    return {key: value for key, value in fields.items() if value}


def _dtype(precision: Precision) -> Fields:
    return {} if precision == "data" else {"dtype": precision}


class PointwiseOp(Op):
    """Its operands are those of the expression, in order."""

    def __init__(self, problem: Pointwise, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        self._needs = self._needs_of(operands)
        found = self._run_forward(dict(zip(NAMES[: len(self._needs)], operands, strict=False)))
        return found["output"], *(found[repr(each)] for each in self.problem.kept)

    def _needs_of(self, operands: Tensors) -> tuple[bool, ...]:
        return tuple([each.requires_grad for each in operands])

    def _run_forward(self, arguments: Arguments) -> Arguments:
        return self.problem.run(self.settings, arguments)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        self._backward = self.problem.backward_for(self._needs)
        known = dict(zip(NAMES, operands, strict=False))
        known |= zip(("output", *map(repr, self.problem.kept)), results, strict=True)
        return [known[name] for name in self._backward.saved]

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        declined = self._backward.gradient_names(self._needs)[1]
        return dict(zip(self._backward.saved, saved, strict=True), grad0=grads[0], **declined)

    def _found(self, arguments: Arguments) -> Tensors:
        return [name and arguments[name] for name in self._backward.gradient_names(self._needs)[0]]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._found(self._backward.run(self.settings, self._arguments(grads, saved)))

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._found(self._backward.run_in_torch(self._arguments(grads, saved)))
