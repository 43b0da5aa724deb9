"""The trade-off between information and utility along beta, and over alpha and beta."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import as_setting, is_traced, require_shape
from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.numerics.implicit import OnFailure
from telicjax.numerics.loop import Outcome, choose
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


def frontier(
    tasks: TaskFamily,
    betas: Float[ArrayLike, " B"],
    *,
    alpha: ArrayLike = 0.0,
    method: Method = "descent",
    cold_starts: bool = True,
    key: PRNGKeyArray | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """`relevant_information` at every beta, solved from the highest down with warm starts.

    Every field has a leading axis for the betas as given, and before it one for alpha if `alpha` is a list.
    Descent also tries a cold start at each beta, since warm ones can stay on a worse branch;
    `cold_starts=False` halves the work. Wherever one beta's policy is better at another, it runs again from
    there, so that information and utility both rise with beta. Betas may include 0 and infinity.
    """
    require_shape("betas", betas, ("B",))
    require_shape("alpha", alpha, (), ("alphas",))
    if not np.size(betas) or not np.size(alpha):
        raise ValueError("betas and alpha must each hold at least one value")
    request = Request.of(tasks, betas, alpha, method, tolerance, max_steps, on_failure)
    prices, habit = as_setting(betas, tasks.rewards.dtype), habits(tasks, 1, key)[0]

    passes = as_setting(1 + (cold_starts and method == "descent"), np.int32)

    def curve(alpha: Array) -> RelevantInformation:
        one = dataclasses.replace(request, alpha=alpha)
        xp = jnp if is_traced(prices) else np
        limit = solve_limit(one, xp.isinf(prices).any()) if xp is jnp or np.isinf(prices).any() else None
        return _curve(one, prices, habit, limit, passes)

    if request.alpha.ndim == 0:
        return curve(request.alpha)
    if is_traced((request, betas)):
        return jax.lax.map(curve, request.alpha)
    return jax.tree.map(
        lambda *curves: jnp.stack(curves), *(curve(as_setting(a, a.dtype)) for a in request.alpha)
    )


@jit
def _curve(
    request: Request, betas: Array, habit: Array, limit: Outcome[Point] | None, passes: Array
) -> RelevantInformation:
    found = _anneal(request.detached(), jax.lax.stop_gradient(betas), habit, passes)

    def finish(lane: tuple[Array, Outcome[Point]]) -> RelevantInformation:
        beta, outcome = lane
        return report(request, beta, outcome if limit is None else choose(jnp.isinf(beta), limit, outcome))

    return jax.lax.map(finish, (betas, found))


def _anneal(request: Request, betas: Array, habit: Array, passes: Array) -> Outcome[Point]:
    count, finite = len(betas), jnp.isfinite(betas)
    order = jnp.argsort(jnp.where(finite, -betas, jnp.inf))
    # The second pass skips the highest beta, which the first started cold.
    planned = passes * (count - 1) + 1
    base = request.objective(jnp.zeros_like(betas[0]))

    def rivals(found: Outcome[Point], tried: Array) -> Array:
        """By what share each policy, in the columns, would lower each beta's Lagrangian."""
        point = found.state
        elsewhere = point.lagrangian[None] + (betas[None] - betas[:, None]) * point.utility[None]
        gain = (point.lagrangian[:, None] - elsewhere) / (jnp.abs(point.lagrangian[:, None]) + 1e-3)
        solved = finite & (found.status != Status.INVALID_INPUT)
        return jnp.where(solved[None] & solved[:, None] & ~tried, jnp.nan_to_num(gain), 0)

    def unfinished(carry: tuple) -> Array:
        visits, found, tried = carry
        beaten = jnp.max(rivals(found, tried)) > jnp.sqrt(request.tolerance) / 10
        return (visits < planned) | (beaten & (visits < 6 * count) & (request.method == "descent"))

    def visit(carry: tuple) -> tuple:
        visits, found, tried = carry
        again = jnp.divmod(jnp.argmax(rivals(found, tried)), count)
        cold = (visits == 0) | ((visits >= count) & (visits < planned))
        position = jnp.where(visits < count, visits, visits - count + 1)
        target, source = choose(visits < planned, (order[position], order[position - 1 + cold]), again)
        objective = dataclasses.replace(base, beta=jnp.where(finite[target], betas[target], 0))
        warm = warm_start(objective, found.state.log_probs[source])
        logits = jnp.where(cold, cold_start(request, objective, habit), warm)
        new, old = (
            solve_from(request, objective, logits, finite[target]),
            jax.tree.map(lambda x: x[target], found),
        )
        better = (visits < count) | improves(request, new, old)
        kept = choose(better, new, old)._replace(steps=new.steps + old.steps)
        found = jax.tree.map(lambda stored, x: stored.at[target].set(x), found, kept)
        tried = tried & ~(better & (jnp.arange(count) == target))[None]
        return visits + 1, found, tried.at[target, source].set(True)

    empty = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), unsolved(base))
    return jax.lax.while_loop(unfinished, visit, (0, empty, jnp.zeros((count, count), bool)))[1]
