"""The order in which a projection tries ways to evaluate its dual, from the cheapest to the most precise."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from telicjax.core.information import Cumulants
from telicjax.core.status import Status
from telicjax.numerics.linear.compensated import Pair, precise_dot
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import Outcome, when
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.quadratic import Covariance, Root, facing
from telicjax.telic.experiences.base import AbstractExperiences
from telicjax.telic.projection.dual import Bounds, DualSolution, Point, maximize_dual

_CHEAP_STEPS = 12
_PLAIN_STEPS = 40


def solve_plainly(
    model: AbstractExperiences, bounds: Bounds, initial: Array | None, settings: Settings, *, final: bool
) -> Outcome[DualSolution]:
    """Solve a sketch, then with estimated covariances, then with exact ones, as far as offered and needed.

    Unless this is the `final` stage, it leaves a hard problem unsettled.
    """

    def solve(cumulants: Callable, start: Array, settings: Settings, estimated: bool = False) -> Outcome:
        def evaluate(multipliers: Pair) -> Point:
            return _plain_point(cumulants(multipliers.high), multipliers.high, bounds)

        settings = settings if final else _within(settings, _PLAIN_STEPS)
        return maximize_dual(evaluate, bounds, start, settings, final=final, estimated=estimated)

    start = jnp.zeros_like(bounds.lower) if initial is None else initial
    if initial is None and (sketch := model.sketch()) is not None:
        rough = solve(sketch.cumulants, start, Settings.of(1e-2, _CHEAP_STEPS, valid=settings.valid))
        start = jnp.where(rough.status == Status.CONVERGED, rough.state.multipliers.high, start)
    if (estimate := model.estimator()) is None:
        return solve(model.cumulants, start, settings)
    quick = solve(estimate, start, _within(settings, _CHEAP_STEPS), estimated=True)
    return _go_on(functools.partial(solve, model.cumulants), quick, settings)


def solve_precisely(
    model: AbstractExperiences, bounds: Bounds, plain: Outcome[DualSolution], settings: Settings
) -> Outcome[DualSolution]:
    """Go on from an unsettled plain solve, with multipliers of twice the precision."""

    def evaluate(multipliers: Pair) -> Point:
        value, divergence, mean, magnitude, root = model.precisely(multipliers)
        pressed = precise_dot(facing(multipliers.high, bounds.lower, bounds.upper), multipliers)
        dual = (pressed.high - value.high) + (pressed.low - value.low)
        return Point(dual, divergence, mean, magnitude, Root(root))

    return _go_on(
        functools.partial(maximize_dual, evaluate, bounds, final=True, precise=True), plain, settings
    )


def unsettled(outcome: Outcome[DualSolution], settings: Settings) -> Bool[Array, ""]:
    """Whether a stage ended with no answer and with steps to spare."""
    stopped = (outcome.status == Status.STEP_LIMIT) | (outcome.status == Status.NO_PROGRESS)
    return stopped & (outcome.steps < settings.max_steps)


def _within(settings: Settings, steps: ArrayLike) -> Settings:
    return dataclasses.replace(settings, max_steps=jnp.minimum(settings.max_steps, steps))


def _go_on(solve: Callable, last: Outcome[DualSolution], settings: Settings) -> Outcome[DualSolution]:
    needed = unsettled(last, settings)

    def further(last: Outcome[DualSolution]) -> Outcome[DualSolution]:
        rest = _within(settings, settings.max_steps - last.steps).only_if(needed)
        outcome = solve(last.state.multipliers.high, rest)
        return outcome._replace(steps=outcome.steps + last.steps)

    return when(needed, further, last)


def _plain_point(cumulants: Cumulants, multipliers: Array, bounds: Bounds) -> Point:
    value, mean, covariance = cumulants
    variance = Covariance(covariance).diagonal
    # A rare outlier swells the standard deviation far more than it does the mean's rounding.
    magnitude = jnp.abs(mean) + jnp.minimum(jnp.sqrt(variance), 8 * variance)
    dual = matmul(multipliers, facing(multipliers, bounds.lower, bounds.upper)) - value
    return Point(dual, matmul(multipliers, mean) - value, mean, magnitude, Covariance(covariance))
