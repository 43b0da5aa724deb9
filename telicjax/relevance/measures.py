"""What any given policy takes in information and earns in utility."""

from typing import cast, overload

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting
from telicjax.core.information import conditional_information, non_negative
from telicjax.core.logspace import safe_divide, weighted
from telicjax.core.printing import AbstractSummary
from telicjax.core.sharding import jit
from telicjax.mdp.evaluation import Chain, Links, endless_steps, endless_value
from telicjax.mdp.process import Process, sum_actions
from telicjax.policies.acting import PolicyLike
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import require_policy, require_trade_off, require_weighting, restrict_policy
from telicjax.relevance.sampled.information import SampledInformation, sampled_information
from telicjax.relevance.solver.objective import Weighting, information_terms
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.tasks import TaskFamily, require_unsampled


class PolicyInformation(AbstractSummary):
    """A policy's information, in nats, under `p(g, s)` or summed over an episode.

    `by_state` and `by_goal` are always for one decision.

    Attributes:
        state_information: `I(S;A|G)`.
        goal_information: `I(G;A|S)`.
        by_state: `I(G;A|s)` in each state, and 0 in one of no weight.
        by_goal: `I(S;A|g)` for each goal, and 0 for one of no weight.
        synergy: `I(S;A|G) - I(S;A)`, what knowing the goal adds to what the state says of the action.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3, 3, 3], [1, 1, 1]]])  # west, east
        >>> round(float(tx.policy_information(policy, tasks).by_state[1]), 3)  # ln 2
        0.693
    """

    state_information: Float[Array, ""]
    goal_information: Float[Array, ""]
    by_state: Float[Array, " S"]
    by_goal: Float[Array, " G"]
    synergy: Float[Array, ""]


def lagrangian(
    policy: TabularPolicy,
    tasks: TaskFamily,
    *,
    beta: ArrayLike,
    alpha: ArrayLike = 0.0,
    weighting: Weighting = "fixed",
) -> Float[Array, ""]:
    """`α I(S;A|G) + (1 - α) I(G;A|S) - β E[V]` in nats (van Dijk and Polani, Eq. B.7).

    At infinite beta it is the information alone. The policy, `[G, S, A]` or `[S, A]`, is renormalized over
    the allowed actions. One that pays for ever gives `+inf`, and traced bad input NaN. `weighting` is as in
    `policy_information`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> round(float(tx.lagrangian(tx.TabularPolicy.uniform(3, 4), tasks, beta=0.3)), 3)  # 20 / 3 steps
        2.0
    """
    beta, alpha, valid = require_trade_off(tasks, beta, alpha)
    require_policy("policy", policy, tasks)
    return _lagrangian(policy, tasks, beta, alpha, as_setting(valid, bool), require_weighting(weighting))


@jit
def policy_values(policy: TabularPolicy, tasks: TaskFamily) -> Float[Array, "G S"]:
    """`V(g, s) = Σ_a π(a|s, g) (r(g, s, a) + γ E[V(g, s')])` (van Dijk and Polani, Eq. 1, where `γ = 1`).

    The policy is renormalized over the allowed actions. A value is `-inf` where the policy pays for ever or
    the pair is unsolvable.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> tx.policy_values(tx.TabularPolicy.uniform(3, 4), tasks)[0, 1:].round().tolist()
        [-8.0, -12.0]
    """
    process, log_probs, stuck = restrict_policy(policy, tasks)
    values = process.public(_values(process, log_probs, stuck))
    return jnp.where(tasks.valid() & policy.valid(), values, jnp.nan)


@jit
def policy_visits(policy: TabularPolicy, tasks: TaskFamily) -> Float[Array, "G S"]:
    """`d(g, s)`, the expected decisions in each pair per episode: `d = (I - γ Pᵀ)⁻¹ p`, and 0 at the end.

    Episodes start from `p(g, s)`, and a discount acts as a chance `1 - γ` of stopping after each step. The
    policy is renormalized over the allowed actions. A pair that it returns to for ever has `+inf`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3, 3, 3], [1, 1, 1]]])  # west, east
        >>> np.round(6 * tx.policy_visits(policy, tasks)).tolist()
        [[0.0, 2.0, 1.0], [1.0, 2.0, 0.0]]
    """
    process, log_probs, _ = restrict_policy(policy, tasks)
    visits, endless = _weights(process, log_probs, "visits")
    return jnp.where(tasks.valid() & policy.valid(), jnp.where(endless, jnp.inf, visits), jnp.nan).T


