"""Draw a case, run it, and judge the result. A verdict in capitals falls short of the manual's promise."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import fastglm as fg
from sweep.jobs import JOBS, NEED_A_PENALTY, WrongAnswerError
from sweep.options import PENALTIES, with_options
from sweep.smooths import with_formula

MOST_GAP, MOST_STANDARD_ERRORS = 3e-8, 0.03  # three times the promise
MOST_TO_SEARCH = 20_000  # entries of X in which to look for separation that fastglm did not report
# Text that may be a quantity; folds that share no class; bounds that leave a grid of alphas no top;
# a spline over dozens of orders of magnitude.
RIGHT_REFUSALS = (
    "holds numbers as text",
    "No fold has a score",
    "bounds that keep it from a constant",
    "times the gap between two of its knots",
)


def prepare(case, seed, index, job, penalties=tuple(PENALTIES)):
    """The case with its options, or None if the job and the penalties do not suit it."""
    if case is None:
        return None
    if job == "smooths":
        return with_formula(np.random.default_rng([seed, index, 1]), case)
    allowed = [name for name in penalties if name != "none" or job not in NEED_A_PENALTY]
    return with_options(np.random.default_rng([seed, index, 1]), case, allowed)


def run(case, job):
    """What fastglm claims and what it warns of; or, if it raises, a finished report."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            return JOBS[job](case), caught
    except WrongAnswerError as error:
        return {"verdict": "WRONG", "said": str(error)}
    except Exception as error:
        if any(cause in str(error) for cause in RIGHT_REFUSALS):
            return {"verdict": "refused"}
        return {"verdict": "REFUSED" if isinstance(error, ValueError) else "CRASH", "said": repr(error)[:200]}


def report(outcome):
    """The worst verdict on the outcome of `run`, with its evidence."""
    if isinstance(outcome, dict):
        return outcome
    claims, caught = outcome
    kinds = {warning.category for warning in caught if "fewer rows than" not in str(warning.message)}
    judged = [_judge(claim, fg.SeparationWarning in kinds) for claim in claims] or [{"verdict": "ok"}]
    worst = max(judged, key=lambda found: (found["verdict"].isupper(), found["verdict"] != "ok"))
    unexplained = kinds - {UserWarning, fg.SeparationWarning}  # a plain warning is about the data
    if worst["verdict"] == "ok" and unexplained:
        worst["verdict"] = "UNCONFIRMED" if ConvergenceWarning in kinds else "STRAY_WARNING"
    return worst | {"said": "; ".join(sorted({str(warning.message)[:100] for warning in caught}))}


def _judge(claim, told_of_separation):
    objective = claim.case.objective()
    gap, distance = objective.shortfall(claim.coef, claim.intercept)
    is_short = gap > MOST_GAP or (distance > MOST_STANDARD_ERRORS and gap > 1e-11)
    if claim.converged and is_short:
        verdict = "SILENT"
    elif claim.converged:
        verdict = "MISSED_SEPARATION" if objective.is_separated(claim.coef, MOST_TO_SEARCH) else "ok"
    elif told_of_separation:
        is_far = gap > 1e-3 and distance > 3 and np.ptp(objective.y) > 0  # even from the infimum
        verdict = "FALSE_SEPARATION" if is_far or objective.is_separated(claim.coef) is False else "separated"
    else:
        verdict = "GAVE_UP" if is_short else "UNCONFIRMED"
    evidence = {"at": claim.case.options["alpha"], "gap": gap, "standard_errors": distance}
    return {"verdict": verdict} | {name: float(f"{value:.2g}") for name, value in evidence.items()}
