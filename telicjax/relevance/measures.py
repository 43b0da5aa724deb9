"""What any given policy takes in information and earns in utility."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import as_setting, require_shape
from telicjax.core.information import conditional_information, non_negative
from telicjax.core.logspace import safe_divide, weighted
from telicjax.core.sharding import jit
from telicjax.mdp.evaluation import Chain, Links, endless_value
from telicjax.mdp.process import Process, log_softmax, max_actions, sum_actions
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.solver.objective import information_terms
from telicjax.relevance.solver.request import require_trade_off
from telicjax.worlds.tasks import TaskFamily, require_tasks


class PolicyInformation(eqx.Module):
    """A policy's information, in nats, under `p(g, s)`.

    Attributes:
        state_information: `I(S;A|G)`.
        goal_information: `I(G;A|S)`.
        by_state: `I(G;A|s)` in each state, and 0 in one of no weight.
        by_goal: `I(S;A|g)` for each goal, and 0 for one of no weight.
        synergy: `I(S;A|G) - I(S;A)`, what knowing the goal adds to what the state says of the action.
    """

    state_information: Float[Array, ""]
    goal_information: Float[Array, ""]
    by_state: Float[Array, " S"]
    by_goal: Float[Array, " G"]
    synergy: Float[Array, ""]


def lagrangian(
    policy: TabularPolicy, tasks: TaskFamily, *, beta: ArrayLike, alpha: ArrayLike = 0.0
) -> Float[Array, ""]:
    """`α I(S;A|G) + (1 - α) I(G;A|S) - β E[V]` in nats; at infinite beta, the information alone.

    The policy, `[G, S, A]` or `[S, A]`, is renormalized over the allowed actions. One that pays for ever
    gives `+inf`, and traced bad input NaN.
    """
    require_shape("beta", beta, ())
    require_shape("alpha", alpha, ())
    valid = require_trade_off(tasks, beta, alpha)
    price, share = (as_setting(value, tasks.rewards.dtype) for value in (beta, alpha))
    require_policy("policy", policy, tasks)
    return _lagrangian(policy, tasks, price, share, as_setting(valid, bool))


@jit
def policy_values(policy: TabularPolicy, tasks: TaskFamily) -> Float[Array, "G S"]:
    """`V(g, s)` of the policy renormalized over the allowed actions.

    It is `-inf` where the policy pays for ever or the pair is unsolvable.
    """
    process, log_probs, stuck = restrict_policy(policy, tasks)
    values = jnp.where(tasks.solvable, _values(process, log_probs, stuck).T, -jnp.inf)
    return jnp.where(tasks.valid() & policy.valid(), values, jnp.nan)


@jit
def policy_information(policy: TabularPolicy, tasks: TaskFamily) -> PolicyInformation:
    """The information of the policy renormalized over the allowed actions: in all, by state and by goal."""
    process, log_probs, _ = restrict_policy(policy, tasks)
    weights = jnp.where(tasks.valid() & policy.valid(), process.weights, jnp.nan)
    state, goal = (weights * term for term in information_terms(weights, log_probs))
    blind = conditional_information(jnp.sum(weights[None] * jnp.exp(log_probs), 2))
    by_state, by_goal = safe_divide(goal.sum(1), weights.sum(1)), safe_divide(state.sum(0), weights.sum(0))
    informations = map(non_negative, (state.sum(), goal.sum(), by_state, by_goal))
    return PolicyInformation(*informations, synergy=state.sum() - blind)


def goal_last_logits(name: str, policy: TabularPolicy, tasks: TaskFamily) -> Float[Array, "A S G"]:
    """A policy's logits in the solvers' layout."""
    require_policy(name, policy, tasks)
    return jnp.broadcast_to(policy.logits.astype(tasks.rewards.dtype), tasks.allowed.shape).T


def require_policy(name: str, policy: TabularPolicy, tasks: TaskFamily) -> None:
    """Raise unless the argument is a table that fits the tasks."""
    require_tasks(tasks)
    if not isinstance(policy, TabularPolicy):
        raise ValueError(
            f"{name} must be a TabularPolicy, such as result.policy, not {type(policy).__name__}"
        )
    require_shape(name, policy.logits, tasks.allowed.shape, tasks.allowed.shape[1:])


def restrict_policy(policy: TabularPolicy, tasks: TaskFamily) -> tuple[Process, Array, Array]:
    """The process, the policy's log-probabilities, and the pairs where it takes no allowed action at all."""
    logits, process = goal_last_logits("policy", policy, tasks), Process.of(tasks)
    stuck = max_actions(jnp.where(process.allowed, logits, -jnp.inf)) == -jnp.inf
    return process, log_softmax(jnp.where(stuck[None], 0, logits), process.allowed), stuck & process.active


def _values(process: Process, log_probs: Array, stuck: Array) -> Array:
    probs, endless = jnp.exp(log_probs), endless_value(process)
    rewards = jnp.where(process.active, sum_actions(probs * process.rewards), 0)
    values = Chain(process, Links.of(process), probs).values(jnp.where(stuck, -1e5 * endless, rewards))
    return jnp.where(jnp.abs(values) > endless, jnp.where(values > 0, jnp.inf, -jnp.inf), values)


@jit
def _lagrangian(policy: TabularPolicy, tasks: TaskFamily, beta: Array, alpha: Array, valid: Array) -> Array:
    process, log_probs, stuck = restrict_policy(policy, tasks)
    state, goal = information_terms(process.weights, log_probs)
    information = non_negative(jnp.sum(process.weights * (alpha * state + (1 - alpha) * goal)))
    utility = jnp.sum(weighted(process.weights, _values(process, log_probs, stuck)))
    price, endless = jnp.where(jnp.isinf(beta), 0, beta), jnp.isinf(utility)
    total = jnp.where(
        endless & (price > 0),
        -jnp.sign(utility) * jnp.inf,
        information - price * jnp.where(endless, 0, utility),
    )
    return total * jnp.where(valid & tasks.valid() & policy.valid(), 1, jnp.nan).astype(total.dtype)
