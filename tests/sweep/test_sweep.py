"""A quick part of the sweep, and proof that its checker can fail."""

from itertools import islice

import numpy as np
import pytest

from sweep import random_tables, real_tables, verdicts
from sweep.cases import LOSSES, Case
from sweep.checker.losses import Loss
from sweep.jobs import JOBS
from sweep.options import PENALTIES

SEED = 0


def verdict_of(seed, index, job, shapes=tuple(random_tables.SHAPES), penalties=tuple(PENALTIES)):
    case = verdicts.prepare(random_tables.draw(seed, index, shapes), seed, index, job, penalties)
    return verdicts.report(verdicts.run(case, job))["verdict"]


def real_verdict_of(seed, index, job):
    case = verdicts.prepare(real_tables.draw(seed, index), seed, index, job)
    return verdicts.report(verdicts.run(case, job))["verdict"]


def cases(job, shape, count, penalties=tuple(PENALTIES)):
    for index in range(count):
        if case := verdicts.prepare(random_tables.draw(SEED, index, [shape]), SEED, index, job, penalties):
            yield index, case


@pytest.mark.parametrize(
    ("job", "shape", "count"),
    [*((job, "tiny", 25) for job in JOBS), ("fit", "medium", 10), ("fit", "levels", 3), ("fit", "wide", 3)],
)
def test_no_case_falls_short(job, shape, count):
    reports = {index: verdicts.report(verdicts.run(case, job)) for index, case in cases(job, shape, count)}
    assert not {index: report for index, report in reports.items() if report["verdict"].isupper()}


@pytest.mark.parametrize("job", ["fit", "batches"])
def test_no_panel_falls_short(job):
    """Softmax and bounds take seconds on a panel, so they are left to the whole sweep."""
    drawn = (case for _, case in cases(job, "panel", 12, ["none", "ridge"]) if case.loss.family != "softmax")
    for case in islice((case for case in drawn if not {"bounds", "positive"} & set(case.tags)), 2):
        assert not verdicts.report(verdicts.run(case, job))["verdict"].isupper(), case.tags


@pytest.mark.parametrize("penalty", PENALTIES)
def test_an_answer_that_is_a_little_off_is_blamed(penalty):
    found = []
    for _, case in cases("fit", "tiny", 10, [penalty]):
        [claim], caught = verdicts.run(case, "fit")
        if claim.converged and abs(claim.coef).max() > 1e-3:
            found.append(verdicts.report(([claim._replace(coef=claim.coef * 0.97)], caught))["verdict"])
    assert set(found) == {"SILENT"}


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_the_checkers_slopes_are_those_of_its_losses(rng, loss):
    y = rng.integers(2, size=20) + (1.0 if loss.family == "tweedie" else 0)
    z = rng.uniform(0.1, 0.9, (20, 1 + (loss.family == "softmax"))) - (loss.link == "log")
    nudge = 1e-6 * np.eye(z.shape[1])[0]
    change = loss.terms(y, z + nudge)[0] - loss.terms(y, z - nudge)[0]
    np.testing.assert_allclose(change / 2e-6, loss.terms(y, z)[1][:, 0], 1e-5, 1e-7)


@pytest.mark.parametrize(("y", "expected"), [([0, 0, 1, 1], True), ([0, 1, 0, 1], False)])
def test_the_checker_knows_separation(y, expected):
    case = Case(Loss("binomial", "logit"), np.arange(4.0)[:, None], np.array(y)).having(alpha=0, l1_ratio=0)
    assert case.objective().is_separated(np.ones(1)) is expected


@pytest.mark.parametrize(("seed", "index"), [(620, 121), (640, 691), (640, 1324)])
def test_smooth_terms_on_far_out_values(seed, index):
    """A last step into the other tail, a pivot that is only rounding, and a Gram matrix that is."""
    assert verdict_of(seed, index, "smooths", ["tiny", "medium"]) == "ok"


@pytest.mark.parametrize("index", [134, 327, 200])
def test_smooth_terms_on_huge_counts_and_heavy_tails(index):
    """Strengths that swing, tails that move on under a huge loss, and a sample that lacks a far row."""
    assert verdict_of(660, index, "smooths") == "ok"


def test_a_monotone_term_beside_a_nearly_constant_column():
    assert verdict_of(663, 303, "smooths") == "ok"


def test_folds_that_jam_against_an_edge():
    assert verdict_of(700, 182, "cv", penalties=["lasso", "net", "bridge", "concave", "groups"]) == "ok"


