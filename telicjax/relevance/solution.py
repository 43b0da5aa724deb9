"""From a solved policy to the result that users see, with its implicit derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.information import non_negative
from telicjax.core.logspace import safe_divide
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.mdp.evaluation import evaluate
from telicjax.mdp.process import centre, log_softmax, sum_actions
from telicjax.numerics.implicit import Rule, implicit
from telicjax.numerics.linear.krylov import solve_matrix_free, solve_symmetric
from telicjax.numerics.loop import Outcome
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.solver.curvature import preconditioner, usual_stiffness
from telicjax.relevance.solver.objective import Measures, Objective, Point, measure, slope
from telicjax.relevance.solver.request import Request
from telicjax.relevance.solver.self_consistent import update


class RelevantInformation(AbstractResult):
    """A policy that trades information for utility. Information is in nats and means are under `p(g, s)`.

    Attributes:
        policy: `π(a|s, g)`, with logits `[G, S, A]`.
        state_information: `I(S;A|G)`.
        goal_information: `I(G;A|S)`.
        utility: `E[V]`.
        lagrangian: `information - β utility`, or the information alone at infinite beta.
        excess: `lagrangian + β E[V*]`, on which solutions at one beta are best compared.
        values: `V(g, s)`, which is `-inf` where the pair is unsolvable.
        beta: the price of utility, in nats for each unit of reward.
        alpha: the share of the state's information in the cost.
    """

    policy: TabularPolicy
    state_information: Float[Array, ""]
    goal_information: Float[Array, ""]
    utility: Float[Array, ""]
    lagrangian: Float[Array, ""]
    excess: Float[Array, ""]
    values: Float[Array, "G S"]
    beta: Float[Array, ""]
    alpha: Float[Array, ""]

    @property
    def information(self) -> Float[Array, ""]:
        """`α I(S;A|G) + (1 - α) I(G;A|S)`."""
        return self.alpha * self.state_information + (1 - self.alpha) * self.goal_information


@jit
def report(request: Request, beta: Array, outcome: Outcome[Point]) -> RelevantInformation:
    """The result for a policy found at this beta."""
    objective, optimal = request.objective(beta), jax.lax.stop_gradient(request.optimal.state.total)
    process, alpha = objective.process, request.alpha
    status = jnp.maximum(outcome.status, request.optimal.status)
    log_probs, values = (
        jnp.where(status == Status.INVALID_INPUT, jnp.nan, jax.lax.stop_gradient(x))
        for x in outcome.state[:2]
    )
    measures = measure(process.weights, log_probs, values)
    if request.method == "descent":
        solution = jnp.where(process.allowed, log_probs, 0)
        rule = Rule(_gradient, _solve_hessian, _read)
        least = Rule(_gradient, _solve_hessian, _read_excess, stationary=True)
    else:
        solution, rule, least = jnp.exp(log_probs), Rule(_fixed_point, solve_matrix_free, _read_update), None
    args, options = (objective, optimal), {"status": status, "on_failure": request.on_failure}
    # Even E[V*] goes through the rule, so that a failed lane cannot leak a derivative by way of it.
    best = jnp.sum(process.weights * optimal)
    log_probs, measures, best_utility = implicit(rule, (log_probs, measures, best), solution, args, **options)
    excess = non_negative(measures.lagrangian(alpha, objective.beta))
    both = (excess, excess - objective.beta * best_utility)
    excess, lagrangian = both if least is None else implicit(least, both, solution, args, **options)
    return RelevantInformation(
        status,
        outcome.residual,
        outcome.steps,
        TabularPolicy(log_probs.T),
        non_negative(measures.state_information),
        non_negative(measures.goal_information),
        best_utility + measures.utility,
        lagrangian,
        excess,
        jnp.where(request.tasks.solvable, (optimal + measures.values).T, -jnp.inf),
        beta,
        alpha,
    )


_Args = tuple[Objective, Array]


def _read(logits: Array, args: _Args) -> tuple[Array, Measures, Array]:
    objective, optimal = args
    log_probs = log_softmax(logits, objective.process.allowed)
    best = jnp.sum(objective.process.weights * optimal)
    assert objective.links is not None
    _, values = evaluate(objective.process, objective.links, jnp.exp(log_probs))
    return log_probs, measure(objective.process.weights, log_probs, values), best


def _read_excess(logits: Array, args: _Args) -> tuple[Array, Array]:
    _, measures, best = _read(logits, args)
    excess = measures.lagrangian(args[0].alpha, args[0].beta)
    return excess, excess - args[0].beta * best


def _gradient(logits: Array, args: _Args) -> Array:
    at = slope(args[0], log_softmax(logits, args[0].process.allowed))
    return at.probs * at.natural


def _solve_hessian(hessian: Callable[[Array], Array], rhs: Array, logits: Array, args: _Args) -> Array:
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
    weights, wanted = objective.process.weights[None], probs * centred(safe_divide(rhs, probs))
    solved = centred(solve_symmetric(hessian, wanted, precondition=precondition, curvature=weights * probs))
    own = jnp.where(common | (weights == 0), 0, at.probs * (weights + jnp.abs(at.natural)))
    return solved + safe_divide(rhs - hessian(solved), own)


def _fixed_point(probs: Array, args: _Args) -> Array:
    return probs - jnp.exp(update(args[0], probs)[0])


def _read_update(probs: Array, args: _Args) -> tuple[Array, Measures, Array]:
    return _read(update(args[0], probs)[0], args)
