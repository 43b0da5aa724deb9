"""What the training of a goal takes and gives, and its training on an objective that draws samples.

One batch cannot say where a budget's edge is, so the price of the cost follows the batches before, as in an
augmented Lagrangian. Each step's gradient is then unbiased for its price.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.core.status import RUNNING, Status
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import finite, flatten
from telicjax.numerics.training import Assessment, Optimizer, train

# A price of 1 makes the cost pull as hard as the loss. It answers at once to a share of the budget that is
# missed, and drifts until none is; the ratio of these gains outlasts an optimizer's momentum.
_AT_ONCE, _DRIFT, _HIGHEST_PRICE = 4.0, 0.05, 10.0
_FORGETTING = 0.2
_STANDARD_ERRORS = 3.0
_LEAST_DRAWS, _PROBE_DRAWS = 64, 32


class Course(NamedTuple):
    """The flat parameters to start from, the optimizer's view of them, and how to train them.

    Attributes:
        scale_free: whether the optimizer's steps ignore the size of the gradient.
        aim: the cost to aim for, if there is a budget.
    """

    start: Float[Array, " N"]
    arrays: Callable[[Array], PyTree]
    optimizer: Optimizer
    scale_free: Bool[Array, ""]
    aim: Float[Array, ""] | None
    tolerance: Float[Array, ""]
    steps: int
    valid: Bool[Array, ""]

    def unit(self, size: Float[Array, ""]) -> Float[Array, ""]:
        """The unit in which the optimizer sees a loss whose first gradient has this size."""
        # Adam's own epsilon and squares would undo its indifference to the loss's units.
        return jnp.where(self.scale_free & (size > 0) & ((size < 1e-5) | (size > 1e10)), size, 1)


class Trained(NamedTuple):
    """The last parameters, with their loss and cost and the standard errors of both."""

    x: Float[Array, " N"]
    values: Float[Array, " 2"]
    errors: Float[Array, " 2"]
    price: Float[Array, ""]
    residual: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    losses: Float[Array, " steps"]


def norm(vector: Array) -> Array:
    """The length, without the squares that would underflow or overflow."""
    peak = jnp.max(jnp.abs(vector))
    return peak * jnp.linalg.norm(safe_divide(vector, peak))


def failure_of(values: Float[Array, " 2"]) -> Int[Array, ""]:
    """The status of a first goal whose loss, cost or gradient is not finite."""
    return jnp.where(jnp.any(values == jnp.inf), Status.INFEASIBLE, Status.INVALID_INPUT)


class _Tally(NamedTuple):
    """Running means of batches, with the sums of squared deviations kept as lengths, in any units."""

    batches: Float[Array, ""]
    mean: Float[Array, "rows N"]
    spread: Float[Array, "rows N"]

    @classmethod
    def empty(cls, like: Array) -> Self:
        return cls(jnp.zeros((), like.dtype), jnp.zeros_like(like), jnp.zeros_like(like))

    def add(self, batch: Array, wanted: Array) -> "_Tally":
        batches, change = self.batches + 1, batch - self.mean
        spread = jnp.hypot(self.spread, change * jnp.sqrt(self.batches / batches))
        return choose(wanted, _Tally(batches, self.mean + change / batches, spread), self)

    @property
    def error(self) -> Array:
        return self.spread / jnp.sqrt(self.batches * (self.batches - 1))


class _Learner(NamedTuple):
    x: Array  # the last parameters whose batch was finite
    sizes: Array  # the most that each has been
    unit: Array
    pulls: Array  # recent lengths of the two gradients
    peak: Array
    missed: Array  # the recent share of the budget
    drift: Array


class _Evidence(NamedTuple):
    """From fresh batches at the last goal, and at a probe a little further downhill."""

    values: _Tally
    gradients: _Tally
    probe_gradient: _Tally
    probe_slope: _Tally


def train_on_samples(
    values_at: Callable[[Array, PRNGKeyArray], tuple[Array, Array]], course: Course, key: PRNGKeyArray
) -> Trained:
    """Take every step on a batch of its own, then judge the goal on more. The objective compiles once."""
    steps, draws, aim = course.steps, max(_LEAST_DRAWS, course.steps // 4), course.aim
    zero, zeros = jnp.zeros((), course.start.dtype), jnp.zeros_like(course.start)

    def assess(parameters: PyTree, state: tuple[_Learner, _Evidence], trip: Array) -> Assessment:
        (old, seen), batch = state, jax.random.fold_in(key, trip)
        learning, probing = trip < steps, trip >= steps + draws
        downhill = -jnp.sign(seen.gradients.mean[0]) * old.sizes
        x = jnp.where(learning, flatten(parameters)[0], old.x + probing * 2 * course.tolerance * downhill)
        (loss, cost), pull = jax.vjp(lambda x: values_at(x, batch), x)
        values = jnp.stack([loss, cost])
        gradients = jnp.stack(
            [pull((zero + 1, zero))[0], zeros if aim is None else pull((zero, zero + 1))[0]]
        )
        usable = jnp.isfinite(values).all() & jnp.isfinite(gradients).all()

        lengths, missed = (
            jax.vmap(norm)(gradients),
            zero - 1 if aim is None else jnp.minimum(cost / aim - 1, 1),
        )
        old = choose(trip == 0, old._replace(unit=course.unit(lengths[0]), pulls=lengths, missed=missed), old)
        even = safe_divide(jnp.where(old.pulls[0] > 0, old.pulls[0], old.unit), old.pulls[1])
        price = even * jnp.maximum(old.drift + _AT_ONCE * old.missed, 0)
        new = _Learner(
            x,
            jnp.maximum(old.sizes, jnp.abs(finite(x))),
            old.unit,
            old.pulls + _FORGETTING * (lengths - old.pulls),
            jnp.maximum(old.peak, lengths[0]),
            old.missed + _FORGETTING * (missed - old.missed),
            jnp.clip(old.drift + _DRIFT * missed, 0, _HIGHEST_PRICE),
        )
        testing, probing = usable & ~learning & ~probing, usable & probing
        seen = _Evidence(
            seen.values.add(values, testing),
            seen.gradients.add(gradients, testing),
            seen.probe_gradient.add(gradients[0], probing),
            seen.probe_slope.add(matmul(gradients[0], downhill), probing),
        )

        def merit(parameters: PyTree) -> Array:
            loss, cost = values_at(flatten(parameters)[0], batch)
            return (loss + price * cost) / old.unit

        gradient = course.arrays((gradients[0] + price * gradients[1]) / old.unit)
        status = jnp.where(~usable & (trip == 0), failure_of(values), RUNNING)
        record, state = (
            jnp.where(learning, loss, seen.values.mean[0]),
            (choose(learning & usable, new, old), seen),
        )
        return Assessment(
            (loss + price * cost) / old.unit, gradient, merit, status, record, state, usable=usable
        )

    pair = jnp.zeros(2, zero.dtype)
    first = _Learner(course.start, zeros, zero + 1, pair, zero, zero, zero + 1)
    nothing = _Evidence(*map(_Tally.empty, (pair, jnp.stack([zeros, zeros]), zeros, zero)))
    _, (last, seen), losses, status, trips = train(
        assess,
        course.arrays(course.start),
        course.optimizer,
        (first, nothing),
        zero + jnp.nan,
        length=steps,
        extra=draws + _PROBE_DRAWS,
        valid=course.valid,
        stochastic=True,
    )
    residual, price = _residual(last, seen, course, _STANDARD_ERRORS)
    hopeful = _residual(last, seen, course, -1.0)[0] <= course.tolerance
    judged = jnp.where(hopeful, Status.TOO_FEW_SAMPLES, Status.STEP_LIMIT)
    judged = jnp.where(residual <= course.tolerance, Status.CONVERGED, judged)
    # Leaving out the batches that failed would flatter the goal.
    judged = jnp.where(seen.values.batches < draws, Status.TOO_FEW_SAMPLES, judged)
    status = jnp.where(status == Status.STEP_LIMIT, judged, status).astype(jnp.int32)
    measured = seen.values.batches > 1
    values, residual = jnp.where(measured, seen.values.mean, jnp.nan), jnp.where(measured, residual, jnp.inf)
    return Trained(
        last.x, values, seen.values.error, price, residual, status, jnp.minimum(trips, steps), losses
    )


def _residual(last: _Learner, seen: _Evidence, course: Course, errors: float) -> tuple[Array, Array]:
    """The residual, with so many standard errors against the goal, and the price that goes with it."""
    (gradient, normal), noise = seen.gradients.mean, jax.vmap(norm)(seen.gradients.error)
    size, slope = norm(gradient), seen.probe_slope
    # A small gradient may be left from a steep start, so the loss must also have turned upward at the probe.
    turned = (slope.mean - errors * slope.error > 0) | (slope.batches < 2) | (size + noise[0] == 0)
    inside = safe_divide(size + errors * noise[0], jnp.maximum(last.peak, norm(seen.probe_gradient.mean)))
    inside = jnp.where(turned, inside, jnp.maximum(inside, 2 * course.tolerance))
    if course.aim is None:
        return inside, jnp.zeros_like(inside)
    # The aim is half the tolerance below the budget.
    missed, doubt = 2 * (seen.values.mean[1] / course.aim - 1), 2 * errors * seen.values.error[1] / course.aim
    length = norm(normal)
    normal = safe_divide(normal, length)
    push = jnp.maximum(-matmul(gradient, normal), 0)
    price = safe_divide(push, length)
    unbalanced = norm(gradient + push * normal) + errors * (noise[0] + price * noise[1])
    # In one dimension any two opposed gradients balance, so noise matters only if it could turn one round.
    if gradient.size == 1:
        unbalanced = jnp.where((size > errors * noise[0]) & (length > errors * noise[1]), 0, size)
    edge = jnp.where(price > 0, jnp.maximum(unbalanced / size, jnp.abs(missed) + doubt), jnp.inf)
    inside = jnp.maximum(inside, missed + doubt)
    return jnp.minimum(edge, inside), jnp.where(edge < inside, price, 0)
