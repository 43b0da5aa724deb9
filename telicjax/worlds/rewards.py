"""Rewards, however they are given, as their mean for each goal, state and action."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.checks import require_finite
from telicjax.core.logspace import normalize, safe_divide
from telicjax.core.sharding import auto_sharded
from telicjax.worlds.environment import Environment


def expected_rewards(environment: Environment, rewards: Array, by_outcome: bool) -> Float[Array, "#G #S #A"]:
    """From rewards on `(s, a)`, on `(s, a, s')` or, `by_outcome`, on the environment's listed outcomes."""
    states, actions, outcomes = environment.probs.shape
    given = list(rewards.shape)
    rewards = rewards[None] if rewards.ndim == 2 else rewards
    full = (states, actions, outcomes if by_outcome else states)
    fits = all(size in (1, wanted) for size, wanted in zip(rewards.shape[1:], full, strict=False))
    if rewards.ndim not in (3, 4) or not rewards.size or not fits:
        axes = f"G, {states}, {actions}"
        raise ValueError(f"rewards must have shape [{axes}] or [{axes}, {full[2]}], not {given}")
    require_finite("rewards", rewards)
    rewards = rewards.astype(jnp.result_type(rewards, environment.probs))
    if rewards.ndim == 3:
        return rewards
    if not by_outcome and rewards.shape[3] > 1:
        rewards = jnp.take_along_axis(rewards, environment.successors[None], axis=3)
    # Averaging the departures from the likeliest outcome's reward leaves equal rewards exactly equal.
    probs = normalize(environment.probs)[None]
    likeliest = jnp.argmax(probs, axis=3, keepdims=True) == jnp.arange(outcomes)[None, None, None]
    usual = jnp.sum(jnp.where(likeliest, rewards, 0), axis=3)
    return usual + jnp.sum(probs * (rewards - usual[..., None]), axis=3)


@jax.jit
@auto_sharded
def charge_failures(environment: Environment, rewards: Array, goals: Array, discount: Array) -> Array:
    """Add, for an episode that ends away from its goal, the dearest step's cost for ever after."""
    fails = environment.done[None] & (environment.successors[None] != goals[:, None, None, None])
    chance = jnp.sum(environment.probs[None] * fails, axis=3)
    return rewards + chance * rewards.min() * safe_divide(discount, 1 - discount)
