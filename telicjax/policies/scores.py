"""The probability of given episodes under a policy, whose derivatives make sampled gradients."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from telicjax.core.boundary import undefined_slope
from telicjax.core.logspace import normalize, safe_log
from telicjax.numerics.implicit import detach
from telicjax.policies.acting import PolicyLike, acting_in
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts
from telicjax.worlds.simulator import Simulator


def replay(
    measure: Callable[..., Array],
    policies: Sequence[PolicyLike],
    env: Environment | Simulator | None,
    rollouts: Rollouts,
) -> Array:
    """Each episode's sum over its steps of `measure(actions, *the policies' distributions)`."""
    actors = [acting_in(policy, env, rollouts.mask.size) for policy in policies]
    seen, actions, mask = jax.tree.map(
        lambda leaf: jnp.swapaxes(leaf, 0, 1), (rollouts.observations, rollouts.actions, rollouts.mask)
    )

    def step(memories: list, inputs: tuple) -> tuple[list, Array]:
        observation, action, arrival, taken = inputs
        pairs = list(zip(actors, memories, strict=True))
        value = measure(action, *(actor(observation, memory) for actor, memory in pairs))
        memories = [actor.update(memory, observation, action, arrival) for actor, memory in pairs]
        return memories, jnp.where(taken, value, 0)

    first, before, after = (
        jax.tree.map(lambda leaf, i=i: leaf[i], seen) for i in (0, slice(-1), slice(1, None))
    )
    memories = [jax.vmap(actor.start)(first) for actor in actors]
    return jax.lax.scan(
        eqx.filter_checkpoint(jax.vmap(step), prevent_cse=False), memories, (before, actions, after, mask)
    )[1].sum(0)


def log_probability(
    policy: PolicyLike, env: Environment | Simulator | None, rollouts: Rollouts
) -> Float[Array, " N"]:
    """The log-probability that the policy gives each episode's actions."""
    return replay(lambda action, choice: choice.log_prob(action), [policy], env, rollouts)


def policy_score(
    policy: PolicyLike, env: Environment | Simulator | None, rollouts: Rollouts
) -> Float[Array, " N"]:
    """Zeros, with the derivatives of `log_probability` in the policy. Only a derivative costs anything."""
    return _score(policy, (detach(env), rollouts), function=log_probability)


def environment_score(env: Environment | Simulator | None, rollouts: Rollouts) -> Float[Array, " N"] | float:
    """The same for a finite environment's probabilities."""
    return _score(env, (rollouts,), function=_log_chance) if isinstance(env, Environment) else 0.0


def _log_chance(env: Environment, rollouts: Rollouts) -> Array:
    pairs = rollouts.states[:, :-1], rollouts.actions
    ends = rollouts.done[:, None] & (jnp.cumsum(rollouts.mask, 1) == rollouts.lengths[:, None])
    seen = (env.successors[pairs] == rollouts.states[:, 1:, None]) & (env.done[pairs] == ends[..., None])
    chances = jnp.where(rollouts.mask, jnp.sum(normalize(env.probs)[pairs] * seen, -1), 1)
    # No episode shows what an outcome of probability 0 would lead to.
    tried = jnp.zeros_like(env.legal).at[pairs].max(rollouts.mask)
    unseen = undefined_slope(env.probs, (env.probs == 0) & tried[..., None]).sum()
    unseen += undefined_slope(env.initial, env.initial == 0).sum()
    return safe_log(normalize(env.initial)[rollouts.states[:, 0]]) + safe_log(chances).sum(1) + unseen


@eqx.filter_custom_jvp
def _score(varied: PyTree, fixed: tuple, *, function: Callable) -> Array:
    return jnp.zeros_like(fixed[-1].log_probs)


@_score.def_jvp
def _score_jvp(primals: tuple, tangents: tuple, *, function: Callable) -> tuple[Array, Array]:
    # The zeros owe nothing to the function's value, so reverse mode need not replay the episodes for it.
    zeros = _score(*primals, function=function)
    return zeros, eqx.filter_jvp(
        lambda varied: function(varied, *primals[1]).astype(zeros.dtype), primals[:1], tangents[:1]
    )[1]
