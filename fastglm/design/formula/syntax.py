"""The calls in a formula, such as `bs(log(x), df=4)`. Python's parser reads them, and nothing runs them."""

import ast
import re
from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import Any

from fastglm.design.formula.expressions import Arithmetic, Call, Column, Constant

FUNCTIONS = ("log", "log1p", "exp", "sqrt")
TERMS = ("C", "poly", "bs", "cr", "cut", "s", "re", "offset")  # calls that are no arithmetic
OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
WORDS = {"True": True, "TRUE": True, "False": False, "FALSE": False, "None": None, "Inf": inf, "inf": inf}
DEEPEST = 100  # levels of arithmetic
VOCABULARY = f"A formula runs no code. It may use I with + - * / **, {', '.join(FUNCTIONS + TERMS)}."

NAME = r"[^\W\d][\w.]*"
TOKEN = re.compile(
    rf"""(?P<literal>"[^"]*"|'[^']*'|\.?\d[\w.]*)|(?P<name>`[^`]*`|{NAME})|(?P<power>\^)|(?P<comment>#)"""
)


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if re.fullmatch(NAME, name) else f"`{name}`"


def refusal(node: ast.AST | str) -> ValueError:
    text = node if isinstance(node, str) else ast.unparse(node)
    return ValueError(f"The formula has {text}, which is outside its vocabulary. {VOCABULARY}")


def read_call(text: str) -> ast.expr:
    """The syntax tree. As in R, `^` is a power, and a name may have dots or be one of Python's keywords."""
    names: dict[str, str] = {}

    def pythonic(token: re.Match[str]) -> str:
        if token["comment"]:
            raise refusal(text)
        if not (name := token["name"]):
            return token["literal"] or "**"
        names[alias := f"_{len(names)}"] = quoted(name.strip("`"))
        return f" {alias} "

    try:
        tree = ast.parse(f"({TOKEN.sub(pythonic, text)})", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise refusal(text) from None
    nodes: list[ast.AST] = [tree]
    for _ in range(DEEPEST):
        for node in nodes:
            for field in ("id", "arg", "attr"):
                if (alias := getattr(node, field, None)) in names:
                    setattr(node, field, names[alias])
        if not (nodes := [child for node in nodes for child in ast.iter_child_nodes(node)]):
            return tree
    raise ValueError(f"The formula nests more than {DEEPEST} operations in {text[:50]}...")


def function_of(node: ast.expr) -> str | None:
    """The name that a node calls."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def arithmetic(node: ast.expr) -> Arithmetic:
    match node:
        case ast.Name(name):
            return Column(name.strip("`"))
        case ast.Constant(int() | float() as value) if abs(value) < 1e308:
            return Constant(float(value))
        case ast.UnaryOp(ast.UAdd(), inner) | ast.Call(ast.Name("I"), [inner], []):
            return arithmetic(inner)
        case ast.UnaryOp(ast.USub(), inner):
            x = arithmetic(inner)
            return Constant(-x.value) if isinstance(x, Constant) else Call("neg", (x,))
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return Call(OPERATORS[type(operator)], (arithmetic(left), arithmetic(right)))
        case ast.Call(ast.Name(function), [inner], []) if function in FUNCTIONS:
            return Call(function, (arithmetic(inner),))
    raise refusal(node)


@lru_cache(1024)
def read_arithmetic(text: str) -> Arithmetic:
    return arithmetic(read_call(text))


def literal(node: ast.expr) -> Any:
    """The value of an option: a number, a string, a truth value, or a list of them such as `c(1, 2)`."""
    match node:
        case ast.Constant(int() | float() | str() as value):
            return value
        case ast.Name(word) if word in WORDS:
            return WORDS[word]
        case ast.UnaryOp(ast.USub(), inner) if type(number := literal(inner)) in (int, float):
            return -number
        case ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("c"), items, []):
            return list(map(literal, items))
    raise refusal(node)


def arguments(call: ast.expr, *names: str, **readers: Callable[[ast.expr], Any]) -> dict[str, Any]:
    """The arguments of a call by their `names`: literals, but for those that have `readers`."""
    assert isinstance(call, ast.Call)
    given = dict(zip(names, call.args, strict=False))
    given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    if len(given) < len(call.args) + len(call.keywords) or not {names[0]} <= given.keys() <= set(names):
        raise ValueError(
            f"The formula has {ast.unparse(call)}, but the arguments of {function_of(call)} are "
            f"{', '.join(names)}."
        )
    return {name: readers.get(name, literal)(node) for name, node in given.items()}
