"""The two searches over a policy family, without derivatives: spend a budget, and enter a state.

An action of probability `exp(-100)` has no gradient in float32, however good it is. Scaling the parameters
toward 0 makes it common. Whatever matters to the answer at one scale still has a fair probability in the
answer at a few times less, so from a saturated policy a second search follows the answer up the scales.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import Outcome, choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import Bounds, Point, Search, Shape, precision
from telicjax.numerics.sqp.search import minimize_within, tolerance_of
from telicjax.telic.control.solver.family import Family, Target
from telicjax.telic.control.solver.softening import scaled
from telicjax.telic.projection.project import Projection, project
from telicjax.telic.state import TelicState

# In nats: the gap between log-probabilities above which a path is followed, and the most at its start.
_SATURATED, _SOFT = 8.0, 4.0
_GROWTH = 3.0

type _Found = tuple[Outcome[Search], Array]


def spend(
    family: Family, goal: Target, delta: Array, settings: Settings, within: TelicState | None = None
) -> Outcome[Search]:
    """Minimize the score with a complexity of at most `delta` and, if given, staying `within` a state.

    The point's `carry` is its moments for a `Goal`, and its projection's multipliers for a state. A goal's
    value and all moments are in the search's units.
    """

    def is_best(outcome: Outcome[Search]) -> Array:
        arrived = (outcome.status == Status.CONVERGED) & (outcome.state.point.values[0] == 0)
        return (delta == 0) | (arrived & isinstance(goal, TelicState))

    solve = partial(_spend, goal, delta, within)
    outcome, initial, _ = _follow(solve, is_best, family, family.origin, settings)
    return outcome._replace(state=outcome.state._replace(initial=initial))


def _spend(
    goal: Target, delta: Array, within: TelicState | None, family: Family, start: Array, settings: Settings
) -> _Found:
    delta = family.softness * delta
    # The search aims inside the budget by twice the rounding error of a divergence of this size.
    slack = precision(delta.dtype) * (delta + jnp.sqrt(delta)) / 4 + 2 * jnp.finfo(delta.dtype).eps
    slack = jnp.where(jnp.isinf(delta), 0, jnp.minimum(slack, delta / 8))
    rows = jnp.stack([-jnp.inf, delta - 2 * slack, slack, delta])[:, None].astype(start.dtype)
    if within is not None:
        rows = jnp.concatenate([rows, _rows(family, within)], axis=1)

    def evaluate(x: Array, carry: Array, with_metric: Array) -> Point:
        if isinstance(goal, TelicState):
            value, gradient, status, carry = _distance(family, goal, x, carry)
        else:
            carry, pull = jax.vjp(family.moments, x)
            weights, status = -family.weigh(goal)[0], jnp.int32(Status.CONVERGED)
            value, (gradient,) = matmul(carry, weights), pull(weights)
        cost, slope, metric = family.measure(x, with_metric)
        values, jacobian = jnp.stack([value, cost]), jnp.stack([gradient, slope])
        if within is not None:
            moments, normals = family.sensitivities(x)
            values, jacobian = jnp.append(values, moments), jnp.vstack([jacobian, normals])
        return Point(x, values, jacobian, metric, status, carry)

    # With no budget the start is the answer, and the one step only evaluates it.
    settings = replace(settings, max_steps=jnp.where(delta > 0, settings.max_steps, 1))
    shape = Shape(jnp.sqrt(2 * delta), nonnegative=isinstance(goal, TelicState))
    carry = jnp.zeros_like(family.offset, start.dtype)
    outcome = minimize_within(evaluate, start, Bounds(*rows), shape, carry, settings)
    settled = outcome._replace(status=jnp.int32(Status.CONVERGED), residual=jnp.zeros_like(outcome.residual))
    outcome = choose((delta == 0) & (outcome.status <= Status.NO_PROGRESS), settled, outcome)
    return outcome, outcome.state.initial


def enter(family: Family, state: TelicState, start: Array, settings: Settings) -> _Found:
    """Minimize the complexity inside a state. Also gives the least telic distance found on the way in.

    The moments and their multipliers are in the search's units.
    """

    def is_best(outcome: Outcome[Search]) -> Array:
        return (outcome.status == Status.CONVERGED) & (outcome.state.point.values[0] <= 0)

    outcome, _, shortfall = _follow(partial(_enter, state), is_best, family, start, settings)
    return outcome, shortfall


def _enter(state: TelicState, family: Family, start: Array, settings: Settings) -> _Found:
    """The first phase descends the telic distance, which has a gradient where moments are too small to."""
    dtype, rows = start.dtype, _rows(family, state)
    # Going back toward the origin, a step must not land where the moments have lost their gradient.
    rows = rows.at[3].set(0.3 * Bounds(*rows).violation(family.moments(family.origin)))
    unbounded = jnp.array([[-jnp.inf], [jnp.inf], [0], [jnp.inf]], dtype)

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

        bounds = Bounds(*jnp.where(entering, unbounded, rows))
        shape = Shape(jnp.where(entering, jnp.inf, 0).astype(dtype), nonnegative=True)
        outcome = minimize_within(evaluate, carry[0], bounds, shape, rows[2], settings.only_if(carry[1]))
        short = outcome.state.point.values[0] > jnp.maximum(precision(dtype), 100 * outcome.residual)
        stuck = entering & short & (outcome.status == Status.CONVERGED)
        status = jnp.where(stuck, Status.INFEASIBLE, outcome.status).astype(jnp.int32)
        # With no price on divergence, the descent may give up on an action before its sequel has improved.
        onward = jnp.where(stuck, start, outcome.state.point.x)
        return (onward, stuck | (status < Status.INFEASIBLE)), outcome._replace(status=status)

    # One loop run twice compiles in half the time of two.
    _, both = jax.lax.scan(phase, (start, jnp.asarray(True)), jnp.array([True, False]))
    rescued = (both.status[0] == Status.INFEASIBLE) & (both.status[1] == Status.CONVERGED)
    last = (rescued | (both.status[0] < Status.INFEASIBLE)).astype(jnp.int32)
    outcome = jax.tree.map(lambda leaf: leaf[last], both)._replace(steps=both.steps.sum(dtype=jnp.int32))
    return outcome, jnp.where(rescued, 0, both.state.point.values[0, 0])


def _rows(family: Family, state: TelicState) -> Array:
    """The fields of `Bounds` that keep the moments in a state."""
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


def _follow(solve: Callable, is_best: Callable, family: Family, start: Array, settings: Settings) -> tuple:
    """The better of a search from `start` and, if the origin is saturated, one along the softened path.

    `solve(family, start, settings)` gives an outcome and a number, and `is_best` says that nothing can beat
    an outcome. The number is returned for the first search and for the one chosen.
    """
    origin, gap = family.origin, family.gap
    last = jnp.where(gap > _SATURATED, jnp.ceil(jnp.log(gap / _SOFT) / jnp.log(_GROWTH)) + 1, 0)
    softest = scaled(origin, (_GROWTH ** (1 - last)).astype(start.dtype))

    def search(scale: Array, x: Array, going: Array) -> _Found:
        # Only the last search of the path must be exact.
        tolerance = jnp.maximum(tolerance_of(settings, x), jnp.where(scale < 1, 1e-5, 0 * scale))
        return solve(family.softened(scale), x, replace(settings, tolerance=tolerance).only_if(going))

    def stage(carry: tuple) -> tuple:
        index, going, plain, previous, steps = carry
        scale = jnp.where(index == 0, 1, _GROWTH ** (index - last)).astype(start.dtype)
        point = previous[0].state.point
        x = jnp.select([index == 0, index == 1], [start, scaled(origin, scale)], point.x)
        # What the path never moved, such as the policy in a state that is never visited, is as it was given.
        # But if it moved nothing, the softest policy was inside the target, and is the start that is needed.
        unused = (x == softest) & (jnp.any(x != softest) | jnp.all(point.jacobian == 0, 0))
        found = closed(scale, jnp.where((index == last) & (index > 0) & unused, origin, x), going)
        more = jnp.where(index == 0, ~is_best(found[0]), found[0].status < Status.INFEASIBLE)
        plain = choose(index == 0, found, plain)
        return index + 1, more & (index < last), plain, found, steps + found[0].steps

    # One loop for every search compiles the solver once.
    closed = eqx.filter_closure_convert(search, gap, start, jnp.asarray(True))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(closed, gap, start, jnp.asarray(True)))
    first = (jnp.int32(0), jnp.asarray(True), blank, blank, jnp.int32(0))
    *_, plain, path, steps = jax.lax.while_loop(lambda carry: carry[1], stage, first)
    outcome, extra = choose(_prefer(path[0], plain[0]), path, plain)
    return outcome._replace(steps=steps), plain[1], extra


def _prefer(path: Outcome[Search], plain: Outcome[Search]) -> Array:
    """A lower value within the bounds wins even unconverged, since it refutes the other's convergence."""

    def beats(one: Outcome[Search], other: Outcome[Search]) -> Array:
        lower = one.state.point.values[0] < other.state.point.values[0] - margin
        return (one.status < Status.INFEASIBLE) & one.state.inside & lower

    # A search that stalled may have lost its estimate of the noise along with its multipliers.
    margin = jnp.where(path.status == Status.CONVERGED, 4 * path.state.noise, finite(plain.state.noise))
    nearer = (path.status == Status.INFEASIBLE) & ~(path.state.point.values[0] >= plain.state.point.values[0])
    return (
        beats(path, plain)
        | ((path.status < plain.status) & ~beats(plain, path))
        | (nearer & (plain.status == Status.INFEASIBLE))
    )
