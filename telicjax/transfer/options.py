"""Task structure as something to act with: options from subgoals, and starting policies from clusters."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from telicjax.bottleneck.goals import GoalClusters
from telicjax.core.checks import require_count, require_shape
from telicjax.core.logspace import safe_log
from telicjax.mdp.optimal import optimal_values
from telicjax.numerics.linear.dense import einsum
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.measures import require_policy
from telicjax.worlds.environment import Environment
from telicjax.worlds.tasks import TaskFamily


class Options(eqx.Module):
    """`O` courses of action that, once chosen, run until they end (Sutton, Precup and Singh's options).

    Attributes:
        actions: the action that each takes in each state.
        initiation: the states in which each can be chosen.
        termination: the states in which each ends.
    """

    actions: Int[Array, "O S"]
    initiation: Bool[Array, "O S"]
    termination: Bool[Array, "O S"]


def subgoal_options(environment: Environment, subgoals: Int[ArrayLike, " O"], *, nearest: int = 3) -> Options:
    """One option for each subgoal state, which goes there in the fewest expected steps.

    Each state offers its `nearest` subgoals other than itself, among those that it can surely reach.

    >>> from telicjax import GridWorld
    >>> subgoal_options(GridWorld.from_text("....").environment, [0, 3], nearest=1).initiation.tolist()
    [[False, True, False, True], [True, False, True, False]]
    """
    tasks = TaskFamily.navigation(environment, subgoals)
    best = optimal_values(tasks)
    ends = tasks.terminal | ~tasks.solvable
    ranks = jnp.argsort(jnp.argsort(jnp.where(ends, jnp.inf, -best.values), axis=0), axis=0)
    offered = (ranks < require_count("nearest", nearest)) & ~ends & best.converged
    return Options(jnp.argmax(best.optimal, axis=2), offered, ends)


def cluster_policies(policy: TabularPolicy, tasks: TaskFamily, clusters: GoalClusters) -> TabularPolicy:
    """`p(a|s, c)`, of shape `[C, S, A]`: what the policy does when it knows only its goal's cluster.

    It is uniform over the legal actions in states where the cluster has no weight.
    """
    require_policy("policy", policy, tasks)
    require_shape("policy", policy.logits, tasks.allowed.shape)
    require_shape("clusters.encoder", clusters.encoder, (tasks.n_goals, "C"))
    legal = tasks.environment.legal
    joint = tasks.weights[..., None] * jnp.exp(policy.log_probs_within(legal))
    pooled = einsum("gc,gsa->csa", clusters.encoder, joint)
    return TabularPolicy(safe_log(jnp.where(pooled.sum(2, keepdims=True) > 0, pooled, legal[None])))
