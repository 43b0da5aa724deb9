"""Intermediate telic states placed by gradient, so that the largest step on the way to a target is least."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import Valid, as_float, as_setting, is_traced, require_count, require_within
from telicjax.core.logspace import logsumexp, safe_divide, safe_log
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare, verdict, worst
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.linear.dense import einsum, matmul
from telicjax.numerics.loop import Outcome, choose, converge
from telicjax.numerics.parameters import finite, flatten
from telicjax.numerics.settings import Settings
from telicjax.numerics.training import Optimizer
from telicjax.telic.control.policy_search import SEARCH_ADVICE, last_nearest, require_state
from telicjax.telic.control.solver.family import ExperiencesOf, Family, TracedFamily, trace_family
from telicjax.telic.experiences.base import AbstractExperiences, Reliability, Standard
from telicjax.telic.goals import as_experiences
from telicjax.telic.learning.goal_design import train_goal
from telicjax.telic.state import TelicState

# The largest step is smoothed into a norm of this order, which exceeds it by under 4% for ten steps.
_ORDER = 64
_LEVELLINGS = 100


class Waypoints(AbstractResult):
    """A chain from the default policy to a target through `W` waypoints. Slots that are not used cost 0.

    Attributes:
        centres: each waypoint's expected features, or NaN in a slot that is not used.
        policies: the policy at each waypoint and then in the target, stacked along a first axis.
        divergences: `KL(next || previous)` for each step, or NaN for one that was not solved.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> print(f"{tx.place_waypoints(coin, jnp.zeros(2), tx.TelicState(0.9), 1).centres[0, 0]:.2f}")
        0.72
    """

    centres: Float[Array, "W K"]
    policies: PyTree
    divergences: Float[Array, " W+1"]
    _advice: ClassVar = SEARCH_ADVICE | {
        Status.STEP_LIMIT: "Raise steps, or loosen tolerance.",
        Status.NO_PROGRESS: "The steps stayed uneven. Try fewer waypoints, or float64 (JAX_ENABLE_X64=1).",
    }

    def _shown(self) -> dict[str, object]:
        return {"largest_step": np.max(np.asarray(self.divergences), -1)} | super()._shown()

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
    experiences_of: ExperiencesOf,
    policy: PyTree,
    state: TelicState,
    n_waypoints: Int[ArrayLike, ""],
    optimizer: optax.GradientTransformation | None = None,
    *,
    steps: int = 1000,
    max_waypoints: int | None = None,
    per_step: bool = False,
    tolerance: ArrayLike = 1e-2,
    on_failure: OnFailure = "nan",
) -> Waypoints:
    """Minimize `max_t KL(P_{t+1} || P_t)` over chains of `nearest_policy` steps from waypoint to waypoint.

    The largest step is the least `delta` with which the chain meets Amir et al., Eq. 23.
    The waypoints start at equal divergences on the line to the target's nearest policy, and are trained as by
    `learn_goal`, by default with Adam at a decaying rate. With `max_waypoints` to fix the shapes,
    `n_waypoints` can be traced.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> print(f"{tx.place_waypoints(coin, jnp.zeros(2), tx.TelicState(0.9), 1).largest_step:.2f}")
        0.10
    """
    if max_waypoints is None:
        max_waypoints = require_count("n_waypoints", n_waypoints)
    valid = require_within("n_waypoints", n_waypoints, 0, require_count("max_waypoints", max_waypoints))
    if not is_traced(n_waypoints):
        require_count("n_waypoints", n_waypoints, 0)
    require_state(state)
    given = trace_family(experiences_of, policy, state, per_step)
    count = jnp.where(valid, as_setting(n_waypoints), jnp.nan)
    # Starting at 1 gives `learn_goal` a size against which to judge the way that is left.
    dtype = jnp.result_type(*filter(eqx.is_inexact_array, jax.tree.leaves(given.policy)))
    strides = np.ones((max_waypoints, 1 + len(state.lower)), dtype)
    updates = None if optimizer is None else Optimizer(optimizer, strides)
    settings = Settings.of(tolerance, require_count("steps", steps), on_failure, largest=0.5)
    return _place(given, state, count, strides, updates, settings, int(steps))


class _Centred(AbstractExperiences):
    """Experiences whose features are less an offset, which would otherwise round a waypoint coarsely."""

    base: AbstractExperiences
    offset: Float[Array, " K"]

    @property
    def n_features(self) -> int:
        return len(self.offset)

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        model, offset, scale, *_ = self.standardized()
        return model.log_partition(multipliers * scale) + matmul(multipliers, offset)

    def divergence(self, other: "_Centred") -> Float[Array, ""]:
        return self.base.divergence(other.base)

    def standardized(self) -> Standard:
        standard = self.base.standardized()
        return standard._replace(offset=standard.offset - self.offset)

    def reliability(self, multipliers: Float[Array, " K"], status: Int[Array, ""]) -> Reliability:
        return self.base.reliability(multipliers, status)

    def valid(self) -> Valid:
        return self.base.valid()


class _Levelling(NamedTuple):
    """Waypoints at `places` on the `way` from the default policy to the target's nearest one."""

    way: Float[Array, " N"]
    places: Float[Array, " W+2"]
    shifts: Float[Array, " W+2"]
    rates: Float[Array, " W+2"]
    direct: Float[Array, ""]


