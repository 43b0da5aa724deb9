"""Task families: one environment, and a reward function for each goal."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.checks import (
    as_float,
    is_traced,
    require,
    require_distribution,
    require_finite,
    require_shape,
    require_within,
)
from telicjax.core.logspace import normalize
from telicjax.core.memory import require_memory
from telicjax.core.random import thresholds
from telicjax.numerics.linear.graph import Graph
from telicjax.numerics.linear.pattern import Pattern, pattern_of
from telicjax.worlds.environment import Environment, require_states
from telicjax.worlds.gymnasium_tables import gymnasium_table
from telicjax.worlds.reachability import restrict
from telicjax.worlds.rewards import charge_failures, expected_rewards
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.simulator import Simulator, draw_row

# Arrays of G × S × A numbers that the leanest solver, at infinite beta, holds at its peak.
_LEAST_COPIES = 5


class TaskFamily(eqx.Module):
    """`G` tasks that share an environment and differ in their rewards and in where they end.

    Without discount only policies that surely end count. Pairs of a goal and a state that have no such
    policy get weight 0, the rest are renormalized, and actions that can lead to them are not allowed.

    Attributes:
        environment: the dynamics.
        goals: each task's goal state in navigation, and otherwise its index.
        rewards: the expected reward of each goal, state and action; axes of size 1 are shared.
        weights: `p(g, s)`, under which information and utility are averaged.
        discount: `γ`, from 0 to 1.
        terminal: the states in which a task is over. Their value is 0 and their action is free.
        solvable: the pairs that have a finite value.
        allowed: the legal actions that cannot lead from a solvable pair to an unsolvable one.
        unreachable: how many pairs lost their weight by being unsolvable.
        graph: the sparsity pattern, if the successors were known when the family was built.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("..#.").environment)
        >>> tasks.weights.shape, int(tasks.unreachable)
        ((3, 3), 4)
    """

    environment: Environment
    goals: Int[Array, " G"]
    rewards: Float[Array, "#G #S #A"]
    weights: Float[Array, "G S"]
    discount: Float[Array, ""]
    terminal: Bool[Array, "G S"]
    solvable: Bool[Array, "G S"]
    allowed: Bool[Array, "G S A"]
    unreachable: Int[Array, ""]
    graph: Pattern | Graph | None

    def __init__(
        self,
        environment: Environment,
        rewards: Float[ArrayLike, "..."],
        *,
        weights: Float[ArrayLike, "G S"] | Float[ArrayLike, " G"] | None = None,
        discount: ArrayLike = 1.0,
        terminal: Bool[ArrayLike, "*G S"] | None = None,
        by_outcome: bool = False,
        goals: Int[ArrayLike, " G"] | None = None,
    ) -> None:
        """From rewards `[G, S, A]` or `[G, S, A, S]`, or `[S, A]` for one task. Axes of size 1 are shared.

        Args:
            environment: the dynamics.
            rewards: as above.
            weights: `p(g, s)`, or `p(g)` with states uniform; uniform by default.
            discount: from 0 to 1.
            terminal: `[S]` or `[G, S]`, true where the task is over.
            by_outcome: the rewards' fourth axis lists the environment's `M` outcomes, not next states.
            goals: states at which the tasks aim. Each ends its task, and any other end is a failure.
        """
        _require_environment(environment)
        states = environment.n_states
        rewards = expected_rewards(environment, as_float(rewards), by_outcome)
        terminal = np.zeros(states, bool) if terminal is None else terminal
        count = len(rewards) if np.ndim(terminal) < 2 or len(rewards) > 1 else np.shape(terminal)[0]
        if goals is not None:
            goals = _goal_states(goals, states)
            count = len(goals)
        require_shape("rewards", rewards, (count, "S", "A"), (1, "S", "A"))
        require_shape("terminal", terminal, (states,), (count, states))
        _require_room(environment, count)
        weights = np.full(count, 1 / count) if weights is None else weights
        require_shape("weights", weights, (count, states), (count,))
        require_shape("discount", discount, ())
        weights = as_float(weights)
        valid = require_distribution("weights", weights, None) & require_within("discount", discount, 0, 1)

        self.environment, self.rewards = environment, rewards
        self.graph = None if is_traced(environment.successors) else pattern_of(environment.successors, count)
        self.discount = jnp.asarray(discount, rewards.dtype)
        self.goals = jnp.arange(count, dtype=jnp.int32) if goals is None else goals
        weights, terminal = weights.astype(rewards.dtype), jnp.asarray(terminal, bool)
        restricted = restrict(environment, weights, terminal, goals, self.discount, jnp.asarray(valid))
        self.weights, self.terminal, self.solvable, self.allowed, self.unreachable = restricted
        message = "no policy surely ends from any state that has weight; set a discount below 1"
        require(lambda _, w: w.sum() > 0, self.weights, message=message)

    @classmethod
    def navigation(
        cls,
        environment: Environment,
        goals: Int[ArrayLike, " G"] | None = None,
        *,
        weights: Float[ArrayLike, "G S"] | Float[ArrayLike, " G"] | None = None,
        discount: ArrayLike = 1.0,
        step_costs: Float[ArrayLike, "..."] = 1.0,
    ) -> Self:
        """Reach a goal state, every state by default, paying for each step on the way.

        `step_costs` is a number, `[A]` (such as `GridWorld.step_lengths`) or `[S, A]`. An episode that ends
        elsewhere, as in a hole, never arrives: with a discount it goes on paying for ever.
        """
        _require_environment(environment)
        states, actions = environment.legal.shape
        goals = _goal_states(np.arange(states) if goals is None else goals, states)
        _require_room(environment, len(goals))
        require_shape("step_costs", step_costs, (), (actions,), (states, actions))
        require_shape("discount", discount, ())
        costs = as_float(step_costs).astype(environment.probs.dtype)
        message = "step_costs must be positive and finite"
        positive = require(lambda xp, c: xp.isfinite(c) & (c > 0), costs, message=message)
        rewards = jnp.where(positive, -costs, jnp.nan).reshape((1,) * (3 - costs.ndim) + costs.shape)
        undiscounted = not is_traced(discount) and np.asarray(discount) == 1
        if not undiscounted and (is_traced(environment.done) or np.asarray(environment.done).any()):
            require_within("discount", discount, 0, 1)
            rewards = charge_failures(environment, rewards, goals, jnp.asarray(discount, costs.dtype))
        return cls(environment, rewards, weights=weights, discount=discount, goals=goals)

    @classmethod
    def from_gymnasium(
        cls, gym_env: object, *, discount: ArrayLike = 1.0, weights: Float[ArrayLike, "1 S"] | None = None
    ) -> Self:
        """The one task of anything with a transition table `P`. With one goal, use `alpha=1`."""
        rewards = gymnasium_table(gym_env).rewards[None]
        environment = Environment.from_gymnasium(gym_env)
        return cls(environment, rewards, weights=weights, discount=discount, by_outcome=True)

    def simulated(self, horizon: int) -> SimulatedTasks:
        """The same tasks offered only as a simulator, with episodes cut after `horizon` actions.

        A policy observes `(goal's index, state)`, and `tabulate(policy, G, S)` makes a table of it. Episodes
        start from `weights`, make no decision in a terminal state, and keep to the `allowed` actions.
        """
        free = not is_traced(self.allowed) and np.all(self.allowed)
        rewards = self.rewards if free else jnp.where(self.allowed, self.rewards, jnp.nan)
        probs = self.weights.sum(1)
        starts = jnp.where(probs[:, None] > 0, normalize(self.weights), 1 / self.environment.n_states)
        return SimulatedTasks(
            Simulator.from_environment(self.environment),
            self.n_goals,
            eqx.Partial(_reward, rewards),
            horizon,
            terminal=eqx.Partial(_at, self.terminal),
            probs=probs,
            start=eqx.Partial(draw_row, thresholds(starts)),
            start_prob=eqx.Partial(_at, starts),
            legal=None if free else eqx.Partial(_at, self.allowed),
            discount=self.discount,
            n_observations=self.environment.n_states,
        )

    @property
    def n_goals(self) -> int:
        """`G`."""
        return self.weights.shape[-2]

    def valid(self) -> Bool[Array, ""]:
        """Whether traced values pass the checks that concrete ones passed on construction."""
        return (
            jnp.asarray(self.environment.valid())
            & require_finite("rewards", self.rewards)
            & require_distribution("weights", self.weights, None)
            & require_within("discount", self.discount, 0, 1)
        )


def require_tasks(tasks: object) -> None:
    """Raise unless the argument is a task family."""
    if isinstance(tasks, SimulatedTasks):
        raise ValueError(
            "tasks must be a TaskFamily, since this needs a table. SimulatedTasks go with "
            "learn_relevant_information, policy_information, goal_transitions and cluster_goals"
        )
    if not isinstance(tasks, TaskFamily):
        raise ValueError(f"tasks must be a TaskFamily, not {type(tasks).__name__}")


def require_unsampled(**arguments: object) -> None:
    """Raise if one of these arguments, which a table has no use for, was given."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is only for SimulatedTasks, such as tasks.simulated(horizon)")


def _at(table: Array, goal: Array, state: Array) -> Array:
    return table[goal, state]


def _reward(rewards: Array, goal: Array, state: Array, action: Array, arrival: Array) -> Array:
    indices = zip((goal, state, action), rewards.shape, strict=True)
    return rewards[tuple(index if size > 1 else 0 for index, size in indices)]


def _require_environment(environment: object) -> None:
    if not isinstance(environment, Environment):
        raise ValueError(
            f"environment must be an Environment, such as world.environment, not {type(environment).__name__}"
        )


def _require_room(environment: Environment, goals: int) -> None:
    each = _LEAST_COPIES * environment.legal.size * environment.probs.dtype.itemsize
    require_memory(f"a task family on {environment.n_states:,} states", each, goals, "goals")


def _goal_states(goals: ArrayLike, states: int) -> Int[Array, " G"]:
    goals = jnp.asarray(goals) if is_traced(goals) else np.asarray(goals)
    require_shape("goals", goals, ("G",))
    message = f"goals must list at least one state, each a whole number from 0 to {states - 1}"
    if not len(goals) or goals.dtype.kind not in "iu":
        raise ValueError(message)
    require_states(goals, states, message)
    return jnp.asarray(goals, jnp.int32)
