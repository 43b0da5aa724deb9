"""Solving at many betas, each from its neighbour's policy, from cold, and from any that beats it."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from telicjax.core.checks import as_setting, is_traced
from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import Outcome, choose
from telicjax.relevance.solver.objective import Point, Problem
from telicjax.relevance.solver.runs import (
    cold_start,
    improves,
    run,
    solve_at_infinity,
    start_noise,
    unsolved,
    warm_start,
)


def solve_curve(
    problem: Problem, betas: Array, cold_starts: bool, key: PRNGKeyArray | None
) -> Outcome[Point]:
    """An outcome for each beta, along a leading axis."""
    any_infinite = (betas == jnp.inf).any()
    limit = solve_at_infinity(problem, key, any_infinite) if is_traced(betas) or any_infinite else None
    passes = as_setting(1 + (cold_starts and problem.method == "descent"), jnp.int32)
    return _anneal(problem, betas, start_noise(problem, key)[0], passes, limit)


@jit
def _anneal(problem: Problem, betas: Array, noise: Array, passes: Array, limit: Outcome | None) -> Outcome:
    problem, betas = detach((problem, betas))
    count, finite = len(betas), jnp.isfinite(betas)
    order = jnp.argsort(jnp.where(finite, -betas, jnp.inf))
    # The second pass skips the highest beta, which the first started cold.
    planned = passes * (count - 1) + 1
    base = problem.objective(jnp.zeros_like(betas[0]))

    def rivals(found: Outcome[Point], tried: Array) -> Array:
        """By what share each policy, in the columns, would lower each beta's Lagrangian."""
        point = found.state
        elsewhere = point.lagrangian[None] + (betas[None] - betas[:, None]) * point.utility[None]
        gain = (point.lagrangian[:, None] - elsewhere) / (jnp.abs(point.lagrangian[:, None]) + 1e-3)
        solved = finite & (found.status != Status.INVALID_INPUT)
        return jnp.where(solved[None] & solved[:, None] & ~tried, jnp.nan_to_num(gain), 0)

    def unfinished(carry: tuple) -> Array:
        visits, found, tried = carry
        beaten = jnp.max(rivals(found, tried)) > jnp.sqrt(problem.tolerance) / 10
        return (visits < planned) | (beaten & (visits < 6 * count) & (problem.method == "descent"))

    def visit(carry: tuple) -> tuple:
        visits, found, tried = carry
        again = jnp.divmod(jnp.argmax(rivals(found, tried)), count)
        cold = (visits == 0) | ((visits >= count) & (visits < planned))
        position = jnp.where(visits < count, visits, visits - count + 1)
        target, source = choose(visits < planned, (order[position], order[position - 1 + cold]), again)
        objective = dataclasses.replace(base, beta=jnp.where(finite[target], betas[target], 0))
        warm = warm_start(objective, found.state.log_probs[source])
        logits = jnp.where(cold, cold_start(problem, objective, noise, cold & finite[target]), warm)
        new, old = run(problem, objective, logits, finite[target]), jax.tree.map(lambda x: x[target], found)
        better = (visits < count) | improves(problem, new, old)
        kept = choose(better, new, old)._replace(steps=new.steps + old.steps)
        found = jax.tree.map(lambda stored, x: stored.at[target].set(x), found, kept)
        tried = tried & ~(better & (jnp.arange(count) == target))[None]
        return visits + 1, found, tried.at[target, source].set(True)

    empty = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), unsolved(base))
    found = jax.lax.while_loop(unfinished, visit, (0, empty, jnp.zeros((count, count), bool)))[1]
    return found if limit is None else jax.vmap(choose, (0, 0, None))(finite, found, limit)
