"""The trade-off between information and utility along beta, and over alpha and beta."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import as_setting, is_traced, require_shape
from telicjax.core.sharding import jit
from telicjax.numerics.implicit import OnFailure
from telicjax.numerics.loop import Outcome
from telicjax.relevance.inputs import check, prepare
from telicjax.relevance.solution import RelevantInformation, report
from telicjax.relevance.solver.curve import solve_curve
from telicjax.relevance.solver.objective import Method, Problem, Weighting
from telicjax.relevance.solver.runs import MAX_STEPS
from telicjax.worlds.tasks import TaskFamily


def frontier(
    tasks: TaskFamily,
    betas: Float[ArrayLike, " B"],
    *,
    alpha: ArrayLike = 0.0,
    weighting: Weighting = "fixed",
    method: Method = "descent",
    cold_starts: bool = True,
    key: PRNGKeyArray | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """`relevant_information` (van Dijk and Polani, Eq. B.7) at every beta, from the highest down.

    Every field has a leading axis for the betas as given, and before it one for alpha if `alpha` is a list.
    Each starts warm from the last. Descent also tries a cold start, as warm ones can stay on a worse branch;
    `cold_starts=False` halves the work. Wherever one beta's policy is better at another, it runs again from
    there, so that information and utility both rise with beta. Betas may include 0 and infinity.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> np.round(tx.frontier(tasks, [0, np.inf]).information.tolist(), 3)  # 0 and ln 2 / 3
        array([0.   , 0.231])
    """
    require_shape("betas", betas, ("B",))
    require_shape("alpha", alpha, (), ("alphas",))
    if not np.size(betas) or not np.size(alpha):
        raise ValueError("betas and alpha must each hold at least one value")
    betas, alpha, settings = check(
        tasks, betas, alpha, on_failure, method, tolerance, max_steps, curve=True, weighting=weighting
    )
    problem = prepare(tasks, alpha, settings, method, weighting)

    def curve(alpha: Array) -> RelevantInformation:
        one = dataclasses.replace(problem, alpha=alpha)
        return _report_each(one, betas, solve_curve(one, betas, cold_starts, key))

    if alpha.ndim == 0:
        return curve(alpha)
    if is_traced((problem, betas)):
        return jax.lax.map(curve, alpha)
    return jax.tree.map(lambda *curves: jnp.stack(curves), *(curve(as_setting(a, a.dtype)) for a in alpha))


@jit
def _report_each(problem: Problem, betas: ArrayLike, outcomes: Outcome) -> RelevantInformation:
    return jax.lax.map(lambda lane: report(problem, *lane), (betas, outcomes))
