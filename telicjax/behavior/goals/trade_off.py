"""Fitting the beta and alpha of a relevant-information policy to observed episodes."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.behavior.goals.tally import Tally, tally
from telicjax.core.checks import require, require_shape, require_within
from telicjax.core.logspace import normalize, safe_log
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.numerics.descent import descend
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.loop import Outcome
from telicjax.numerics.minimize import solve_hessian
from telicjax.numerics.settings import Settings
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import check, prepare
from telicjax.relevance.solution import report
from telicjax.relevance.solver.objective import Point, Problem
from telicjax.relevance.solver.runs import run, unsolved, warm_start
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.layouts import stack_layouts
from telicjax.worlds.observed import Steps, observe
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

    Examples:
        >>> coin = tx.Environment.from_dense(np.full((2, 2, 2), 0.5), [0.5, 0.5])
        >>> episodes = tx.Episodes([[0, 0, 0, 0, 1, 1, 1, 1]], [[0, 0, 0, 1, 1, 1, 1, 0]])
        >>> fit = tx.fit_trade_off(episodes, tx.TaskFamily(coin, np.eye(2), discount=0), [0], lapse=0)
        >>> round(float(fit.log_likelihood), 2)  # 6 ln(3/4) + 2 ln(1/4)
        -4.5
    """

    beta: Float[Array, ""]
    alpha: Float[Array, ""]
    lapse: Float[Array, ""]
    policy: TabularPolicy
    log_likelihood: Float[Array, ""]
    n_steps: Int[Array, ""]
    _advice: ClassVar[dict[Status, str]] = {
        Status.STEP_LIMIT: "Raise max_steps, or hold alpha or lapse at a value.",
        Status.NO_PROGRESS: "Use float64 (JAX_ENABLE_X64=1), or hold alpha or lapse at a value.",
    }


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

    It maximizes `Σ log((1 - lapse) π(a|s, g) + lapse / legal actions)` over the steps. The Lagrangian has
    many local minima, which differ in such things as which way they go round a loop. The search therefore
    starts its descents from the observed choices, to find the minimum that they are near, and ends by
    following that minimum. So `policy` may differ from a cold start's at the same beta.

    Args:
        goals: each episode's goal, from among `tasks.goals`.
        alpha: a value to hold it at. With one goal only `beta / alpha` matters, and alpha is 1.
        lapse: a value to hold it at. Without lapses, one action that the policy never takes rules it out.

    Examples:
        >>> coin = tx.Environment.from_dense(np.full((2, 2, 2), 0.5), [0.5, 0.5])
        >>> episodes = tx.Episodes([[0, 0, 0, 0, 1, 1, 1, 1]], [[0, 0, 0, 1, 1, 1, 1, 0]])
        >>> fit = tx.fit_trade_off(episodes, tx.TaskFamily(coin, np.eye(2), discount=0), [0], lapse=0)
        >>> round(float(fit.beta), 2)  # right 3 times in 4, so ln 3
        1.1
    """
    return solve(*pose(episodes, tasks, goals, alpha, lapse, Settings.of(None, max_steps, on_failure))[:2])


def pose(
    episodes: Episodes,
    tasks: TaskFamily,
    goals: Int[ArrayLike, " E"],
    alpha: ArrayLike | None,
    lapse: ArrayLike | None,
    settings: Settings,
) -> tuple["Loss", Settings, Steps]:
    """`fit_trade_off`'s checked arguments, and the steps, whose places are `task · S + state`."""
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
    _, alpha, inner = check(tasks, 1.0, 1.0 if alpha is None else alpha, tolerance=tolerance)
    settings = settings.only_if(valid)
    return Loss(prepare(tasks, alpha, inner), tasks.environment.legal, seen, **fixed), settings, steps


