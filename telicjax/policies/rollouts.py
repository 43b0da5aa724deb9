"""Sampled episodes of any policy, in a finite environment or a simulator, and their probabilities."""

import math
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from telicjax.core.arrays import entry
from telicjax.core.checks import require_count, require_key
from telicjax.core.random import pick, threefry_key, thresholds, uniforms
from telicjax.core.sharding import jit
from telicjax.core.tracing import traced
from telicjax.numerics.implicit import detach
from telicjax.policies.acting import ActionSpace, acting_in, require_actions
from telicjax.policies.distributions import AbstractCategorical
from telicjax.policies.scores import policy_score
from telicjax.policies.snapshots import decide, snapshot
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts
from telicjax.worlds.simulator import Simulator

MAX_DECISIONS = 2**30
World = Environment | Simulator
_KEY = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def rollout(policy: Any, env: World, horizon: int, *, key: PRNGKeyArray, n_samples: int = 1024) -> Rollouts:
    """Sample episodes of up to `horizon` actions. Only their `log_probs` have a derivative, in the policy.

    `policy` is a `TabularPolicy`, an `AbstractPolicy`, or any function from an observation to logits.

    >>> from telicjax import GridWorld, TabularPolicy
    >>> env = GridWorld.rooms(1, 1).environment
    >>> rollout(TabularPolicy.uniform(25, 4), env, 10, key=jax.random.key(0), n_samples=3).states.shape
    (3, 11)
    """
    sizes = require_sampling(env, horizon, n_samples)
    stage = Stage(env)
    policy = snapshot(policy, stage.observation)
    return _rollout(policy, stage.world(policy), *sizes, require_key(key))


class Stage:
    """An environment's functions as they behave now, and the shapes of what a policy sees and does in it."""

    def __init__(self, env: World) -> None:
        self._env = env
        self._state = self.observation = jax.ShapeDtypeStruct((), jnp.int32)
        if isinstance(env, Simulator):
            self._reset = traced(lambda key: jax.tree.map(jnp.asarray, env.reset(key)), _KEY)
            observe, self._state = env.observe or (lambda state: state), self._reset.output
            self._observe = traced(lambda state: jax.tree.map(jnp.asarray, observe(state)), self._state)
            self.observation = self._observe.output

    def world(self, policy: Any) -> World:
        """The environment as compiled code takes it, for a snapshot of a policy."""
        env = self._env
        if isinstance(env, Environment):
            return env
        if env.action_space is not None:
            found, wanted = action_space(policy, env, self.observation), env.action_space
            # A number serves for a vector of one component.
            alike = all(isinstance(x, tuple) and math.prod(x) == 1 for x in (found, wanted))
            require_actions("policy", wanted if alike else found, wanted, "the environment")
        action = _first_decision(policy, env, self.observation)[1]
        step = traced(eqx.Partial(_checked_step, env.step), _KEY, self._state, action)
        return Simulator(self._reset, step, self._observe)

    def episode(self, policy: Any, horizon: int) -> Rollouts:
        """The shapes of one episode."""

        def over(steps: int, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((steps, *x.shape), x.dtype), tree)

        _, action, log_prob = _first_decision(policy, self._env, self.observation)
        flag: Any = jax.ShapeDtypeStruct((), bool)
        states, observations = over(horizon + 1, (self._state, self.observation))
        return Rollouts(states, observations, over(horizon, action), over(horizon, flag), flag, log_prob)


def action_space(policy: Any, env: World | None, observation: PyTree) -> ActionSpace:
    """That of a snapshot of a policy, given the shapes of an observation."""
    choice, action, _ = _first_decision(policy, env, observation)
    if isinstance(choice, AbstractCategorical):
        return eqx.filter_eval_shape(lambda choice: choice.log_probs, choice).shape[-1]
    return sum((leaf.shape for leaf in jax.tree.leaves(action)), ())


def _first_decision(policy: Any, env: World | None, observation: PyTree) -> tuple[Any, PyTree, Any]:
    return eqx.filter_eval_shape(_decide, policy, env if isinstance(env, Environment) else None, observation)


@jit
def _decide(policy: Any, env: Environment | None, observation: PyTree) -> tuple[Any, PyTree, Array]:
    return decide(acting_in(policy, env, 0), observation)


def require_sampling(env: World, horizon: int, n_samples: int, least: int = 1) -> tuple[int, int]:
    """The horizon and the number of episodes, checked."""
    if not isinstance(env, World):
        raise TypeError(f"env must be an Environment or a Simulator, not {type(env).__name__}")
    horizon, n_samples = require_count("horizon", horizon), require_count("n_samples", n_samples, least)
    if horizon * n_samples > MAX_DECISIONS:
        raise ValueError(f"horizon × n_samples is {horizon * n_samples:,}; the limit is {MAX_DECISIONS:,}")
    return horizon, n_samples


