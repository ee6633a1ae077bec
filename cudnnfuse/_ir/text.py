"""Expressions as the text that manifests and operators' arguments hold."""

import ast
import inspect
from collections.abc import Mapping

from .expr import OPERATORS, Expr, Operator, constant, nodes

MAX_CHARACTERS = 250  # so that the text fits one value of a manifest

_SYNTAX: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.USub: "neg"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.Invert: "not"},
}


def is_printable(root: Expr) -> bool:
    """The size is tested first, because the text of a tree with repeats can be exponential."""
    return root.size <= MAX_CHARACTERS and len(repr(root)) <= MAX_CHARACTERS


def words(root: Expr) -> list[str]:
    """The names of its operators, in the order in which they are first applied."""
    return list(dict.fromkeys(node.op.name for node in nodes(root) if node.args))


def parse(text: str, symbols: Mapping[str, Expr]) -> Expr:
    """The inverse of `repr`. Nothing in the text is executed. Raises ValueError."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"an expression may have at most {MAX_CHARACTERS} characters")
    try:
        root = _read(ast.parse(text.strip(), mode="eval").body, symbols)
    except (SyntaxError, MemoryError, OverflowError) as error:
        raise ValueError(f"{text!r} is not an expression") from error
    if root.op.is_boolean:
        raise ValueError(f"{text!r} is a condition, and not a number")
    return root


def _read(syntax: ast.expr, symbols: Mapping[str, Expr]) -> Expr:
    keywords: list[ast.keyword] = []
    match syntax:
        case ast.Constant(value=float(number) | int(number)):
            return constant(number)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=float(number) | int(number))):
            return constant(-number)
        case ast.Name(id=name) if name in symbols or name in ("inf", "nan"):
            return symbols.get(name) or constant(float(name))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return constant(float("-inf"))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _SYNTAX:
            name, args = _SYNTAX[type(sign)], [operand]
        case (
            ast.BinOp(left=left, op=infix, right=right)
            | ast.Compare(left=left, ops=[infix], comparators=[right])
        ) if type(infix) in _SYNTAX:
            name, args = _SYNTAX[type(infix)], [left, right]
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords) if name in OPERATORS:
            op = OPERATORS[name]
            if op.infix or not op.gradient or (keywords and not op.settings):
                raise ValueError(f"{name} cannot be called like this")
        case _:
            raise ValueError(f"{ast.unparse(syntax)!r} is no operand, number or known function")
    return _applied(OPERATORS[name], [_read(arg, symbols) for arg in args], keywords)


def _applied(op: Operator, args: list[Expr], keywords: list[ast.keyword]) -> Expr:
    conditions = {"where": 1, "and": 2, "or": 2, "not": 1}.get(op.name, 0)
    try:
        settings = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
        attribute = op.settings(**settings) if op.settings else None
        if op.gradient:
            inspect.signature(op.gradient).bind(None, *args, *[attribute] * bool(op.settings))
        if op.definition:
            op.definition(*args)
    except TypeError:
        raise ValueError(f"{op.name} does not take these arguments") from None
    if [arg.op.is_boolean for arg in args] != [at < conditions for at in range(len(args))]:
        raise ValueError(f"{op.name} has a condition where it needs a number, or the reverse")
    return op(*args, attribute=attribute)
