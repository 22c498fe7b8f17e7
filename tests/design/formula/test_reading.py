"""What the text of a formula means, and that it can do nothing else."""

import builtins

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.design.formula.parser import parse


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    numbers = {name: rng.uniform(1, 2, 60) for name in ["y", "x", "z", "Sepal.Width", "net pay", "class"]}
    return pd.DataFrame(numbers | {"a": list("pqr") * 20, "b": list("uv") * 30})


def fit(formula, frame):
    return fg.LinearRegression(formula=formula).fit(frame)


@pytest.mark.parametrize(
    ("formula", "terms", "has_intercept"),
    [
        ("a*b - a", "b a:b", True),
        ("a:b + c", "c a:b", True),
        ("b:a + a:b", "b:a", True),
        ("(a + b + c)**2 - b:a", "a b c a:c b:c", True),
        ("(a + b)^999", "a b a:b", True),
        ("a/(b + c)", "a a:b a:c", True),
        ("(a + b)/c", "a b a:b:c", True),
        ("c + a %in% c", "c a:c", True),
        ("y ~ . - b", "a c", True),
        ("log(y) ~ .**2 - a:c", "a b c a:b b:c", True),
        ("y~-1+a", "a", False),
        ("~ a + 0", "a", False),
        ("0 + a + 1", "a", True),
        ("y ~ a +\n b", "a b", True),
        ("log( a ) + log(a)", "log(a)", True),
    ],
)
def test_algebra(formula, terms, has_intercept):
    parsed = parse(formula, ("a", "y", "b", "c"))
    assert [":".join(term) for term in parsed.terms] == terms.split()
    assert parsed.has_intercept == has_intercept


def test_offsets_and_absorbed_factors_are_set_apart():
    parsed = parse("y ~ . + offset(log(c)) + offset(-b) | a + b:c", ("a", "y", "b"))
    assert parsed[:4] == ("y", [("b",)], [("a",), ("b", "c")], "log(c) + -b")


def test_names_as_r_and_pandas_allow_them(frame):
    model = fit("`net pay` ~ Sepal.Width + log(Sepal.Width) + I(class * `y`) + class", frame)
    assert model.coef_names_.tolist() == ["Sepal.Width", "log(Sepal.Width)", "I(class * y)", "class"]
    model = fit("y ~ . + sqrt(`net pay`) - a - b", frame)
    assert model.coef_names_.tolist() == ["x", "z", "Sepal.Width", "net pay", "class", "sqrt(`net pay`)"]


def test_a_caret_is_a_power_with_the_precedence_of_r(frame):
    frame = frame.assign(y=3 * (-((frame.x + 1) ** 2) + frame.z**2 * 2))
    assert_allclose(fit("y ~ I(-(x + 1)^2 + z^2 * 2)", frame).coef_, [3])


@pytest.mark.parametrize(
    ("term", "named"),
    [
        ("np.log(x)", "np.log"),
        ("sin(x)", "sin"),
        ("I(abs(x))", "abs"),
        ("I(x > 1)", "x > 1"),
        ("I(x // 2)", "x // 2"),
        ("x[0]", "x[0]"),
        ("I('a')", "'a'"),
        ("__import__('os').getcwd()", "__import__"),
        ("{print(1)}", "print"),
        ("I((lambda: x)())", "lambda"),
        ("I([v for v in x])", "for"),
        ("bs(x, df=print(4))", "print"),
        ("bs(x, knots=z)", "z"),
        ("bs(x, 4, **z)", "bs"),
        ("bs(x, extrapolation='clip')", "extrapolation"),
        ("bs(x, df=20000000)", "bs(x, df=20000000)"),
        ("log(x, 10)", "log(x, 10)"),
        ("log(x # z\n)", "#"),
        ("C(a, Sum)", "Sum"),
        ("C(log(x))", "log(x)"),
        ("log(bs(x))", "bs"),
        ("s(x, bs='tp')", "s(x, bs='tp')"),
        ("s(x):a", "s(x):a"),
        ("offset(z):x", "offset(z):x"),
        ("offset(eval('z'))", "eval"),
        ("x ~ z", "~"),
        ("x & z", "&"),
        ("2", "2"),
        ("x | log(z)", "log(z)"),
        ("wage", "'wage'"),
        (". - idd", "'idd'"),
        ("log(a)", "'a'"),
        ("log(x - 1.5)", "log(x - 1.5) is not finite in row"),
    ],
)
def test_anything_else_is_refused_by_name(term, named, frame):
    with pytest.raises(ValueError) as error:
        fit(f"y ~ {term}", frame)
    assert named in str(error.value)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ " + "*".join(f"log(x + {k})" for k in range(40)),
        "y ~ (" + "+".join(f"log(x + {k})" for k in range(200)) + ")**9",
        "y ~ I(" + "-" * 5000 + "x)",
        "y ~ " + "log(" * 5000 + "x" + ")" * 5000,
    ],
    ids=["product", "power", "signs", "calls"],
)
def test_a_formula_that_would_never_end_is_refused(formula, frame):
    with pytest.raises(ValueError, match=r"more than|outside its vocabulary"):
        fit(formula, frame)


SIGNS = "x z a b y . 0 1 2 3 + + + - : * ** ^ / | ~ ( ) ( ) , = ` ' { } [ ] % \\ 1e400 -1 Inf True None é \0"
OPENINGS = "log( I( C( bs( cr( cut( poly( s( re( offset( df=4 k=4 by=a degree=0 knots=[1.5] c(1,2)"
CALLS = "bs(x) cr(z,3) cut(x,2) C(a) re(b) s(x,4) poly(z,2) log(x)"
PIECES = f"{SIGNS} {OPENINGS} {CALLS}".split()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_random_text_gives_a_model_or_a_value_error(frame, monkeypatch):
    rng, n_models = np.random.default_rng(0), 0
    fit("y ~ bs(x) + a", frame)
    for name in ("eval", "exec"):
        monkeypatch.setattr(builtins, name, pytest.fail)
    for _ in range(1500):
        words = [PIECES[k] for k in rng.integers(len(PIECES), size=rng.integers(1, 7))]
        try:
            model = fit("y ~ " + ["", " ", "+", ":"][rng.integers(4)].join(words), frame)
        except ValueError as error:
            assert "formula" in str(error) or any(word[:2] in str(error) for word in words), words
        else:
            n_models += 1
            assert np.isfinite(model.predict(frame)).all(), words
    assert n_models > 25


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("C(n, base=4)", "no level 4 to serve"),
        ("C(n, base=4):x", "no level 4 to serve"),
        ("bs(x, df=5, lower_bound=Inf)", "lower_bound takes only finite numbers"),
    ],
)
def test_a_bad_option_is_named(formula, cause):
    with pytest.raises(ValueError, match=cause):
        fg.GLM(formula=formula).fit([{"n": k % 3, "x": k / 7} for k in range(9)], range(9))
