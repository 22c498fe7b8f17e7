"""What a robust covariance cannot know.

A sandwich reads the noise from the residuals. Along a direction that moves only one row, or only one cluster,
the fit has forced their sum to zero, so any estimate that depends on it would look more certain than it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastglm._typing import Array
from fastglm.design.observations import Observations
from fastglm.inference import sandwich
from fastglm.inference.analysis import Analysis
from fastglm.inference.clusters import Clusters
from fastglm.inference.fitted import group_scores, reweighted, squared_lengths
from fastglm.inference.information import whitened_information

QUIET = 1e-4  # a robust variance, beside the family's, that may be only what is left of convergence
ROUNDING = 1e-12  # the same, where it is zero but for rounding
NEGLIGIBLE = 1e-3  # the share of a variance that may go unmeasured
UNMIXED = 1e-7  # the variance of the clusters' marks along a direction that has only one cluster


@dataclass(frozen=True)
class Gaps:
    """Roots of the covariance that the family implies: all of it, and the part that no residual shows."""

    whole: Array
    unmeasured: Array

    def leaves_unknown(self, robust: Array, variances: Callable[[Array], Array]) -> Array:
        """Which estimates have no robust error. `variances` gives theirs from a root."""
        whole = variances(self.whole)
        return (variances(self.unmeasured) > NEGLIGIBLE * whole) | (robust < ROUNDING * whole)


def find_gaps(analysis: Analysis, meat: Array, ways: Sequence[Clusters]) -> Gaps | None:
    """`meat` is whitened, with orthogonal columns. Unless one is nearly zero, there is no gap."""
    spread = analysis.spread
    noise = spread.pearson_chi2 / spread.df_residual / analysis.fitted.n_runs
    if not noise > 0 or squared_lengths(meat.T).min(initial=np.inf) >= QUIET * noise:
        return None
    coarsest = min(ways, key=lambda own: len(own.names), default=None)
    lone = _of_one_cluster(analysis, coarsest) if coarsest else _of_one_row(analysis)
    shown = meat.T @ lone
    whole = analysis.information.root * noise**0.5
    return Gaps(whole, whole @ lone @ _null_space(shown.T @ shown, QUIET * noise))


def _of_one_row(analysis: Analysis) -> Array:
    """The whitened directions that move only a row of leverage 1. Under softmax that is separation."""
    fitted, root = analysis.fitted, analysis.information.root
    if fitted.is_softmax:
        return np.zeros((root.shape[1], 0))

    def of_block(block: Observations) -> list[Array]:
        rows = np.flatnonzero(sandwich.leverage(block, fitted, root) >= sandwich.WHOLE_LEVERAGE)
        ones, each = np.ones((len(rows), 1)), np.arange(len(rows))
        return [group_scores(block.design.take(rows), fitted.centre, ones, each, len(rows)) @ root]

    directions = np.concatenate(analysis.predicted.fold(of_block)).T
    return directions / np.linalg.norm(directions, axis=0)


def _of_one_cluster(analysis: Analysis, clusters: Clusters) -> Array:
    """The whitened directions that are sums of moves of single clusters.

    Mark each cluster with an arbitrary number. These are the moves that, multiplied by the marks, are still
    moves of the model: the null space of A2 - A1², where Ak is the information weighted by marks ** k.
    """
    marks = np.random.default_rng(0).permutation(np.geomspace(1, 2, len(clusters.names)))

    def marked(power: int, block: Observations) -> Observations:
        places = clusters.names.searchsorted(block.y[:, 1]).clip(max=len(marks) - 1)
        return reweighted(block.with_targets(block.y[:, 0], block.offset), marks[places] ** power)

    first, second = (
        whitened_information(clusters.rows.map(partial(marked, power)), analysis.fitted, analysis.information)
        for power in (1, 2)
    )
    unmixed = _null_space(second - first @ first, UNMIXED)
    own_marks, directions = np.linalg.eigh(unmixed.T @ first @ unmixed)
    return unmixed @ directions[:, own_marks > 0.5]  # the others move no row, and only a ridge holds them


def _null_space(matrix: Array, cutoff: float) -> Array:
    eigenvalues, directions = np.linalg.eigh(matrix)
    return directions[:, eigenvalues < cutoff]
