"""Fisher's information at the fit, and its inverse as a product `root @ root.T`.

Parameters are those of the centred columns: an intercept, then the columns. Softmax has such a run for each
class but the first, against which the others are measured.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastglm._kernels import kernels
from fastglm._threads import quiet_blas
from fastglm._typing import Array
from fastglm.design.observations import LossSpec, Observations, Rows
from fastglm.design.subsets import select_columns
from fastglm.families import Loss
from fastglm.inference.fitted import Fitted, reweighted, unit_columns
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers import costs
from fastglm.solvers.linalg.cholesky import ALIASED, EXACT_AT_ONCE, estimate_condition, softmax_hessian
from fastglm.solvers.linalg.qr import RFactor, by_cholesky, by_qr, weighted_factor, whitened_sums
from fastglm.solvers.problem import NotFiniteError
from fastglm.solvers.smooth.curvature import UNDERFLOW

MOST_PARAMETERS = 10_000
EIGHT_DIGITS = 1e9  # the condition number up to which a Gram matrix gives that many in its inverse
IN_SPAN = 1 - 1e-10  # the share of a column's squares that others explain, if they determine it


@dataclass
class Information:
    """The curvature of the objective, inverted along the directions that the data or the penalty pin down."""

    value: float  # the summed loss
    gradient: Array  # of the objective
    root: Array
    null: Array  # a column for each direction that changes no prediction
    sizes: Array  # the weighted length of each centred column
    rank: float  # the effective number of parameters, which a penalty lowers
    has_constant: bool  # whether the model can shift all its predictions alike
    needs_qr: bool = False  # whether a Gram matrix is too coarse for these columns

    @property
    def step(self) -> Array:
        """Newton's step from the fitted coefficients."""
        return -np.einsum("jr,r", self.root, np.einsum("jr,j", self.root, self.gradient))


class Freedom(NamedTuple):
    """The degrees of freedom of some penalised coefficients (Wood 2017, section 6.1.2).

    With F the matrix that turns their unpenalised estimates into the penalised ones, the effective number is
    tr(F), and that for tests tr(2 F - F F).
    """

    size: int
    effective: float
    for_tests: float

    @classmethod
    def of(cls, columns: Array, fitted: Fitted, at_fit: Information) -> "Freedom":
        columns = columns if fitted.held is None else np.setdiff1d(columns, fitted.held)
        count, own = len(columns) * fitted.n_runs, fitted.quadratic.on(1 + columns)
        rows = fitted.by_run(at_fit.root)[:, 1 + columns]
        rows = own.root() @ rows if own.blocks else (rows * np.sqrt(own.strengths[:, None]))[:, ~own.free]
        if fitted.is_softmax:
            rows = np.tensordot(np.linalg.cholesky(_coupling(fitted.n_runs)).T, rows, 1)
        rows = rows.reshape(-1, at_fit.root.shape[1])
        lost = rows @ rows.T  # similar to I - F
        return cls(count, float(count - np.trace(lost)), float(count - np.vdot(lost, lost)))


def _coupling(n_runs: int) -> Array:
    """A column's penalised weights sum to zero, so this is the ridge on their differences from the first."""
    return np.eye(n_runs) - 1 / (n_runs + 1)


def sums_at_fit(
    rows: Rows, fitted: Fitted, loss: Loss, order: int, curvature: int
) -> tuple[float, Array, Array]:
    """The loss, its gradient in the shape of `fitted.theta`, and the second-order sums."""
    theta = fitted.theta
    spec = LossSpec(loss, fitted.centre, theta.shape[1], curvature)
    sums = rows.evaluator(spec)(theta.ravel(), order)
    if not kernels.all_finite(sums):
        raise NotFiniteError
    return sums[0], sums[1 : 1 + theta.size].reshape(theta.shape), sums[1 + theta.size :]


def refuse_many(count: int) -> None:
    if count > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {count:,} coefficients, and the limit for a covariance matrix is "
            f"{MOST_PARAMETERS:,}."
        )