class Loss(eqx.Module):
    """The mean negative log-likelihood, as a function of three unconstrained numbers."""

    problem: Problem
    legal: Bool[Array, "S A"]
    seen: Tally
    alpha: ArrayLike | None
    lapse: ArrayLike | None

    def parameters(self, x: Array) -> tuple[Array, Array, Array]:
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(self.problem.process.rewards)))
        beta = jnp.exp(_BETA_REACH * jnp.tanh(2 * x[0] / _BETA_REACH)) / jnp.where(unit > 0, unit, 1)
        alpha = jnp.sin(x[1] / 2) ** 2 if self.alpha is None else self.alpha
        lapse = LEAST_LAPSE + (1 - LEAST_LAPSE) * jnp.sin(x[2] / 3) ** 2 if self.lapse is None else self.lapse
        return beta, jnp.asarray(alpha), jnp.asarray(lapse)

    def observed(self) -> Float[Array, "A S G"]:
        """The logits of the observed choices, filled in by each state's choices over all goals."""
        counts, chances = self.seen
        counts = counts.astype(self.problem.alpha.dtype)
        if chances is not None:
            counts = jnp.sum(counts[:, None] * normalize(chances, 1), 0).astype(counts.dtype)
        counts = counts.T.reshape(-1, *self.legal.shape)
        return jnp.log(counts + normalize(counts.sum(0, keepdims=True)) + 0.1).T

    def solve(self, x: Array, start: Float[Array, "A S G"]) -> Outcome[Point]:
        """The policy that one descent finds, which has no derivative.

        `relevant_information` would also compile both solvers of infinite beta, and would descend again in
        every term of a second derivative.
        """
        beta, alpha, _ = self.parameters(x)
        objective = dataclasses.replace(self.problem, alpha=alpha).objective(beta)
        return run(self.problem, objective, warm_start(objective, start))

    def __call__(self, x: Array, inner: Outcome[Point]) -> tuple[Array, TabularPolicy]:
        """The loss and the policy, given what `solve` found at these numbers."""
        beta, alpha, lapse = self.parameters(x)
        solution = report(dataclasses.replace(self.problem, alpha=alpha), beta, inner)
        random = normalize(self.legal.astype(x.dtype))[None]
        probs = (1 - lapse) * solution.policy.probs + lapse * random
        value = -self.seen.per_step(safe_log(probs).reshape(-1, probs.shape[-1]).T)
        return bare(value, solution.status), solution.policy


_RULE = Rule(
    condition=lambda x, args: jax.grad(args[0], has_aux=True)(x, args[1])[0],
    solve=solve_hessian,
    read=lambda x, args: (args[0].parameters(x), *args[0](x, args[1])),
)


@jit
def solve(loss: Loss, settings: Settings) -> TradeOffFit:
    """The likeliest trade-off."""
    frozen, start = detach(loss), jnp.array([0, jnp.pi / 2, 0.7], loss.problem.alpha.dtype)
    observed = frozen.observed()
    # Each value and gradient is only as exact as the inner descent, which stops on the square of its error.
    tolerance = settings.tolerance_in(start.dtype, 3e-4, 1e-6)

    def search(carry: tuple, following: Array) -> tuple:
        def evaluate(x: Array, latest: Outcome[Point]) -> tuple:
            inner = frozen.solve(x, jnp.where(following, latest.state.log_probs, observed))
            return *jax.value_and_grad(lambda x: frozen(x, inner)[0])(x), inner

        limit = jnp.where(following, settings.max_steps, jnp.minimum(settings.max_steps, _ROUGH_STEPS))
        outcome = descend(
            evaluate, *carry, tolerance=tolerance, max_steps=limit, valid=settings.valid, error=tolerance
        )
        return (outcome.state.x, outcome.state.carry), outcome

    placeholder = unsolved(frozen.problem.objective(frozen.parameters(start)[0]))
    outcomes = jax.lax.scan(search, (start, placeholder), jnp.array([False, True]))[1]
    point, status, residual, _ = jax.tree.map(lambda leaf: leaf[1], outcomes)
    found = (frozen.parameters(point.x), point.value, TabularPolicy(point.carry.state.log_probs.T))
    found = jax.tree.map(lambda leaf: jnp.where(status == Status.INVALID_INPUT, jnp.nan, leaf), found)
    (beta, alpha, lapse), value, policy = implicit(
        _RULE, found, point.x, (loss, point.carry), status=status, on_failure=settings.on_failure
    )
    steps, total = outcomes.steps.sum(), loss.seen.counts.sum()
    return TradeOffFit(status, residual, steps, beta, alpha, lapse, policy, -value * total, total)
