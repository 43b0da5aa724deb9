"""Solving at one beta: where the runs of a method start, and which of them is best."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import as_setting, is_traced, require_key
from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.mdp.process import log_softmax
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import Outcome, choose
from telicjax.relevance.solver.descent import descend
from telicjax.relevance.solver.limit import solve_limit
from telicjax.relevance.solver.objective import Objective, Point, Problem
from telicjax.relevance.solver.self_consistent import iterate
from telicjax.relevance.solver.traffic import TRIES, has_shared_form, is_exact, search_traffic

MAX_STEPS = 3000
# Restarts are the default for tables up to this size, where they cost little and local minima differ most.
_SMALL_TABLE = 2**14


def solve(
    problem: Problem,
    beta: Array,
    start: Array | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    needed: ArrayLike = True,
) -> Outcome[Point]:
    """The best of some runs, the first from `start` if there is one, or else the limit at infinite beta."""
    convex = problem.weighting == "fixed"
    if convex and not is_traced(beta) and beta == np.inf:
        return solve_limit(problem, needed)
    cheap = start is None and problem.method == "descent" and problem.process.allowed.size <= _SMALL_TABLE
    noise = start_noise(problem, key, restarts or (4 if cheap else 1))
    thrifty = as_setting(restarts is None, bool)
    if not (convex and is_traced(beta)):
        return _best_run(problem, beta, start, noise, as_setting(needed, bool), thrifty)
    found = _best_run(problem, beta, start, noise, needed & jnp.isfinite(beta), thrifty)
    return choose(jnp.isinf(beta), solve_limit(problem, needed & jnp.isinf(beta)), found)


def solve_at_infinity(problem: Problem, key: PRNGKeyArray | None, needed: ArrayLike = True) -> Outcome[Point]:
    """The least information among optimal policies."""
    if problem.weighting == "fixed":
        return solve_limit(problem, needed)
    return solve(problem, as_setting(np.inf, problem.alpha.dtype), key=key, needed=needed)


@jit
def _best_run(
    problem: Problem, beta: Array, start: Array | None, noise: Array, needed: ArrayLike, thrifty: Array
) -> Outcome[Point]:
    problem, beta, start = detach((problem, beta, start))
    objective, exact = problem.objective(beta), has_shared_form(problem) and is_exact(problem)

    def attempt(restart: Array) -> Outcome[Point]:
        searched = needed & (exact | (restart == 0)) & ((restart > 0) | (start is None))
        logits = cold_start(problem, objective, noise[restart], searched)
        if start is not None:
            logits = jnp.where(restart == 0, warm_start(objective, start), logits)
        return run(problem, objective, logits, needed)

    def keep_better(restart: Array, best: Outcome[Point]) -> Outcome[Point]:
        new = attempt(restart)
        return choose((restart == 0) | improves(problem, new, best), new, best)

    if len(noise) == 1:
        return attempt(jnp.int32(0))
    # An exact search has had restarts of its own.
    count = len(noise) if exact is False else jnp.where(thrifty & exact, 1, len(noise))
    return jax.lax.fori_loop(0, count, keep_better, unsolved(objective))


def start_noise(problem: Problem, key: PRNGKeyArray | None, count: int = 1) -> Float[Array, "count A S K"]:
    """Random logits by state. The best policies often run one way round loops, as no symmetric start does."""
    process, fixed = problem.process, np.random.default_rng(0)
    shape = (count, *process.leaving.shape, TRIES if has_shared_form(problem) else 1)
    normal = fixed.normal(size=shape) if key is None else jax.random.normal(require_key(key), shape)
    return as_setting(0.4 * normal, process.rewards.dtype)


def cold_start(
    problem: Problem, objective: Objective, noise: Float[Array, "A S K"], searched: ArrayLike
) -> Float[Array, "A S G"]:
    """Logits that lean to the optimal actions as far as one visit would justify, or a `searched` tour's."""
    if problem.method == "self_consistent":
        return jnp.zeros_like(objective.process.rewards)
    # At infinite beta it is the allowed actions that hold the price.
    priced = (objective.beta > 0) | jnp.any(objective.process.allowed != problem.process.allowed)
    logits = objective.beta * objective.process.rewards + jnp.where(priced, noise[..., :1], 0)
    if not has_shared_form(problem):
        return logits
    return search_traffic(problem, objective, noise, searched & priced & problem.settings.valid, logits)


def warm_start(objective: Objective, logits: Float[Array, "A S G"]) -> Float[Array, "A S G"]:
    """The logits with every action brought back into sight: on the boundary the gradient is always 0."""
    log_probs = log_softmax(jnp.maximum(logits, -1e30), objective.process.allowed)
    return jnp.maximum(log_probs, objective.beta * objective.process.rewards - 8)


def run(problem: Problem, objective: Objective, logits: Array, needed: ArrayLike = True) -> Outcome[Point]:
    """One run of the problem's method."""
    return (descend if problem.method == "descent" else iterate)(problem, objective, logits, needed)


def improves(problem: Problem, new: Outcome[Point], old: Outcome[Point]) -> Array:
    """Whether a run is clearly better. Between equals the first stays, so that results are smooth."""
    lower = new.state.lagrangian < old.state.lagrangian * (1 - jnp.sqrt(problem.tolerance) / 100)
    return (new.status < old.status) | ((new.status == old.status) & lower)


def unsolved(objective: Objective) -> Outcome[Point]:
    """A placeholder that any run improves on."""
    point = Point.unmeasured(jnp.zeros_like(objective.process.rewards))
    return Outcome(point, jnp.int32(Status.INVALID_INPUT), point.lagrangian, jnp.int32(0))
