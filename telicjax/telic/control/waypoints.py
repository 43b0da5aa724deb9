"""Intermediate telic states placed so that the largest step on the way to a target is least."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import as_float, as_setting, is_traced, require_count, require_within
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.parameters import flatten
from telicjax.numerics.settings import Settings
from telicjax.numerics.training import Optimizer
from telicjax.telic.control.chains.derivatives import with_derivatives
from telicjax.telic.control.chains.walks import best_chain
from telicjax.telic.control.policy_search import SEARCH_ADVICE, require_state
from telicjax.telic.control.solver.family import ExperiencesOf, Family, TracedFamily, trace_family
from telicjax.telic.control.solver.stages import in_stages
from telicjax.telic.state import TelicState


class Waypoints(AbstractResult):
    """A chain from the default policy to a target through `W` waypoints. Slots that are not used cost 0.

    `steps` counts the walks along the chain. `residual` is the share of the largest step that the least one
    lacks or, with several features, that moving the waypoints was still expected to save, if that is more.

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
    tolerance: ArrayLike = 1e-3,
    on_failure: OnFailure = "nan",
) -> Waypoints:
    """Minimize `max_t KL(P_{t+1} || P_t)` over chains of `nearest_policy` steps from waypoint to waypoint.

    The largest step is the least `delta` with which the chain meets Amir et al., Eq. 23.
    The waypoints start on the line to the target's nearest policy, and slide along the chain until its steps
    are equal. With several features they also move sideways, by a quasi-Newton method or, if one is given,
    by `optimizer` in units of one step. The chain is walked at most `steps` times. With `max_waypoints` to
    fix the shapes, `n_waypoints` can be traced.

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
    settings = Settings.of(tolerance, require_count("steps", steps), on_failure, valid=valid, largest=0.5)
    updates = None
    if optimizer is not None:
        dtype = jnp.result_type(*filter(eqx.is_inexact_array, jax.tree.leaves(given.policy)))
        updates = Optimizer(optimizer, np.zeros((int(max_waypoints) + 1) * given.n_features, dtype))
    return in_stages(
        _place, given, state, as_setting(n_waypoints, np.int32), updates, settings, int(max_waypoints)
    )


@jit
def _place(
    given: TracedFamily,
    state: TelicState,
    count: Int[Array, ""],
    optimizer: Optimizer | None,
    settings: Settings,
    slots: int,
) -> Waypoints:
    family, rebuild, count = Family(given), flatten(given.policy)[1], jnp.clip(count, 0, slots)
    outcome = best_chain(*detach((family, state, count, slots, optimizer, settings)))
    points, moments, costs = with_derivatives(family, state, outcome, settings)
    # The solver keeps the target in the place after the last waypoint, and the result in the last place.
    places, used = jnp.arange(slots + 1), jnp.arange(slots) < count
    order = jnp.append(jnp.minimum(places[:-1], count - 1), count)
    policies = eqx.filter_vmap(rebuild)(jnp.vstack([family.origin, points])[order + 1])
    divergences = jnp.where(jnp.append(used, True), bare(costs, outcome.state.links.status)[order], 0)
    centres = jnp.where(used[:, None], jax.vmap(family.to_user)(moments[:-1]), jnp.nan)
    return Waypoints(*outcome[1:], centres, policies, divergences)