@overload
def policy_information(
    policy: TabularPolicy, tasks: TaskFamily, *, weighting: Weighting = ...
) -> PolicyInformation: ...
@overload
def policy_information(
    policy: PolicyLike,
    tasks: SimulatedTasks,
    *,
    weighting: Weighting = ...,
    key: PRNGKeyArray,
    episodes: int | None = ...,
    states: PyTree = ...,
) -> SampledInformation: ...
def policy_information(
    policy: PolicyLike,
    tasks: TaskFamily | SimulatedTasks,
    *,
    weighting: Weighting = "fixed",
    key: PRNGKeyArray | None = None,
    episodes: int | None = None,
    states: PyTree = None,
) -> PolicyInformation | SampledInformation:
    """`I(S;A|G) = E[log π(a|s, g) / p(a|g)]` and `I(G;A|S) = E[log π(a|s, g) / p(a|s)]`, and their parts.

    With `weighting="visits"`, `policy_visits` takes the place of `p(g, s)`, in the marginals too, so that the
    totals are sums over an episode. They are `+inf` if episodes may never end. The policy is renormalized
    over the allowed actions.

    Args:
        policy: a table for a `TaskFamily`. For `SimulatedTasks`, any that observes `(goal, observation)`.
        tasks: `SimulatedTasks` give estimates with standard errors, and take the last three arguments.
        weighting: "fixed" or "visits".
        key: seeds the samples.
        episodes: how many; by default 16,384 starts, or for "visits" enough for 400 decisions a state.
        states: the simulator's, along a first axis, at which to give `by_state`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3, 3, 3], [1, 1, 1]]])  # west, east
        >>> round(float(tx.policy_information(policy, tasks).goal_information), 3)  # ln 2
        0.693
        >>> along = tx.policy_information(policy, tasks, weighting="visits")
        >>> round(float(along.goal_information), 3)  # ln 2 in the middle, which 2 episodes of 3 pass
        0.462
    """
    weighting = require_weighting(weighting)
    if isinstance(tasks, SimulatedTasks):
        return sampled_information(policy, tasks, weighting, key, episodes, states)
    require_unsampled(episodes=episodes, states=states)
    return _policy_information(cast(TabularPolicy, policy), tasks, weighting)


@jit
def _policy_information(policy: TabularPolicy, tasks: TaskFamily, weighting: Weighting) -> PolicyInformation:
    process, log_probs, _ = restrict_policy(policy, tasks)
    weights, endless = _weights(process, log_probs, weighting)
    weights = jnp.where(tasks.valid() & policy.valid(), weights, jnp.nan)
    state, goal = (weights * term for term in information_terms(weights, log_probs))
    blind = conditional_information(jnp.sum(weights[None] * jnp.exp(log_probs), 2))
    by_state, by_goal = safe_divide(goal.sum(1), weights.sum(1)), safe_divide(state.sum(0), weights.sum(0))
    beyond = jnp.where(endless.any(), jnp.inf, 0).astype(weights.dtype)
    informations = map(non_negative, (state.sum() + beyond, goal.sum() + beyond, by_state, by_goal))
    return PolicyInformation(*informations, synergy=state.sum() - blind + beyond)


def _weights(process: Process, log_probs: Array, weighting: Weighting) -> tuple[Array, Array]:
    """How much each pair's information counts, and whether an episode returns to it for ever."""
    if weighting == "fixed":
        return process.weights, jnp.zeros_like(process.active)
    visits = Chain(process, Links.of(process), jnp.exp(log_probs)).decisions(process)
    return visits, visits > endless_steps(visits.dtype)


def _values(process: Process, log_probs: Array, stuck: Array) -> Array:
    probs, endless = jnp.exp(log_probs), endless_value(process)
    rewards = jnp.where(process.active, sum_actions(probs * process.rewards), 0)
    values = Chain(process, Links.of(process), probs).values(jnp.where(stuck, -1e5 * endless, rewards))
    return jnp.where(jnp.abs(values) > endless, jnp.where(values > 0, jnp.inf, -jnp.inf), values)


@jit
def _lagrangian(
    policy: TabularPolicy, tasks: TaskFamily, beta: Array, alpha: Array, valid: Array, weighting: Weighting
) -> Array:
    process, log_probs, stuck = restrict_policy(policy, tasks)
    weights, returning = _weights(process, log_probs, weighting)
    state, goal = information_terms(weights, log_probs)
    information = non_negative(jnp.sum(weights * (alpha * state + (1 - alpha) * goal)))
    information = jnp.where(returning.any(), jnp.inf, information)
    utility = jnp.sum(weighted(process.weights, _values(process, log_probs, stuck)))
    price, endless = jnp.where(jnp.isinf(beta), 0, beta), jnp.isinf(utility)
    total = information - price * jnp.where(endless, 0, utility)
    total = jnp.where(endless & (price > 0), -jnp.sign(utility) * jnp.inf, total)
    return total * jnp.where(valid & tasks.valid() & policy.valid(), 1, jnp.nan).astype(total.dtype)
