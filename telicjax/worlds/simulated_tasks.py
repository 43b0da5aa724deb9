"""Families of goals over a simulator, which can only be sampled."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.checks import (
    as_float,
    is_traced,
    require_count,
    require_index,
    require_key,
    require_shape,
    require_within,
)
from telicjax.core.random import thresholds
from telicjax.core.tracing import blaming
from telicjax.numerics.loop import choose
from telicjax.worlds.lists import checked_goals, checked_states, described, no_probs
from telicjax.worlds.simulator import Simulator, checked_step, draw_row


class TaskState(NamedTuple):
    """An episode of a task.

    Attributes:
        index: the goal's place in the list, or 0 if goals are drawn from a sampler.
        goal: the goal.
        inner: the simulator's state.
        reward: what the last action paid.
        over: whether the episode has ended. If it starts so, the action taken in it is no decision: it
            changes nothing, pays nothing and must not be counted.
    """

    index: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    goal: PyTree
    inner: PyTree
    reward: Float[Array, ""]
    over: Bool[Array, ""]


class SimulatedTasks(eqx.Module):
    """Tasks that share a `Simulator` and differ in their goal. A policy observes `(goal, observation)`.

    An episode draws `g ~ p(g)` and `s ~ p(s|g)`, and returns `Σ_t γ^t reward(g, s_t, a_t, s_{t+1})`. It ends
    where `terminal` holds, when the simulator ends it, or after `horizon` actions. One that starts in a
    terminal state makes no decision. The functions handle one episode and must be traceable.

    Attributes:
        simulator: the dynamics.
        goals: arrays whose first axis lists the goals, or a sampler `key -> goal`. A number `G` stands for
            the goals 0 to `G - 1`.
        reward: `(goal, state, action, next state) -> number`.
        horizon: the most actions in an episode.
        terminal: `(goal, state) -> bool`, true where the task is over.
        probs: `p(g)` for listed goals; uniform by default.
        start: `(key, goal) -> state`, in place of the simulator's `reset`.
        start_prob: `(goal, state) -> p(s|g)`, the probability or density of `start`, if it is known. Without
            it, goal information over starts that depend on the goal can only be bounded.
        legal: `(goal, observation) -> [A]`, the numbered actions over which policies are renormalized.
        discount: `γ`, from 0 to 1.
        n_observations: how many values an observation takes that is one integer.

    Examples:
        >>> line = tx.Simulator(lambda key: 0.0, lambda key, x, a: (x + 2 * a - 1, False), action_space=2)
        >>> cost, arrived = lambda goal, x, a, y: -1.0, lambda goal, x: x == goal
        >>> tasks = tx.SimulatedTasks(line, jnp.array([-3.0, 3.0]), cost, horizon=20, terminal=arrived)
        >>> tasks.n_goals, tasks.input_sizes()
        (2, (1, 1))
    """

    simulator: Simulator
    goals: PyTree | Callable[[PRNGKeyArray], PyTree]
    reward: Callable[[PyTree, PyTree, Array, PyTree], ArrayLike]
    horizon: int = eqx.field(static=True)
    terminal: Callable[[PyTree, PyTree], ArrayLike] | None
    probs: Float[Array, " G"] | None
    start: Callable[[PRNGKeyArray, PyTree], PyTree] | None
    start_prob: Callable[[PyTree, PyTree], ArrayLike] | None
    legal: Callable[[PyTree, PyTree], ArrayLike] | None
    discount: Float[Array, ""]
    n_observations: int | None = eqx.field(static=True)

    def __init__(
        self,
        simulator: Simulator,
        goals: int | PyTree | Callable[[PRNGKeyArray], PyTree],
        reward: Callable[[PyTree, PyTree, Array, PyTree], ArrayLike],
        horizon: int,
        *,
        terminal: Callable[[PyTree, PyTree], ArrayLike] | None = None,
        probs: Float[ArrayLike, " G"] | None = None,
        start: Callable[[PRNGKeyArray, PyTree], PyTree] | None = None,
        start_prob: Callable[[PyTree, PyTree], ArrayLike] | None = None,
        legal: Callable[[PyTree, PyTree], ArrayLike] | None = None,
        discount: ArrayLike = 1.0,
        n_observations: int | None = None,
    ) -> None:
        if not isinstance(simulator, Simulator):
            raise ValueError(f"simulator must be a Simulator, not {type(simulator).__name__}")
        optional = {"terminal": terminal, "start": start, "start_prob": start_prob, "legal": legal}
        for name, function in {"reward": reward, **optional}.items():
            if not callable(function) and (function is not None or name == "reward"):
                raise ValueError(f"{name} must be a function, not {type(function).__name__}")
        if start is None and start_prob is not None:
            raise ValueError("start_prob is the probability of start, which was not given")
        require_shape("discount", discount, ())
        require_within("discount", discount, 0, 1)
        self.goals, self.probs = (goals, no_probs(probs)) if callable(goals) else checked_goals(goals, probs)
        self.simulator, self.reward, self.terminal, self.legal = simulator, reward, terminal, legal
        self.start, self.start_prob = start, start_prob
        self.horizon, self.discount = require_count("horizon", horizon), as_float(discount)
        self.n_observations = n_observations and require_count("n_observations", n_observations)

    @property
    def n_goals(self) -> int | None:
        """`G`, or `None` if goals are drawn from a sampler."""
        return None if self.probs is None else self.probs.shape[-1]

    def goal_at(self, index: Int[ArrayLike, "..."]) -> PyTree:
        """The listed goal or goals at an index."""
        if self.probs is None:
            raise ValueError("these goals are drawn from a sampler, so they have no index")
        return jax.tree.map(lambda leaf: leaf[index], self.goals)

    def draw_goal(self, key: PRNGKeyArray) -> tuple[Int[Array, ""], PyTree]:
        """A goal from `p(g)`, after its index."""
        if self.probs is None:
            with blaming("goals(key)"):
                return jnp.int32(0), jax.tree.map(jnp.asarray, self.goals(key))
        index = draw_row(thresholds(self.probs), key, 0)
        return index, self.goal_at(index)

    def listed(self, count: int, *, key: PRNGKeyArray) -> Self:
        """The same tasks for a list of `count` goals drawn from `p(g)`."""
        keys = jax.random.split(require_key(key), require_count("count", count))
        return dataclasses.replace(self, goals=jax.vmap(self.draw_goal)(keys)[1], probs=None)

    def start_chance(self, goal: PyTree, state: PyTree) -> Float[Array, ""]:
        """`start_prob`, or 1 without one."""
        chance = (
            1 if self.start_prob is None else _number("start_prob(goal, state)", self.start_prob, goal, state)
        )
        return jnp.asarray(chance, float)

    def begin(self, key: PRNGKeyArray, index: Int[Array, ""], goal: PyTree) -> TaskState:
        """The start of an episode for a goal."""
        if self.start is None:
            inner = self.simulator.reset(key)
        else:
            inner = _call("start(key, goal)", self.start, goal, key, goal)
        inner = jax.tree.map(jnp.asarray, inner)
        return TaskState(index, goal, inner, jnp.zeros(()), self.is_terminal(goal, inner))

    def is_terminal(self, goal: PyTree, state: PyTree) -> Bool[Array, ""]:
        """Whether the goal's task is over in a state of the simulator."""
        if self.terminal is None:
            return jnp.array(False)
        return _number("terminal(goal, state)", self.terminal, goal, state).astype(bool)

    def step(self, key: PRNGKeyArray, state: TaskState, action: Array) -> tuple[TaskState, Bool[Array, ""]]:
        """The episode after an action, and whether it is over."""
        arrival, done = checked_step(self.simulator.step, key, state.inner, action)
        name = "reward(goal, state, action, next state)"
        paid = _number(name, self.reward, state.goal, state.inner, action, arrival)
        over = state.over | done | self.is_terminal(state.goal, arrival)
        paid = jnp.where(state.over, 0, paid).astype(state.reward.dtype)
        return state._replace(inner=choose(state.over, state.inner, arrival), reward=paid, over=over), over

    def observe(self, state: TaskState) -> tuple[PyTree, PyTree]:
        """What a goal-conditioned policy sees: `(goal, observation)`."""
        observe = self.simulator.observe
        return state.goal, state.inner if observe is None else jax.tree.map(jnp.asarray, observe(state.inner))

    def world(self, goal: ArrayLike | None = None) -> Simulator:
        """All the tasks as one simulator of `TaskState`s, or the task of the goal at an index.

        `rollout(policy, tasks.world(), tasks.horizon, key=key)` samples it, and has `.rewards`. Its
        decisions are those where `mask` holds and the state is not `over`.
        """
        if goal is not None:
            self.goal_at(0)
            require_index("goal", goal, self.n_goals or 0)
        reset = eqx.Partial(_reset, self, None if goal is None else jnp.asarray(goal, jnp.int32))
        return Simulator(reset, self.step, self.observe, self.simulator.action_space)

    def example(self) -> TaskState:
        """The shapes of an episode's state."""
        return jax.eval_shape(lambda: _reset(self, None, jax.random.key(0)))

    def as_states(self, states: PyTree) -> PyTree:
        """States of the simulator along a first axis, as arrays, or an error that says what one is like."""
        count = self.n_observations if self.simulator.observe is None else None
        return checked_states(states, self.example().inner, count)

    def input_sizes(self) -> tuple[int, ...]:
        """The `inputs` of a network that observes `(goal, observation)`: a size for each array in them."""
        goal, observation = jax.eval_shape(lambda state: self.observe(state), self.example())
        known = self.probs is not None and not is_traced(self.goals)
        listed = (
            list(map(np.asarray, jax.tree.leaves(self.goals)))
            if known
            else [None] * len(jax.tree.leaves(goal))
        )
        counts = [None if x is None or np.min(x) < 0 else int(np.max(x)) + 1 for x in listed]
        sizes = [
            _size(leaf, count, "a goal", "list the goals, counting from 0")
            for leaf, count in zip(jax.tree.leaves(goal), counts, strict=True)
        ]
        remedy = "give SimulatedTasks n_observations"
        seen = [_size(x, self.n_observations, "an observation", remedy) for x in jax.tree.leaves(observation)]
        return (*sizes, *seen)


