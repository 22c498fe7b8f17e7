"""The errors of the slopes beside factors whose levels the table leaves out (Frisch and Waugh 1933).

The slopes' covariance needs only their own directions with the levels partialled out: a root of the inverse
information that has a column for each slope, where the whole one has a column for each level too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from fastglm._kernels import kernels
from fastglm._typing import Array
from fastglm.design.matrix import Design
from fastglm.design.observations import Observations, Rows
from fastglm.design.schema import Categorical, Schema
from fastglm.inference.analysis import Analysis, Options
from fastglm.inference.clusters import Clusters
from fastglm.inference.fitted import Fitted, squared_lengths, unit_columns
from fastglm.inference.gaps import Gaps, find_gaps
from fastglm.inference.information import MOST_PARAMETERS, Information, information, refuse_many, sums_at_fit
from fastglm.inference.sandwich import LEVERAGE_POWERS
from fastglm.model import FittedModel, Optimum
from fastglm.penalties.quadratic import Quadratic
from fastglm.solvers.certain import Certain
from fastglm.solvers.effects.levels import MANY_COLUMNS, Levels
from fastglm.solvers.effects.redundancy import Redundancy
from fastglm.solvers.effects.schur import SchurFactor
from fastglm.solvers.problem import Problem

MOST_TABLED, FEW_LEVELS = 4096, 50  # with more coefficients, a table absorbs each factor that has more levels
TOL = 1e-6  # of conjugate gradients. The information's error is its square.
TRACE_PROBES, TRACE_TOL = 16, 1e-3
LEAST_CURVATURE = 1e-8  # of a row, beside the expected one


def absorbed_terms(schema: Schema, labels: Sequence[str] | str | None) -> list[int]:
    """The terms that a summary leaves out: those that the user names, or the formula's and the largest."""
    factors = {
        term.label: k for k, term in enumerate(schema.terms) if isinstance(term, Categorical) or term.absorbed
    }
    chosen = [k for k in factors.values() if schema.terms[k].absorbed]
    if labels is None:
        large = [k for k in factors.values() if schema.terms[k].width > FEW_LEVELS]
        n_tabled = schema.width - sum(schema.terms[k].width for k in chosen)
        return sorted({*chosen, *large}) if n_tabled > MOST_TABLED else chosen
    labels = [labels] if isinstance(labels, str) else list(labels)
    if unknown := [label for label in labels if label not in factors]:
        raise ValueError(f"absorb names {unknown[0]!r}, which is not among the factors {list(factors)}.")
    return sorted({factors[label] for label in labels})


@dataclass
class AbsorbedAnalysis(Analysis):
    """Rows of levels whose outcomes are all alike have no weight. Small models keep the whole information."""

    factors: list[range] = field(default_factory=list)  # the absorbed groups of theta
    slopes: Array = field(default_factory=lambda: np.zeros(0, int))  # the others, without the intercept
    levels: Levels | None = None  # unless the information is the whole one
    n_running: int = 0  # the last directions of the null space, which are slopes with no finite optimum

    @classmethod
    def of(cls, model: FittedModel, rows: Rows, fitted: Fitted, options: Options, has_weights: bool) -> Self:
        if fitted.held is not None:
            raise ValueError("Factors cannot be absorbed while a coefficient lies on a bound.")
        optimum = model.optimum
        assert optimum
        separating, known = optimum.separating, optimum.slope_root if options.reuses_root else None
        places = [model.schema.places[term] for term in options.absorbed]
        factors = [range(1 + own[0], 2 + own[-1]) for own in places if len(own)]
        is_slope = np.arange(1 + rows.n_columns) > 0
        for own in factors:
            is_slope[own.start : own.stop] = False
        slopes, problem = np.flatnonzero(is_slope), fitted.problem(rows)
        refuse_many(len(slopes))
        kept = rows if separating is None else Certain.of_levels(problem, factors).rows
        if not kept.total_weight():
            raise ValueError(
                "Every row is in a level whose outcomes are all alike, so none is left for the slopes."
            )
        levels, running = None, slopes[:0] if separating is None else np.intersect1d(slopes, 1 + separating)
        if rows.n_columns <= MANY_COLUMNS or fitted.is_softmax or not factors:
            at_fit = information(kept, fitted)
        else:
            levels = Levels.of(factors, problem)
            if known is not None and slopes.max(initial=0) <= len(known):
                at_fit = _kept_information(kept, fitted, slopes, optimum)
            else:
                at_fit = _thin_information(fitted.problem(kept), fitted, levels, slopes, running)
        dropped = 0.0 if kept is rows else rows.fold(fitted.count) - kept.fold(fitted.count)
        shared = model, kept, fitted, at_fit, options, has_weights, dropped
        return cls(*shared, factors=factors, slopes=slopes, levels=levels, n_running=len(running))

    @cached_property
    def pinned(self) -> Information:
        return self.information if self.levels else super().pinned

    @cached_property
    def dependencies(self) -> Array:
        if not self.levels:
            return super().dependencies
        return self.information.null[:, : -self.n_running or None]

    def shown(self, root: Array) -> Array:
        """The slopes' rows of some directions."""
        own = self.fitted.by_run(root)[:, self.slopes]
        return own.reshape(self.fitted.n_runs * len(self.slopes), root.shape[1])

    def df_between(self, clusters: Sequence[Clusters]) -> float:
        """As in fixest, a factor counts for nothing if each of its levels lies within one cluster."""
        is_used = self.fitted.by_run(self.information.sizes)[0, :, 0] > 0
        confined = [own.confines() | ~is_used for own in clusters]
        loose = [
            own for own in self.factors if not any(each[own.start : own.stop].all() for each in confined)
        ]
        if len(loose) == len(self.factors):
            return self.spread.df_residual
        n_levels = sum(np.count_nonzero(is_used[own.start : own.stop]) for own in loose)
        n_aliased = np.linalg.matrix_rank(null) if (null := self.shown(self.dependencies)).size else 0
        count = (1 + len(self.slopes) + n_levels) * self.fitted.n_runs - n_aliased
        return max(self.spread.n_observations - count, self.spread.df_residual)

    def for_sandwich(self, cov_type: str) -> tuple[Analysis, Array | None]:
        rows, fitted, root = self.rows, self.fitted, self.information.root
        if not self.levels:
            return self, None
        if LEVERAGE_POWERS.get(cov_type):
            if rows.n_columns >= MOST_PARAMETERS:
                raise ValueError(
                    f"{cov_type} needs each row's leverage, whose limit is {MOST_PARAMETERS:,} coefficients "
                    "with the absorbed levels. Use HC1."
                )
            return replace(self, information=information(rows, fitted), levels=None), None
        if not fitted.loss.is_canonical:
            squares = fitted.problem(rows).weighted_squares(partial(_observed_curvatures, fitted))
            root = SchurFactor(squares, self.levels, TOL).thin_root(self.slopes)
        ridge, turn = np.linalg.eigh(root.T @ fitted.quadratic.times(root))
        root, count = root @ turn, len(turn)
        zeros = np.zeros(count)
        whitened = Fitted(fitted.loss, zeros[:, None], np.zeros(1), Quadratic(np.r_[0, ridge]), False, zeros)
        whitened = replace(whitened, precision_weights=fitted.precision_weights)
        unit = replace(self.information, root=np.eye(1 + count)[:, 1:].copy(), needs_qr=False)
        moves = rows.map(partial(_along, fitted, fitted.problem(rows).unpack(root)))
        within = Analysis(self.model, moves, whitened, unit, self.options, self.has_weights)
        return within, np.pad(root, ((0, 0), (1, 0)))

    def gaps(self, scored: Analysis, meat: Array, clusters: Sequence[Clusters]) -> Gaps | None:
        """With a thin root, only a slope whose own column lies in one cluster or row is known to have one."""
        if isinstance(scored, AbsorbedAnalysis):
            return find_gaps(scored, meat, clusters)
        whole = self.information.root * (self.spread.pearson_chi2 / self.spread.df_residual) ** 0.5
        is_lone = np.any([own.confines() for own in clusters or [Clusters.of_each_row(self.rows)]], axis=0)
        lone = self.slopes[is_lone[self.slopes]]
        unmeasured = unit_columns(len(whole), lone) * np.sqrt(squared_lengths(whole[lone]))
        return Gaps(whole, unmeasured) if len(lone) else None


