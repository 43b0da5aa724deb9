"""The nearest policy in a telic state, the best policy within a KL budget, and the curves that they trace."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import as_float, as_setting, is_traced, require_shape, require_within
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.loop import Outcome
from telicjax.numerics.parameters import as_parameters, flatten, strongly_typed
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import Minimum
from telicjax.telic.control.solver.bound import attained, least_complexities, least_complexity
from telicjax.telic.control.solver.family import ExperiencesOf, Family, Target, TracedFamily, trace_family
from telicjax.telic.control.solver.kkt import Program, differentiable
from telicjax.telic.control.solver.programs import bounds_of, enter, spend
from telicjax.telic.control.solver.stages import in_stages
from telicjax.telic.goals import Goal
from telicjax.telic.state import TelicState

_NO_GRADIENT = "An input is NaN or out of range, or experiences_of has no finite gradient at policy."
SEARCH_ADVICE = {Status.INVALID_INPUT: f"{_NO_GRADIENT} Call outside jit and vmap to check the inputs."}


class NearestPolicy(AbstractResult):
    """The policy in a telic state that is nearest to the default, as far as local search can tell.

    `residual` is the complexity that the search still expected to save. An infeasible lane has infinite
    `complexity`, and NaN `policy`, `moments` and `multipliers`. Any other unsolved lane has NaN `complexity`.

    Attributes:
        policy: `argmin KL(P_θ || P_default)` over `θ` with `P_θ` in the state.
        complexity: that divergence. It is at least the telic distance, which may also tilt the environment.
        moments: `E_θ[f]`.
        multipliers: the derivative of `complexity` in the bound that each feature presses on.
        shortfall: the least telic distance to the state that any policy tried had; `+inf` if no
            distribution at all is in the state.
        lower_bound: on the complexity of any policy in the state, so `+inf` proves that there is none. It is
            the causal distance if the experiences have one and `θ` changes only their policy, and else 0.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> print(f"{tx.nearest_policy(coin, jnp.zeros(2), tx.TelicState(0.75)).multipliers[0]:.2f}")  # log 3
        1.10
    """

    policy: PyTree
    complexity: Float[Array, ""]
    moments: Float[Array, " K"]
    multipliers: Float[Array, " K"]
    shortfall: Float[Array, ""]
    lower_bound: Float[Array, ""]
    _advice: ClassVar = SEARCH_ADVICE | {
        Status.INFEASIBLE: "No policy was found in the state. If lower_bound is finite, try another initial."
    }


class BestPolicy(AbstractResult):
    """The best policy with `KL(P_θ || P_default) <= delta`, as far as local search can tell.

    `residual` is the gain in `value` that the search still expected. An unsolved lane has NaN `value`.

    Attributes:
        policy: that policy. If several are inside a target state, it is the first one met.
        value: the goal's value, which was maximized, or the telic distance to the state, which was minimized.
        complexity: `KL(P_θ || P_default)`.
        moments: `E_θ[f]`.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> print(f"{tx.best_policy(coin, jnp.zeros(2), tx.Goal(), delta=0.1308).complexity:.3f}")
        0.131
    """

    policy: PyTree
    value: Float[Array, ""]
    complexity: Float[Array, ""]
    moments: Float[Array, " K"]
    _advice: ClassVar = SEARCH_ADVICE


def nearest_policy(
    experiences_of: ExperiencesOf,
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

    This is the policy complexity of Amir et al., Appendix B.2. The family is every value of the
    floating-point arrays of `policy`, and `experiences_of(θ)` gives `P_θ`. Derivatives reach `policy`,
    `state` and whatever `experiences_of` holds or closes over. `per_step` divides divergences by the
    experiences' `horizon`. The search begins at `initial`, by default `policy`.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> found = tx.nearest_policy(coin, jnp.zeros(2), tx.TelicState(0.75))
        >>> print(f"{found.complexity:.4f}")  # 0.75 log 1.5 + 0.25 log 0.5
        0.1308
    """
    require_state(state)
    given = trace_family(experiences_of, policy, state, per_step)
    settings, initial = _settings(tolerance, max_steps, on_failure), _initial(given, initial)
    return _with_bound(in_stages(_nearest, given, settings, initial, state), given, state)


