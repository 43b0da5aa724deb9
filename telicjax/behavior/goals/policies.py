"""The policy that a goal induces, and how likely a policy makes observed episodes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.behavior.goals.soft_values import dynamics_of, soft_log_probs, solve_values
from telicjax.core.checks import as_float, require, require_finite, require_shape
from telicjax.core.logspace import logsumexp, safe_log
from telicjax.core.sharding import auto_sharded, jit
from telicjax.core.status import Status, bare
from telicjax.policies.tabular import TabularPolicy
from telicjax.worlds.environment import Environment
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.layouts import Layouts, Stack, stack_layouts
from telicjax.worlds.observed import Steps, observe


def goal_policy(
    rewards: Float[ArrayLike, "*L S"],
    env: Layouts,
    *,
    discount: ArrayLike,
    default_policy: TabularPolicy | None = None,
) -> TabularPolicy:
    """The default policy tilted toward rewarded states: `π(a|s) ∝ π₀(a|s) exp(γ E[V(s')])`.

    Here `V(s) = r(s) + log Σ π₀(a|s) exp(γ E[V(s')])`. An outcome that ends the episode earns the reward of
    the state that it arrives in, and nothing after. The logits are NaN if the values were not found.
    """
    stack, rewards = stack_layouts(env), as_float(rewards)
    require_shape("rewards", rewards, stack.legal.shape[1:2], stack.legal.shape[:2])
    setting = setting_of(stack, discount, default_policy, rewards.dtype)
    setting = setting._replace(valid=setting.valid & require_finite("rewards", rewards))
    return _goal_policy(setting, rewards, isinstance(env, Environment))


def policy_log_probs(policy: TabularPolicy, episodes: Episodes, env: Layouts) -> Float[Array, "E T"]:
    """The log-probability of each action, or without actions of each move; 0 outside `episodes.mask`.

    The policy is `[S, A]` or `[L, S, A]`, and is renormalized over the legal actions.
    """
    stack = stack_layouts(env)
    require_shape("policy.logits", policy.logits, stack.legal.shape[1:], stack.legal.shape)
    return _policy_log_probs(policy, observe(episodes, stack), stack.legal)


class Setting(NamedTuple):
    """All that a goal's policy depends on but the rewards; the first three are `dynamics_of`'s arguments."""

    stack: Stack
    discount: Array
    log_default: Any
    valid: Array


def setting_of(stack: Stack, discount: Any, default: TabularPolicy | None, dtype: Any) -> Setting:
    """The checked setting, in the wider of `dtype` and the layouts' precision."""
    require_shape("discount", discount, ())
    valid = require(
        lambda _, d: (d >= 0) & (d < 1), discount, message="discount must be at least 0 and below 1"
    )
    logits = np.zeros(stack.legal.shape[1:], dtype) if default is None else default.logits
    require_shape("default_policy.logits", logits, stack.legal.shape[1:], stack.legal.shape)
    logits = logits.reshape(-1, *stack.legal.shape[1:])
    message = "default_policy has a state in which it takes no legal action"
    valid &= require(lambda _, z, ok: ((z > -np.inf) & ok).any(-1), logits, stack.legal, message=message)
    discount = jnp.asarray(discount, jnp.result_type(dtype, stack.probs))
    return Setting(stack, discount, logits, jnp.asarray(valid & stack.valid))


def as_table(log_probs: Float[Array, "A N"], stack: Stack, single: bool) -> TabularPolicy:
    """The policy by layout, or for a `single` environment without that axis."""
    return TabularPolicy(log_probs.T.reshape(stack.legal.shape[single:]))


def centred(rewards: Array, stack: Stack, axis: int) -> Array:
    """Where nothing ends, a constant reward changes no choice, and would only use up digits."""
    return rewards - jnp.where(
        stack.done.any(), 0, jax.lax.stop_gradient(jnp.median(rewards, axis, keepdims=True))
    )


@jit
def _goal_policy(setting: Setting, rewards: Array, single: bool) -> TabularPolicy:
    dynamics = dynamics_of(*setting[:3])
    rewards = jnp.broadcast_to(centred(rewards, setting.stack, -1), setting.stack.legal.shape[:2]).ravel()
    values, status, *_ = solve_values(dynamics, rewards, jnp.zeros_like(dynamics.log_default[0]))
    status = jnp.where(setting.valid, status, Status.INVALID_INPUT)
    return as_table(bare(soft_log_probs(dynamics, rewards, values, status), status), setting.stack, single)


@jax.jit
@auto_sharded
def _policy_log_probs(policy: TabularPolicy, steps: Steps, legal: Array) -> Array:
    log_probs = TabularPolicy(jnp.broadcast_to(policy.logits, legal.shape)).log_probs_within(legal)
    each = logsumexp(log_probs.reshape(-1, legal.shape[-1])[steps.places] + safe_log(steps.chances), -1)
    return jnp.where(steps.valid, jnp.where(steps.chances.any(-1), each, 0), jnp.nan)
