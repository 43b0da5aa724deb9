"""The two searches over a policy family, without derivatives: spend a budget, and enter a state.

An action of probability `exp(-100)` has no gradient in float32, however good it is. Scaling the parameters
toward 0 makes it common. Whatever matters to the answer at one scale still has a fair probability in the
answer at a few times less, so from a saturated policy a second search follows the answer up the scales.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import Outcome, choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import Bounds, Minimum, Point, Shape, precision
from telicjax.numerics.sqp.search import minimize_within, tolerance_of
from telicjax.telic.control.solver.family import Family, Target
from telicjax.telic.control.solver.softening import SATURATED, scaled
from telicjax.telic.control.solver.stages import projection
from telicjax.telic.projection.project import Projection
from telicjax.telic.state import TelicState

# In nats: the greatest gap between log-probabilities at the start of a softened path.
_SOFT = 4.0
_GROWTH = 3.0
# Going back toward the origin, a step must not land where the moments have lost their gradient.
_BACKSLIDE = 0.3
# The phases of entering a state: under its bounds at once, or else down its distance and then under them.
_DIRECT, _DESCENT, _RETURN = range(3)


class Found(NamedTuple):
    """A search's outcome, and the least distance to its target on the way. `phase` is the one to run next."""

    outcome: Outcome[Minimum]
    shortfall: Float[Array, ""]
    phase: Int[Array, ""]


def spend(
    family: Family, goal: Target, delta: Array, settings: Settings, within: TelicState | None = None
) -> Outcome[Minimum]:
    """Minimize the score with a complexity of at most `delta` and, if given, staying `within` a state.

    The point's `carry` is its moments for a `Goal`, and its projection's multipliers for a state. A goal's
    value and all moments are in the search's units.
    """

    def is_best(outcome: Outcome[Minimum]) -> Array:
        arrived = (outcome.status == Status.CONVERGED) & (outcome.state.point.values[0] == 0)
        return (delta == 0) | (arrived & isinstance(goal, TelicState))

    def solve(family: Family, start: Array, settings: Settings, _: Found) -> Found:
        return _whole(_spend(goal, delta, within, family, start, settings))

    n_bounds = 1 if within is None else 1 + len(within.lower)
    return _follow(solve, is_best, family, family.origin, settings, n_bounds).outcome


def _whole(outcome: Outcome[Minimum]) -> Found:
    return Found(outcome, jnp.zeros_like(outcome.residual), jnp.int32(_DIRECT))


def _spend(
    goal: Target, delta: Array, within: TelicState | None, family: Family, start: Array, settings: Settings
) -> Outcome[Minimum]:
    delta = family.softness * delta
    # The search aims inside the budget by twice the rounding error of a divergence of this size.
    slack = precision(delta.dtype) * (delta + jnp.sqrt(delta)) / 4 + 2 * jnp.finfo(delta.dtype).eps
    slack = jnp.where(jnp.isinf(delta), 0, jnp.minimum(slack, delta / 8))
    rows = jnp.stack([-jnp.inf, delta - 2 * slack, slack, delta])[:, None].astype(start.dtype)
    if within is not None:
        rows = jnp.concatenate([rows, jnp.stack(bounds_of(family, within))], axis=1)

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
    return choose((delta == 0) & (outcome.status <= Status.NO_PROGRESS), settled, outcome)


def enter(
    family: Family,
    bounds: Bounds,
    start: Array,
    settings: Settings,
    before: Array | None = None,
    *,
    inside: bool = False,
) -> tuple[Outcome[Minimum], Array]:
    """Minimize the complexity within bounds on the moments. Also gives the least telic distance found.

    Moments and multipliers are in the search's units. `before` is the origin's moments, and may be left out
    if the search starts there. A thorough search descends to the bounds first, which on average takes fewer
    steps, unless its start is `inside` them.
    """

    def is_best(outcome: Outcome[Minimum]) -> Array:
        return (outcome.status == Status.CONVERGED) & (outcome.state.point.values[0] <= 0)

    def solve(family: Family, start: Array, settings: Settings, last: Found) -> Found:
        if family.thorough:
            direct = inside & (family.gap <= SATURATED)
            wider = _with_leeway(bounds, family.moments(family.origin))
            return _enter(wider, direct, family, start, settings, last)
        return _whole(_enter_directly(bounds, before, family, start, settings))

    return _follow(solve, is_best, family, start, settings, len(bounds.lower))[:2]