def _kept_information(rows: Rows, fitted: Fitted, slopes: Array, optimum: Optimum) -> Information:
    """From what the fit has kept. Only the slopes' rows of the root are there, which no sandwich can use."""
    assert optimum.slope_root is not None and optimum.rank is not None
    value, gradient, _ = sums_at_fit(rows, fitted, fitted.loss, kernels.GRADIENT, kernels.EXPECTED)
    root, rank = np.zeros((len(gradient), len(optimum.slope_root))), optimum.rank + fitted.fit_intercept
    root[slopes] = optimum.slope_root[slopes - 1]
    return Information(value, gradient.ravel(), root, root[:, :0], np.zeros(len(root)), rank, True)


def _thin_information(
    problem: Problem, fitted: Fitted, levels: Levels, slopes: Array, running: Array
) -> Information:
    """Its null space covers only the slopes. The `running` ones come last."""
    value, gradient, _ = sums_at_fit(problem.rows, fitted, fitted.loss, kernels.GRADIENT, kernels.EXPECTED)
    theta = fitted.theta.ravel()
    weigh = partial(problem.row_curvatures, theta)
    squares = problem if problem.loss.is_least_squares else problem.weighted_squares(weigh)
    factor = SchurFactor(squares, levels, TOL)
    redundancy = Redundancy.of(factor)
    basis = redundancy.others.basis
    takes_part = np.zeros(basis.shape, bool)
    takes_part[slopes] = redundancy.others.takes_part(factor.sizes)[slopes]
    units = unit_columns(len(basis), np.r_[slopes[redundancy.is_empty[slopes]], running])
    null = np.hstack([(basis * takes_part)[:, takes_part.any(axis=0)], units])
    gradient = gradient.ravel() + problem.quadratic.times(theta)
    rank = redundancy.rank - _shrinkage(factor, fitted.ridge)
    return Information(value, gradient, factor.thin_root(slopes), null, np.sqrt(factor.diagonal), rank, True)


def _shrinkage(factor: SchurFactor, ridge: Array) -> float:
    """The parameters that a ridge takes away, tr(H^-1 ridge), by random signs (Hutchinson 1989)."""
    if not ridge.any():
        return 0.0
    probes = np.sqrt(ridge)[:, None] * np.random.default_rng(0).choice([-1, 1], (len(ridge), TRACE_PROBES))
    return float(np.einsum("jk,jk", probes, factor.solve(probes, TRACE_TOL))) / TRACE_PROBES


def _observed_curvatures(fitted: Fitted, block: Observations) -> Array:
    terms = fitted.terms(fitted.predicted(block))
    return np.maximum(terms.observed, LEAST_CURVATURE * terms.expected) * block.weight_of_each()


def _along(fitted: Fitted, directions: tuple[Array, Array], block: Observations) -> Observations:
    """The rows' moves along some directions as their columns, and their predictors as their offset."""
    z = fitted.predicted(block).offset
    return Observations(Design(block.design.predictor(*directions)), block.y, block.weights, z)