def best_policy(
    experiences_of: ExperiencesOf,
    policy: PyTree,
    goal: Goal | TelicState,
    *,
    delta: ArrayLike,
    per_step: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    on_failure: OnFailure = "nan",
) -> BestPolicy:
    """The policy with `KL(P_θ || P_policy) <= delta` that has a goal's highest value, or is nearest a state.

    Toward a state, this is line 5 of Algorithm 2 in Amir et al. The answer stays inside the budget by more
    than its rounding error. Derivatives reach `delta` too. Other arguments are those of `nearest_policy`.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> print(f"{tx.best_policy(coin, jnp.zeros(2), tx.Goal(), delta=0.1308).value:.3f}")
        0.750
    """
    require_shape("delta", delta, ())
    require_within("delta", delta, 0, math.inf)
    given = trace_family(experiences_of, policy, goal, per_step)
    settings = _settings(tolerance, max_steps, on_failure)
    return in_stages(_best, given, settings, strongly_typed(goal), as_setting(delta))


def goal_complexity_curve(
    experiences_of: ExperiencesOf,
    policy: PyTree,
    goal: Goal | TelicState,
    deltas: Float[ArrayLike, " D"],
    **options: Any,
) -> BestPolicy:
    """`best_policy`, with its options, for each budget along a leading axis (Amir et al., Fig. 6).

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> [f"{v:.3f}" for v in tx.goal_complexity_curve(coin, jnp.zeros(2), tx.Goal(), [0, 0.1308]).value]
        ['0.500', '0.750']
    """
    given = trace_family(experiences_of, policy, goal, options.pop("per_step", False))
    return in_stages(
        _curve, given, _best, (_settings(**options), strongly_typed(goal)), _axis("deltas", deltas)
    )


def granularity_complexity_curve(
    experiences_of: ExperiencesOf,
    policy: PyTree,
    state_of: Callable[[Array], TelicState],
    epsilons: Float[ArrayLike, " E"],
    **options: Any,
) -> NearestPolicy:
    """`nearest_policy` in `state_of(epsilon)` for each sensitivity, on a leading axis (Amir et al., Fig. 5).

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> best_bin = lambda epsilon: tx.TelicState(1 - epsilon)
        >>> found = tx.granularity_complexity_curve(coin, jnp.zeros(2), best_bin, [0.25])
        >>> print(f"{found.complexity[0]:.4f}")
        0.1308
    """
    states, initial = jax.vmap(state_of)(_axis("epsilons", epsilons)), options.pop("initial", None)
    require_state(states, "what state_of returns")
    one = TelicState(np.zeros(states.lower.shape[1:]))
    given = trace_family(experiences_of, policy, one, options.pop("per_step", False))
    # Some point of most curves needs a fallback, so trying without would only compile twice.
    return _curve(given, _nearest, (_settings(**options), _initial(given, initial)), states)


def require_state(state: object, name: str = "state") -> None:
    """Raise unless this is a telic state."""
    if not isinstance(state, TelicState):
        raise TypeError(f"{name} must be a TelicState, not {type(state).__name__}")


def _settings(
    tolerance: ArrayLike | None = None, max_steps: ArrayLike = 1000, on_failure: OnFailure = "nan"
) -> Settings:
    return Settings.of(tolerance, max_steps, on_failure, largest=1)


def _initial(given: TracedFamily, initial: PyTree) -> PyTree:
    if initial is None:
        return None
    initial = as_parameters(initial, "initial")
    if jax.tree.map(np.shape, initial) != jax.tree.map(np.shape, given.policy):
        raise ValueError("initial must have the structure and shapes of policy")
    return initial


def _axis(name: str, values: ArrayLike) -> Float[Array, " N"]:
    require_shape(name, values, ("N",))
    require_within(name, as_float(values), 0, math.inf)
    return strongly_typed(as_float(values))


