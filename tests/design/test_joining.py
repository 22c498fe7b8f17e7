"""Small factors that share one index give the design that they give apart."""

import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastglm as fg
from fastglm.design.schema import joining


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("formula", [None, "x * a + b:c + d + e + bs(x, df=5)"])
def test_the_design_and_the_fit_are_the_same(formula, library, rng, monkeypatch):
    levels = {"a": 2, "b": 3, "c": 2, "d": 5, "e": 40}
    frame = pd.DataFrame({name: [f"l{k}" for k in rng.integers(n, size=2000)] for name, n in levels.items()})
    frame = frame.assign(x=rng.random(2000), b=frame.b.astype("category").mask(frame.index % 7 == 0))
    X, y = library(frame), rng.poisson(2, 2000)
    model = fg.GLM("poisson", formula=formula, categories=fg.Categories(missing="level", unseen="zero"))
    new = library(frame.assign(d=frame.d.mask(frame.index % 5 == 0, "unseen")))
    coef, apart = model.fit(X, y).coef_, model._fitted.design(new)
    monkeypatch.setattr(joining, "LEAST_ROWS", 0)
    monkeypatch.setattr(joining, "ROWS_A_COMBINATION", 10)
    joined = model._fitted.design(new)
    assert joined.nonzeros_a_row <= apart.nonzeros_a_row - 2
    assert_array_equal(joined.dense_rows(0, 2000), apart.dense_rows(0, 2000))
    assert_array_equal(joined.csr.toarray(), apart.csr.toarray())
    assert_allclose(model.fit(X, y).coef_, coef, atol=1e-5)
