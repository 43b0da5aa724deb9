"""Reading a solved policy, with the derivatives that its optimality condition implies."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from telicjax.core.information import non_negative
from telicjax.core.logspace import safe_divide
from telicjax.core.status import Status
from telicjax.mdp.process import centre, log_softmax, sum_actions
from telicjax.numerics.implicit import Rule, implicit
from telicjax.numerics.linear.krylov import Operator, solve_matrix_free, solve_symmetric
from telicjax.relevance.solver.curvature import preconditioner, usual_stiffness
from telicjax.relevance.solver.objective import Measures, Objective, Point, Problem, measure, slope
from telicjax.relevance.solver.self_consistent import update


def read(problem: Problem, beta: Array, point: Point, status: Array) -> tuple[Array, Measures, Array, Array]:
    """The log-probabilities, their measures in the user's rewards, the Lagrangian and its excess."""
    objective, optimal = problem.objective(beta), jax.lax.stop_gradient(problem.optimal.state.total)
    process, invalid = objective.process, status == Status.INVALID_INPUT
    log_probs, values = (jnp.where(invalid, jnp.nan, x) for x in jax.lax.stop_gradient(point[:2]))
    measures = measure(objective, log_probs, values)
    if problem.method == "descent":
        solution = jnp.where(process.allowed, log_probs, 0)
        rule = Rule(_gradient, _solve_hessian, _read)
        least = Rule(_gradient, _solve_hessian, _read_excess, stationary=True)
    else:
        solution, rule, least = jnp.exp(log_probs), Rule(_fixed_point, solve_matrix_free, _read_update), None
    args, options = (objective, optimal), {"status": status, "on_failure": problem.settings.on_failure}
    # Even E[V*] goes through the rule, so that a failed lane cannot leak a derivative by way of it.
    best = jnp.sum(process.weights * optimal)
    log_probs, measures, best = implicit(rule, (log_probs, measures, best), solution, args, **options)
    excess = non_negative(measures.lagrangian(problem.alpha, objective.beta))
    both = (excess, excess - objective.beta * best)
    excess, lagrangian = both if least is None else implicit(least, both, solution, args, **options)
    state, goal = map(non_negative, measures[:2])
    return (
        log_probs,
        Measures(state, goal, best + measures.utility, optimal + measures.values),
        lagrangian,
        excess,
    )


_Args = tuple[Objective, Array]


def _read(logits: Array, args: _Args) -> tuple[Array, Measures, Array]:
    objective, optimal = args
    log_probs = log_softmax(logits, objective.process.allowed)
    best = jnp.sum(objective.process.weights * optimal)
    return log_probs, measure(objective, log_probs), best


def _read_excess(logits: Array, args: _Args) -> tuple[Array, Array]:
    _, measures, best = _read(logits, args)
    excess = measures.lagrangian(args[0].alpha, args[0].beta)
    return excess, excess - args[0].beta * best


def _gradient(logits: Array, args: _Args) -> Array:
    at = slope(args[0], log_softmax(logits, args[0].process.allowed))
    return at.probs * at.natural


def _solve_hessian(hessian: Operator, rhs: Array, logits: Array, args: _Args) -> Array:
    objective, logits = jax.lax.stop_gradient((args[0], logits))
    at = slope(objective, log_softmax(logits, objective.process.allowed))
    step = preconditioner(objective, at, usual_stiffness(at)[1])
    # Actions that are almost never taken have not converged, and their curvature may have either sign. They
    # move nothing else, so they are left out of the solve and then follow from their own equations.
    common = at.probs > min(1e-5, float(jnp.finfo(rhs.dtype).eps) ** 0.7)

    probs = jnp.where(common, at.probs, 0)
    # A lone common action has nothing to trade with, and would leave the solve only rounding to work on.
    solved_for = common & (sum_actions(common.astype(int)) > 1)[None]

    def centred(x: Array) -> Array:
        return jnp.where(solved_for, centre(x, probs), 0)

    def precondition(x: Array) -> Array:
        return centred(step(centred(safe_divide(x, probs))))

    # No change of the logits gives what all of a pair's actions share, so it is taken out on both sides.
    weights, wanted = at.weights(objective)[None], probs * centred(safe_divide(rhs, probs))
    solved = centred(solve_symmetric(hessian, wanted, precondition=precondition, curvature=weights * probs))
    own = jnp.where(common | (weights == 0), 0, at.probs * (weights + jnp.abs(at.natural)))
    return solved + safe_divide(rhs - hessian(solved), own)


def _fixed_point(probs: Array, args: _Args) -> Array:
    return probs - jnp.exp(update(args[0], probs)[0])


def _read_update(probs: Array, args: _Args) -> tuple[Array, Measures, Array]:
    return _read(update(args[0], probs)[0], args)
