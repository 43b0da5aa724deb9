"""Sampled episodes of any policy, in a finite environment or a simulator, and their probabilities."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from telicjax.core.checks import require_count
from telicjax.core.implicit import detach
from telicjax.policies.acting import acting_in
from telicjax.policies.distributions import choose
from telicjax.telic.scores import policy_score
from telicjax.worlds.environment import Environment
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.simulator import Simulator

MAX_DECISIONS = 2**30
World = Environment | Simulator


class Rollouts(eqx.Module):
    """`N` episodes of up to `T` actions. A function of one episode gets the same fields without the first axis.

    Attributes:
        states: the first state and the one after each action. The last repeats once the episode has ended.
        observations: what the policy saw in each of them.
        actions: 0 once the episode has ended.
        mask: the actions that were taken.
        done: whether the environment ended the episode, rather than the horizon.
        log_probs: the log-probability of each episode's actions; NaN if traced input was invalid.
    """

    states: PyTree[Shaped[Array, "N T+1 ..."]]
    observations: PyTree[Shaped[Array, "N T+1 ..."]]
    actions: PyTree[Shaped[Array, "N T ..."]]
    mask: Bool[Array, "N T"]
    done: Bool[Array, " N"]
    log_probs: Float[Array, " N"]

    @property
    def lengths(self) -> Int[Array, " N"]:
        """How many actions each episode has."""
        return self.mask.sum(-1)

    def to_episodes(self, **groups: Any) -> Episodes:
        """As data to fit, if states and actions are numbered. `subject`, `condition` and `block` are passed on."""
        if not all(
            eqx.is_array(x) and x.ndim == 2 and x.dtype.kind == "i" for x in (self.states, self.actions)
        ):
            raise ValueError("only rollouts with numbered states and actions can become Episodes")
        actions = jnp.pad(jnp.where(self.mask, self.actions, -1), ((0, 0), (0, 1)), constant_values=-1)
        visited = jnp.pad(self.mask, ((0, 0), (1, 0)), constant_values=True)
        return Episodes(self.states, actions, mask=visited, **groups)


def rollout(policy: Any, env: World, horizon: int, *, key: PRNGKeyArray, n_samples: int = 1024) -> Rollouts:
    """Sample episodes of up to `horizon` actions. Only their `log_probs` have a derivative, in the policy.

    `policy` is a `TabularPolicy`, an `AbstractPolicy`, or any function from an observation to logits.

    >>> from telicjax import GridWorld, TabularPolicy
    >>> env = GridWorld.rooms(1, 1).environment
    >>> rollout(TabularPolicy.uniform(25, 4), env, 10, key=jax.random.key(0), n_samples=3).states.shape
    (3, 11)
    """
    return _rollout(policy, env, *require_sampling(env, horizon, n_samples), key)


def require_sampling(env: World, horizon: int, n_samples: int, least: int = 1) -> tuple[int, int]:
    """The horizon and the number of episodes, checked."""
    if not isinstance(env, World):
        raise TypeError(f"env must be an Environment or a Simulator, not {type(env).__name__}")
    horizon, n_samples = require_count("horizon", horizon), require_count("n_samples", n_samples, least)
    if horizon * n_samples > MAX_DECISIONS:
        raise ValueError(f"horizon × n_samples is {horizon * n_samples:,}; the limit is {MAX_DECISIONS:,}")
    return horizon, n_samples


@eqx.filter_jit
def _rollout(policy: Any, env: World, horizon: int, n_samples: int, key: PRNGKeyArray) -> Rollouts:
    rollouts = simulate(policy, env, horizon, n_samples, key)
    log_probs = rollouts.log_probs + policy_score(policy, env, rollouts)
    return eqx.tree_at(lambda r: r.log_probs, rollouts, log_probs)


def simulate(policy: Any, env: World, horizon: int, size: int, key: PRNGKeyArray) -> Rollouts:
    """Episodes that carry no derivative."""
    finite = isinstance(env, Environment)
    env = detach(env) if finite else env
    actor = acting_in(detach(policy), env, horizon * size)
    first_key, keys = jax.random.fold_in(key, 0), jax.random.split(jax.random.fold_in(key, 1), (horizon, 2))
    observe = (lambda state: state) if finite or env.observe is None else jax.vmap(env.observe)

    def step(carry: tuple, keys: Array) -> tuple[tuple, tuple]:
        state, observation, memory, running, log_prob = carry
        choice = jax.vmap(actor)(observation, memory)
        action = _where(running, choice.sample(keys[0]), None)
        arrival, done = _advance(env, keys[1], state, action)
        arrival = _where(running, arrival, state)
        seen = observe(arrival)
        memory = jax.vmap(actor.update)(memory, observation, action, seen)
        log_prob += jnp.where(running, jax.vmap(type(choice).log_prob)(choice, action), 0)
        return (arrival, seen, memory, running & ~done, log_prob), (arrival, action, running)

    state = _reset(env, first_key, size)
    seen = observe(state)
    memory = jax.vmap(actor.start)(seen)
    like = jax.eval_shape(lambda: (choice := jax.vmap(actor)(seen, memory)).log_prob(choice.sample(key)))
    start = (state, seen, memory, jnp.ones(size, bool), jnp.zeros(size, like.dtype))
    (*_, running, log_probs), steps = jax.lax.scan(step, start, keys)
    arrivals, actions, mask = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), steps)
    states = jax.tree.map(lambda a, b: jnp.concatenate([a[:, None], b], axis=1), state, arrivals)
    # An action of probability 0 is drawn only where the policy offers no other.
    valid = (log_probs > -jnp.inf) & (env.valid() if finite else True)
    log_probs = jnp.where(valid, log_probs, jnp.nan)
    return _constant(Rollouts(states, jax.vmap(observe)(states), actions, mask, ~running, log_probs))


@eqx.filter_custom_jvp
def _constant(rollouts: Rollouts) -> Rollouts:
    return rollouts


@_constant.def_jvp
def _constant_jvp(primals: tuple, tangents: tuple) -> tuple:
    raise ValueError(
        "a Simulator, or a policy that closes over its parameters, cannot be differentiated: samples alone do "
        "not give that derivative. Keep a policy's parameters in its module or in an equinox.Partial"
    )


def _reset(env: World, key: PRNGKeyArray, size: int) -> PyTree:
    if isinstance(env, Simulator):
        return jax.vmap(env.reset)(jax.random.split(key, size))
    edges = jax.lax.cummax(jnp.where(env.initial > 0, jnp.cumsum(env.initial), 0))
    points = jax.random.uniform(key, (size,), edges.dtype) * edges[-1]
    return jnp.searchsorted(edges, points, side="right").astype(jnp.int32)


def _advance(env: World, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, Array]:
    if isinstance(env, Environment):
        slot = 0 if env.probs.shape[-1] == 1 else choose(key, env.probs[state, action])
        return env.successors[state, action, slot], env.done[state, action, slot]
    outcome = jax.vmap(env.step)(jax.random.split(key, len(action)), state, action)
    if not isinstance(outcome, tuple) or len(outcome) != 2 or jnp.size(outcome[1]) != len(action):
        raise ValueError("step must return (next state, done), where done is one boolean")
    if jax.tree.map(jnp.shape, outcome[0]) != jax.tree.map(jnp.shape, state):
        raise ValueError("step must return a state of the same shapes as reset does")
    return outcome[0], outcome[1].reshape(-1).astype(bool)


def _where(running: Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` in the episodes that are running, and `old`, or else 0, in the others."""

    def select(new: Array, old: Array) -> Array:
        if jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            raise ValueError("reset returns integers where step returns floating-point numbers")
        return jnp.where(running.reshape(-1, *[1] * (new.ndim - 1)), new.astype(old.dtype), old)

    return jax.tree.map(select, new, jax.tree.map(jnp.zeros_like, new) if old is None else old)