def test_groups_that_nearly_interpolate_a_wide_table():
    """Hundreds of sweeps on one Gram matrix let its gradient drift from that of the rows."""
    assert verdict_of(651, 448, "fit", ["tiny", "medium", "wide"]) == "ok"


@pytest.mark.parametrize("index", [1340, 1844])
def test_grids_and_folds_where_rows_have_no_curvature(index):
    """A start with a row exactly on the edge, and levels so far down a tail that a step overflows."""
    assert verdict_of(2211, index, "cv") == "ok"


def test_smooth_terms_beside_a_far_row_of_weight_zero():
    assert verdict_of(2311, 474, "smooths") == "ok"


@pytest.mark.parametrize("index", [109, 699])
def test_smooth_terms_whose_far_rows_lie_in_a_tail(index):
    """One is no separation, and the other is missing from the sample that gives the Hessian."""
    assert verdict_of(2311, index, "smooths") == "ok"


@pytest.mark.parametrize("index", [800, 1194])
def test_strengths_go_on_while_their_steps_are_cut_short(index):
    assert verdict_of(2613, index, "smooths") == "ok"


def test_a_spline_that_all_but_separates():
    assert verdict_of(2613, 1026, "smooths") == "ok"


def test_a_monotone_fit_whose_gram_matrix_is_lost_in_rounding():
    assert not verdict_of(2613, 835, "smooths").isupper()


@pytest.mark.parametrize(("seed", "index", "job"), [(2612, 2053, "path"), (2712, 2881, "groups")])
def test_a_loss_of_years_whose_terms_are_far_larger_than_their_sum(seed, index, job):
    """The last gains of the first are lost in rounding, and the second's value rounds to below zero."""
    assert real_verdict_of(seed, index, job) == "ok"


def test_separation_that_only_a_face_finds():
    """Everyone with any expenditure has a credit card, so the straight part of that curve has no optimum."""
    assert real_verdict_of(2812, 2791, "smooths") == "separated"


def test_a_long_step_does_not_hide_separation():
    assert verdict_of(2711, 445, "groups") == "separated"


def test_a_class_whose_curvature_rounds_to_below_zero():
    assert verdict_of(2713, 222, "smooths") == "ok"


@pytest.mark.parametrize(("index", "job", "verdict"), [(2244, "groups", "ok"), (628, "smooths", "separated")])
def test_newton_steps_that_gain_nothing(index, job, verdict):
    """One goes from w to -w under a power of 1.5. The other runs off so far that rounding feigns a gain."""
    assert real_verdict_of(3603, index, job) == verdict


@pytest.mark.parametrize("index", [922, 7705])
def test_separation_is_not_lost_after_reml(index):
    assert real_verdict_of(3611, index, "smooths") == "separated"


@pytest.mark.parametrize(("seed", "index"), [(3611, 5997), (3613, 15279)])
def test_strengths_settle_beside_a_leap_between_local_optima(seed, index):
    assert real_verdict_of(seed, index, "smooths") == "ok"


@pytest.mark.parametrize(("seed", "index", "job"), [(3654, 941, "cv"), (3663, 1722, "fit")])
def test_a_concave_penalty_that_jams_right_on_an_edge(seed, index, job):
    assert real_verdict_of(seed, index, job) == "ok"


@pytest.mark.parametrize(("seed", "index"), [(3644, 2068), (3683, 1786), (3706, 3088)])
def test_a_penalty_whose_least_value_within_the_bounds_swamps_the_loss(seed, index):
    assert real_verdict_of(seed, index, "path") == "ok"


def test_a_last_step_in_the_row_space_of_columns_in_dollars():
    assert real_verdict_of(3613, 19884, "groups") == "ok"


@pytest.mark.parametrize(("seed", "index", "job"), [(3613, 12936, "fit"), (3633, 3434, "groups")])
def test_a_weak_group_lasso_on_populations(seed, index, job):
    assert real_verdict_of(seed, index, job) == "ok"


@pytest.mark.parametrize(("seed", "index"), [(3694, 560), (3644, 3977), (3654, 509)])
def test_a_weak_l1_softmax_that_is_level_along_negligible_chances(seed, index):
    assert real_verdict_of(seed, index, "cv") == "ok"


def test_the_interior_point_method_does_not_shift_free_columns_alike_in_every_class():
    assert real_verdict_of(3693, 611, "cv") == "ok"


def test_proximal_newton_does_not_shift_free_columns_alike_in_every_class():
    assert real_verdict_of(3701, 3263, "cv") == "ok"