def _reset(tasks: SimulatedTasks, index: Array | None, key: PRNGKeyArray) -> TaskState:
    goal_key, start_key = jax.random.split(key)
    chosen = tasks.draw_goal(goal_key) if index is None else (index, tasks.goal_at(index))
    return tasks.begin(start_key, *chosen)


def _call(name: str, function: Callable, goal: PyTree, *args: PyTree) -> PyTree:
    try:
        with blaming(name):
            return function(*args)
    except (TypeError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0].removeprefix(f"{name} failed: ")
        raise ValueError(f"{name} failed on a goal of {described(goal)}: {cause}") from error


def _number(name: str, function: Callable, goal: PyTree, *args: PyTree) -> Array:
    value = jnp.asarray(_call(name, function, goal, goal, *args))
    if value.size != 1:
        raise ValueError(
            f"{name} must return one number, not an array of shape {list(value.shape)}. "
            f"A goal is {described(goal)} and a state {described(args[0])}: is the goal's shape right?"
        )
    return value.reshape(())


def _size(leaf: jax.ShapeDtypeStruct, count: int | None, what: str, remedy: str) -> int:
    if leaf.shape or leaf.dtype.kind not in "iu":
        return math.prod(leaf.shape)
    if count is None:
        raise ValueError(f"{what} is one integer of unknown range: {remedy}, or make it a float")
    return count
