"""The policy that a goal induces, and how likely a policy makes observed episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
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

    Examples:
        >>> fork = tx.Environment.from_dense([[[1, 0], [0, 1]]] * 2, initial=[1, 0])
        >>> round(float(tx.goal_policy([0.0, 2 * np.log(3)], fork, discount=0.5).probs[0, 1]), 3)  # 3 to 1
        0.75
    """
    stack, rewards = stack_layouts(env), as_float(rewards)
    require_shape("rewards", rewards, stack.legal.shape[1:2], stack.legal.shape[:2])
    planning = planning_of(env, stack, discount, default_policy, rewards.dtype)
    return _goal_policy(planning._replace(valid=planning.valid & require_finite("rewards", rewards)), rewards)


def policy_log_probs(policy: TabularPolicy, episodes: Episodes, env: Layouts) -> Float[Array, "E T"]:
    """The log-probability of each action, or without actions of each move; 0 outside `episodes.mask`.

    The policy is `[S, A]` or `[L, S, A]`, and is renormalized over the legal actions.

    Examples:
        >>> fork = tx.Environment.from_dense([[[1, 0], [0, 1]]] * 2, initial=[1, 0])
        >>> episodes = tx.Episodes([[0, 1, 1, 1]], [[1, 1, 1, 0]])
        >>> log_probs = tx.policy_log_probs(tx.TabularPolicy.uniform(2, 2), episodes, fork)
        >>> round(float(log_probs.sum()), 3)  # 4 log(1/2)
        -2.773
    """
    stack = stack_layouts(env)
    require_shape("policy.logits", policy.logits, stack.legal.shape[1:], stack.legal.shape)
    return _policy_log_probs(policy, observe(episodes, stack), stack.legal)


class Planning(NamedTuple):
    """All that a goal's policy depends on but the rewards; the first three are `dynamics_of`'s arguments."""

    stack: Stack
    discount: Array
    log_default: Array
    valid: Array
    single: bool  # one environment was given, so policies have no axis of layouts


def planning_of(
    env: Layouts, stack: Stack, discount: ArrayLike, default: TabularPolicy | None, dtype: DTypeLike
) -> Planning:
    """The checked arguments, in the wider of `dtype` and the layouts' precision."""
    require_shape("discount", discount, ())
    message = "discount must be at least 0 and below 1"
    valid = require(lambda _, d: (d >= 0) & (d < 1), discount, message=message)
    logits = np.zeros(stack.legal.shape[1:], dtype) if default is None else default.logits
    require_shape("default_policy.logits", logits, stack.legal.shape[1:], stack.legal.shape)
    logits = logits.reshape(-1, *stack.legal.shape[1:])
    message = "default_policy has a state in which it takes no legal action"
    valid &= require(lambda _, z, ok: ((z > -np.inf) & ok).any(-1), logits, stack.legal, message=message)
    discount = jnp.asarray(discount, jnp.result_type(dtype, stack.probs))
    logits, valid = jnp.asarray(logits), jnp.asarray(stack.valid & valid)
    return Planning(stack, discount, logits, valid, isinstance(env, Environment))


def as_table(log_probs: Float[Array, "A N"], planning: Planning) -> TabularPolicy:
    """The policy by layout, or for a single environment without that axis."""
    return TabularPolicy(log_probs.T.reshape(planning.stack.legal.shape[planning.single :]))


def centred(rewards: Array, stack: Stack, axis: int) -> Array:
    """Where nothing ends, a constant reward changes no choice, and would only use up digits."""
    middle = jax.lax.stop_gradient(jnp.median(rewards, axis, keepdims=True))
    return rewards - jnp.where(stack.done.any(), 0, middle)


@jit
def _goal_policy(planning: Planning, rewards: Array) -> TabularPolicy:
    dynamics = dynamics_of(*planning[:3])
    rewards = jnp.broadcast_to(centred(rewards, planning.stack, -1), planning.stack.legal.shape[:2]).ravel()
    values, status, *_ = solve_values(dynamics, rewards, jnp.zeros_like(dynamics.log_default[0]))
    status = jnp.where(planning.valid, status, Status.INVALID_INPUT)
    return as_table(bare(soft_log_probs(dynamics, rewards, values, status), status), planning)


@jax.jit
@auto_sharded
def _policy_log_probs(policy: TabularPolicy, steps: Steps, legal: Array) -> Array:
    log_probs = TabularPolicy(jnp.broadcast_to(policy.logits, legal.shape)).log_probs_within(legal)
    each = logsumexp(log_probs.reshape(-1, legal.shape[-1])[steps.places] + safe_log(steps.chances), -1)
    return jnp.where(steps.valid, jnp.where(steps.chances.any(-1), each, 0), jnp.nan)
