"""Sampled episodes of any policy, in a finite environment or a simulator, and their probabilities."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from telicjax.core.arrays import entry
from telicjax.core.checks import require, require_count, require_index, require_key
from telicjax.core.logspace import normalize
from telicjax.core.random import pick, threefry_key, thresholds, uniforms
from telicjax.core.sharding import jit
from telicjax.core.tracing import traced
from telicjax.numerics.implicit import detach
from telicjax.policies.acting import ActionSpace, PolicyLike, acting_in, require_actions
from telicjax.policies.distributions import AbstractCategorical, Distribution
from telicjax.policies.scores import policy_score
from telicjax.policies.snapshots import decide, snapshot
from telicjax.policies.stepwise import StepPolicy
from telicjax.policies.tabular import TabularPolicy
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts
from telicjax.worlds.simulator import Simulator, checked_step
from telicjax.worlds.tasks import TaskFamily

MAX_DECISIONS = 2**30
World = Environment | Simulator
_KEY = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def rollout(
    policy: PolicyLike,
    env: World | TaskFamily,
    horizon: int,
    *,
    key: PRNGKeyArray,
    n_samples: int = 1024,
    goal: ArrayLike | None = None,
) -> Rollouts:
    """Sample episodes of up to `horizon` actions from `P_π` (Amir et al., Eq. 4).

    `policy` is an `AbstractPolicy`, or any function from an observation to logits. Only the episodes'
    `log_probs` have a derivative, in the policy.

    With the index of a `goal`, a goal-conditioned table acts for that goal. `env` may then be a `TaskFamily`:
    episodes start from `p(s|g)` outside the goal's terminal states, and end on reaching one.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("..").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3, 3], [1, 1]]])  # west for goal 0, east for 1
        >>> print(tx.rollout(policy, tasks, 3, key=jax.random.key(0), goal=1).states[0])
        [0 1 1 1]
    """
    if isinstance(env, TaskFamily):
        env = _task(env, goal)
    tables = isinstance(policy, TabularPolicy | StepPolicy)
    if goal is not None and tables and policy.logits.ndim == 3 + isinstance(policy, StepPolicy):
        policy = policy.for_goal(goal)
    sizes = require_sampling(env, horizon, n_samples)
    stage = Stage(env)
    policy = snapshot(policy, stage.observation)
    return _rollout(policy, stage.world(policy), *sizes, require_key(key))


def _task(tasks: TaskFamily, goal: ArrayLike | None) -> Environment:
    if goal is None:
        raise ValueError("goal must give the index of one of the task family's goals")
    valid, env = require_index("goal", goal, tasks.n_goals), tasks.environment
    terminal = tasks.terminal[goal]
    starts = jnp.where(terminal, 0, tasks.weights[goal])
    require(lambda _, p: p.sum() > 0, starts, message="the goal has no weight outside its terminal states")
    initial, done = jnp.where(valid, normalize(starts), jnp.nan), env.done | terminal[env.successors]
    return Environment(env.successors, env.probs, initial, done=done, legal=tasks.allowed[goal])


class Stage:
    """An environment's functions as they behave now, and the shapes of what a policy sees and does in it."""

    def __init__(self, env: World) -> None:
        self._env = env
        self._state = self.observation = jax.ShapeDtypeStruct((), jnp.int32)
        if isinstance(env, Simulator):
            self._reset = traced(
                lambda key: jax.tree.map(jnp.asarray, env.reset(key)), _KEY, name="reset(key)"
            )
            observe, self._state = env.observe or (lambda state: state), self._reset.output
            self._observe = traced(
                lambda state: jax.tree.map(jnp.asarray, observe(state)), self._state, name="observe(state)"
            )
            self.observation = self._observe.output
            if not jax.tree.leaves(self.observation):
                raise ValueError("reset and observe must return arrays, but there is nothing to observe")

    def world(self, policy: PolicyLike) -> World:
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
        step = traced(
            eqx.Partial(checked_step, env.step), _KEY, self._state, action, name="step(key, state, action)"
        )
        return Simulator(self._reset, step, self._observe)

    def episode(self, policy: PolicyLike, horizon: int) -> Rollouts:
        """The shapes of one episode."""

        def over(steps: int, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((steps, *x.shape), x.dtype), tree)

        _, action, log_prob = _first_decision(policy, self._env, self.observation)
        flag: Any = jax.ShapeDtypeStruct((), bool)
        states, observations = over(horizon + 1, (self._state, self.observation))
        return Rollouts(states, observations, over(horizon, action), over(horizon, flag), flag, log_prob)


