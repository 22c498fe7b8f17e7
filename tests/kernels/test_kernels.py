"""Each build of the batch kernels against NumPy, at sizes that leave every kind of ragged edge."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.storages import duplicated, patchy, unsorted
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.sparse.csgraph import connected_components

import fastglm as fg
from fastglm.design.arrays import all_finite, checked_sparse
from fastglm.design.matrix import Design
from fastglm.design.observations import LossSpec, Observations
from fastglm.families import Loss, Softmax
from fastglm.reference.batch import LINKS
from fastglm.solvers.linalg.cholesky import softmax_hessian
from fastglm.solvers.problem import Problem

SHAPES = [(1, 1), (7, 3), (33, 8), (300, 13), (203, 37)]


def designs(X):
    split, picks = X.shape[1] // 2, np.arange(2 * len(X))[np.arange(2 * len(X)) % 40 < 20][: len(X)]
    padded = np.full((2 * len(X), X.shape[1]), np.nan)
    padded[picks] = X
    yield Design(X)
    yield Design(np.asfortranarray(X, np.float32))
    yield Design(X.astype(np.float32))
    yield Design(X[::-1].copy()[::-1])
    yield Design([X[:, j].astype([np.float32, float][j % 2]) for j in range(X.shape[1])])
    yield Design([X[:, j] if j % 2 else X[:, j].astype(np.float32) for j in range(X.shape[1])])
    yield Design(sparse=duplicated(X))
    yield Design(X[:, :split], unsorted(X[:, split:]))
    yield Design(padded).take(picks)
    yield Design(np.asfortranarray(padded[:, :split]), sp.csc_array(padded[:, split:])).take(picks)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_short_sparse_rows_of_many_lengths(kernels, rng, dtype):
    lengths = np.r_[rng.integers(0, 20, 700), np.full(200, 40), np.zeros(903, int), 1, 0]
    X = (rng.standard_normal((len(lengths), 40)) * (np.arange(40) < lengths[:, None])).astype(dtype)
    design, w, r = Design(sparse=sp.csr_array(X)), rng.standard_normal((40, 1)), rng.random((len(X), 1))
    assert_allclose(design.times(w), X @ w, 1e-11, 1e-13)
    assert_allclose(design.transposed_product(r), X.T @ r, 1e-11)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 10])
def test_sparse_rows_of_one_length_with_a_sorted_factor_among_them(kernels, rng, length):
    n_rows = 1000
    for slot in range(length):
        columns = rng.integers(30, size=(n_rows, length))
        columns[:, slot] = np.sort(rng.integers(6, size=n_rows))
        X = sp.csr_array((rng.random(columns.size), columns.ravel(), np.arange(n_rows + 1) * length))
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        design, w, r = Design(sparse=X), rng.random((X.shape[1], 1)), rng.random((n_rows, 1))
        assert_allclose(design.times(w), X @ w, 1e-12)
        assert_allclose(design.transposed_product(r), X.T @ r, 1e-12)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_one_repeated_entry_is_found_among_sorted_and_empty_rows(kernels, rng, dtype):
    X = sp.random_array((700, 9), density=0.2, rng=rng, format="csr")
    indices, starts = X.indices.astype(dtype), X.indptr.astype(dtype)
    assert kernels.merge_duplicates(indices, starts, None) == -1
    for row in np.flatnonzero(np.diff(starts) > 1):
        spoilt = indices.copy()
        spoilt[starts[row + 1] - 1] = spoilt[starts[row]]
        assert kernels.merge_duplicates(spoilt, starts, None) == row


@pytest.mark.parametrize("n_edges", [1, 100, 300, 3000])
def test_islands_are_labelled_by_their_lowest_vertex(kernels, rng, n_edges):
    ends = rng.integers(500, size=(2, n_edges), dtype=np.int32)
    components = connected_components(sp.coo_array((np.ones(n_edges), tuple(ends)), (500, 500)), False)[1]
    lowest = np.unique(components, return_index=True)[1]
    assert np.array_equal(kernels.label_islands(*ends, 500), lowest[components])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("order", ["GRADIENT", "GRAM"])
def test_the_first_pass_finds_the_extents(kernels, rng, monkeypatch, shape, order):
    monkeypatch.setattr("fastglm.design.observations.LONG_PASS", 0)
    X = (rng.standard_normal(shape) + rng.choice([-9, 9], shape[1])).astype(np.float32).astype(float)
    spec = LossSpec(Loss.named("binomial"), X[0], 1)
    for design in (design for design in designs(X) if design.sparse is None):
        rows = Observations(design, np.ones(len(X)))
        rows.evaluator(spec)(np.zeros(1 + shape[1]), getattr(kernels, order))
        assert_allclose([rows.extents, design.extents()], [[X.min(axis=0), X.max(axis=0)]] * 2, 1e-15)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_first_pass_bounds_what_a_step_can_do_to_any_row(kernels, rng, monkeypatch, shape):
    """The bound is met by a full row of the largest value, and a step of equal entries."""
    monkeypatch.setattr("fastglm.design.observations.LONG_PASS", 0)
    X, even = patchy(rng, *shape), np.r_[0, np.ones(shape[1])]
    X[-1] = -100
    for design in designs(X):
        problem = Problem.of(Observations(design, np.ones(len(X))), Loss.named("binomial"), 0.0, False)
        assert problem.move_bounds(even) == np.inf
        problem.evaluate(0 * even)
        step = rng.standard_normal(len(even))
        bounds = problem.move_bounds(even, step)
        assert_allclose(bounds[0], 100 * shape[1])
        assert bounds[1] >= abs(step[0] + X @ step[1:]).max() * (1 - 1e-12)


@pytest.mark.parametrize("shape", [*SHAPES, (11, 1213)])
def test_logistic_sums(kernels, rng, shape):
    X, y = patchy(rng, *shape), rng.integers(0, 2, shape[0]).astype(float)
    theta, A = rng.standard_normal(1 + shape[1]), np.column_stack([np.ones(len(X)), X])
    loss, gradient = fg.reference.logistic_gradient(X, y, theta[1:], theta[0])
    hessian = (A.T * special.expit(A @ theta) * special.expit(-A @ theta)) @ A
    for design in designs(X):
        sums = Observations(design, y).evaluator(
            LossSpec(Loss.named("binomial"), np.zeros(shape[1]), 1, kernels.OBSERVED)
        )
        assert_allclose(sums(theta, kernels.GRAM), np.r_[loss, gradient, hessian.ravel()], 1e-11, 1e-12)
        assert_allclose(sums(theta, kernels.GRADIENT), np.r_[loss, gradient], 1e-11, 1e-12)
        exact, single = np.split(sums(theta, kernels.GRAM + kernels.SINGLE), [1 + len(theta)])
        assert_allclose(exact, np.r_[loss, gradient], 1e-11, 1e-12)
        assert_allclose(single, hessian.ravel(), 0, 1e-6 * hessian.max())
        sums = Observations(design.without_duplicates(), y).evaluator(
            LossSpec(Loss.named("binomial"), 0 * X[0], 1, kernels.OBSERVED)
        )
        assert_allclose(
            sums(theta, kernels.DIAGONAL)[1 + len(theta) :],
            np.r_[hessian[0], hessian.diagonal()],
            1e-11,
            1e-12,
        )
        assert_allclose(design.dense_rows(0, len(X)), X)


@pytest.mark.parametrize(("shape", "n_classes"), list(zip(SHAPES, [3, 67, 35, 11, 8], strict=True)))
def test_softmax_sums(kernels, rng, shape, n_classes):
    X, y, weights = patchy(rng, *shape), rng.integers(0, n_classes, shape[0]), rng.random(shape[0])
    theta, offset = rng.standard_normal((1 + shape[1], n_classes)), rng.standard_normal((shape[0], n_classes))
    A, size = np.column_stack([np.ones(len(X)), X]), len(theta)
    logs = special.log_softmax(A @ theta + offset, axis=1)
    p = np.exp(logs)
    first = np.r_[-weights @ logs[range(len(y)), y], ((A.T * weights) @ (p - np.eye(n_classes)[y])).ravel()]
    rows = weights[:, None, None] * p[:, :, None] * (np.eye(n_classes) - p[:, None, :])
    hessian = np.einsum("ij,ikc,il->jklc", A, rows, A, optimize=True)
    for design in designs(X):
        spec = LossSpec(Loss(Softmax(n_classes), "logit"), np.zeros(shape[1]), n_classes, kernels.OBSERVED)
        sums = Observations(design, y.astype(float), weights, offset).evaluator(spec)
        coupled, separate = (
            sums(theta.ravel(), kernels.FULL_HESSIAN),
            sums(theta.ravel(), kernels.CLASS_BLOCKS),
        )
        assert_allclose(coupled[: len(first)], first, 1e-11, 1e-12)
        found = softmax_hessian(coupled[len(first) :].reshape(size, size, -1), n_classes)
        assert_allclose(found.ravel(), hessian.ravel(), 1e-10, 1e-12)
        single = sums(theta.ravel(), kernels.FULL_HESSIAN + kernels.SINGLE)
        assert_allclose(single, coupled, 0, 1e-6 * hessian.max())
        assert_allclose(separate[len(first) :], np.einsum("jklk->jlk", hessian).ravel(), 1e-10, 1e-12)
        predicted = design.predictor(theta[1:], theta[0], offset, kernels.SOFTMAX_CLASSES)
        assert_allclose(predicted, p, 1e-12)
        sizes = design.predictor(theta[1:], theta[0], offset, kernels.LARGEST_SIZE)
        assert_allclose(sizes[:, 0], abs(A @ theta + offset).max(axis=1), 1e-12)
        ties = offset.round()
        likeliest = design.predictor(0 * theta[1:], 0 * theta[0], ties, kernels.LIKELIEST_CLASS)
        assert (likeliest[:, 0] == ties.argmax(axis=1)).all()


@pytest.mark.parametrize("shape", [*SHAPES, (50, 421), (1213, 5)])
def test_products(kernels, rng, shape):
    X, values = patchy(rng, *shape), rng.standard_normal((shape[0], 1))
    for design in designs(X):
        centre = np.r_[rng.standard_normal(design.n_dense), np.zeros(shape[1] - design.n_dense)]
        A = X - centre
        assert_allclose(design.predictor(X[:1].T, np.ones(1)), X @ X[:1].T + 1, 1e-11, 1e-12)
        sizes = design.predictor(X[:1].T, np.ones(1), response=kernels.LARGEST_SIZE)
        assert_allclose(sizes, abs(X @ X[:1].T + 1), 1e-11, 1e-12)
        assert_allclose(design.row_products(centre), A @ A.T, 1e-11, 1e-12)
        assert_allclose(design.transposed_product(values, centre=centre), A.T @ values, 1e-11, 1e-12)


@pytest.mark.parametrize("width", [2, 3, 9, 13, 18, 23, 29, 37, 47, 48, 49, 101])
def test_sparse_products_of_every_width(kernels, rng, width):
    X, coef, values = patchy(rng, 30, 20), rng.standard_normal((20, width)), rng.standard_normal((30, width))
    design = Design(sparse=duplicated(X))
    assert_allclose(design.times(coef), X @ coef, 1e-11, 1e-12)
    assert_allclose(design.transposed_product(values), X.T @ values, 1e-11, 1e-12)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("place", [0, 1_234_567, -1])
def test_scans_that_threads_share_miss_nothing(kernels, dtype, place):
    X = sp.csr_array((np.ones(n := 2_000_001), np.arange(n), [0, n]))
    X.indices = X.indices.astype(dtype)
    assert all_finite(checked_sparse(X).data)
    X.data[place] = np.inf
    assert not all_finite(X.data)
    for X.indices[place] in -1, n:
        with pytest.raises(ValueError, match="an index outside"):
            checked_sparse(X)


DEVIANCES = {
    "gaussian": lambda y, m: (y - m) ** 2 / 2,
    "binomial": lambda y, m: -stats.bernoulli.logpmf(1, m) * y - stats.bernoulli.logpmf(0, m) * (1 - y),
    "poisson": special.kl_div,
    "gamma": lambda y, m: y / m - 1 - np.log(y / m),
    "inverse_gaussian": lambda y, m: (y - m) ** 2 / (2 * y * m**2),
    fg.Tweedie(1.5): lambda y, m: 2 * (np.sqrt(y) - np.sqrt(m)) ** 2 / np.sqrt(m),
    fg.NegativeBinomial(2): lambda y, m: special.xlogy(y, y / m) - (y + 2) * np.log((y + 2) / (m + 2)),
    fg.Huber(0.2): lambda y, m: special.huber(0.2, y - m),
}


@pytest.mark.parametrize("family", DEVIANCES, ids=str)
def test_losses_and_their_derivatives(kernels, rng, family):
    y = rng.uniform(0.01, 0.99, 21)
    for link, (mean_of, _) in LINKS.items():
        low, high = {"identity": (0.1, 0.9), "log": (-3, -0.1), "inverse": (1.1, 9)}.get(link, (-2, 1))
        z, step, loss = rng.uniform(low, high, 21), 1e-6, Loss.named(family, link)
        terms, above, below = (loss.terms(y, z + shift) for shift in (0, step, -step))
        assert_allclose(terms.mean, mean_of(z), 1e-13)
        assert_allclose(terms.loss, DEVIANCES[family](y, mean_of(z)), 1e-11, 1e-14)
        assert_allclose(terms.slope, (above.loss - below.loss) / (2 * step), 1e-6, 1e-7)
        assert_allclose(terms.observed, (above.slope - below.slope) / (2 * step), 1e-6, 1e-7)
        assert_allclose(loss.terms(terms.mean, z).observed, loss.terms(terms.mean, z).expected, 1e-9)


def test_tails_under_the_log_link(kernels):
    z, y = np.array([50.0, 650, 5000]), np.full(3, 2.0)
    for family, target, predictor, expected in [
        ("poisson", y, -z, 2 * (np.log(2) + z - 1)),
        ("gamma", y, z, z - np.log(2) - 1),
        (fg.NegativeBinomial(3), y, z, 2 * np.log(2) - 5 * np.log(5) + 3 * z),
        (fg.Tweedie(1.5), 0 * y, -z, 2 * np.exp(-z / 2)),
    ]:
        assert_allclose(Loss.named(family).terms(target, predictor).loss, expected, 1e-12, 1e-100)


def test_binomial_tails(kernels):
    z = np.array([-600.0, -50, -31, -29, -8, 0, 8, 29, 50, 200])
    for link, log_yes, log_no in [
        ("logit", special.log_expit(z), special.log_expit(-z)),
        ("probit", special.log_ndtr(z), special.log_ndtr(-z)),
        ("cloglog", np.log(-np.expm1(-np.exp(z))), -np.exp(z)),
    ]:
        loss = Loss.named("binomial", link)
        assert_allclose(loss.terms(np.ones(len(z)), z).loss, -log_yes, 1e-12, 1e-300)
        assert_allclose(loss.terms(np.zeros(len(z)), z).loss, -log_no, 1e-12, 1e-300)


@pytest.mark.parametrize("size", [1, 5, 24, 49, 131, 260])
def test_cholesky_solves_and_leaves_out_a_repeated_column(kernels, rng, size):
    A, right = rng.standard_normal((2 * size + 3, size)), rng.standard_normal(size)
    factor = kernels.Cholesky(A.T @ A, np.full(size, 0.5), 1e-13)
    assert_allclose(factor.solve(right), np.linalg.solve(A.T @ A + 0.5 * np.eye(size), right), 1e-9, 1e-13)
    several = rng.standard_normal((size, 2 + size % 30))
    assert_allclose(factor.solve(several), np.column_stack([*map(factor.solve, several.T)]), 1e-9, 1e-13)
    A = np.column_stack([A, A[:, 0]])
    assert kernels.Cholesky(A.T @ A, np.zeros(size + 1), 1e-13).rank == size


@pytest.mark.parametrize("theta", [0.01, 2, 1e9])
@pytest.mark.parametrize("count", [1, 2e7, 1e17])
def test_the_negative_binomial_keeps_its_digits_on_large_counts(kernels, count, theta):
    z = np.log(count) + np.array([-30, -1, -1e-3, 1e-3, 1, 30])
    terms = Loss.named(fg.NegativeBinomial(theta)).terms(np.full(6, float(count)), z)
    with localcontext(prec=60):
        y, t, means = Decimal(count), Decimal(theta), [Decimal(own).exp() for own in z]
        exact = [float(y * (y / mu).ln() - (y + t) * ((y + t) / (mu + t)).ln()) for mu in means]
    assert_allclose(terms.loss, exact, 1e-10)


def test_a_certain_row_has_no_curvature_under_cloglog(kernels):
    terms = Loss.named("binomial", "cloglog").terms(np.ones(3), np.array([10.0, 100, 500]))
    assert max(abs(terms.observed).max(), terms.expected.max()) < 1e-290


def test_softmax_keeps_the_loss_of_a_nearly_sure_row(kernels):
    rows = Observations(Design(np.array([[15.0], [40.0]])), np.zeros(2), np.array([1.0, 1e11]))
    problem = Problem.of(rows, Loss(Softmax(3), "logit"), 0.0, False)
    value = problem.evaluate(np.array([0, 0, 0, 1.0, 0, 0]))[0].value
    assert value == pytest.approx(np.log1p(2 * np.exp([-15, -40])) @ rows.weights, rel=1e-12, abs=0)
