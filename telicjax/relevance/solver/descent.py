"""Minimizing the Lagrangian: memoryless BFGS in the logits, preconditioned by mirror descent.

Inner products use the Fisher metric of the current policy. A longer memory was measured to save no steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.logspace import safe_divide
from telicjax.core.status import verdict
from telicjax.mdp.process import action_gaps, centre, log_softmax, sum_actions
from telicjax.numerics.line_search import shortening, sufficient
from telicjax.numerics.loop import Outcome, converge, when
from telicjax.relevance.solver.curvature import preconditioner, regrowth, usual_stiffness
from telicjax.relevance.solver.objective import Marginals, Objective, Point, Problem, Slope, slope

_BACKTRACKS = 10
_FAILURES = 3
# A rarely taken action hardly shows in the metric, so nothing else keeps its logit from leaping.
_LONGEST_MOVE = 2.0
# The first step, and the one by which convergence is judged, assume this many times the usual stiffness.
_CAUTION = 10.0


class _Search(NamedTuple):
    point: Point
    natural: Float[Array, "A S G"]
    direction: Float[Array, "A S G"]
    decrease: Float[Array, ""]
    stiffness: Float[Array, ""]
    failures: Int[Array, ""]


class _Trial(NamedTuple):
    log_probs: Float[Array, "A S G"]
    at: Slope
    onward: Float[Array, ""]
    length: Float[Array, ""]
    tries: Int[Array, ""]
    accepted: Bool[Array, ""]


def descend(problem: Problem, objective: Objective, logits: Array, needed: ArrayLike) -> Outcome[Point]:
    """Find a local minimum. The residual is the decrease that a full step predicts, over the excess."""
    process, tolerance, settings = objective.process, problem.tolerance, problem.settings
    # Below this an action costs nothing that the tolerance can see, yet it can still come back into use.
    floor = jnp.log(tolerance * jnp.finfo(logits.dtype).eps ** 0.5) - 10
    floor -= 2 * jnp.log1p(objective.beta * jnp.max(jnp.abs(process.rewards)))
    floor = jnp.maximum(floor, 0.8 * jnp.log(jnp.finfo(logits.dtype).tiny))
    any_free = jnp.any(process.active & (process.weights == 0))
    any_free &= objective.links is not None and objective.weighting == "fixed"

    def step(now: _Search) -> tuple[_Search, Array, Array]:
        trial = _line_search(objective, now, floor)
        at, first = trial.at, jnp.isinf(now.point.lagrangian)
        natural = jnp.where((trial.log_probs <= floor) & (at.natural > 0), 0, at.natural)
        scale, usual = usual_stiffness(at)
        # The slope left along the step shows whether it went too far or not far enough.
        overshoot = jnp.sqrt(jnp.maximum(1 + safe_divide(trial.onward, now.decrease), 0))
        stiffness = now.stiffness * jnp.where(trial.tries > 1, 2, jnp.clip(overshoot, 0.5, 2))
        stiffness = jnp.where(first, _CAUTION * usual, jnp.clip(stiffness, 1e-2 * usual, 1e4 * usual))

        # An inner product needs only one of its sides centred, and the length of the last move cancels.
        change = centre(natural - now.natural, at.probs)
        curvature = jnp.sum(at.probs * now.direction * change)
        inverse = jnp.where((curvature > 0) & trial.accepted, 1 / curvature, 0)
        along = inverse * trial.onward
        step = preconditioner(objective, at, stiffness)(natural - along * change)
        again = inverse * jnp.sum(at.probs * change * step) - along * trial.length
        direction = centre(again * now.direction - step, at.probs)
        whole = -jnp.sum(at.probs * natural * direction)
        direction = jnp.clip(direction, -_LONGEST_MOVE, _LONGEST_MOVE)
        residual = jnp.abs(whole) / scale * jnp.maximum(1, stiffness / (_CAUTION * usual))
        kept = (trial.log_probs, jnp.zeros_like(residual))
        log_probs, improvable = when(any_free, lambda x: _greedy_where_free(objective, at, x[0], floor), kept)
        residual += improvable / scale
        residual = when(residual <= tolerance, lambda seen: seen + regrowth(objective, at) / scale, residual)
        failures = jnp.where(trial.accepted, 0, now.failures + 1)
        point = Point(log_probs, at.values, jnp.sum(process.weights * at.values), at.lagrangian)
        decrease = jnp.maximum(-jnp.sum(at.probs * natural * direction), 0)
        status = verdict(residual <= tolerance, stalled=failures >= _FAILURES)
        return _Search(point, natural, direction, decrease, stiffness, failures), residual, status

    nothing, zero = jnp.zeros_like(logits), jnp.zeros((), logits.dtype)
    log_probs = jnp.where(process.allowed, jnp.maximum(log_softmax(logits, process.allowed), floor), -jnp.inf)
    start = _Search(Point.unmeasured(log_probs), nothing, nothing, zero, zero, jnp.int32(0))
    outcome = converge(
        step, start, max_steps=settings.max_steps, valid=settings.valid & needed, vectorized=True
    )
    return Outcome(outcome.state.point, *outcome[1:])


def _line_search(objective: Objective, now: _Search, floor: Array) -> _Trial:
    dtype = now.direction.dtype
    noise = 8 * jnp.finfo(dtype).eps * (1 + jnp.abs(now.point.lagrangian))

    def attempt(last: _Trial) -> _Trial:
        shrink = shortening(last.at.lagrangian - now.point.lagrangian, -last.length * now.decrease)
        length = jnp.where(last.tries == 0, 1, last.length * shrink)
        # Moves are short, so the exponentials need no shift to stay in range.
        logits = now.point.log_probs + length * now.direction
        odds = jnp.exp(logits)
        total = sum_actions(odds)
        log_total, inverse = jnp.log(total), 1 / total
        log_probs = jnp.where(logits == -jnp.inf, logits, jnp.maximum(logits - log_total[None], floor))
        probs = jnp.where(logits == -jnp.inf, 0, jnp.maximum(odds * inverse[None], jnp.exp(floor)))
        at = slope(objective, log_probs, probs)
        rise, onward = at.lagrangian - now.point.lagrangian, jnp.sum(at.probs * at.natural * now.direction)
        accepted = sufficient(rise, -length * now.decrease, length * onward, noise)
        return _Trial(log_probs, at, onward, length, last.tries + 1, accepted)

    table, values = now.direction, now.point.values
    blank = Slope(now.decrease, table, Marginals(table[:, :, :1], table[:, :1]), values, values, table)
    blank = jax.tree.map(jnp.zeros_like, blank)
    start = _Trial(blank.probs, blank, now.decrease, now.decrease, jnp.int32(0), jnp.array(False))
    return jax.lax.while_loop(lambda trial: ~trial.accepted & (trial.tries < _BACKTRACKS), attempt, start)


def _greedy_where_free(
    objective: Objective, at: Slope, log_probs: Array, floor: Array
) -> tuple[Array, Array]:
    """Policy improvement on the pairs of no weight, where information is free, and what it stands to gain."""
    process = objective.process
    free, gaps = process.active & (process.weights == 0), action_gaps(process, at.values)
    greedy = jnp.maximum(log_softmax(jnp.zeros_like(gaps), process.allowed & (gaps == 0)), floor)
    # Pairs that are never visited count as well, so that they too end up greedy.
    visits = jnp.where(free, at.visits + 1 / free.size, 0)
    gain = objective.beta * jnp.sum(visits * sum_actions(at.probs * gaps))
    return jnp.where(free[None] & process.allowed, greedy, log_probs), gain
