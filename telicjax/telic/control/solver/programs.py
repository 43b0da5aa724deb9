"""The two searches over a policy family, without derivatives: spend a budget, and enter a state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, require_shape
from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import Outcome
from telicjax.numerics.sqp.model import Bounds, Point, Search, Shape, precision
from telicjax.numerics.sqp.search import minimize_within
from telicjax.telic.control.solver.family import Family
from telicjax.telic.control.solver.softening import follow
from telicjax.telic.goals import Goal
from telicjax.telic.projection.project import Projection, project
from telicjax.telic.state import TelicState


class Limits(NamedTuple):
    """When a search stops, and whether it starts."""

    tolerance: Float[Array, ""] | None = None
    max_steps: ArrayLike = 500
    valid: Valid = True

    def at(self, share: Array, valid: Array) -> "Limits":
        """Those of one search along a softened path, on which only the last must be exact."""
        default = 1e-14 if jnp.finfo(share.dtype).bits == 64 else 1e-8
        tolerance = default if self.tolerance is None else self.tolerance.astype(share.dtype)
        return Limits(jnp.maximum(tolerance, jnp.where(share < 1, 1e-5, 0 * share)), self.max_steps, valid)


def budget_slack(delta: Array) -> Array:
    """The rounding error of a divergence of this size. Searches aim twice this far inside the budget."""
    slack = precision(delta.dtype) * (delta + jnp.sqrt(delta)) / 4 + 2 * jnp.finfo(delta.dtype).eps
    return jnp.where(jnp.isinf(delta), 0, jnp.minimum(slack, delta / 8))


def spend(
    family: Family,
    goal: Goal | TelicState,
    delta: Array,
    limits: Limits,
    inside: TelicState | None = None,
) -> Outcome[Search]:
    """Minimize the score with a complexity of at most `delta` and, if given, staying `inside` a state.

    The point's `carry` is its moments for a `Goal`, and its projection's multipliers for a state. A goal's
    value and all moments are in the search's units.
    """

    def solve(share: Array, start: Array, valid: Array) -> tuple[Outcome[Search], Array]:
        outcome = _spend(family.softened(share), goal, share * delta, start, limits.at(share, valid), inside)
        return outcome, outcome.state.initial

    def is_best(outcome: Outcome[Search]) -> Array:
        arrived = (outcome.status == Status.CONVERGED) & (outcome.state.point.values[0] == 0)
        return (delta == 0) | (arrived & isinstance(goal, TelicState))

    outcome, initial, _ = follow(solve, family.origin, family.origin, family.gap, limits.valid, is_best)
    return outcome._replace(state=outcome.state._replace(initial=initial))


def _spend(
    family: Family, goal: Goal | TelicState, delta: Array, start: Array, limits: Limits, inside: Any
) -> Outcome[Search]:
    dtype, slack = family.origin.dtype, budget_slack(delta)
    rows = jnp.stack([-jnp.inf, delta - 2 * slack, slack, delta])[:, None].astype(dtype)
    if inside is not None:
        rows = jnp.concatenate([rows, _rows(family, inside)], axis=1)

    def evaluate(x: Array, carry: Array, with_metric: Array) -> Point:
        if isinstance(goal, TelicState):
            value, gradient, status, carry = _distance(family, goal, x, carry)
        else:
            carry, pull = jax.vjp(family.moments, x)
            weights, status = -family.weigh(goal)[0], jnp.int32(Status.CONVERGED)
            value, (gradient,) = matmul(carry, weights), pull(weights)
        cost, slope, metric = family.measure(x, with_metric)
        values, jacobian = jnp.stack([value, cost]), jnp.stack([gradient, slope])
        if inside is not None:
            moments, normals = family.sensitivities(x)
            values, jacobian = jnp.append(values, moments), jnp.vstack([jacobian, normals])
        return Point(x, values, jacobian, metric, status, carry)

    outcome = minimize_within(
        evaluate,
        start,
        Bounds(*rows),
        Shape(jnp.sqrt(2 * delta), nonnegative=isinstance(goal, TelicState)),
        carry=jnp.zeros(n_features_of(goal), dtype),
        **limits._replace(max_steps=jnp.where(delta > 0, limits.max_steps, 1))._asdict(),
    )
    # With no budget the start is the answer, and the one step only evaluates it.
    settled = (delta == 0) & (outcome.status <= Status.NO_PROGRESS)
    return outcome._replace(
        status=jnp.where(settled, Status.CONVERGED, outcome.status).astype(jnp.int32),
        residual=jnp.where(settled, 0, outcome.residual),
    )


def enter(family: Family, state: TelicState, start: Array, limits: Limits) -> tuple[Outcome[Search], Array]:
    """Minimize the complexity inside a state. Also gives the least telic distance found on the way in.

    The moments and their multipliers are in the search's units.
    """

    def solve(share: Array, start: Array, valid: Array) -> tuple[Outcome[Search], Array]:
        return _enter(family.softened(share), state, start, limits.at(share, valid))

    def is_best(outcome: Outcome[Search]) -> Array:
        return (outcome.status == Status.CONVERGED) & (outcome.state.point.values[0] <= 0)

    outcome, _, shortfall = follow(solve, start, family.origin, family.gap, limits.valid, is_best)
    return outcome, shortfall


def _enter(family: Family, state: TelicState, start: Array, limits: Limits) -> tuple[Outcome[Search], Array]:
    """The first phase descends the telic distance, which has a gradient where moments are too small to."""
    dtype, rows = start.dtype, _rows(family, state)
    # Going back toward the origin, a step must not land where the moments have lost their gradient.
    rows = rows.at[3].set(0.3 * Bounds(*rows).violation(family.moments(family.origin)))
    unbounded = _rows(family, TelicState(np.full(rows.shape[1], -np.inf)))

    def phase(carry: tuple[Array, Array], entering: Array) -> tuple[tuple[Array, Array], Outcome[Search]]:
        def evaluate(x: Array, warm: Array, with_metric: Array) -> Point:
            cost, slope, metric = family.measure(x, with_metric)
            free = (jnp.zeros_like(warm), jnp.zeros((len(warm), len(x)), dtype))
            (value, gradient, status, warm), (moments, normals) = jax.lax.cond(
                entering,
                lambda: (_distance(family, state, x, warm), free),
                lambda: ((cost, slope, jnp.int32(Status.CONVERGED), warm), family.sensitivities(x)),
            )
            return Point(x, jnp.append(value, moments), jnp.vstack([gradient, normals]), metric, status, warm)

        outcome = minimize_within(
            evaluate,
            carry[0],
            Bounds(*jnp.where(entering, unbounded, rows)),
            Shape(jnp.where(entering, jnp.inf, 0).astype(dtype), nonnegative=True),
            carry=rows[2],
            **limits._replace(valid=carry[1])._asdict(),
        )
        short = outcome.state.point.values[0] > jnp.maximum(precision(dtype), 100 * outcome.residual)
        stuck = entering & short & (outcome.status == Status.CONVERGED)
        outcome = outcome._replace(
            status=jnp.where(stuck, Status.INFEASIBLE, outcome.status).astype(jnp.int32)
        )
        # With no price on divergence, the descent may give up on an action before its sequel has improved.
        onward = jnp.where(stuck, start, outcome.state.point.x)
        return (onward, stuck | (outcome.status < Status.INFEASIBLE)), outcome

    # One loop run twice compiles in half the time of two.
    _, both = jax.lax.scan(phase, (start, jnp.asarray(limits.valid)), jnp.array([True, False]))
    rescued = (both.status[0] == Status.INFEASIBLE) & (both.status[1] == Status.CONVERGED)
    last = (rescued | (both.status[0] < Status.INFEASIBLE)).astype(jnp.int32)
    outcome = jax.tree.map(lambda leaf: leaf[last], both)
    return outcome._replace(steps=both.steps.sum(dtype=jnp.int32)), jnp.where(
        rescued, 0, both.state.point.values[0, 0]
    )


def n_features_of(goal: Goal | TelicState) -> int:
    """`K`, for a goal or a state."""
    if not isinstance(goal, Goal | TelicState):
        raise TypeError(f"goal must be a Goal or a TelicState, not {type(goal).__name__}")
    values = goal.weights if isinstance(goal, Goal) else goal.lower
    require_shape("goal", values, ("K",))
    return len(values)


def _rows(family: Family, state: TelicState) -> Array:
    lower, upper = family.to_search(state.lower), family.to_search(state.upper)
    return jnp.stack([lower, upper, jnp.zeros_like(lower), jnp.full_like(lower, jnp.inf)])


def _distance(family: Family, state: TelicState, x: Array, warm: Array) -> tuple[Array, Array, Array, Array]:
    """The telic distance, its gradient, and the projection's status and multipliers."""

    def dual(x: Array) -> tuple[Array, Projection]:
        # With the multipliers held, its gradient is the distance's, and nothing else is traced for it.
        experiences = family.experiences_at(x)
        inner = project(detach(experiences), state, initial=warm)
        model, _, scale, *_ = experiences.standardized()
        return -model.log_partition(inner.multipliers * scale).astype(x.dtype), inner

    gradient, inner = jax.grad(dual, has_aux=True)(x)
    gradient = jnp.where(jnp.any(inner.multipliers != 0), gradient, 0)
    return inner.last_distance.astype(x.dtype), gradient, inner.status, inner.multipliers.astype(x.dtype)
