"""Each route through the working sets ends at the optimum. Spies check that the data takes that route."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.sparse_problems import breach, path_violation, problem, violation
from numpy.testing import assert_allclose

import fastglm as fg
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations
from fastglm.families import Loss
from fastglm.penalties import ElasticNetPenalty, Regularizer
from fastglm.solvers import costs
from fastglm.solvers.problem import Problem
from fastglm.solvers.proximal import newton as proximal
from fastglm.solvers.proximal import screening, subproblem, warm_start, working_set
from fastglm.solvers.proximal.kkt import duality_gap
from fastglm.solvers.proximal.problem import PenalizedProblem
from fastglm.solvers.proximal.solve import fit_penalized
from fastglm.solvers.result import Settings

pytestmark = pytest.mark.usefixtures("no_small_tables")


@pytest.fixture
def spy(monkeypatch):
    """The list of the instance and the result of each call to a method."""

    def watch(owner, name):
        calls, method = [], getattr(owner, name)

        def recorded(self, *args):
            calls.append((self, result := method(self, *args)))
            return result

        monkeypatch.setattr(owner, name, recorded)
        return calls

    return watch


@pytest.mark.parametrize("model", ["gaussian", "binomial"])
@pytest.mark.parametrize(
    ("dtype", "options"), [(np.float32, {}), (np.float64, {"fit_intercept": False, "l1_ratio": 0.5})]
)
def test_a_path_outgrows_its_working_sets(rng, kernels, spy, model, options, dtype):
    made, (X, y) = spy(working_set.WorkingSetPolicy, "next"), problem(rng, 200, 400, model)
    X, weights = (X + 1e3 * options.get("fit_intercept", True)).astype(dtype), rng.integers(3, size=200) / 2
    path = fg.regularization_path(X, y, model, alphas=70, eps=0.04, sample_weight=weights, **options)
    assert len({len(chosen.columns) for _, chosen in made if chosen}) > 1
    assert path_violation(X, y, path, model, sample_weight=weights, **options) < 2e-5


@pytest.mark.parametrize(("model", "alpha"), [("gaussian", 0.08), ("binomial", 0.02)])
@pytest.mark.parametrize("is_patient", [True, False])
def test_sweeps_over_all_columns(rng, spy, monkeypatch, model, alpha, is_patient):
    for module in subproblem, working_set:
        monkeypatch.setattr(module, "sweeping_cost", lambda *_: 0)
    monkeypatch.setattr(working_set, "gram_cost", lambda *_: 1e12 if is_patient else 1)
    monkeypatch.setattr(subproblem, "gram_cost", lambda *_: 1e13)
    made = spy(working_set.WorkingSetPolicy, "next")
    X, y = problem(rng, 500, 500, model)
    found = fg.GLM(model, alpha=alpha, l1_ratio=0.3).fit(X, y)
    assert any(plan and len(plan.columns) == 500 for _, plan in made)
    assert made[0][0].sweeps_are_slow != is_patient
    assert found.converged_
    assert violation(X, y, found.coef_, found.intercept_, alpha, model, 0.3) < 2e-5


@pytest.mark.parametrize(("apart", "unit", "is_single"), [(1, 1, True), (1e-3, 1, False), (1, 1e25, False)])
@pytest.mark.parametrize("model", ["gaussian", "binomial"])
def test_a_hessian_is_in_float32_only_where_that_is_harmless(rng, spy, model, apart, unit, is_single):
    X, y = problem(rng, 1500, 180, model)
    X[:, 1] = X[:, 0] + apart * (X[:, 1] + y)
    made = spy(subproblem.SubproblemCache, "descend")
    found = fg.GLM(model, alpha=1e-5 * unit, l1_ratio=1).fit(X * unit, y)
    assert made[-1][0].is_single == is_single
    assert violation(X, y, found.coef_ * unit, found.intercept_, 1e-5, model) < 2e-6


def test_sweeps_that_diverge_on_a_hessian_in_float32_start_again_in_float64(rng, monkeypatch):
    def diverging(self, run):
        was_single.append(self.is_single)
        return descend(self, run) * (np.nan if self.is_single else 1)

    X, y = problem(rng, 1500, 180, "binomial")
    descend, was_single = subproblem.SubproblemCache.descend, []
    monkeypatch.setattr(subproblem.SubproblemCache, "descend", diverging)
    found = fg.GLM("binomial", alpha=1e-5, l1_ratio=1).fit(X, y)
    assert any(was_single)
    assert violation(X, y, found.coef_, found.intercept_, 1e-5, "binomial") < 2e-6


def test_sweeps_stay_rough_until_the_working_set_has_settled(rng, spy, monkeypatch):
    monkeypatch.setattr(costs, "hessian_fits", lambda *sizes: False)
    made = spy(working_set.WorkingSetSolver, "_fit")
    X, y = problem(rng, 600, 4000, "binomial", density=0.02)
    found = fg.GLM("binomial", alpha=2e-4, l1_ratio=1).fit(X, y)
    are_rough = [is_rough for _, (*_, is_rough) in made]
    assert are_rough.count(True) > are_rough.count(False) > 0
    assert violation(X, y, found.coef_, found.intercept_, 2e-4, "binomial") < 2e-5


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_packed_columns_hold_any_units(rng, kernels, monkeypatch, unit):
    X, y = problem(rng, 101, 20, raw=True)
    X[:, 3], weights = 7.1, np.r_[0, np.ones(100)]
    expected = fg.Lasso(0.1).fit(X[1:], y[1:])
    X[0, :5] = 1e45  # beyond float32, in a row that does not count
    monkeypatch.setattr(costs, "hessian_fits", lambda *sizes: False)
    found = fg.Lasso(0.1 * unit).fit(X * unit, y, weights)
    assert_allclose(found.coef_ * unit * X[1:].std(axis=0), expected.coef_ * X[1:].std(axis=0), atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_packing_names_a_column_that_is_not_finite(rng, monkeypatch, bad):
    monkeypatch.setattr(costs, "hessian_fits", lambda *sizes: False)
    X, y = problem(rng, 50, 8)
    X[7, 2] = bad
    with pytest.raises(ValueError, match="column 2"):
        fg.Lasso(0.1, fit_intercept=False).fit(X, y)


def rare_columns(rng, n_rows=150):
    X = sp.random_array((n_rows, 12_000), density=5e-4, random_state=rng, format="csr") * 0.2
    return sp.hstack([X, problem(rng, n_rows, 40, density=0.2)[0]], format="csr")


@pytest.mark.parametrize("model", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("storage", [sp.csr_array, sp.csc_array])
def test_rare_columns_are_not_checked(rng, spy, model, storage):
    covers, X = spy(screening.SafeScreen, "_cover"), storage(rare_columns(rng))
    y = (X[:, -3:].sum(axis=1) + rng.normal(size=150)).clip(0, 1 + (model != "binomial")).round().astype(int)
    options = {"sample_weight": rng.uniform(0, 2, 150), "penalty_factor": rng.uniform(0.2, 2, X.shape[1])}
    options["penalty_factor"][:6000:1000] = 1e-3
    path = fg.regularization_path(X, y, model, alphas=7, eps=0.01, **options)
    assert len(covers[0][0].columns) < 6000
    assert path_violation(X, y, path, model, **options) < 2e-5


def test_the_shortlist_grows_with_the_slopes(rng, spy):
    """One row's residual grows tenfold along the path, until a column that is only in that row enters."""
    covers, signal = spy(screening.SafeScreen, "_cover"), np.resize([1.0, -1.0], 2000)
    signal[0], y = 12, signal.copy()
    X = sp.csr_array((np.r_[signal, 1], (np.r_[:2000, 0], np.r_[np.zeros(2000, int), 5])), (2000, 10_000))
    path = fg.regularization_path(X, y, alphas=6, eps=0.002)
    assert len(covers) == 2
    assert path.coefs[-1, 5] < 0
    assert_allclose(
        path.coefs[:, :6].toarray(), fg.regularization_path(X[:, :6], y, alphas=path.alphas).coefs.toarray()
    )


