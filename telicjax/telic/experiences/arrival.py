"""Whether a goal-conditioned policy arrives in time, pooled over a family's goals and starts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from telicjax.core.checks import require_count, require_shape
from telicjax.core.logspace import logsumexp, safe_log
from telicjax.core.sharding import jit
from telicjax.mdp.paths import Weights, edges_first, policy_paths
from telicjax.mdp.recursions import log_path_sum
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.worlds.tasks import TaskFamily


def arrival_experiences(policy: TabularPolicy, tasks: TaskFamily, horizon: int) -> FiniteExperiences:
    """Two experiences, with feature 0 and 1: missing the goal for `horizon` actions, and reaching it.

    Goals and starts are drawn from `p(g, s)`, and starting at the goal counts as arriving. A telic distance
    in this feature is the same as it would be over whole episodes.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("..").environment)
        >>> print(tx.arrival_experiences(tx.TabularPolicy.uniform(2, 2, 4), tasks, 1).moments.round(4))
        [0.625]
    """
    require_shape("policy", policy.logits, tasks.allowed.shape)
    return _arrival(policy, tasks, require_count("horizon", horizon, 0))


@jit
def _arrival(policy: TabularPolicy, tasks: TaskFamily, horizon: int) -> FiniteExperiences:
    env = tasks.environment

    def log_chance(policy: TabularPolicy, weights: Array, terminal: Array) -> Array:
        arrives = terminal[env.successors]
        paths = policy_paths(policy, env, jnp.where(env.done & ~arrives, -jnp.inf, 0))
        paths = paths._replace(
            successors=jnp.where(edges_first(arrives, env), env.n_states, paths.successors),
            start=Weights.of(jnp.where(terminal, 0, weights)),
        )
        return log_path_sum(paths, horizon, unfinished=-jnp.inf)

    moving = jax.vmap(log_chance)(policy, tasks.weights, tasks.terminal)
    arrived = jnp.minimum(logsumexp(jnp.append(moving, safe_log(jnp.sum(tasks.weights * tasks.terminal)))), 0)
    return FiniteExperiences(
        jnp.stack([safe_log(-jnp.expm1(arrived)), arrived]), jnp.arange(2, dtype=arrived.dtype)
    )
