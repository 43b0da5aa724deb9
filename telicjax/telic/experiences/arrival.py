"""Whether a goal-conditioned policy arrives in time, pooled over a family's goals and starts."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from telicjax.core.checks import as_float, require_count, require_shape
from telicjax.core.logspace import logsumexp, safe_log
from telicjax.core.sharding import jit
from telicjax.mdp.paths import Weights, edges_first, policy_paths
from telicjax.mdp.recursions import log_path_sum
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.base import Refined, Standard, accumulated, require_untilted
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.experiences.markov import actions_share_outcomes, by_changes, causal_by_changes
from telicjax.worlds.environment import Environment
from telicjax.worlds.tasks import TaskFamily


class ArrivalExperiences(FiniteExperiences):
    """The list that `arrival_experiences` gives, with the episodes that it was made of."""

    policy: TabularPolicy
    tasks: TaskFamily
    tilt: Float[Array, " 1"] | None
    horizon: int = eqx.field(static=True)

    def __init__(self, policy: TabularPolicy, tasks: TaskFamily, horizon: int) -> None:
        self.log_probs, self.features = _arrival(policy, tasks, horizon)
        self.policy, self.tasks, self.horizon, self.tilt, self._log_total = policy, tasks, horizon, None, None

    def tilted(self, multipliers: Float[Array, " 1"] | Refined) -> FiniteExperiences:
        plain = multipliers.high if isinstance(multipliers, Refined) else as_float(multipliers)
        return accumulated(operator.attrgetter("tilt"), super().tilted(multipliers), plain)

    def standardized(self) -> Standard:
        return FiniteExperiences(self.log_probs, self.features).standardized()._replace(counts=True)

    def causal(self) -> CausalExperiences:
        require_untilted(self)
        shared = actions_share_outcomes(self.tasks.environment)
        return causal_by_changes(*_on_pairs(self.policy, self.tasks), self.horizon, shared, self.tasks.goals)

    def policy_divergence(self) -> Float[Array, ""]:
        return by_changes(*_on_pairs(self.policy, self.tasks), self.horizon, self.tilt).policy_divergence()


def arrival_experiences(policy: TabularPolicy, tasks: TaskFamily, horizon: int) -> ArrivalExperiences:
    """Two experiences, with feature 0 and 1: missing the goal for `horizon` actions, and reaching it.

    Goals and starts are drawn from `p(g, s)`, and starting at the goal counts as arriving. A telic distance
    in this feature is the same as it would be over whole episodes.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("..").environment)
        >>> print(tx.arrival_experiences(tx.TabularPolicy.uniform(2, 2, 4), tasks, 1).moments.round(4))
        [0.625]
    """
    require_shape("policy", policy.logits, tasks.allowed.shape)
    return ArrivalExperiences(policy, tasks, require_count("horizon", horizon, 0))


@jit
def _arrival(policy: TabularPolicy, tasks: TaskFamily, horizon: int) -> tuple[Array, Array]:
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
    return jnp.stack([safe_log(-jnp.expm1(arrived)), arrived]), jnp.arange(2, dtype=arrived.dtype)[:, None]


@jit
def _on_pairs(policy: TabularPolicy, tasks: TaskFamily) -> tuple[TabularPolicy, Environment, Array]:
    """The policy, the dynamics and having arrived, by the state `g × S + s`."""
    env, terminal, goals = tasks.environment, tasks.terminal, np.arange(tasks.n_goals)[:, None, None, None]
    over = terminal[:, :, None, None]
    successors = jnp.where(over, np.arange(env.n_states)[None, :, None, None], env.successors[None])
    done = env.done[None] | terminal[goals, successors]
    probs, legal = jnp.tile(env.probs, (len(goals), 1, 1)), jnp.tile(env.legal, (len(goals), 1))
    successors, done = (x.reshape(probs.shape) for x in (successors + goals * env.n_states, done))
    pairs = Environment(successors, probs, tasks.weights.reshape(-1), done=done, legal=legal)
    return (
        TabularPolicy(policy.logits.reshape(legal.shape)),
        pairs,
        terminal.reshape(-1, 1).astype(probs.dtype),
    )
