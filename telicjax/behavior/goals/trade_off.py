"""Fitting the beta and alpha of a relevant-information policy to observed episodes."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.behavior.goals.tally import Tally, tally
from telicjax.core.checks import require, require_shape, require_within
from telicjax.core.logspace import normalize, safe_log
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.numerics.descent import descend
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.loop import Outcome
from telicjax.numerics.minimize import solve_hessian
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.solution import report
from telicjax.relevance.solver.request import Request
from telicjax.relevance.solver.runs import MAX_STEPS, solve_from, unsolved, warm_start
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.layouts import stack_layouts
from telicjax.worlds.observed import observe
from telicjax.worlds.tasks import TaskFamily, require_tasks

LEAST_LAPSE = 1e-6
# Beta stays within a factor of exp(this) of one nat for the largest reward.
_BETA_REACH = 9.0
# Descents from the observed choices hop between minima, so the likelihood is rough until one is followed.
_ROUGH_STEPS = 25


class TradeOffFit(AbstractResult):
    """The likeliest trade-off. `residual` is the largest gradient of the mean log-likelihood.

    Attributes:
        beta: the price of utility, in nats for each unit of reward.
        alpha: the share of the state's information in the cost.
        lapse: the share of choices that are made at random among the legal actions.
        policy: the relevant-information policy, `[G, S, A]`, without the lapses.
        log_likelihood: of all steps, with the lapses.
        n_steps: how many steps there were.
    """

    beta: Float[Array, ""]
    alpha: Float[Array, ""]
    lapse: Float[Array, ""]
    policy: TabularPolicy
    log_likelihood: Float[Array, ""]
    n_steps: Int[Array, ""]


def fit_trade_off(
    episodes: Episodes,
    tasks: TaskFamily,
    goals: Int[ArrayLike, " E"],
    *,
    alpha: ArrayLike | None = None,
    lapse: ArrayLike | None = None,
    max_steps: ArrayLike = 200,
    on_failure: OnFailure = "nan",
) -> TradeOffFit:
    """Find the `beta` and `alpha` under which `relevant_information` makes the episodes likeliest.

    The Lagrangian has many local minima, which differ in their habits, such as which way they go round a
    loop. The search therefore starts its descents from the observed choices, to find the minimum that they
    are near, and ends by following that minimum. So `policy` may differ from a cold start's at the same beta.

    Args:
        goals: each episode's goal, from among `tasks.goals`.
        alpha: a value to hold it at. With one goal only `beta / alpha` matters, and alpha is 1.
        lapse: a value to hold it at. Without lapses, one action that the policy never takes rules it out.
    """
    require_tasks(tasks)
    stack = stack_layouts(tasks.environment)
    steps = observe(episodes, stack)
    require_shape("goals", goals, (len(episodes),))
    message = "goals holds a goal that is not among tasks.goals"
    valid = require(
        lambda xp, seen, known: xp.isin(xp.asarray(seen), known), goals, tasks.goals, message=message
    )
    valid &= steps.valid & require(lambda _, m: m.any(), episodes.mask, message="episodes holds no step")
    fixed = {"alpha": 1.0 if alpha is None and tasks.n_goals == 1 else alpha, "lapse": lapse}
    for name, value in fixed.items():
        if value is not None:
            require_shape(name, value, ())
            valid &= require_within(name, value, 0, 1)
            fixed[name] = jnp.asarray(value, tasks.rewards.dtype)
    task = jnp.argmax(jnp.asarray(goals)[:, None] == tasks.goals[None], axis=1)
    steps = steps._replace(places=steps.places + task[:, None] * tasks.environment.n_states)
    seen = tally(steps, (tasks.n_goals, *stack.probs.shape[1:]), by_move=episodes.actions is None)
    # Rare actions weigh little in the Lagrangian but much in a likelihood, so the descents go further.
    tolerance = None if jnp.finfo(tasks.rewards.dtype).bits == 64 else 1e-8
    request = Request.of(tasks, 1.0, 1.0 if alpha is None else alpha, "descent", tolerance, MAX_STEPS, "nan")
    return _fit(_Loss(request, seen, **fixed), jnp.asarray(valid), jnp.asarray(max_steps), on_failure)


class _Loss(eqx.Module):
    """The mean negative log-likelihood, as a function of three unconstrained numbers.

    `inner` must be the descent's outcome at those numbers.
    """

    request: Request
    seen: Tally
    alpha: Any
    lapse: Any
    inner: Any = None

    @property
    def tasks(self) -> TaskFamily:
        return self.request.tasks

    def parameters(self, x: Array) -> tuple[Array, Array, Array]:
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(self.tasks.rewards)))
        beta = jnp.exp(_BETA_REACH * jnp.tanh(2 * x[0] / _BETA_REACH)) / jnp.where(unit > 0, unit, 1)
        alpha = jnp.sin(x[1] / 2) ** 2 if self.alpha is None else self.alpha
        lapse = LEAST_LAPSE + (1 - LEAST_LAPSE) * jnp.sin(x[2] / 3) ** 2 if self.lapse is None else self.lapse
        return beta, alpha, lapse

    def observed(self) -> Float[Array, "A S G"]:
        """The logits of the observed choices, filled in by each state's habit over all goals."""
        counts, chances = self.seen
        counts = counts.astype(self.tasks.rewards.dtype)
        if chances is not None:
            counts = jnp.sum(counts[:, None] * normalize(chances, 1), 0).astype(counts.dtype)
        counts = counts.T.reshape(self.tasks.allowed.shape)
        return jnp.log(counts + normalize(counts.sum(0, keepdims=True)) + 0.1).T

    def solved(self, x: Array, start: Float[Array, "A S G"]) -> "_Loss":
        """With the policy that one descent finds, which has no derivative.

        `relevant_information` would also compile both solvers of infinite beta, and would descend again in
        every term of a second derivative.
        """
        beta, alpha, _ = self.parameters(x)
        request = dataclasses.replace(self.request, alpha=alpha)
        objective = request.objective(beta)
        outcome = solve_from(request, objective, warm_start(objective, start))
        return dataclasses.replace(self, inner=outcome)

    def evaluate(self, x: Array) -> tuple[Array, TabularPolicy]:
        beta, alpha, lapse = self.parameters(x)
        solution = report(dataclasses.replace(self.request, alpha=alpha), beta, self.inner)
        random = normalize(self.tasks.environment.legal.astype(x.dtype))[None]
        probs = (1 - lapse) * solution.policy.probs + lapse * random
        value = -self.seen.per_step(safe_log(probs).reshape(-1, probs.shape[-1]).T)
        return bare(value, solution.status), solution.policy

    def __call__(self, x: Array) -> Array:
        return self.evaluate(x)[0]