def _with_leeway(bounds: Bounds, before: Array) -> Bounds:
    return bounds._replace(leeway=_BACKSLIDE * bounds.violation(before))


def _enter_directly(
    bounds: Bounds, before: Array | None, family: Family, start: Array, settings: Settings
) -> Outcome[Minimum]:
    """The first phase of `_enter` alone, which needs no projection."""

    def evaluate(x: Array, carry: Array, with_metric: Array) -> Point:
        (cost, slope, metric), (moments, normals) = family.measure(x, with_metric), family.sensitivities(x)
        values, jacobian = jnp.append(cost, moments), jnp.vstack([slope, normals])
        return Point(x, values, jacobian, metric, jnp.int32(Status.CONVERGED), carry)

    shape = Shape(jnp.zeros((), start.dtype), nonnegative=True, backslide=_BACKSLIDE * (before is None))
    bounds = bounds._replace(leeway=bounds.slack) if before is None else _with_leeway(bounds, before)
    return minimize_within(evaluate, start, bounds, shape, bounds.slack, settings)


def _enter(
    bounds: Bounds, direct: Array, family: Family, start: Array, settings: Settings, last: Found
) -> Found:
    """One phase. The telic distance has a gradient where the moments are too small to."""
    dtype = start.dtype
    phase = jnp.where((last.phase == _DIRECT) & ~direct, _DESCENT, last.phase)
    descending, state = phase == _DESCENT, TelicState(*(family.offset + family.scale * b for b in bounds[:2]))

    def evaluate(x: Array, warm: Array, with_metric: Array) -> Point:
        cost, slope, metric = family.measure(x, with_metric)
        free = (jnp.zeros_like(warm), jnp.zeros((len(warm), len(x)), dtype))
        (value, gradient, status, warm), (moments, normals) = jax.lax.cond(
            descending,
            lambda: (_distance(family, state, x, warm), free),
            lambda: ((cost, slope, jnp.int32(Status.CONVERGED), warm), family.sensitivities(x)),
        )
        return Point(x, jnp.append(value, moments), jnp.vstack([gradient, normals]), metric, status, warm)

    descended = (phase == _RETURN) & (last.outcome.status != Status.INFEASIBLE)
    start = jnp.where(descended, last.outcome.state.point.x, start)
    limits = choose(descending, Bounds(*jnp.array([[-jnp.inf], [jnp.inf], [0], [jnp.inf]], dtype)), bounds)
    shape = Shape(jnp.where(descending, jnp.inf, 0).astype(dtype), nonnegative=True)
    # With the descent at hand, a direct search that is slow is not worth finishing.
    most = jnp.where(phase == _DIRECT, 40 + 4 * len(start), settings.max_steps)
    settings = replace(settings, max_steps=jnp.minimum(settings.max_steps, most))
    outcome = minimize_within(evaluate, start, limits, shape, bounds.slack, settings)
    value, solved = outcome.state.point.values[0], outcome.status == Status.CONVERGED
    stuck = descending & solved & (value > jnp.maximum(precision(dtype), 100 * outcome.residual))
    outcome = outcome._replace(status=jnp.where(stuck, Status.INFEASIBLE, outcome.status).astype(jnp.int32))
    # With no price on divergence, the descent may give up on an action before its sequel has improved.
    onward = jnp.where(descending, stuck | (outcome.status < Status.INFEASIBLE), ~solved)
    following = jnp.where(onward & (phase != _RETURN), phase + 1, _DIRECT).astype(jnp.int32)
    found = Found(outcome, jnp.where(descending, value, jnp.where(descended, last.shortfall, 0)), following)
    still_stuck = Found(last.outcome._replace(steps=outcome.steps), last.shortfall, following)
    return choose((phase == _RETURN) & ~descended & ~solved, still_stuck, found)


def bounds_of(family: Family, state: TelicState) -> Bounds:
    """The bounds that keep the moments in a state."""
    lower, upper = family.to_search(state.lower), family.to_search(state.upper)
    return Bounds(lower, upper, jnp.zeros_like(lower), jnp.full_like(lower, jnp.inf))