def information(rows: Rows, fitted: Fitted, safe_condition: float | None = None) -> Information:
    """The expected information, plus the ridge penalty. Above `safe_condition` it comes from QR."""
    if fitted.held is not None:
        return _with_some_known(rows, fitted, fitted.held, safe_condition)
    size = len(fitted.ridge)
    refuse_many(size * fitted.n_runs)
    order = kernels.FULL_HESSIAN if fitted.is_softmax else kernels.GRAM
    value, gradient, second = sums_at_fit(rows, fitted, fitted.loss.for_information, order, kernels.EXPECTED)
    if fitted.loss.for_information != fitted.loss:
        value, gradient, _ = sums_at_fit(rows, fitted, fitted.loss, kernels.GRADIENT, kernels.EXPECTED)
    gradient = gradient + fitted.quadratic.times(fitted.theta)
    is_cheap = costs.is_worth_polishing(rows.pass_cost(1, kernels.GRAM))
    is_cheap = is_cheap and costs.qr(rows.n_rows, size) < costs.SMALL_ELIMINATION
    safe_condition = safe_condition or (EXACT_AT_ONCE if is_cheap else EIGHT_DIGITS)
    if fitted.is_softmax:
        return _of_softmax(rows, fitted, value, gradient, second.reshape(size, size, -1), safe_condition)
    gram = second.reshape(size, size)
    sizes, sums = np.sqrt(gram.diagonal()), gram[0].copy()
    _, factor, condition = by_cholesky(fitted.problem(rows, Loss.named("gaussian")), gram)
    if condition > safe_condition:
        factor, condition = weighted_factor(fitted.problem(rows), fitted.theta), np.inf
    with quiet_blas(size):
        root = factor.inverse_root()
    rank = root.shape[1] - kernels.inner(root, fitted.quadratic.times(root))
    has_constant = fitted.fit_intercept or (np.einsum("j,jr", sums, root) ** 2).sum() > sums[0] * IN_SPAN
    null = _null_space(factor, fitted.absent_intercepts)
    return Information(value, gradient[:, 0], root, null, sizes, rank, has_constant, condition == np.inf)


def _with_some_known(rows: Rows, fitted: Fitted, known: Array, safe_condition: float | None) -> Information:
    """That of the model in which some columns are part of the offset. Their rows of the root are zero."""
    kept = np.delete(np.arange(rows.n_columns), known)
    groups, fixed = np.r_[0, 1 + kept], fitted.coef.copy()
    fixed[kept] = 0

    def narrowed(block: Observations) -> Observations:
        offset = block.design.predictor(fixed, np.zeros(1), block.offset)[:, 0]
        return Observations(select_columns(block.design, kept), block.y, block.weights, offset)

    def widened(values: Array) -> Array:
        whole = np.zeros((len(fitted.ridge), *values.shape[1:]))
        whole[groups] = values
        return whole

    rest = replace(fitted, coef=fitted.coef[kept], centre=fitted.centre[kept], held=None)
    rest = replace(rest, quadratic=fitted.quadratic.on(groups))
    own = information(rows.map(narrowed), rest, safe_condition)
    gradient, root, null, sizes = map(widened, (own.gradient, own.root, own.null, own.sizes))
    return replace(own, gradient=gradient, root=root, null=null, sizes=sizes)


def whitened_gram(rows: Rows, fitted: Fitted, at_fit: Information) -> Array:
    """`root.T @ X'WX @ root` for rows with other weights, as accurately as the information was found."""
    unpenalised, root = replace(fitted, quadratic=Quadratic(0 * fitted.ridge)), at_fit.root
    problem = unpenalised.problem(rows, Loss.named("gaussian"))
    if at_fit.needs_qr:
        whitened = by_qr(problem, np.zeros(len(root)))[0].upper @ root
        return whitened.T @ whitened
    return root.T @ problem.evaluate(np.zeros(len(root)), kernels.GRAM)[1].reshape(len(root), -1) @ root


