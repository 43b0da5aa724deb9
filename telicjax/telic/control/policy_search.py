"""The nearest policy in a telic state, the best policy within a KL budget, and the curves that they trace."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import as_float, as_setting, require_shape, require_within
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.loop import Outcome
from telicjax.numerics.parameters import as_parameters, flatten, strongly_typed
from telicjax.numerics.sqp.model import Search
from telicjax.telic.control.solver.family import CurrentExperiences, Family
from telicjax.telic.control.solver.kkt import Program, differentiable
from telicjax.telic.control.solver.programs import Limits, enter, n_features_of, spend
from telicjax.telic.goals import Goal
from telicjax.telic.state import TelicState


class NearestPolicy(AbstractResult):
    """The policy in a telic state that is nearest to the default, as far as local search can tell.

    `residual` is the complexity that the search still expected to save. An infeasible lane has infinite
    `complexity`, and NaN `policy`, `moments` and `multipliers`.

    Attributes:
        policy: `argmin KL(P_θ || P_default)` over `θ` with `P_θ` in the state.
        complexity: that divergence. It is at least the telic distance, which may also tilt the environment.
        moments: `E_θ[f]`.
        multipliers: the derivative of `complexity` in the bound that each feature presses on.
        shortfall: the least telic distance to the state that any policy tried had. In an infeasible lane,
            `+inf` proves that no distribution is in the state; less is only where the search ended.
    """

    policy: PyTree
    complexity: Float[Array, ""]
    moments: Float[Array, " K"]
    multipliers: Float[Array, " K"]
    shortfall: Float[Array, ""]


class BestPolicy(AbstractResult):
    """The best policy with `KL(P_θ || P_default) <= delta`, as far as local search can tell.

    `residual` is the gain in `value` that the search still expected.

    Attributes:
        policy: that policy. If several are inside a target state, it is the first one met.
        value: the goal's value, which was maximized, or the telic distance to the state, which was minimized.
        complexity: `KL(P_θ || P_default)`.
        moments: `E_θ[f]`.
    """

    policy: PyTree
    value: Float[Array, ""]
    complexity: Float[Array, ""]
    moments: Float[Array, " K"]


def nearest_policy(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    state: TelicState,
    *,
    per_step: bool = False,
    initial: PyTree | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    on_failure: OnFailure = "nan",
) -> NearestPolicy:
    """Project within a policy family: minimize `KL(P_θ || P_policy)` over the policies `θ` in the state.

    The family is every value of the floating-point arrays of `policy`, and `experiences_of(θ)` gives `P_θ`.
    Derivatives reach `policy`, `state` and whatever `experiences_of` holds or closes over. `per_step` divides
    divergences by the experiences' `horizon`. The search begins at `initial`, by default `policy`.
    """
    if not isinstance(state, TelicState):
        raise TypeError(f"state must be a TelicState, not {type(state).__name__}")
    policy, initial, limits = _arguments(policy, initial, tolerance, max_steps)
    experiences_of = CurrentExperiences(experiences_of, policy, n_features_of(state))
    return _nearest(experiences_of, policy, state, initial, limits, per_step, on_failure)


def best_policy(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    goal: Goal | TelicState,
    *,
    delta: ArrayLike,
    per_step: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    on_failure: OnFailure = "nan",
) -> BestPolicy:
    """The policy within `delta` nats of `policy` with the highest value of a goal, or nearest to a state.

    The answer stays inside the budget by more than its rounding error. Derivatives reach `delta` too.
    Other arguments are those of `nearest_policy`.
    """
    require_shape("delta", delta, ())
    policy, _, limits = _arguments(policy, None, tolerance, max_steps)
    limits = limits._replace(valid=limits.valid & require_within("delta", delta, 0, math.inf))
    experiences_of = CurrentExperiences(experiences_of, policy, n_features_of(goal))
    return _best(
        experiences_of, policy, strongly_typed(goal), as_setting(delta), limits, per_step, on_failure
    )


def goal_complexity_curve(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    goal: Goal | TelicState,
    deltas: Float[ArrayLike, " D"],
    **options: Any,
) -> BestPolicy:
    """`best_policy` for each budget (Fig. 6); every array of the result has a leading axis for them."""
    require_shape("deltas", deltas, ("D",))
    require_within("deltas", as_float(deltas), 0, math.inf)
    policy, goal = as_parameters(policy), strongly_typed(goal)
    experiences_of = CurrentExperiences(experiences_of, policy, n_features_of(goal))
    return _over_budgets(experiences_of, policy, goal, as_setting(deltas), _as_values(options))


def granularity_complexity_curve(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    state_of: Callable[[Array], TelicState],
    epsilons: Float[ArrayLike, " E"],
    **options: Any,
) -> NearestPolicy:
    """`nearest_policy` in `state_of(epsilon)` for each sensitivity (Fig. 5), along a leading axis."""
    require_shape("epsilons", epsilons, ("E",))
    require_within("epsilons", as_float(epsilons), 0, math.inf)
    policy, states = as_parameters(policy), jax.vmap(state_of)(as_float(epsilons))
    if not isinstance(states, TelicState):
        raise TypeError(f"state_of must return a TelicState, not {type(states).__name__}")
    experiences_of = CurrentExperiences(experiences_of, policy, states.lower.shape[-1])
    return _over_states(experiences_of, policy, states, _as_values(options))


def _arguments(policy: PyTree, initial: Any, tolerance: Any, max_steps: Any) -> tuple[PyTree, PyTree, Limits]:
    policy, initial = as_parameters(policy), None if initial is None else as_parameters(initial)
    if initial is not None and jax.tree.map(np.shape, initial) != jax.tree.map(np.shape, policy):
        raise ValueError("initial must have the structure and shapes of policy")
    valid = True if tolerance is None else require_within("tolerance", tolerance, 0, 1)
    tolerance = None if tolerance is None else as_setting(tolerance)
    return policy, initial, Limits(tolerance, as_setting(max_steps, int), valid)


def _as_values(options: dict[str, Any]) -> dict[str, Any]:
    """Options with their numbers as arrays, so that new ones do not recompile."""
    given = {name: value for name, value in options.items() if value is not None}
    require_within("tolerance", given.get("tolerance", 0), 0, 1)
    forms = {"tolerance": as_setting, "max_steps": lambda n: as_setting(n, int), "initial": as_parameters}
    return options | {name: form(given[name]) for name, form in forms.items() if name in given}


def _valid(limits: Limits, family: Family, goal: Goal | TelicState) -> Limits:
    return limits._replace(valid=limits.valid & family.valid() & goal.valid())


@jit
def _nearest(
    experiences_of: Callable,
    policy: PyTree,
    state: TelicState,
    initial: PyTree,
    limits: Limits,
    per_step: bool,
    on_failure: OnFailure,
) -> NearestPolicy:
    family = Family(experiences_of, policy, n_features_of(state), per_step)
    start = family.origin if initial is None else flatten(initial)[0].astype(family.origin.dtype)
    fixed = detach((family, state, start))
    outcome, shortfall = enter(*fixed, _valid(limits, *fixed[:2]))
    point, multipliers = outcome.state[:2]
    active = (multipliers != 0) | (state.lower == state.upper)
    bounds = jnp.where(active, family.to_search(jnp.where(multipliers > 0, state.lower, state.upper)), 0)
    program = Program(family, None, bounds, active, jnp.asarray(False), point.metric)
    found = differentiable(program, outcome, point.values[0], point.values[1:], on_failure)
    nearest = flatten(policy)[1](found.x)
    multipliers = (found.multipliers / family.scale).astype(start.dtype)
    moments = family.to_user(found.moments)
    return NearestPolicy(*outcome[1:], nearest, found.value, moments, multipliers, shortfall)


@jit
def _best(
    experiences_of: Callable,
    policy: PyTree,
    goal: Goal | TelicState,
    delta: Array,
    limits: Limits,
    per_step: bool,
    on_failure: OnFailure,
) -> BestPolicy:
    family = Family(experiences_of, policy, n_features_of(goal), per_step)
    delta = delta.astype(family.origin.dtype)
    fixed = detach((family, goal, delta))
    outcome = spend(*fixed, _valid(limits, *fixed[:2]))
    if isinstance(goal, Goal):
        outcome = _in_users_units(outcome, fixed[0], detach(goal))
    point, active = outcome.state.point, (outcome.state.multipliers != 0) & (delta > 0)
    program = Program(family, goal, jnp.where(active, delta, 0), active, delta == 0, point.metric)
    moments = fixed[0].moments(point.x) if isinstance(goal, TelicState) else point.carry
    found = differentiable(program, outcome, point.values[1], moments, on_failure)
    value = found.value if isinstance(goal, TelicState) else -found.value
    best = flatten(policy)[1](found.x)
    return BestPolicy(*outcome[1:], best, value, found.complexity, family.to_user(found.moments))


def _in_users_units(outcome: Outcome[Search], family: Family, goal: Goal) -> Outcome[Search]:
    """The search for a goal, with its value, residual and price of the budget as the user sees them."""
    search, unit = outcome.state, family.weigh(goal)[1]
    value = -goal.value(family.to_user(search.point.carry)).astype(unit.dtype)
    point = search.point._replace(values=search.point.values.at[0].set(value))
    search = search._replace(point=point, multipliers=unit * search.multipliers)
    return outcome._replace(state=search, residual=unit * outcome.residual)


@jit
def _over_budgets(
    experiences_of: Callable, policy: PyTree, goal: Any, deltas: Array, options: dict
) -> BestPolicy:
    return eqx.filter_vmap(lambda delta: best_policy(experiences_of, policy, goal, delta=delta, **options))(
        deltas
    )


@jit
def _over_states(
    experiences_of: Callable, policy: PyTree, states: TelicState, options: dict
) -> NearestPolicy:
    return eqx.filter_vmap(lambda state: nearest_policy(experiences_of, policy, state, **options))(states)