@jit
def _curve[Result](
    given: TracedFamily, search: Callable[..., Result], fixed: tuple, points: PyTree
) -> Result:
    return eqx.filter_vmap(lambda point: search(given, *fixed, point))(points)


def _with_bound(found: NearestPolicy, given: TracedFamily, state: TelicState) -> NearestPolicy:
    """The result with the lower bound, if a search without fallbacks left that open."""
    if is_traced(found.status) or not np.isnan(np.asarray(found.lower_bound)):
        return found
    least = least_complexities(given, np.array([[state.lower, state.upper]]))[0]
    return dataclasses.replace(found, lower_bound=as_float(np.fmin(least, np.asarray(found.complexity))))


@jit
def _nearest(given: TracedFamily, settings: Settings, initial: PyTree, state: TelicState) -> NearestPolicy:
    family, rebuild = Family(given), flatten(given.policy)[1]
    fixed, target, initial = detach((family, state, initial))
    start = fixed.origin if initial is None else flatten(initial)[0].astype(family.origin.dtype)
    before = None if initial is None else fixed.moments(fixed.origin)
    checked = settings.only_if(fixed.valid() & target.valid())
    outcome, shortfall = enter(fixed, bounds_of(fixed, target), start, checked, before)
    point, multipliers = outcome.state[:2]
    if given.thorough:
        least = least_complexity(fixed, target)
    else:
        least = attained(fixed, target, point.values[0], multipliers / fixed.scale)
    proved = (least == jnp.inf) & (outcome.status < Status.INFEASIBLE) & (outcome.status != Status.CONVERGED)
    outcome = outcome._replace(status=jnp.where(proved, Status.INFEASIBLE, outcome.status).astype(jnp.int32))
    active = (multipliers != 0) | (state.lower == state.upper)
    bounds = jnp.where(active, family.to_search(jnp.where(multipliers > 0, state.lower, state.upper)), 0)
    program = Program(family, None, bounds, active, jnp.asarray(False), point.metric)
    value, x, multipliers, _, moments = differentiable(program, outcome, point.values[1:], settings)
    value, multipliers = bare(value, outcome.status), (multipliers / family.scale).astype(start.dtype)
    # Rounding must not leave the bound above an answer.
    least = jnp.where(shortfall == jnp.inf, jnp.inf, least)
    least = jnp.where(value < least, detach(value), least)
    return NearestPolicy(
        *outcome[1:], rebuild(x), value, family.to_user(moments), multipliers, shortfall, least
    )


@jit
def _best(given: TracedFamily, settings: Settings, goal: Target, delta: Array) -> BestPolicy:
    family, rebuild = Family(given), flatten(given.policy)[1]
    delta = delta.astype(family.origin.dtype)
    fixed = detach((family, goal, delta))
    outcome = spend(*fixed, settings.only_if(fixed[0].valid() & fixed[1].valid() & (delta >= 0)))
    if isinstance(goal, Goal):
        outcome = _in_users_units(outcome, fixed[0], detach(goal))
    point, active = outcome.state.point, (outcome.state.multipliers != 0) & (delta > 0)
    program = Program(family, goal, jnp.where(active, delta, 0), active, delta == 0, point.metric)
    moments = fixed[0].moments(point.x) if isinstance(goal, TelicState) else point.carry
    value, x, _, complexity, moments = differentiable(program, outcome, moments, settings)
    value = bare(value if isinstance(goal, TelicState) else -value, outcome.status)
    return BestPolicy(*outcome[1:], rebuild(x), value, complexity, family.to_user(moments))


def _in_users_units(outcome: Outcome[Minimum], family: Family, goal: Goal) -> Outcome[Minimum]:
    """The search for a goal, with its value, residual and price of the budget as the user sees them."""
    search, unit = outcome.state, family.weigh(goal)[1]
    value = -goal.value(family.to_user(search.point.carry)).astype(unit.dtype)
    point = search.point._replace(values=search.point.values.at[0].set(value))
    search = search._replace(point=point, multipliers=unit * search.multipliers)
    return outcome._replace(state=search, residual=unit * outcome.residual)