def action_space(policy: PolicyLike, env: World | None, observation: PyTree) -> ActionSpace:
    """That of a snapshot of a policy, given the shapes of an observation."""
    choice, action, _ = _first_decision(policy, env, observation)
    if isinstance(choice, AbstractCategorical):
        return eqx.filter_eval_shape(lambda choice: choice.log_probs, choice).shape[-1]
    return sum((leaf.shape for leaf in jax.tree.leaves(action)), ())


def _first_decision(
    policy: PolicyLike, env: World | None, observation: PyTree
) -> tuple[Distribution, PyTree, PyTree]:
    return eqx.filter_eval_shape(_decide, policy, env if isinstance(env, Environment) else None, observation)


@jit
def _decide(
    policy: PolicyLike, env: Environment | None, observation: PyTree
) -> tuple[Distribution, PyTree, Array]:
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
def _rollout(policy: PolicyLike, env: World, horizon: int, n_samples: int, key: PRNGKeyArray) -> Rollouts:
    rollouts = simulate(policy, env, horizon, n_samples, key)
    log_probs = rollouts.log_probs + policy_score(policy, env, rollouts)
    return eqx.tree_at(lambda r: r.log_probs, rollouts, log_probs)


def simulate(policy: PolicyLike, env: World, horizon: int, size: int, key: PRNGKeyArray) -> Rollouts:
    """Episodes that carry no derivative, from a `snapshot` of a policy in a `Stage`'s world."""
    world_key, action_key = jax.random.split(threefry_key(key))
    actor = acting_in(detach(policy), env, horizon * size)
    finite = isinstance(env, Environment)
    (reset, move, observe), world_noise = dynamics(env, world_key, (horizon + 1, size))

    def begin(world_noise: Array) -> tuple:
        observation = observe(state := reset(world_noise))
        return state, observation, actor.start(observation)

    first = jax.vmap(begin)(world_noise[0])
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
        (state, observation, memory, running, log_prob), (noise, world_noise) = carry, inputs
        choice = actor(observation, memory)
        action = choice.quantile(noise) if isinstance(choice, AbstractCategorical) else choice.sample(noise)
        action = jax.tree.map(lambda leaf: jnp.where(running, leaf, jnp.zeros_like(leaf)), action)
        arrival, done = move(world_noise, state, action)
        arrival = jax.tree.map(
            lambda new, old: jnp.where(running, new.astype(old.dtype), old), arrival, state
        )
        seen = observe(arrival)
        memory = actor.update(memory, observation, action, seen)
        log_prob += jnp.where(running, choice.log_prob(action), 0)
        return (arrival, seen, memory, running & jnp.logical_not(done), log_prob), (arrival, action, running)

    start = (*first, jnp.ones(size, bool), jnp.zeros(size, dtype))
    (*_, running, log_probs), steps = jax.lax.scan(jax.vmap(step), start, (noise, world_noise[1:]))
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


def dynamics(env: World, key: PRNGKeyArray, shape: tuple[int, int]) -> tuple[tuple, Array]:
    """One episode's `reset`, `step` and `observe`, and the noise that the first two take at each time."""
    if isinstance(env, Simulator):
        return (env.reset, env.step, env.observe), jax.random.split(key, shape)
    env = detach(env)
    _, actions, slots = env.probs.shape
    starts, outcomes = thresholds(env.initial), thresholds(env.probs)

    def move(world_noise: Array, state: Array, action: Array) -> tuple[Array, Array]:
        pair = state * actions + action
        outcome = pair * slots + pick(outcomes, pair, world_noise)
        return entry(env.successors, outcome), entry(env.done, outcome)

    world_noise = uniforms(key, shape if slots > 1 else (1, shape[1]), outcomes.dtype)
    return (lambda world_noise: pick(starts, 0, world_noise), move, lambda state: state), jnp.broadcast_to(
        world_noise, shape
    )
