"""Intermediate telic states placed by gradient, so that the largest step on the way to a target is least."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import as_float, as_setting, is_traced, require_count, require_within
from telicjax.core.implicit import OnFailure
from telicjax.core.logspace import logsumexp, safe_log
from telicjax.core.status import AbstractResult
from telicjax.telic.family import Family
from telicjax.telic.goal_design import learn_goal
from telicjax.telic.parameters import as_parameters, flatten
from telicjax.telic.policy_search import nearest_policy, require_experiences
from telicjax.telic.state import TelicState

# The largest step is smoothed into a norm of this order, which exceeds it by under 4% for ten steps.
_ORDER = 64


class Waypoints(AbstractResult):
    """A chain from the default policy to a target through `W` waypoints. Slots that are not used cost 0.

    Attributes:
        centres: each waypoint's expected features, or NaN in a slot that is not used.
        policies: the policy at each waypoint and then in the target, stacked along a first axis.
        divergences: `KL(next || previous)` for each step.
    """

    centres: Float[Array, "W K"]
    policies: PyTree
    divergences: Float[Array, " W+1"]

    @property
    def largest_step(self) -> Float[Array, ""]:
        """The least `delta` under which this chain can be walked."""
        return self.divergences.max(-1)

    def states(self, epsilon: ArrayLike) -> list[TelicState]:
        """The waypoints as telic states, `centres ± epsilon`; the result must be concrete."""
        require_within("epsilon", as_float(epsilon), 0, math.inf)
        used = (centre for centre in self.centres if not jnp.isnan(centre).any())
        return [TelicState(centre - as_float(epsilon), centre + as_float(epsilon)) for centre in used]


def place_waypoints(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    state: TelicState,
    n_waypoints: Int[ArrayLike, ""],
    optimizer: optax.GradientTransformation | None = None,
    *,
    steps: int = 1000,
    max_waypoints: int | None = None,
    per_step: bool = False,
    tolerance: ArrayLike = 1e-3,
    on_failure: OnFailure = "nan",
) -> Waypoints:
    """Minimize the largest step of a chain in which each policy is the `nearest_policy` at the next waypoint.

    The waypoints start evenly spaced and are trained by `learn_goal`, by default with Adam at a decaying
    rate. With `max_waypoints` to fix the shapes, `n_waypoints` can be traced.
    """
    if max_waypoints is None:
        max_waypoints = require_count("n_waypoints", n_waypoints)
    valid = require_within("n_waypoints", n_waypoints, 0, require_count("max_waypoints", max_waypoints))
    if not is_traced(n_waypoints):
        require_count("n_waypoints", n_waypoints, 0)
    policy = as_parameters(policy)
    require_experiences(experiences_of, policy)
    count = jnp.where(valid, as_setting(n_waypoints), jnp.nan)
    options = (require_count("steps", steps), max_waypoints, per_step, as_setting(tolerance), on_failure)
    return _place(experiences_of, policy, state, count, optimizer, *options)


@eqx.filter_jit
def _place(
    experiences_of: Callable,
    policy: PyTree,
    state: TelicState,
    count: Array,
    optimizer: optax.GradientTransformation | None,
    steps: int,
    slots: int,
    per_step: bool,
    tolerance: Array,
    on_failure: OnFailure,
) -> Waypoints:
    origin, rebuild = flatten(policy)
    start = Family(experiences_of, policy, len(state.lower), per_step).moments(origin)
    lower, upper, count = (value.astype(origin.dtype) for value in (state.lower, state.upper, count))
    way = jax.lax.stop_gradient(jnp.clip(start, lower, upper) - start)
    unit = jnp.where(way != 0, jnp.abs(way), jnp.max(jnp.abs(way))) / (count + 1)
    used = ~(jnp.arange(slots)[:, None] >= count)

    def walk(strides: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        # Learning the gaps between waypoints lets one gap widen without squeezing only its neighbour.
        moves = jnp.cumsum(way[None] / (count + 1) + unit[None] * strides, axis=0)
        centres = jax.lax.stop_gradient(start)[None] + moves

        def advance(x: Array, bounds: tuple[Array, Array]) -> tuple[Array, tuple]:
            found = nearest_policy(
                experiences_of, rebuild(x), TelicState(*bounds), per_step=per_step, on_failure=on_failure
            )
            x = flatten(found.policy)[0]
            return x, (x, found.complexity, found.status)

        bounds = [
            jnp.vstack([jnp.where(used, centres, far), end])
            for far, end in ((-jnp.inf, lower), (jnp.inf, upper))
        ]
        return centres, jax.lax.scan(advance, origin, (bounds[0], bounds[1]))[1]

    def largest(strides: Array) -> Array:
        divergences = walk(strides)[1][1]
        log_norm = logsumexp(_ORDER * safe_log(jnp.maximum(divergences, 0))) / _ORDER
        return jnp.where(log_norm == -jnp.inf, 0, log_norm)

    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.02, steps, 0.01))
    strides = jnp.zeros((slots, len(start)), origin.dtype)
    learned = learn_goal(largest, strides, optimizer, steps=steps, tolerance=tolerance, on_failure=on_failure)
    centres, (points, divergences, statuses) = walk(learned.goal)
    # A step that failed makes every later one invalid, so the first failure is the cause.
    cause = statuses[jnp.argmax(statuses != 0)]
    status = jnp.where(cause != 0, cause, learned.status)
    policies = eqx.filter_vmap(rebuild)(points)
    return Waypoints(
        status, learned.residual, learned.steps, jnp.where(used, centres, jnp.nan), policies, divergences
    )