def _distance(family: Family, state: TelicState, x: Array, warm: Array) -> tuple[Array, Array, Array, Array]:
    """The telic distance, its gradient, and the projection's status and multipliers."""

    def dual(x: Array) -> tuple[Array, Projection]:
        # With the multipliers held, its gradient is the distance's, and nothing else is traced for it.
        experiences = family.experiences_at(x)
        inner = projection(detach(experiences), state, warm, family.thorough)
        model, _, scale, *_ = experiences.standardized()
        return -model.log_partition(inner.multipliers * scale).astype(x.dtype), inner

    gradient, inner = jax.grad(dual, has_aux=True)(x)
    gradient = jnp.where(jnp.any(inner.multipliers != 0), gradient, 0)
    return inner.last_distance.astype(x.dtype), gradient, inner.status, inner.multipliers.astype(x.dtype)


def blank_outcome(family: Family, n_bounds: int) -> Outcome[Minimum]:
    """Shaped like the outcome of a search with this many bounds, at the origin and pressing on none."""
    x, zero = family.origin, jnp.zeros((), family.origin.dtype)
    values, carry = jnp.zeros(1 + n_bounds, x.dtype), jnp.zeros_like(family.offset, x.dtype)
    solved, jacobian = jnp.int32(Status.CONVERGED), jnp.zeros((len(values), len(x)), x.dtype)
    point = Point(x, values, jacobian, jnp.ones_like(x), solved, carry)
    return Outcome(Minimum(point, values[1:], zero, zero, jnp.asarray(True)), solved, zero, jnp.int32(0))


def _follow(
    solve: Callable, is_best: Callable, family: Family, start: Array, settings: Settings, n_bounds: int
) -> Found:
    """The better of a search from `start` and, if the origin is saturated, one along the softened path.

    `solve(family, start, settings, last)` runs the phase that follows `last`, and `is_best` says that nothing
    can beat an outcome. The outcome's `initial` value is that of the first search.
    """
    origin, gap, blank = family.origin, family.gap, _whole(blank_outcome(family, n_bounds))
    if not family.thorough:
        return solve(family, start, settings.only_if(gap <= SATURATED), blank)
    last = jnp.where(gap > SATURATED, jnp.ceil(jnp.log(gap / _SOFT) / jnp.log(_GROWTH)) + 1, 0)
    softest = scaled(origin, (_GROWTH ** (1 - last)).astype(start.dtype))

    def run(carry: tuple) -> tuple:
        index, _, plain, path, now, steps = carry
        scale = jnp.where(index == 0, 1, _GROWTH ** (index - last)).astype(start.dtype)
        point = path.outcome.state.point
        x = jnp.where(index == 0, start, jnp.where(index == 1, scaled(origin, scale), point.x))
        # What the path never moved, such as the policy in a state that is never visited, is as it was given.
        # But if it moved nothing, the softest policy was inside the target, and is the start that is needed.
        unused = (x == softest) & (jnp.any(x != softest) | jnp.all(point.jacobian == 0, 0))
        x = jnp.where((index == last) & (index > 0) & unused, origin, x)
        # Only the last search of the path must be exact.
        tolerance = jnp.maximum(tolerance_of(settings, x), jnp.where(scale < 1, 1e-5, 0 * scale))
        now = solve(family.softened(scale), x, replace(settings, tolerance=tolerance), now)
        ended = now.phase == _DIRECT
        more = jnp.where(index == 0, ~is_best(now.outcome), now.outcome.status < Status.INFEASIBLE)
        plain, path = choose(index == 0, now, plain), choose(ended, now, path)
        return index + ended, ~ended | (more & (index < last)), plain, path, now, steps + now.outcome.steps

    # One loop for every phase of every search compiles the solver once.
    first = (jnp.int32(0), jnp.asarray(True), *[blank] * 3, jnp.int32(0))
    _, _, plain, path, _, steps = jax.lax.while_loop(lambda carry: carry[1], run, first)
    found = choose(_prefer(path.outcome, plain.outcome), path, plain)
    state = found.outcome.state._replace(initial=plain.outcome.state.initial)
    return found._replace(outcome=found.outcome._replace(state=state, steps=steps))


def _prefer(path: Outcome[Minimum], plain: Outcome[Minimum]) -> Array:
    """A lower value within the bounds wins even unconverged, since it refutes the other's convergence."""

    def beats(one: Outcome[Minimum], other: Outcome[Minimum]) -> Array:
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