def _level(walk: Callable, origin: Array, count: Array, slots: int) -> Outcome[_Levelling]:
    """Find the way by walking it in one step, then slide the waypoints along it until the steps are equal.

    A gradient cannot do this, since it vanishes wherever a waypoint is saturated.
    """
    even = jnp.minimum(jnp.arange(slots + 2, dtype=origin.dtype) / (count + 1), 1)

    def step(old: _Levelling) -> tuple[_Levelling, Array, Array]:
        first, places = old.direct < 0, jax.lax.cummax(jnp.clip(old.places + old.rates * old.shifts, 0, 1))
        _, (points, costs, statuses) = walk(origin[None] + places[1:-1, None] * old.way[None], ~first)
        # The last step leaves from the last waypoint that is used.
        lengths = jnp.sqrt(jnp.where(even[1:] < 1, costs, costs[-1]).clip(1e-12)) * (even[:-1] < 1)
        walked = jnp.append(0, jnp.cumsum(lengths))
        shifts = jnp.where(even < 1, jnp.interp(even * walked[-1], walked, places) - places, 0)
        rates = jnp.where(shifts * old.shifts < 0, old.rates / 2, jnp.minimum(1.2 * old.rates, 1))
        begun = old._replace(way=finite(points[-1] - origin), direct=jnp.maximum(costs[-1], 0))
        failure = statuses[jnp.argmax(statuses >= Status.INFEASIBLE)]
        failed, unevenness = failure >= Status.INFEASIBLE, 1 - walked[-1] / (count + 1) / lengths.max()
        new = choose(failed, old, old._replace(places=places, shifts=shifts, rates=rates))
        status = verdict(jnp.where(first, begun.direct == 0, unevenness < 0.005), stalled=failed)
        return choose(first, begun, new), finite(unevenness), jnp.where(first & failed, failure, status)

    start = _Levelling(jnp.zeros_like(origin), even, 0 * even, 0 * even + 0.5, -jnp.ones((), origin.dtype))
    return converge(step, start, max_steps=_LEVELLINGS)


def _guides(family: Family, way: Array, places: Array) -> tuple[Array, Float[Array, "W 1+K N"]]:
    """A policy for each waypoint, and a step's length of each direction in which it may move."""

    def guide(near: Array) -> tuple[Array, Array]:
        x, along = family.origin + near[1] * way, jnp.diff(near).min() * way
        metric, rows = family.measure(x, True).metric, family.sensitivities(x)[1]
        natural = rows / metric[None]
        natural = safe_divide(natural, jnp.max(jnp.abs(natural), 1, keepdims=True))
        lengths = jnp.sqrt(matmul(natural**2, metric))
        sizes = jnp.minimum(safe_divide(jnp.sqrt(matmul(along**2, metric)), lengths), jnp.abs(along).max())
        return x, jnp.vstack([along, sizes[:, None] * natural])

    return jax.lax.map(guide, jnp.stack([places[:-2], places[1:-1], places[2:]], 1))


@jit
def _place(
    given: TracedFamily,
    state: TelicState,
    count: Array,
    strides: ArrayLike,
    optimizer: Optimizer | None,
    settings: Settings,
    steps: int,
) -> Waypoints:
    (origin, rebuild), family, strides = flatten(given.policy), detach(Family(given)), jnp.asarray(strides)
    target = [(bound - family.offset).astype(origin.dtype) for bound in (state.lower, state.upper)]
    used = ~(jnp.arange(len(strides))[:, None] >= count)

    def centred(policy: PyTree) -> _Centred:
        return _Centred(as_experiences(given.experiences_of(policy), given.n_features), family.offset)

    def advance(x: Array, bounds: list[Array]) -> tuple[Array, tuple]:
        around = Family(dataclasses.replace(given, experiences_of=centred), x)
        found = last_nearest(around, TelicState(*bounds), x, Settings.of(None, 1000, settings.on_failure))
        return found.policy, (found.policy, found.complexity, found.status)

    def walk(guides: Array, through: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        # Waypoints that are the moments of policies can be met, however the features depend on each other.
        centres = (family.scale[None] * jax.vmap(family.moments)(guides)).astype(origin.dtype)
        bounds = [
            jnp.vstack([jnp.where(used & through, centres, far), last])
            for far, last in zip((-jnp.inf, jnp.inf), target, strict=True)
        ]
        return centres, jax.lax.scan(advance, origin, bounds)[1]

    levelled = _level(walk, family.origin, count.astype(origin.dtype), len(strides))
    guides, directions = _guides(family, *levelled.state[:2])
    needed = levelled.state.direct > 0

    def chain(strides: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        # Learning the gaps between waypoints lets one gap widen without squeezing only its neighbour.
        return walk(guides + einsum("wk,wkn->wn", jnp.cumsum(strides - 1, axis=0), directions), needed)

    def largest(strides: Array) -> Array:
        divergences = chain(strides)[1][1]
        log_norm = logsumexp(_ORDER * safe_log(jnp.maximum(divergences, 0))) / _ORDER
        return jnp.where(log_norm == -jnp.inf, 0, log_norm)

    if optimizer is None:
        optimizer = Optimizer(optax.adam(optax.cosine_decay_schedule(0.02, steps, 0.01)), strides)
    learned = train_goal(largest, strides, optimizer, None, steps, settings)
    centres, (points, divergences, statuses) = chain(learned.goal)
    # A step that failed makes every later one invalid, so the first failure is the cause.
    cause = statuses[jnp.argmax(statuses != 0)]
    cause = jnp.where(levelled.status >= Status.INFEASIBLE, levelled.status, cause)
    # A step far shorter than the rest has room to spare, whatever the gradient says.
    spare = jnp.any(jnp.append(used, True) & (divergences < 0.75 * divergences.max())) & needed
    status = jnp.where(cause != 0, cause, worst(learned.status, spare * Status.NO_PROGRESS))
    centres = jnp.where(used, centres + family.offset[None], jnp.nan).astype(origin.dtype)
    policies = eqx.filter_vmap(rebuild)(points)
    return Waypoints(status, learned.residual, learned.steps, centres, policies, bare(divergences, statuses))
