"""A policy and its tasks as compiled code takes them: checked, traced, and with their goals in a list."""

import dataclasses
import math
from typing import NamedTuple, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.checks import is_traced, require_key
from telicjax.core.logspace import normalize
from telicjax.core.memory import require_memory
from telicjax.core.random import threefry_key
from telicjax.core.tracing import Traced, traced
from telicjax.policies.acting import PolicyLike, as_policy
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import AbstractCategorical, Categorical, Distribution
from telicjax.policies.rollouts import Stage
from telicjax.policies.snapshots import decide
from telicjax.relevance.learned.actors import kept_legal, prepared
from telicjax.worlds.lists import described
from telicjax.worlds.simulated_tasks import SimulatedTasks, TaskState

DRAWN_GOALS = 256
"""How many goals stand for a sampler."""
MOST_NUMBERED = 1024
"""Up to this many numbered states, each has a place in the results."""

_FAULTS = (
    "a goal or an observation holds NaN or an infinite value",
    "policy gave NaN, or no legal action: an integer goal or observation is outside its inputs, "
    "a scale is 0, or its arrays hold NaN",
    "reward(goal, state, action, next state) gave NaN or an infinite value",
    "start_prob(goal, state) is NaN, infinite or negative, or is 0 at a state that start drew",
)
Faults = Bool[Array, " 4"]
# Arrays with a number for each goal and state, or each goal and group of episodes, at the peak.
_COPIES = 8


class Move(NamedTuple):
    """What follows from one decision."""

    action: PyTree
    log_prob: Float[Array, ""]
    arrival: PyTree
    ended: Bool[Array, ""]
    faults: Faults