def test_a_rough_fit_takes_no_step_that_does_harm(rng):
    """From far down a tail, Newton's step goes far up the other side."""
    X, y = problem(rng, 100, 2, "poisson")
    smooth, start = (
        Problem.of(Observations(Design(X), 1.0 * y), Loss.named("poisson"), 0.0, True),
        np.r_[-5.0, 0, 0],
    )
    models = subproblem.SubproblemCache(smooth, Regularizer(1.0, ElasticNetPenalty(1)), 1)
    solver = proximal.ProximalNewton(models, Settings(tol=1e3), is_rough=True)
    assert solver.objective(1.0, solver.solve(1.0, start).theta) <= solver.objective(1.0, start)


def test_a_wild_guess_is_dropped(rng, monkeypatch):
    X, y = problem(rng, 100, 5, "poisson")
    monkeypatch.setattr(warm_start.Continuation, "_start", lambda self, *_: 1e3 * self.optima[-1][1])
    assert path_violation(X, y, fg.regularization_path(X, y, "poisson", alphas=5), "poisson") < 2e-5


def test_hundreds_of_columns_join_a_face_at_once(rng, kernels):
    X, y = problem(rng, 400, 187)
    X[:, 100] = X[:, 3]
    path = fg.regularization_path(X, y, alphas=[0.1, 1e-4, 5e-5])
    assert path.n_nonzero[1] > 170
    assert path_violation(X, y, path) < 2e-6


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_gap_from_a_gram_matrix_is_that_from_the_rows(rng, fit_intercept):
    X, y = problem(rng, 30_000, 30, raw=True)
    rows, penalty = (
        Observations(Design(X), y, rng.random(len(y))),
        Regularizer(3000.0, ElasticNetPenalty(0.5)),
    )
    whole = PenalizedProblem(rows, Loss.named("gaussian"), penalty, fit_intercept, Settings())
    best = fit_penalized(whole, None)
    rough = replace(best, coef=0.9 * best.coef)
    assert best.gap == pytest.approx(duality_gap(whole, best), abs=1e-6)
    assert best.gap < 1e-4 * duality_gap(whole, rough)


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5}, {"positive": True}])
def test_steps_of_a_stale_model_are_corrected(rng, spy, monkeypatch, options):
    monkeypatch.setattr(costs, "CHEAP_PASS", 0)
    slides = spy(proximal.ProximalNewton, "_secant_point")
    X, y = problem(rng, 100, 600, "binomial")
    path = fg.regularization_path(X, y, "binomial", alphas=30, **options)
    assert slides
    assert path_violation(X, y, path, "binomial", **options) < 2e-5


@pytest.mark.parametrize("size", [3, 5, 9, 20])
def test_two_threads_sweep_a_path_of_groups_as_one_does(rng, kernels, spy, monkeypatch, size):
    monkeypatch.setattr(subproblem, "sweeping_cost", lambda *_: 0)
    twins, (X, y) = spy(subproblem.SubproblemCache, "twin"), problem(rng, 61, 360, "binomial")
    groups = np.arange(360) // size
    options = {"penalty": fg.GroupLasso(groups), "alphas": 20, "eps": 0.1}
    one, two = (fg.regularization_path(X, y, "binomial", n_jobs=count, **options) for count in (1, 2))
    assert twins
    assert np.array_equal(one.intercepts, two.intercepts)
    for k, alpha in enumerate(two.alphas):
        assert breach(X, y, two.coef(k), two.intercepts[k], alpha, "binomial", groups=groups) < 2e-5
