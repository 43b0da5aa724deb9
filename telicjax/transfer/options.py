"""Task structure as something to act with: options from subgoals, and starting policies from clusters."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from telicjax.bottleneck.goals import GoalClusters
from telicjax.core.checks import require_count, require_shape
from telicjax.core.logspace import safe_log
from telicjax.core.printing import AbstractSummary
from telicjax.mdp.optimal import optimal_values
from telicjax.numerics.linear.dense import einsum
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import require_policy
from telicjax.worlds.environment import Environment
from telicjax.worlds.tasks import TaskFamily


class Options(AbstractSummary):
    """`O` courses of action that, once chosen, run until they end (Sutton, Precup and Singh's options).

    Attributes:
        actions: the action that each takes in each state.
        initiation: the states in which each can be chosen.
        termination: the states in which each ends.

    Examples:
        >>> options = tx.subgoal_options(tx.GridWorld.from_text("...").environment, [0, 2], nearest=1)
        >>> options.termination.tolist()
        [[True, False, False], [False, False, True]]
    """

    actions: Int[Array, "O S"]
    initiation: Bool[Array, "O S"]
    termination: Bool[Array, "O S"]


def subgoal_options(environment: Environment, subgoals: Int[ArrayLike, " O"], *, nearest: int = 3) -> Options:
    """One option for each subgoal state, which goes there in the fewest expected steps.

    Each state offers its `nearest` subgoals other than itself, among those that it can surely reach.

    Examples:
        >>> options = tx.subgoal_options(tx.GridWorld.from_text("...").environment, [0, 2], nearest=1)
        >>> options.actions[:, 1].tolist()  # west and east from the middle
        [3, 1]
    """
    tasks = TaskFamily.navigation(environment, subgoals)
    best = optimal_values(tasks)
    ends = tasks.terminal | ~tasks.solvable
    ranks = jnp.argsort(jnp.argsort(jnp.where(ends, jnp.inf, -best.values), axis=0), axis=0)
    offered = (ranks < require_count("nearest", nearest)) & ~ends & best.converged
    return Options(jnp.argmax(best.optimal, axis=2), offered, ends)


def cluster_policies(policy: TabularPolicy, tasks: TaskFamily, clusters: GoalClusters) -> TabularPolicy:
    """`p(a|s, c) ∝ Σ_g p(g, s) p(c|g) π(a|s, g)`: what the policy does knowing only its goal's cluster.

    Its shape is `[C, S, A]`. It is uniform over the legal actions in states where the cluster has no weight.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> clusters = tx.cluster_goals(policy, tasks, 2, key=jax.random.key(0))
        >>> tx.cluster_policies(policy, tasks, clusters).probs[:, 0].argmax(1).tolist()
        [3, 1]
    """
    require_policy("policy", policy, tasks)
    require_shape("policy", policy.logits, tasks.allowed.shape)
    require_shape("clusters.encoder", clusters.encoder, (tasks.n_goals, "C"))
    legal = tasks.environment.legal
    joint = tasks.weights[..., None] * jnp.exp(policy.log_probs_within(legal))
    pooled = einsum("gc,gsa->csa", clusters.encoder, joint)
    return TabularPolicy(safe_log(jnp.where(pooled.sum(2, keepdims=True) > 0, pooled, legal[None])))
