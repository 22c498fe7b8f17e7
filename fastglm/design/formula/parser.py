"""From the text of a formula to its terms, each a product of variables. formulaic parses it."""

import ast
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Token

from fastglm.design.formula.expressions import inputs_of
from fastglm.design.formula.syntax import (
    TERMS,
    arithmetic,
    function_of,
    quoted,
    read_arithmetic,
    read_call,
    refusal,
)

MOST_TERMS = 100_000
MOST_PARTS = 16  # of one term

Product = tuple[str, ...]  # its variables, each spelled as `read_call` reads it; the intercept has none
Sum = dict[frozenset[str], Product]


class Formula(NamedTuple):
    """`response ~ terms + offset(...) | absorbed`. The response and the offset are arithmetic."""

    response: str | None
    terms: list[Product]
    absorbed: list[Product]
    offset: str | None
    has_intercept: bool
    named: list[str]  # the columns that stand alone on the right, even if only to be removed


@lru_cache(64)
def parse(text: str, columns: tuple[str, ...] = ()) -> Formula:
    """The parts of a formula, in which `.` stands for the `columns` that are not in the response."""
    try:
        left, right = _sides(text)
        response = _response(left)
        used = inputs_of(read_arithmetic(response)) if response else []
        main, *absorbed = _expand(right, [quoted(name) for name in columns if name not in used])
    except FormulaicError as error:
        raise ValueError(f"The formula {text!r} cannot be read. {str(error).splitlines()[0]}") from None
    if len(absorbed) > 1:
        raise ValueError(f"The formula {text!r} has more than one |.")
    after = absorbed[0] if absorbed else {}
    terms = sorted((term for key, term in main.items() if term and key not in after), key=len)
    offsets = [term[0] for term in terms if len(term) == 1 and term[0].startswith("offset(")]
    return Formula(
        response,
        [term for term in terms if len(term) > 1 or term[0] not in offsets],
        sorted(filter(None, after.values()), key=len),
        " + ".join(map(_offset, offsets)) or None,
        frozenset() in main,
        [token.token for token in right if token.kind is Token.Kind.NAME],
    )


def _sides(text: str) -> tuple[list[Token], list[Token]]:
    """The tokens before and after the tilde. The tokenizer joins it to the operators beside it."""
    tokens = list(tokenize(text))
    for k, token in enumerate(tokens):
        if token.kind is Token.Kind.OPERATOR and token.token.startswith("~"):
            return tokens[:k], [*tokenize(token.token[1:]), *tokens[k + 1 :]]
    return [], tokens


def _response(tokens: list[Token]) -> str | None:
    if len(tokens) > 1 or (tokens and tokens[0].kind not in (Token.Kind.NAME, Token.Kind.PYTHON)):
        found = " ".join(token.token for token in tokens)
        raise ValueError(
            f"The left side of a formula is one column or one call, as in I(a / b), not {found}."
        )
    return _variable(tokens[0]) if tokens else None


def _variable(token: Token) -> str:
    """One spelling for all that mean the same."""
    if token.kind is Token.Kind.NAME:
        return quoted(token.token)
    if function_of(node := read_call(token.token)) not in TERMS:
        arithmetic(node)
    return ast.unparse(node)


def _offset(call: str) -> str:
    match read_call(call):
        case ast.Call(_, [inner], []) as node if function_of(node) == "offset":
            arithmetic(inner)
            return ast.unparse(inner)
    raise refusal(call)


def _expand(tokens: list[Token], others: list[str]) -> list[Sum]:
    """The terms before and after each |. formulaic sees only a stand-in for each variable."""
    variables: dict[str, Sum] = {}
    words = []
    for token in tokens:
        word, is_variable = token.token, token.kind in (Token.Kind.NAME, Token.Kind.PYTHON)
        if is_variable or word == ".":
            named = [_variable(token)] if is_variable else others
            variables[word := f"v{len(variables)}"] = {frozenset([name]): (name,) for name in named}
        elif word == "in":
            word = "%in%"
        elif not re.fullmatch(r"[-+*/:^|]+|[()]|\d{1,9}", word):
            raise refusal(word)
        words.append(word)
    if not words:
        raise ValueError("The formula has no terms. For the intercept alone, write 1.")
    return _evaluate(DefaultFormulaParser().get_ast(" ".join(words)), variables)


def _evaluate(root: Any, variables: dict[str, Sum]) -> list[Sum]:
    """The value of formulaic's tree, without its own expansion, which has no limit on the terms."""
    nodes, stack = [], [root]
    while stack:  # a long sum is too deep for recursion
        nodes.append(node := stack.pop())
        stack += node.args if isinstance(node, ASTNode) else []
    values: list[Any] = []
    for node in reversed(nodes):
        if not isinstance(node, ASTNode):
            values.append(variables[node.token] if node.token in variables else int(node.token))
            continue
        symbol, operands = node.operator.symbol, [values.pop() for _ in node.args][::-1]
        if symbol == "|":
            values.append([_sum(x) for side in operands for x in (side if type(side) is list else [side])])
        elif symbol in ("**", "^"):
            values.append(_power(_sum(operands[0]), operands[1]))
        else:
            values.append(OPERATORS[symbol](*[{}, *map(_sum, operands)][-2:]))
    return values[0] if type(values[0]) is list else [_sum(values[0])]


def _sum(value: Any) -> Sum:
    if value == 1:
        return {frozenset(): ()}
    if type(value) is not dict:
        raise ValueError(f"The formula has {value} in place of a term. Put arithmetic in I().")
    return value


def _union(a: Sum, b: Sum) -> Sum:
    """The terms of `a`, which is changed, and then the others of `b`."""
    for key, term in b.items():
        a.setdefault(key, term)
    if len(a) > MOST_TERMS:
        raise ValueError(f"The formula expands to more than {MOST_TERMS:,} terms.")
    return a


def _interact(a: Sum, b: Sum) -> Sum:
    products: Sum = {}
    if len(a) * len(b) > 4 * MOST_TERMS:
        raise ValueError(f"The formula expands to more than {MOST_TERMS:,} terms.")
    for left in a.values():
        terms = [tuple(dict.fromkeys(left + right)) for right in b.values()]
        if len(longest := max(terms, key=len, default=())) > MOST_PARTS:
            raise ValueError(f"The term {':'.join(longest)} has more than {MOST_PARTS} parts.")
        _union(products, {frozenset(term): term for term in terms})
    return products


def _cross(a: Sum, b: Sum) -> Sum:
    return _union(_union(dict(a), b), _interact(a, b))


def _power(a: Sum, exponent: Any) -> Sum:
    if type(exponent) is not int or exponent < 1:
        raise ValueError("In a formula, ** takes a whole number above 0. Put arithmetic in I().")
    result = a
    for _ in range(min(exponent, len(a)) - 1):
        result = _cross(result, a)
    return result


def _whole(a: Sum) -> Sum:
    """The one term that has all the variables of a sum."""
    term = tuple(dict.fromkeys(name for product in a.values() for name in product))
    return {frozenset(term): term}


OPERATORS: dict[str, Callable[[Sum, Sum], Sum]] = {
    "+": _union,
    "-": lambda a, b: {key: term for key, term in a.items() if key not in b},
    ":": _interact,
    "*": _cross,
    "/": lambda a, b: _union(dict(a), _interact(_whole(a), b)),
    "in": lambda a, b: _interact(a, _whole(b)),
}
