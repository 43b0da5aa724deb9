"""Single runs of a method: where they start, and which of two is better."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import as_setting, require_key
from telicjax.core.status import Status
from telicjax.mdp.process import log_softmax
from telicjax.numerics.loop import Outcome
from telicjax.relevance.solver.descent import descend
from telicjax.relevance.solver.objective import Objective, Point
from telicjax.relevance.solver.request import Request
from telicjax.relevance.solver.self_consistent import iterate
from telicjax.worlds.tasks import TaskFamily

MAX_STEPS = 3000


def habits(tasks: TaskFamily, count: int, key: PRNGKeyArray | None) -> Float[Array, "count A S 1"]:
    """Random leanings by state. The best policies often run one way round loops, as no even start does."""
    shape = (count, *tasks.environment.legal.shape[::-1], 1)
    normal = (
        np.random.default_rng(0).normal(size=shape)
        if key is None
        else jax.random.normal(require_key(key), shape)
    )
    return as_setting(0.4 * normal, tasks.rewards.dtype)


def cold_start(request: Request, objective: Objective, habit: Float[Array, "A S 1"]) -> Float[Array, "A S G"]:
    """Logits that lean to the optimal actions as far as one visit would justify."""
    if request.method == "self_consistent":
        return jnp.zeros_like(objective.process.rewards)
    return objective.beta * objective.process.rewards + jnp.where(objective.beta > 0, habit, 0)


def warm_start(objective: Objective, logits: Float[Array, "A S G"]) -> Float[Array, "A S G"]:
    """The logits with every action brought back into sight: on the boundary the gradient is always 0."""
    allowed = objective.process.allowed
    log_probs = log_softmax(jnp.maximum(logits, -1e30), allowed)
    return jnp.maximum(log_probs, objective.beta * objective.process.rewards - 8)


def solve_from(
    request: Request, objective: Objective, logits: Array, needed: ArrayLike = True
) -> Outcome[Point]:
    """One run of the requested method."""
    method = descend if request.method == "descent" else iterate
    return method(objective, logits, request.tolerance, request.max_steps, request.valid & needed)


def improves(request: Request, new: Outcome[Point], old: Outcome[Point]) -> Array:
    """Whether a run is clearly better. Between equals the first stays, so that results are smooth."""
    lower = new.state.lagrangian < old.state.lagrangian * (1 - jnp.sqrt(request.tolerance) / 100)
    return (new.status < old.status) | ((new.status == old.status) & lower)


def unsolved(objective: Objective) -> Outcome[Point]:
    """A placeholder that any run improves on."""
    point = Point.unmeasured(jnp.zeros_like(objective.process.rewards))
    return Outcome(point, jnp.int32(Status.INVALID_INPUT), point.lagrangian, jnp.int32(0))
