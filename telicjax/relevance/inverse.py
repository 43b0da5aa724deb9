"""The inverse questions: the least information for a utility, and the best utility for a bandwidth."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import as_setting, require, require_shape
from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import Status, verdict
from telicjax.numerics.implicit import OnFailure, Rule, implicit
from telicjax.numerics.loop import Outcome, choose, converge
from telicjax.relevance.solution import RelevantInformation, report
from telicjax.relevance.solver.limit import solve_limit
from telicjax.relevance.solver.objective import Point, measure
from telicjax.relevance.solver.request import Request
from telicjax.relevance.solver.runs import MAX_STEPS, cold_start, habits, solve_from, unsolved, warm_start
from telicjax.worlds.tasks import TaskFamily

Bounded = Literal["utility", "information"]

_STRIDE = math.log(4)
# Beyond this many strides from the first beta, the search goes straight to 0.
_STRIDES = 12
_MAX_SOLVES = 80


def least_information(
    tasks: TaskFamily,
    *,
    utility: ArrayLike,
    alpha: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """The point of the frontier with the least `.information` among those whose utility is at least this.

    Beta is found by a bracketed search, whose solves are the steps. Where the frontier jumps over the bound,
    the answer is the end of the jump that meets it. A utility above the optimal one is `Status.INFEASIBLE`.
    """
    return _solve(tasks, "utility", utility, alpha, key, on_failure)


def best_utility(
    tasks: TaskFamily,
    *,
    information: ArrayLike,
    alpha: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """The point of the frontier with the best `.utility` among those that take at most this many nats.

    See `least_information`. A bound below what the allowed actions force is `Status.INFEASIBLE`.
    """
    return _solve(tasks, "information", information, alpha, key, on_failure)


def _solve(
    tasks: TaskFamily,
    name: Bounded,
    bound: ArrayLike,
    alpha: ArrayLike,
    key: Array | None,
    on_failure: OnFailure,
) -> RelevantInformation:
    require_shape(name, bound, ())
    require_shape("alpha", alpha, ())
    least = 0 if name == "information" else -np.inf
    message = f"{name} must be a number{', at least 0' if least == 0 else ''}"
    valid = require(lambda _, x: x >= least, bound, message=message)
    request = Request.of(tasks, 1.0, alpha, "descent", None, MAX_STEPS, on_failure)
    request = dataclasses.replace(request, valid=request.valid & valid)
    setting = as_setting(bound, tasks.rewards.dtype)
    return _answer(request, name, setting, habits(tasks, 1, key)[0], solve_limit(request, True))


class _End(NamedTuple):
    """One end of the bracket, and by how much its utility or information exceeds the aim."""

    log_beta: Float[Array, ""]
    surplus: Float[Array, ""]
    found: Outcome[Point]


@jit
def _answer(
    request: Request, name: Bounded, bound: Array, habit: Array, limit: Outcome[Point]
) -> RelevantInformation:
    beta, outcome = _search(request.detached(), name, jax.lax.stop_gradient(bound), habit, limit)

    def condition(beta: Array, args: tuple[Request, Outcome[Point], Array]) -> Array:
        request, outcome, bound = args
        reached = getattr(report(request, beta, outcome), name)
        return jnp.where((beta > 0) & (beta < jnp.inf), reached - bound, beta)

    rule = Rule(condition, lambda slope, rhs, *_: safe_divide(rhs, slope(jnp.ones_like(rhs))))
    beta = implicit(
        rule, beta, beta, (request, outcome, bound), status=outcome.status, on_failure=request.on_failure
    )
    return report(request, beta, outcome)


def _search(
    request: Request, name: Bounded, bound: Array, habit: Array, limit: Outcome[Point]
) -> tuple[Array, Outcome[Point]]:
    """Regula falsi on log beta, with the Illinois rule. Each solve starts from the bracket's upper end."""
    base, eps = request.objective(jnp.zeros_like(bound)), float(jnp.finfo(bound.dtype).eps)
    process, tolerance, on_utility = base.process, jnp.sqrt(request.tolerance) * 2, name == "utility"
    if on_utility:
        best = jnp.sum(process.weights * request.optimal.state.total)
        target, rounding = bound - best, 8 * eps * jnp.abs(best)
        at_limit, infeasible = target >= -rounding, target > rounding
    else:
        target, rounding = bound, 8 * eps
        at_limit = target >= measure(process.weights, *limit.state[:2]).lagrangian(request.alpha, base.beta)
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
        found = solve_from(
            request, objective, jnp.where(has_high, warm, cold_start(request, objective, habit))
        )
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
        return (
            (low, high, jnp.sign(surplus)),
            jnp.where(blind & met, 0, residual),
            verdict(met, infeasible=blind),
        )

    zero = jnp.zeros_like(bound)
    unknown = _End(zero, zero, unsolved(base))
    search = converge(step, (unknown, unknown, zero), max_steps=_MAX_SOLVES, valid=request.valid & ~at_limit)
    low, high, _ = search.state
    end = choose(on_utility | (search.status == Status.INFEASIBLE), high, low)
    found = Outcome(end.found.state, jnp.maximum(search.status, end.found.status), *search[2:])
    limit = limit._replace(status=jnp.maximum(limit.status, infeasible * jnp.int32(Status.INFEASIBLE)))
    return choose(at_limit, (zero + jnp.inf, limit), (jnp.exp(end.log_beta), found))