class Setting(eqx.Module):
    """Goals go by their index, and states are the simulator's.

    Attributes:
        table: `log π` for each observation, action and goal, once `tabulated`.
        actions: how many there are, or 0 if they are continuous.
        observations: how many there are if they are numbered and few, else 0.
        drawn: whether the goals are a sample.
        knows_starts: whether `p(g|s)` is known at a start.
        knows_episodes: whether it is also known after any history. A state that is drawn for its goal and is
            partly hidden can carry that goal into the dynamics, and so into what is seen.
        remembers: whether the policy has a memory.
        plain: whether the observation is the state.
    """

    goals: PyTree
    probs: Float[Array, " G"]
    horizon: Int[Array, ""]
    discount: Float[Array, ""]
    policy: AbstractPolicy
    _begin: Traced
    _step: Traced
    observe: Traced
    _terminal: Traced
    _start_prob: Traced | None
    table: Float[Array, "S A G"] | None
    actions: int = eqx.field(static=True)
    observations: int = eqx.field(static=True)
    drawn: bool = eqx.field(static=True)
    knows_starts: bool = eqx.field(static=True)
    knows_episodes: bool = eqx.field(static=True)
    remembers: bool = eqx.field(static=True)
    plain: bool = eqx.field(static=True)

    @property
    def n_goals(self) -> int:
        """`G`."""
        return len(self.probs)

    @property
    def reach(self) -> float:
        """About the most information that one action carries."""
        return math.log(self.actions) if self.actions else max(math.log(self.n_goals), 2)

    @property
    def state(self) -> PyTree:
        """The shapes of a state."""
        return self._begin.output

    def goal(self, index: Array) -> PyTree:
        """The goal at an index."""
        return jax.tree.map(lambda leaf: leaf[index], self.goals)

    def begin(self, key: PRNGKeyArray, index: Array) -> PyTree:
        """A draw from `p(s|g)`."""
        return like(self._begin(key, self.goal(index)), self.state)

    def prior(self, state: PyTree) -> Float[Array, " G"]:
        """`p(g|s)` at a start if that is known, and otherwise `p(g)`."""
        if self._start_prob is None:
            return self.probs
        chances = jax.vmap(self._start_prob, (0, None))(self.goals, state).astype(self.probs.dtype)
        return normalize(self.probs * jnp.where(chances >= 0, chances, jnp.nan))

    def is_over(self, index: Array, state: PyTree) -> Bool[Array, ""]:
        """Whether one goal's task is over."""
        return jnp.asarray(self._terminal(self.goal(index), state))

    def are_over(self, state: PyTree) -> Bool[Array, " G"]:
        """The same for every goal."""
        return jax.vmap(self._terminal, (0, None))(self.goals, state)

    def choice(self, goal: PyTree, seen: PyTree, memory: PyTree) -> Distribution:
        """`π(·|s, g)`, for a goal itself and not its index."""
        choice = self.policy((goal, seen), memory)
        if isinstance(choice, AbstractCategorical):
            return Categorical(choice.log_probs.astype(self.probs.dtype))
        return choice

    def choice_at(self, index: Array, seen: PyTree, memory: PyTree) -> Distribution:
        """The same by index."""
        if self.table is None:
            return self.choice(self.goal(index), seen, memory)
        return Categorical(self._row(seen, slice(None), index))

    def choices(self, seen: PyTree, memories: PyTree) -> Distribution:
        """The same for every goal, each with its own memory."""
        if self.table is None:
            return jax.vmap(self.choice, (0, None, 0))(self.goals, seen, memories)
        return Categorical(self._row(seen).T)

    def first_memories(self, seen: PyTree) -> PyTree:
        """The policy's memory at a start, for every goal."""
        return jax.vmap(lambda goal: self.policy.start((goal, seen)))(self.goals)

    def first_choices(self, state: PyTree) -> Distribution:
        """What it would do for every goal if an episode started here."""
        seen = self.observe(state)
        return self.choices(seen, self.first_memories(seen))

    def move(self, keys: PRNGKeyArray, index: Array, state: PyTree, choice: Distribution) -> Move:
        """Draw an action with the first key, and take it with the second."""
        action, goal = choice.sample(keys[0]), self.goal(index)
        arrival, reward, ended = self._step(keys[1], goal, state, action)
        log_prob = choice.log_prob(action).astype(self.probs.dtype)
        faults = faults_of(seen=(goal, self.observe(state)), choice=log_prob, reward=reward)
        return Move(action, log_prob, like(arrival, self.state), ended, faults)

    def tabulated(self) -> Self:
        """The same, with the policy as a table if the observations are few."""
        if not (self.observations and self.actions) or self.remembers:
            return self
        structure = jax.tree.structure(self.observe.output)

        def row(index: Array) -> Array:
            seen = structure.unflatten([index])
            return self.choices(seen, self.first_memories(seen)).log_probs.T  # pyright: ignore[reportAttributeAccessIssue]

        return dataclasses.replace(self, table=jax.lax.map(row, jnp.arange(self.observations)))

    def _row(self, seen: PyTree, *within: slice | Array) -> Array:
        place = jnp.asarray(self.table).at[(jax.tree.leaves(seen)[0], *within)]
        return place.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def prepare(
    policy: PolicyLike, tasks: SimulatedTasks, key: PRNGKeyArray | None
) -> tuple[Setting, PRNGKeyArray]:
    """The setting, and the key that is left once any goals have been drawn."""
    if key is None:
        raise ValueError("these tasks are sampled, so give a key, such as key=jax.random.key(0)")
    key, drawn = threefry_key(require_key(key)), tasks.n_goals is None
    if drawn:
        goal_key, key = jax.random.split(key)
        tasks = tasks.listed(DRAWN_GOALS, key=goal_key)
    stage, example = Stage(tasks.world()), tasks.example()
    actor, space = prepared("policy", policy, stage.observation, "(goal, observation)")
    parameters, build = kept_legal(actor, tasks, stage.observation, space)
    policy, state = as_policy(build(parameters)), example.inner
    goal, seen = cast(tuple, stage.observation)
    stage.world(policy)
    _, action, log_prob = eqx.filter_eval_shape(decide, policy, (goal, seen))
    if log_prob.shape:
        raise ValueError(f"policy's log_prob must give one number for an action, not {described(log_prob)}")

    def step(key: PRNGKeyArray, goal: PyTree, state: PyTree, action: PyTree) -> tuple:
        after, over = tasks.step(key, _at(goal, state), action)
        return after.inner, after.reward, over

    probs, parts = jnp.asarray(tasks.probs), jax.tree.leaves(seen)
    numbered = len(parts) == 1 and not parts[0].shape and parts[0].dtype.kind in "iu"
    count = tasks.n_observations if numbered and tasks.n_observations else 0
    count, actions = count if count <= MOST_NUMBERED else 0, space if isinstance(space, int) else 0
    each = _COPIES * MOST_NUMBERED * probs.dtype.itemsize
    require_memory("sampling what a policy does for every goal", each, len(probs), "goals")
    knows, plain = tasks.start is None or tasks.start_prob is not None, tasks.simulator.observe is None
    setting = Setting(
        tasks.goals,
        probs,
        jnp.asarray(np.int32(tasks.horizon)),
        jnp.asarray(tasks.discount, probs.dtype),
        policy,
        traced(lambda key, goal: tasks.begin(key, jnp.int32(0), goal).inner, key, goal),
        traced(step, key, goal, state, action),
        traced(lambda state: tasks.observe(_at(None, state))[1], state),
        traced(tasks.is_terminal, goal, state),
        None if tasks.start_prob is None else traced(tasks.start_chance, goal, state),
        None,
        actions,
        count,
        drawn,
        knows,
        knows_episodes=tasks.start is None or (knows and plain),
        remembers=bool(jax.tree.leaves(eqx.filter_eval_shape(policy.start, (goal, seen)))),
        plain=plain,
    )
    return setting, key


def every_state(setting: Setting) -> PyTree | None:
    """All the states in order, if they are numbered and few."""
    if not (setting.plain and setting.observations):
        return None
    return jax.tree.map(lambda shape: jnp.arange(setting.observations, dtype=shape.dtype), setting.state)


def like[Tree](tree: Tree, shapes: PyTree) -> Tree:
    """The tree in the types of another."""
    return jax.tree.map(
        lambda x, shape: jnp.asarray(x, shape.dtype) if jnp.issubdtype(shape.dtype, jnp.number) else x,
        tree,
        shapes,
    )


def faults_of(seen: PyTree = (), choice: PyTree = (), reward: PyTree = (), prior: PyTree = ()) -> Faults:
    """Which of these hold a number that is not finite."""

    def spoiled(tree: PyTree) -> Array:
        leaves = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
        return ~jnp.array([True, *(jnp.isfinite(leaf).all() for leaf in leaves)]).all()

    return jnp.stack(list(map(spoiled, (seen, choice, reward, prior))))


def require_sound(faults: Faults) -> None:
    """Raise for the first fault that sampling met, unless they are traced."""
    if not is_traced(faults) and np.any(faults):
        raise ValueError(_FAULTS[np.argmax(faults)])


def _at(goal: PyTree, state: PyTree) -> TaskState:
    return TaskState(jnp.int32(0), goal, state, jnp.zeros(()), jnp.array(False))
