"""The policy that takes the least information for its utility."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from telicjax.core.checks import as_setting, is_traced, require_count, require_shape
from telicjax.core.sharding import jit
from telicjax.numerics.implicit import OnFailure
from telicjax.numerics.loop import Outcome, choose
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.measures import goal_last_logits
from telicjax.relevance.solution import RelevantInformation, report
from telicjax.relevance.solver.limit import solve_limit
from telicjax.relevance.solver.objective import Point
from telicjax.relevance.solver.request import Method, Request
from telicjax.relevance.solver.runs import (
    MAX_STEPS,
    cold_start,
    habits,
    improves,
    solve_from,
    unsolved,
    warm_start,
)
from telicjax.worlds.tasks import TaskFamily

# Restarts are the default for tables up to this size, where they cost little and local minima differ most.
_SMALL_TABLE = 2**14


def relevant_information(
    tasks: TaskFamily,
    *,
    beta: ArrayLike,
    alpha: ArrayLike = 0.0,
    method: Method = "descent",
    initial: TabularPolicy | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """Minimize `α I(S;A|G) + (1 - α) I(G;A|S) - β E[V]` over policies `π(a|s, g)`.

    At infinite beta this is the optimal policy of least information, and the minimum is global. At finite
    beta it is a local one. The result is differentiable in `beta`, `alpha` and the arrays of `tasks`.

    Args:
        tasks: the task family.
        beta: the price of utility, in nats for each unit of reward, from 0 to infinity.
        alpha: from 0, where only the goal's information costs, to 1, where only the state's does.
        method: `"self_consistent"` is van Dijk and Polani's iteration, which does not minimize.
        initial: a warm start, such as the solution at a nearby beta.
        restarts: descents to keep the best of; by default 4 from cold on a small table, else 1.
        key: draws the habits that break the symmetry of each cold start; fixed by default.
        tolerance: on the decrease still to come, over the excess; 1e-6 in float32 and 1e-16 in float64.
        max_steps: for each descent.
        on_failure: whether an unsolved lane's derivative is `"nan"` or `"zero"`.

    >>> from telicjax import GridWorld
    >>> tasks = TaskFamily.navigation(GridWorld.rooms(2, 2).environment)
    >>> round(float(relevant_information(tasks, beta=float("inf")).goal_information), 4)
    0.3966
    """
    require_shape("beta", beta, ())
    require_shape("alpha", alpha, ())
    request = Request.of(tasks, beta, alpha, method, tolerance, max_steps, on_failure)
    price = as_setting(beta, tasks.rewards.dtype)
    start = None if initial is None else goal_last_logits("initial", initial, tasks)
    if restarts is None:
        restarts = 4 if initial is None and method == "descent" and tasks.allowed.size <= _SMALL_TABLE else 1
    restarts = require_count("restarts", restarts)
    if not is_traced(price) and np.isinf(price):
        return report(request, price, solve_limit(request, True))
    outcome = _search(request, price, start, habits(tasks, restarts, key))
    if is_traced(price):
        outcome = choose(jnp.isinf(price), solve_limit(request, jnp.isinf(price)), outcome)
    return report(request, price, outcome)


@jit
def _search(request: Request, beta: Array, start: Array | None, habits: Array) -> Outcome[Point]:
    request, beta, start = request.detached(), *jax.lax.stop_gradient((beta, start))
    objective = request.objective(beta)

    def run(restart: Array) -> Outcome[Point]:
        logits = cold_start(request, objective, habits[restart])
        if start is not None:
            logits = jnp.where(restart == 0, warm_start(objective, start), logits)
        return solve_from(request, objective, logits, jnp.isfinite(beta))

    def keep_better(restart: Array, best: Outcome[Point]) -> Outcome[Point]:
        new = run(restart)
        return choose((restart == 0) | improves(request, new, best), new, best)

    if len(habits) == 1:
        return run(jnp.int32(0))
    return jax.lax.fori_loop(0, len(habits), keep_better, unsolved(objective))
