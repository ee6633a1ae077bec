"""The one node type, and the walks over it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

OPERATORS: dict[str, "Operator"] = {}


@dataclass(frozen=True, eq=False)
class Operator:
    """One operation, in each of the languages that an expression is translated to.

    An operator with a `definition` is replaced by it wherever it has no translation of its own.
    """

    name: str
    torch: Callable[..., Any] | None = None
    cpp: str | None = None  # a format string of the arguments
    cudnn: str | Callable[..., Any] | None = None  # a method of `pygraph`, or a function of one
    gradient: Callable[..., Sequence["Expr | None"]] | None = None  # one for each argument
    definition: Callable[..., "Expr"] | None = None
    is_boolean: bool = False
    infix: str | None = None
    settings: Callable[..., Hashable] | None = None  # the named tuple of its constant settings

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def __call__(self, *args: "Expr | float", attribute: Hashable = None) -> "Expr":
        operands = (each if isinstance(each, Expr) else constant(each) for each in args)
        return Expr(self, tuple(operands), attribute)


def _binary(name: str, is_reflected: bool = False) -> Callable[["Expr", "Expr | float"], "Expr"]:
    def apply(own: "Expr", other: "Expr | float") -> "Expr":
        return OPERATORS[name](other, own) if is_reflected else OPERATORS[name](own, other)

    return apply


class Expr:
    """An immutable node. Equal expressions are the same object, so a tree shares its repeats."""

    op: Operator
    args: tuple["Expr", ...]
    attribute: Any  # a symbol's name, a constant's value, or an operator's settings
    size: int  # the number of nodes in its text, where repeats are spelled out

    def __new__(cls, op: Operator, args: tuple["Expr", ...], attribute: Hashable) -> "Expr":
        key = op, args, repr(attribute)  # `repr` tells 0.0 from -0.0
        new = super().__new__(cls)
        new.op, new.args, new.attribute = op, args, attribute
        new.size = 1 + sum(arg.size for arg in args)
        return _interned.setdefault(key, new)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> "Expr":
        return OPERATORS["neg"](self)

    def __abs__(self) -> "Expr":
        return OPERATORS["abs"](self)

    def __invert__(self) -> "Expr":
        return OPERATORS["not"](self)

    def __deepcopy__(self, memo: object) -> "Expr":
        return self

    def __repr__(self) -> str:
        """Python source, which `parse` reads back."""
        if not self.args:
            return str(self.attribute)
        if self.op.infix is None:
            settings = {} if self.attribute is None else self.attribute._asdict()
            keywords = (f"{key}={value}" for key, value in settings.items())
            return f"{self.op.name}({', '.join((*map(repr, self.args), *keywords))})"
        *left, right = (f"({arg})" if arg.op.infix else repr(arg) for arg in self.args)
        return f"{left[0]} {self.op.infix} {right}" if left else self.op.infix + right

    @property
    def settings(self) -> tuple[Any, ...]:
        """What follows the arguments in a call of the operator's torch function or gradient."""
        return () if self.attribute is None else (self.attribute,)

    @property
    def definition(self) -> "Expr":
        assert self.op.definition, f"{self.op.name} cannot be translated here"
        return self.op.definition(*self.args)


_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()

SYMBOL, CONSTANT = Operator("symbol"), Operator("constant")


def symbol(name: Hashable) -> Expr:
    """An input. Its name is a string, or a record with the operand's type that prints as one."""
    return Expr(SYMBOL, (), name)


def constant(value: float) -> Expr:
    return Expr(CONSTANT, (), float(value))


def nodes(*roots: Expr, leaves: Collection[Expr] = ()) -> list[Expr]:
    """Each node once, after its arguments. The walk does not go below `leaves`."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for arg in () if node in leaves else node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def symbols(*roots: Expr) -> list[Expr]:
    return [node for node in nodes(*roots) if node.op is SYMBOL]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    new = dict(replacements)
    for node in nodes(root, leaves=replacements):
        if node not in new:
            new[node] = Expr(node.op, tuple(new[arg] for arg in node.args), node.attribute)
    return new[root]
