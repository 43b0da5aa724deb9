"""The inverse questions: the least information for a utility, and the best utility for a bandwidth."""

import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from telicjax.core.checks import as_setting, require, require_shape
from telicjax.numerics.implicit import OnFailure
from telicjax.relevance.inputs import check, prepare
from telicjax.relevance.solution import RelevantInformation, report
from telicjax.relevance.solver.bracket import Bounded, solve_for_bound
from telicjax.relevance.solver.objective import Weighting
from telicjax.relevance.solver.runs import solve_at_infinity, start_noise
from telicjax.worlds.tasks import TaskFamily


def least_information(
    tasks: TaskFamily,
    *,
    utility: ArrayLike,
    alpha: ArrayLike = 0.0,
    weighting: Weighting = "fixed",
    key: PRNGKeyArray | None = None,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """Minimize `α I(S;A|G) + (1 - α) I(G;A|S)` along the `frontier`, subject to `E[V] >= utility`.

    Beta is found by a bracketed search, whose solves are the steps. Where the frontier jumps over the bound,
    the answer is the end of the jump that meets it. A utility above the optimal one is `Status.INFEASIBLE`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> round(float(tx.least_information(tasks, utility=-1.0).information), 3)  # ln 2 / 3
        0.231
    """
    return _invert(tasks, "utility", utility, alpha, weighting, key, on_failure)


def best_utility(
    tasks: TaskFamily,
    *,
    information: ArrayLike,
    alpha: ArrayLike = 0.0,
    weighting: Weighting = "fixed",
    key: PRNGKeyArray | None = None,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """Maximize `E[V]` along the `frontier`, subject to `α I(S;A|G) + (1 - α) I(G;A|S) <= information`.

    See `least_information`. A bound, in nats, below what the allowed actions force is `Status.INFEASIBLE`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> round(float(tx.best_utility(tasks, information=0.5).utility), 3)  # enough to be optimal
        -1.0
    """
    return _invert(tasks, "information", information, alpha, weighting, key, on_failure)


def _invert(
    tasks: TaskFamily,
    name: Bounded,
    bound: ArrayLike,
    alpha: ArrayLike,
    weighting: Weighting,
    key: Array | None,
    on_failure: OnFailure,
) -> RelevantInformation:
    require_shape(name, bound, ())
    least = 0 if name == "information" else -np.inf
    message = f"{name} must be a number{', at least 0' if least == 0 else ''}"
    valid = require(lambda _, x: x >= least, bound, message=message)
    _, alpha, settings = check(tasks, 1.0, alpha, on_failure, weighting=weighting)

    problem = prepare(tasks, alpha, settings.only_if(valid), weighting=weighting)
    target, noise = as_setting(bound, alpha.dtype), start_noise(problem, key)[0]
    beta, outcome = solve_for_bound(problem, name, target, noise, solve_at_infinity(problem, key))
    return report(problem, beta, outcome)
