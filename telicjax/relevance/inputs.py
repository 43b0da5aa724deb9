"""From a user's arguments to the solver's: `check` them, then `prepare` the problem.

Nothing after `prepare` sees a `TaskFamily`.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import (
    Valid,
    as_setting,
    is_traced,
    require,
    require_count,
    require_shape,
    require_within,
)
from telicjax.core.memory import require_memory
from telicjax.core.status import Status
from telicjax.mdp.optimal import solve_optimal
from telicjax.mdp.process import Process, log_softmax, max_actions
from telicjax.numerics.implicit import OnFailure
from telicjax.numerics.linear.pattern import plan_of
from telicjax.numerics.settings import Settings
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.solver.objective import Method, Problem, Weighting
from telicjax.relevance.solver.runs import MAX_STEPS
from telicjax.worlds.tasks import TaskFamily, require_tasks

# Arrays of G × S × A numbers that a descent holds at its peak, besides the factors.
_DESCENT_COPIES = 30


def check(
    tasks: TaskFamily,
    beta: ArrayLike,
    alpha: ArrayLike,
    on_failure: OnFailure = "nan",
    method: Method = "descent",
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    *,
    curve: bool = False,
    weighting: Weighting = "fixed",
) -> tuple[Array, Array, Settings]:
    """Beta, alpha and the settings as arrays, which never recompile. Only a `curve` has many of either."""
    beta, alpha, valid = require_trade_off(tasks, beta, alpha, curve=curve)
    if method not in ("descent", "self_consistent"):
        raise ValueError(f'method must be "descent" or "self_consistent", not {method!r}')
    if require_weighting(weighting) == "visits" and method != "descent":
        raise ValueError(f'method="{method}" is the iteration for weighting="fixed"; use method="descent"')
    if tolerance is not None:
        valid &= require(lambda _, t: t > 0, tolerance, message="tolerance must be positive")
    if not is_traced(max_steps):
        require_count("max_steps", max_steps)
    _require_room(tasks, beta, alpha, weighting)
    return beta, alpha, Settings.of(tolerance, max_steps, on_failure, valid=valid)


def prepare(
    tasks: TaskFamily,
    alpha: Array,
    settings: Settings,
    method: Method = "descent",
    weighting: Weighting = "fixed",
) -> Problem:
    """The tasks in the solver's layout, with their optimal values."""
    process, optimal = solve_optimal(tasks)
    settings = settings.only_if(optimal.status != Status.INVALID_INPUT)
    return Problem(process, optimal, alpha, settings, method, weighting)


def require_weighting(weighting: Weighting) -> Weighting:
    """Raise unless the argument names a weighting."""
    if not isinstance(weighting, str) or weighting not in ("fixed", "visits"):
        raise ValueError(f'weighting must be "fixed" or "visits", not {weighting!r}')
    return weighting


def require_trade_off(
    tasks: TaskFamily, beta: ArrayLike, alpha: ArrayLike, *, curve: bool = False
) -> tuple[Array, Array, Valid]:
    """`require` a task family, and a beta and an alpha that make sense for it; give both in its precision."""
    require_tasks(tasks)
    if not curve:
        require_shape("beta", beta, ())
        require_shape("alpha", alpha, ())
    valid = require_within("beta", beta, 0, np.inf) & require_within("alpha", alpha, 0, 1)
    if tasks.n_goals == 1:
        reason = "with one goal I(G;A|S) is always 0, so alpha=0 asks nothing"
        valid &= require(
            lambda _, a: a > 0, alpha, message=f"{reason}; use alpha=1 for the state information"
        )
    return as_setting(beta, tasks.rewards.dtype), as_setting(alpha, tasks.rewards.dtype), valid


def _require_room(tasks: TaskFamily, beta: Array, alpha: Array, weighting: Weighting) -> None:
    limit = weighting == "fixed" and not is_traced(beta) and (beta == np.inf).all()
    points = beta.size * alpha.size
    if limit and points == 1 and not is_traced(alpha) and alpha == 0:
        return
    rows = (_DESCENT_COPIES + 3 * points) * tasks.environment.legal.size
    request = f"relevant information on {tasks.environment.n_states:,} states, at this beta and alpha,"
    require_memory(request, rows * beta.dtype.itemsize, tasks.n_goals, "goals")
    # Planning takes long for a large world, so it waits until the rest is known to fit.
    if not limit and (plan := plan_of(tasks.graph, tasks.n_goals)):
        require_memory(request, (rows + 2 * plan.factor.rows) * beta.dtype.itemsize, tasks.n_goals, "goals")


def goal_last_logits(name: str, policy: TabularPolicy, tasks: TaskFamily) -> Float[Array, "A S G"]:
    """A policy's logits in the solvers' layout."""
    require_policy(name, policy, tasks)
    return jnp.broadcast_to(policy.logits.astype(tasks.rewards.dtype), tasks.allowed.shape).T


def require_policy(name: str, policy: TabularPolicy, tasks: TaskFamily) -> None:
    """Raise unless the argument is a table that fits the tasks."""
    require_tasks(tasks)
    if not isinstance(policy, TabularPolicy):
        kind = type(policy).__name__
        raise ValueError(f"{name} must be a TabularPolicy, such as result.policy, not {kind}")
    require_shape(name, policy.logits, tasks.allowed.shape, tasks.allowed.shape[1:])


def restrict_policy(policy: TabularPolicy, tasks: TaskFamily) -> tuple[Process, Array, Array]:
    """The process, the policy's log-probabilities, and the pairs where it takes no allowed action at all."""
    logits, process = goal_last_logits("policy", policy, tasks), Process.of(tasks)
    stuck = max_actions(logits, process.allowed) == -jnp.inf
    return process, log_softmax(jnp.where(stuck[None], 0, logits), process.allowed), stuck & process.active
