"""The order in which a projection tries ways to evaluate its dual, from the cheapest to the most precise."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.information import Cumulants
from telicjax.core.status import Status
from telicjax.numerics.linear.compensated import Pair, precise_dot
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import Outcome, when
from telicjax.numerics.sqp.quadratic import Covariance, Root, facing
from telicjax.telic.experiences.base import AbstractExperiences
from telicjax.telic.projection.dual import Bounds, DualSolution, Point, maximize_dual

_CHEAP_STEPS = 12
_PLAIN_STEPS = 40


def solve_plainly(
    model: AbstractExperiences,
    bounds: Bounds,
    initial: Float[Array, " K"] | None,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    valid: ArrayLike,
    *,
    final: bool,
) -> Outcome[DualSolution]:
    """Solve a sketch, then with estimated covariances, then with exact ones, as far as offered and needed.

    Unless this is the `final` stage, it leaves a hard problem unsettled.
    """

    def solve(
        cumulants: Callable,
        start: Array,
        steps: ArrayLike,
        valid: ArrayLike,
        tolerance: ArrayLike,
        **kind: bool,
    ) -> Outcome[DualSolution]:
        def evaluate(multipliers: Pair) -> Point:
            return _plain_point(cumulants(multipliers.high), multipliers.high, bounds)

        steps = steps if final else jnp.minimum(steps, _PLAIN_STEPS)
        return maximize_dual(
            evaluate, bounds, start, tolerance=tolerance, max_steps=steps, valid=valid, final=final, **kind
        )

    def exactly(start: Array, steps: ArrayLike, valid: ArrayLike) -> Outcome[DualSolution]:
        return solve(model.cumulants, start, steps, valid, tolerance)

    start = jnp.zeros_like(bounds.lower) if initial is None else initial
    if initial is None and (sketch := model.sketch()) is not None:
        rough = solve(sketch.cumulants, start, _CHEAP_STEPS, valid, 1e-2)
        start = jnp.where(rough.status == Status.CONVERGED, rough.state.multipliers.high, start)
    if (estimate := model.estimator()) is None:
        return exactly(start, max_steps, valid)
    quick = solve(estimate, start, jnp.minimum(max_steps, _CHEAP_STEPS), valid, tolerance, estimated=True)
    return _go_on(exactly, quick, max_steps)


def solve_precisely(
    model: AbstractExperiences,
    bounds: Bounds,
    plain: Outcome[DualSolution],
    tolerance: ArrayLike,
    max_steps: ArrayLike,
) -> Outcome[DualSolution]:
    """Go on from an unsettled plain solve, with multipliers of twice the precision."""

    def evaluate(multipliers: Pair) -> Point:
        value, divergence, mean, magnitude, root = model.precisely(multipliers)
        pressed = precise_dot(facing(multipliers.high, bounds.lower, bounds.upper), multipliers)
        dual = (pressed.high - value.high) + (pressed.low - value.low)
        return Point(dual, divergence, mean, magnitude, Root(root))

    def solve(start: Array, steps: ArrayLike, valid: ArrayLike) -> Outcome[DualSolution]:
        return maximize_dual(
            evaluate,
            bounds,
            start,
            tolerance=tolerance,
            max_steps=steps,
            valid=valid,
            final=True,
            precise=True,
        )

    return _go_on(solve, plain, max_steps)


def unsettled(outcome: Outcome[DualSolution], max_steps: ArrayLike) -> Bool[Array, ""]:
    """Whether a stage ended with no answer and with steps to spare."""
    stopped = (outcome.status == Status.STEP_LIMIT) | (outcome.status == Status.NO_PROGRESS)
    return stopped & (outcome.steps < max_steps)


def _go_on(solve: Callable, last: Outcome[DualSolution], max_steps: ArrayLike) -> Outcome[DualSolution]:
    needed = unsettled(last, max_steps)

    def further(last: Outcome[DualSolution]) -> Outcome[DualSolution]:
        outcome = solve(last.state.multipliers.high, max_steps - last.steps, needed)
        return outcome._replace(steps=outcome.steps + last.steps)

    return when(needed, further, last)


def _plain_point(cumulants: Cumulants, multipliers: Array, bounds: Bounds) -> Point:
    value, mean, covariance = cumulants
    variance = Covariance(covariance).diagonal
    # A rare outlier swells the standard deviation far more than it does the mean's rounding.
    magnitude = jnp.abs(mean) + jnp.minimum(jnp.sqrt(variance), 8 * variance)
    dual = matmul(multipliers, facing(multipliers, bounds.lower, bounds.upper)) - value
    return Point(dual, matmul(multipliers, mean) - value, mean, magnitude, Covariance(covariance))
