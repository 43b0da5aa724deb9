"""Solving for the beta at which the utility or the information meets a bound."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import Status, verdict
from telicjax.numerics.implicit import Rule, detach, implicit
from telicjax.numerics.loop import Outcome, choose, converge
from telicjax.relevance.solver.derivatives import read
from telicjax.relevance.solver.objective import Point, Problem, measure
from telicjax.relevance.solver.runs import cold_start, run, unsolved, warm_start

Bounded = Literal["utility", "information"]

_STRIDE = math.log(4)
# Beyond this many strides from the first beta, the search goes straight to 0.
_STRIDES = 12
_MAX_SOLVES = 80


class _End(NamedTuple):
    """One end of the bracket, and by how much its utility or information exceeds the aim."""

    log_beta: Float[Array, ""]
    surplus: Float[Array, ""]
    found: Outcome[Point]


@jit
def solve_for_bound(
    problem: Problem, name: Bounded, bound: Array, noise: Array, limit: Outcome[Point]
) -> tuple[Array, Outcome[Point]]:
    """That beta, with its derivatives, and the outcome there. `limit` is the outcome at infinite beta."""
    beta, outcome = _search(detach(problem), name, detach(bound), noise, limit)

    def condition(beta: Array, args: tuple[Problem, Outcome[Point], Array]) -> Array:
        problem, outcome, bound = args
        status = jnp.maximum(outcome.status, problem.optimal.status)
        measures = read(problem, beta, outcome.state, status)[1]
        reached = measures.utility if name == "utility" else measures.lagrangian(problem.alpha, 0)
        return jnp.where((beta > 0) & (beta < jnp.inf), reached - bound, beta)

    rule = Rule(condition, lambda slope, rhs, *_: safe_divide(rhs, slope(jnp.ones_like(rhs))))
    args, on_failure = (problem, outcome, bound), problem.settings.on_failure
    return implicit(rule, beta, beta, args, status=outcome.status, on_failure=on_failure), outcome


def _search(problem: Problem, name: Bounded, bound: Array, noise: Array, limit: Outcome[Point]) -> tuple:
    """Regula falsi on log beta, with the Illinois rule. Each solve starts from the bracket's upper end."""
    base, eps = problem.objective(jnp.zeros_like(bound)), float(jnp.finfo(bound.dtype).eps)
    process, tolerance, on_utility = base.process, jnp.sqrt(problem.tolerance) * 2, name == "utility"
    if on_utility:
        best = jnp.sum(process.weights * problem.optimal.state.total)
        target, rounding = bound - best, 8 * eps * jnp.abs(best)
        at_limit, infeasible = target >= -rounding, target > rounding
    else:
        target, rounding = bound, 8 * eps
        at_limit = target >= measure(base, *limit.state[:2]).lagrangian(problem.alpha, base.beta)
        infeasible = jnp.array(False)
    # Aiming a little inside the bound lets the search end on the side that meets it.
    width = jnp.where(jnp.isfinite(target), tolerance * jnp.abs(target), 0) + rounding
    aim = target + (width / 2 if on_utility else rounding - width / 2)
    usual = jnp.mean(-process.rewards)
    first = -jnp.log(jnp.where(usual > 0, usual, 1))

    def step(bracket: tuple[_End, _End, Array]) -> tuple[tuple[_End, _End, Array], Array, Array]:
        low, high, side = bracket
        has_low, has_high = low.surplus < 0, high.surplus > 0
        share = jnp.clip(low.surplus / (low.surplus - high.surplus), 0.05, 0.95)
        down = jnp.where(high.log_beta < first - _STRIDES * _STRIDE, -jnp.inf, high.log_beta - _STRIDE)
        log_beta = jnp.select(
            [has_low & has_high, has_high, has_low],
            [low.log_beta + share * (high.log_beta - low.log_beta), down, low.log_beta + _STRIDE],
            first,
        )
        objective = dataclasses.replace(base, beta=jnp.exp(log_beta))
        warm = warm_start(objective, high.found.state.log_probs)
        cold = cold_start(problem, objective, noise, ~has_high)
        found = run(problem, objective, jnp.where(has_high, warm, cold))
        point = found.state
        surplus = (point.utility if on_utility else point.lagrangian + objective.beta * point.utility) - aim
        new, above, hit = _End(log_beta, surplus, found), surplus > 0, jnp.abs(surplus) <= width / 2
        weaken = jnp.where(side == jnp.sign(surplus), 0.5, 1)
        low = choose(above & ~hit, low._replace(surplus=low.surplus * weaken), new)
        high = choose(above | hit, new, high._replace(surplus=high.surplus * weaken))
        blind = log_beta == -jnp.inf
        closed = jnp.where(has_low & has_high, high.log_beta - low.log_beta, jnp.inf)
        residual = jnp.minimum(jnp.abs(surplus) / width * 2 * tolerance, closed)
        met = hit | (closed <= tolerance) | (blind & (on_utility | ~above))
        residual = jnp.where(blind & met, 0, residual)
        return (low, high, jnp.sign(surplus)), residual, verdict(met, infeasible=blind)

    zero = jnp.zeros_like(bound)
    unknown, needed = _End(zero, zero, unsolved(base)), problem.settings.valid & ~at_limit
    search = converge(step, (unknown, unknown, zero), max_steps=_MAX_SOLVES, valid=needed)
    low, high, _ = search.state
    end = choose(on_utility | (search.status == Status.INFEASIBLE), high, low)
    found = Outcome(end.found.state, jnp.maximum(search.status, end.found.status), *search[2:])
    limit = limit._replace(status=jnp.maximum(limit.status, infeasible * jnp.int32(Status.INFEASIBLE)))
    return choose(at_limit, (zero + jnp.inf, limit), (jnp.exp(end.log_beta), found))