@jit
def _rollout(policy: Any, env: World, horizon: int, n_samples: int, key: PRNGKeyArray) -> Rollouts:
    rollouts = simulate(policy, env, horizon, n_samples, key)
    log_probs = rollouts.log_probs + policy_score(policy, env, rollouts)
    return eqx.tree_at(lambda r: r.log_probs, rollouts, log_probs)


def simulate(policy: Any, env: World, horizon: int, size: int, key: PRNGKeyArray) -> Rollouts:
    """Episodes that carry no derivative, from a `snapshot` of a policy in a `Stage`'s world."""
    world_key, action_key = jax.random.split(threefry_key(key))
    actor = acting_in(detach(policy), env, horizon * size)
    finite = isinstance(env, Environment)
    (reset, move, observe), luck = (
        _finite(detach(env), world_key, (horizon + 1, size))
        if finite
        else ((env.reset, env.step, cast(Any, env.observe)), jax.random.split(world_key, (horizon + 1, size)))
    )

    def begin(luck: Any) -> tuple:
        observation = observe(state := reset(luck))
        return state, observation, actor.start(observation)

    first = jax.vmap(begin)(luck[0])
    one = jax.tree.map(lambda leaf: leaf[0], first[1:])
    example = eqx.filter_eval_shape(actor, *one)
    dtype = jax.eval_shape(lambda: (choice := actor(*one)).log_prob(choice.sample(key))).dtype
    # Drawing all uniform numbers at once is far cheaper than making a key for each decision.
    numbered = isinstance(example, AbstractCategorical)
    noise = (
        uniforms(action_key, (horizon, size), dtype)
        if numbered
        else jax.random.split(action_key, (horizon, size))
    )

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, tuple]:
        (state, observation, memory, running, log_prob), (noise, luck) = carry, inputs
        choice = actor(observation, memory)
        action = choice.quantile(noise) if numbered else choice.sample(noise)
        action = jax.tree.map(lambda leaf: jnp.where(running, leaf, jnp.zeros_like(leaf)), action)
        arrival, done = move(luck, state, action)
        arrival = jax.tree.map(
            lambda new, old: jnp.where(running, new.astype(old.dtype), old), arrival, state
        )
        seen = observe(arrival)
        memory = actor.update(memory, observation, action, seen)
        log_prob += jnp.where(running, choice.log_prob(action), 0)
        return (arrival, seen, memory, running & ~done, log_prob), (arrival, action, running)

    start = (*first, jnp.ones(size, bool), jnp.zeros(size, dtype))
    (*_, running, log_probs), steps = jax.lax.scan(jax.vmap(step), start, (noise, luck[1:]))
    states = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first[0], steps[0])
    states, actions, mask = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), (states, *steps[1:]))
    # An action of probability 0 is drawn only where the policy offers no other.
    log_probs = jnp.where((log_probs > -jnp.inf) & (env.valid() if finite else True), log_probs, jnp.nan)
    return _constant(
        Rollouts(states, jax.vmap(jax.vmap(observe))(states), actions, mask, ~running, log_probs)
    )


@eqx.filter_custom_jvp
def _constant(rollouts: Rollouts) -> Rollouts:
    return rollouts


@_constant.def_jvp
def _constant_jvp(primals: tuple, tangents: tuple) -> tuple:
    raise ValueError("a Simulator cannot be differentiated: samples alone do not give that derivative")


def _finite(env: Environment, key: PRNGKeyArray, shape: tuple[int, int]) -> tuple[tuple, Array]:
    """One episode's `reset`, `step` and `observe`, and the luck that the first two take at each time."""
    _, actions, slots = env.probs.shape
    starts, outcomes = thresholds(env.initial), thresholds(env.probs)

    def move(luck: Array, state: Array, action: Array) -> tuple[Array, Array]:
        pair = state * actions + action
        outcome = pair * slots + pick(outcomes, pair, luck)
        return entry(env.successors, outcome), entry(env.done, outcome)

    luck = uniforms(key, shape if slots > 1 else (1, shape[1]), outcomes.dtype)
    return (lambda luck: pick(starts, 0, luck), move, lambda state: state), jnp.broadcast_to(luck, shape)


def _checked_step(step: Any, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, Array]:
    outcome = step(key, state, action)
    if not isinstance(outcome, tuple) or len(outcome) != 2 or jnp.size(outcome[1]) != 1:
        raise ValueError("step must return (next state, done), where done is one boolean")
    arrival = jax.tree.map(jnp.asarray, outcome[0])
    if _layout(arrival) != _layout(state):
        raise ValueError(f"step returns a state of {_layout(arrival)}, but reset one of {_layout(state)}")
    return arrival, jnp.reshape(outcome[1], ()).astype(bool)


def _layout(state: PyTree) -> PyTree:
    """Shapes, and whether numbers are whole: a step's fractions would be lost in a whole first state."""
    return jax.tree.map(
        lambda x: f"{'floats' if eqx.is_inexact_array(x) else 'integers'}{list(x.shape)}", state
    )