def whitened_information(rows: Rows, fitted: Fitted, at_fit: Information) -> Array:
    """`root.T @ information @ root` for rows with other weights, and without the ridge."""
    if fitted.is_softmax:
        pairs = sums_at_fit(rows, fitted, fitted.loss, kernels.FULL_HESSIAN, kernels.EXPECTED)[2]
        size = len(fitted.ridge)
        hessian = _against_first_class(pairs.reshape(size, size, -1), fitted.loss.n_outputs)
        return at_fit.root.T @ hessian @ at_fit.root

    def by_curvature(block: Observations) -> Observations:
        return reweighted(block, fitted.terms(fitted.predicted(block), fitted.loss.for_information).expected)

    return whitened_gram(rows.map(by_curvature), fitted, at_fit)


def _of_softmax(
    rows: Rows, fitted: Fitted, value: float, gradient: Array, pairs: Array, safe_condition: float
) -> Information:
    size, n_classes = gradient.shape
    hessian = _against_first_class(pairs, n_classes)
    hessian[abs(hessian) < UNDERFLOW] = 0  # the kernels' exp stops short of zero
    sizes = np.sqrt(hessian.diagonal())
    absent = fitted.absent_intercepts
    hessian[absent] = hessian[:, absent] = 0
    factor, condition = _factor_with_ridge(hessian, fitted.quadratic.add_to(np.zeros((size, size))))
    if needs_qr := condition > safe_condition:
        problem = fitted.problem(rows)
        columns = weighted_factor(problem, fitted.theta)
        turn = columns.inverse_root()
        hessian = _against_first_class(
            whitened_sums(problem, fitted.theta, turn, kernels.FULL_HESSIAN), n_classes
        )
        factor = _factor_with_ridge(hessian, turn.T @ fitted.quadratic.times(turn))[0]
        root, null = (
            (turn @ part.reshape(n_classes - 1, turn.shape[1], part.shape[1])).reshape(len(sizes), -1)
            for part in (factor.inverse_root(), _null_space(factor, slice(0)))
        )
        null = np.hstack([null, np.kron(np.eye(n_classes - 1), _null_space(columns, absent))])
    else:
        root, null = factor.inverse_root(), _null_space(factor, absent)
    by_class = root.reshape(n_classes - 1, size, -1)
    *own, shared = (np.vdot(part, fitted.quadratic.times(part)) for part in (*by_class, by_class.sum(axis=0)))
    rank = root.shape[1] - sum(own) + shared / n_classes
    gradient = gradient[:, 1:].T.ravel()
    return Information(value, gradient, root, null, sizes, rank, fitted.fit_intercept, needs_qr)


def _against_first_class(pairs: Array, n_classes: int) -> Array:
    """The Hessian in the parameters of the other classes, one class after another."""
    size = len(pairs)
    whole = softmax_hessian(pairs, n_classes).reshape(size, n_classes, size, n_classes)
    return whole[:, 1:, :, 1:].transpose(1, 0, 3, 2).copy().reshape(2 * [size * (n_classes - 1)])


def _factor_with_ridge(hessian: Array, ridge: Array) -> tuple[RFactor, float]:
    """Factor it in place. The condition number is infinite if columns other than zeros are left out."""
    n_runs = len(hessian) // len(ridge)
    for run, coupling in zip(np.split(hessian, n_runs), _coupling(n_runs), strict=True):
        run += np.kron(coupling, ridge)
    sizes = np.sqrt(hessian.diagonal())
    cholesky = kernels.Cholesky(hessian, np.zeros(len(hessian)), ALIASED)
    hessian[:] = 0
    cholesky.write_upper(hessian)
    condition = estimate_condition(cholesky, sizes) if cholesky.rank == np.count_nonzero(sizes) else np.inf
    return RFactor(hessian, hessian.diagonal() > 0), condition


def _null_space(factor: RFactor, fixed: slice) -> Array:
    """The dependencies among the columns, and the columns that are zero, but for the `fixed` ones."""
    if factor.kept.all():
        return factor.null_space()
    is_zero: Array = np.logical_not(factor.upper.any(axis=0))
    is_zero[fixed] = False
    return np.hstack([factor.null_space(), unit_columns(len(is_zero), np.flatnonzero(is_zero))])
