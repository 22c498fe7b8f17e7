"""A model with one output as one SQL expression. A row that `predict` would refuse gives NULL."""

from collections import Counter
from functools import reduce
from typing import Any

import numpy as np
from sqlglot import exp
from sqlglot.dialects import Dialect, SQLite

from fastglm._typing import Array
from fastglm.design.formula.expressions import Bands, Call, Column, Constant, Filled, Lookup, inputs_of
from fastglm.design.schema import Blanks, Numeric
from fastglm.design.schema.terms import name_of
from fastglm.export.predictor import (
    REREADING,
    RESPONSES,
    Dot,
    Node,
    Places,
    are_numbers,
    padded,
    response_of,
    summands,
)
from fastglm.model import FittedModel

Sql = Any  # a node of sqlglot's tree
MOST_NUMBERS = 200_000
LONGEST_SUM = 32  # longer ones are nested, since engines limit the depth of an expression to about 1,000
OPERATORS = {"+": exp.Add, "-": exp.Sub, "*": exp.Mul, "/": exp.Div}
FUNCTIONS = {"log": exp.Ln, "exp": exp.Exp, "sqrt": exp.Sqrt, "abs": exp.Abs}
PREDICTOR = "fastglm_z"  # its name, where the link reads it more than once


def to_sql(model: FittedModel, dialect: str) -> str:
    if model.n_outputs > 1:
        raise ValueError(
            f"SQL covers models with one output, but this one has {model.n_outputs}. Use to_onnx."
        )
    if (link := response_of(model)) is None:
        raise ValueError(f"{model.name} has no probabilities under its loss, so SQL has nothing to give.")
    names = list(map(name_of, model.schema.keys)) if model.schema.names else []
    if twins := [name for name, count in Counter(map(str.lower, names)).items() if count > 1]:
        raise ValueError(
            f"Several columns are named {twins[0]!r} but for case, which SQL may not tell apart."
        )
    writer, response = Writer(Dialect.get_or_raise(dialect), bool(model.schema.blanks)), RESPONSES[link]
    z = _total([writer.write(part) for part in summands(model)])
    if link not in REREADING:
        tree = writer.write(response(z))
    else:
        inner = exp.select(exp.alias_(z, PREDICTOR, copy=False), copy=False).subquery("fastglm", copy=False)
        outer = exp.select(writer.write(response(exp.column(PREDICTOR))), copy=False)
        tree = outer.from_(inner, copy=False).subquery(copy=False)
    return _enclosed(tree).sql(writer.dialect, copy=False)