_RULE = Rule(
    lambda x, loss: jax.grad(loss)(x), solve_hessian, lambda x, loss: (loss.parameters(x), *loss.evaluate(x))
)


@jit
def _fit(loss: _Loss, valid: Array, max_steps: Array, on_failure: OnFailure) -> TradeOffFit:
    frozen, start = detach(loss), jnp.array([0, jnp.pi / 2, 0.7], loss.tasks.rewards.dtype)
    observed = frozen.observed()
    # Each value and gradient is only as exact as the inner descent, which stops on the square of its error.
    tolerance = 1e-6 if jnp.finfo(start.dtype).bits == 64 else 3e-4

    def search(carry: tuple, following: Array) -> tuple:
        def evaluate(x: Array, latest: Outcome) -> tuple:
            here = frozen.solved(x, jnp.where(following, latest.state.log_probs, observed))
            return *jax.value_and_grad(here)(x), here.inner

        limit = jnp.where(following, max_steps, jnp.minimum(max_steps, _ROUGH_STEPS))
        outcome = descend(
            evaluate, *carry, tolerance=tolerance, max_steps=limit, valid=valid, error=tolerance
        )
        return (outcome.state.x, outcome.state.carry), outcome

    placeholder = unsolved(frozen.request.objective(frozen.parameters(start)[0]))
    outcomes = jax.lax.scan(search, (start, placeholder), jnp.array([False, True]))[1]
    outcome = jax.tree.map(lambda leaf: leaf[1], outcomes)
    point, status = outcome.state, outcome.status
    loss = dataclasses.replace(loss, inner=point.carry)
    found = (frozen.parameters(point.x), point.value, TabularPolicy(point.carry.state.log_probs.T))
    found = jax.tree.map(lambda leaf: jnp.where(status == Status.INVALID_INPUT, jnp.nan, leaf), found)
    (beta, alpha, lapse), value, policy = implicit(
        _RULE, found, point.x, loss, status=status, on_failure=on_failure
    )
    total = loss.seen.counts.sum()
    return TradeOffFit(
        status, outcome.residual, outcomes.steps.sum(), beta, alpha, lapse, policy, -value * total, total
    )
