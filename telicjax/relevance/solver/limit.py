"""Infinite beta: the least information among the policies that take only optimal actions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from telicjax.core.checks import is_traced
from telicjax.core.logspace import normalize
from telicjax.core.sharding import jit
from telicjax.core.status import worst
from telicjax.mdp.process import log_softmax, sum_actions
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import Outcome, choose
from telicjax.relevance.solver.blahut import best_marginal
from telicjax.relevance.solver.descent import descend
from telicjax.relevance.solver.objective import Point, Problem


def solve_limit(problem: Problem, needed: ArrayLike = True) -> Outcome[Point]:
    """The minimum, which is global: information is convex in the policy."""
    alpha, needed = problem.alpha, jnp.asarray(needed)
    if not is_traced(alpha):
        return (_state_by_state if alpha == 0 else _jointly)(problem, needed)
    apart = alpha == 0
    return choose(apart, _state_by_state(problem, needed & apart), _jointly(problem, needed & ~apart))


@jit
def _jointly(problem: Problem, needed: Array) -> Outcome:
    objective = detach(problem).objective(jnp.full_like(problem.alpha, jnp.inf))
    uniform = jnp.zeros(objective.process.allowed.shape, problem.alpha.dtype)
    return descend(problem, dataclasses.replace(objective, links=None), uniform, needed)


@jit
def _state_by_state(problem: Problem, needed: Array) -> Outcome:
    """At alpha 0 each state is a problem of its own, in which goals with the same optimal actions are one."""
    process = detach(problem).objective(jnp.full_like(problem.alpha, jnp.inf)).process
    allowed, weights = process.allowed, process.weights
    actions, _, goals = allowed.shape
    if 2**actions - 1 < goals:
        codes = sum_actions(allowed * (1 << jnp.arange(actions, dtype=jnp.int32))[:, None, None])
        patterns = np.arange(1, 2**actions, dtype=np.int32)
        weights = jax.lax.map(lambda pattern: jnp.where(codes == pattern, weights, 0).sum(1), patterns).T
        kernel, axis = patterns[:, None] >> np.arange(actions)[None] & 1, None
    else:
        kernel, axis = jnp.moveaxis(allowed, 0, 2), 0
    outcome = jax.vmap(best_marginal, (0, axis, None))(
        normalize(weights), jnp.asarray(kernel, weights.dtype), problem.settings.only_if(needed)
    )
    point = Point.unmeasured(log_softmax(jnp.log(outcome.state).T[..., None], allowed))
    return Outcome(point, worst(outcome.status), jnp.max(outcome.residual), jnp.max(outcome.steps))