class Writer:
    def __init__(self, dialect: Dialect, fills: bool) -> None:
        """With `fills`, a missing number in a plain column counts as 0."""
        self.dialect, self.fills, self.n_numbers = dialect, fills, 0

    def write(self, node: Node) -> Sql:
        match node:
            case Constant(value):
                return self.number(value)
            case Column(name):
                return self.double(name)
            case Filled(x, value):
                return self.filled(x, value)
            case Call(function, arguments):
                return self.call(function, *map(self.write, arguments))
            case Lookup(keys):
                return self.lookup(keys, padded(node)[..., 0])
            case Dot(term, coef):  # a column with no effect need not exist
                used = [(name_of(term.columns[j]), coef[j, 0]) for j in np.flatnonzero(coef).tolist()]
                products = [self.call("*", self.number(w), self.plain(term, name)) for name, w in used]
                return _total(products or [self.number(0)])
        return exp.column(PREDICTOR) if isinstance(node, exp.Column) else node

    def number(self, value: float) -> Sql:
        """With an exponent, a literal is a double and not a decimal."""
        self.n_numbers += 1
        if self.n_numbers > MOST_NUMBERS:
            raise ValueError(f"The SQL would hold more than {MOST_NUMBERS:,} numbers. Use to_onnx.")
        if not np.isfinite(value):
            return exp.Null()
        return exp.Literal(this=np.format_float_scientific(float(value), trim="-"), is_string=False)

    def column(self, name: str) -> Sql:
        if isinstance(self.dialect, SQLite):  # which takes an unknown name in double quotes for a string
            return exp.Var(this="`{}`".format(_text(name).replace("`", "``")))
        return exp.Column(this=exp.Identifier(this=_text(name), quoted=True))

    def double(self, name: str) -> Sql:
        return exp.Cast(this=self.column(name), to=exp.DataType(this=exp.DataType.Type.DOUBLE))

    def plain(self, term: Numeric | Blanks, name: str) -> Sql:
        """What the coefficient of a column multiplies."""
        if isinstance(term, Blanks):
            return _case([(self.is_finite(self.double(name)), self.number(0))], self.number(1))
        return self.filled(Column(name), 0.0) if self.fills else self.double(name)

    def filled(self, x: Node, value: float) -> Sql:
        """`value` for NULL and NaN, and NULL for infinity, by arithmetic that every engine has."""

        def total() -> Sql:
            return _total([self.double(name) for name in inputs_of(x)])

        is_infinite = exp.EQ(this=self.call("/", self.number(1), total()), expression=self.number(0))
        branches = [(self.is_finite(total()), self.write(x)), (is_infinite, exp.Null())]
        return _case(branches, self.number(value))

    def call(self, function: str, x: Sql, *others: Sql) -> Sql:
        if function in OPERATORS:
            return OPERATORS[function](this=_enclosed(x), expression=_enclosed(others[0]))
        match function:
            case "neg":
                return self.call("*", self.number(-1), x)
            case "**":
                return exp.Pow(this=x, expression=others[0])
            case "log1p":
                return exp.Ln(this=self.call("+", self.number(1), x))
            case "if_negative":
                return _case([(exp.LT(this=_enclosed(x), expression=self.number(0)), others[0])], others[1])
        return FUNCTIONS[function](this=x)

    def lookup(self, keys: tuple[Any, ...], table: Array) -> Sql:
        if not keys or np.isnan(table).all():
            return self.number(table.flat[0])
        key, rest = keys[0], keys[1:]
        if isinstance(key, Bands):
            compare = exp.LTE if key.right else exp.LT
            breaks = map(self.number, key.breaks)
            tests = [compare(this=_enclosed(self.write(key.x)), expression=b) for b in breaks]
            tests.append(self.is_finite(self.write(key.x)))
            return _case([(test, self.lookup(rest, own)) for test, own in zip(tests, table, strict=True)])
        places, value = Places.of(key), self.column(name_of(key.column))
        if not are_numbers(places.known):
            value = exp.Cast(this=value, to=exp.DataType(this=exp.DataType.Type.TEXT))
        branches = [(self.level(level), self.lookup(rest, table[k])) for level, k in places.known.items()]
        present = self.lookup(rest, table[places.unseen])
        present = _case(branches, present, of=value) if branches else present
        if places.missing == places.unseen:
            return present
        is_missing = exp.Is(this=self.column(name_of(key.column)), expression=exp.Null())
        return _case([(is_missing, self.lookup(rest, table[places.missing]))], present)

    def is_finite(self, x: Sql) -> Sql:
        """Some engines have NaN beside NULL, and sort it above every number."""
        return exp.EQ(this=self.call("*", self.number(0), x), expression=self.number(0))

    def level(self, level: Any) -> Sql:
        if isinstance(level, str):
            return exp.Literal.string(_text(level))
        if isinstance(level, bool | np.bool_):
            return exp.Boolean(this=bool(level))
        return exp.Literal.number(int(level)) if isinstance(level, int | np.integer) else self.number(level)


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character, which SQL cannot quote.")
    return text


def _enclosed(x: Sql) -> Sql:
    return exp.Paren(this=x) if isinstance(x, exp.Binary) else x


def _case(branches: list[tuple[Sql, Sql]], otherwise: Sql = None, of: Sql = None) -> Sql:
    ifs = [exp.If(this=test, true=value) for test, value in branches]
    return exp.Case(this=of, ifs=ifs, default=None if isinstance(otherwise, exp.Null) else otherwise)


def _total(parts: list[Sql]) -> Sql:
    if len(parts) > LONGEST_SUM:
        return _total([_total(parts[k : k + LONGEST_SUM]) for k in range(0, len(parts), LONGEST_SUM)])
    parts = [_enclosed(part) if isinstance(part, exp.Add | exp.Sub) else part for part in parts]
    return reduce(lambda total, part: exp.Add(this=total, expression=part), parts)
