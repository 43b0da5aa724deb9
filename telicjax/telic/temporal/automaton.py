"""Temporal goals compiled to tables, which read an episode one observation at a time."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from telicjax.core.arrays import entry
from telicjax.core.checks import Valid, require
from telicjax.telic.temporal import tables
from telicjax.telic.temporal.goals import TemporalGoal
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts
from telicjax.worlds.simulator import Simulator

MAX_PRODUCT_OUTCOMES = 2**26

Goals = TemporalGoal | Sequence[TemporalGoal]


class Automaton(eqx.Module):
    """The `Q` things worth remembering about a history, for `K` temporal goals in one environment.

    Called on one episode of `Rollouts`, it gives 1 for each goal that holds, and so serves as its features.

    Attributes:
        table: the next state, given the letter read. A letter is the places that an observation is in.
        first: the state after an episode's first letter.
        outcomes: the combinations of goals that can hold at the end of an episode.
        outcome: which of them it is if the episode ends in this state.
        remaining: the fewest further letters that make each goal hold, or `Q` if none do. For a sequence this
            is the number of stages left.
        labels: each state's letter in a finite environment, else `None`.
        n_open: how many states, the first ones, can still be left.
        merges: a bound on how often, over an environment's states, open states move to one that another does.

    Examples:
        >>> automaton = tx.Automaton(tx.reach(2).then(tx.reach(0)), tx.GridWorld.from_text("S..").environment)
        >>> automaton.remaining.tolist()
        [[2], [1], [0]]
    """

    table: Int[Array, "Q L"]
    first: Int[Array, " L"]
    outcomes: Bool[Array, "C K"]
    outcome: Int[Array, " Q"]
    remaining: Int[Array, "Q K"]
    labels: Int[Array, " S"] | None
    tests: tuple = eqx.field(static=True)
    n_open: int = eqx.field(static=True)
    merges: int = eqx.field(static=True)

    def __init__(self, goals: Goals, env: Environment | Simulator) -> None:
        goals = [goals] if isinstance(goals, TemporalGoal) else goals
        if not is_goals(goals):
            raise ValueError("goals must be a temporal goal, made with reach or avoid, or a list of them")
        places = list({id(place): place for goal in goals for place in goal.places()}.values())
        if isinstance(env, Environment):
            (letters, labels), self.tests = tables.finite_alphabet(places, env.n_states), ()
        elif all(map(callable, places)):
            letters, labels, self.tests = tables.extended([frozenset()], places), None, tuple(places)
        else:
            raise ValueError("outside a finite environment each place must be a function of the observation")
        table, first, holds, self.n_open = tables.transition_table(goals, letters)
        remaining = np.stack([tables.fewest_letters(table, column) for column in holds.T], 1)
        self.merges = 0 if labels is None else tables.count_merges(table, labels, max(self.n_open, 1))
        outcomes, outcome = np.unique(holds, axis=0, return_inverse=True)
        arrays = table, first, outcomes, outcome.reshape(-1).astype(np.int32), remaining, labels
        arrays = jax.device_put(arrays)
        self.table, self.first, self.outcomes, self.outcome, self.remaining, self.labels = arrays

    @property
    def n_states(self) -> int:
        """`Q`."""
        return self.table.shape[-2]

    @property
    def holds(self) -> Bool[Array, "Q K"]:
        """Whether each goal holds if the episode ends in this state."""
        return self.outcomes[self.outcome]

    def start(self, observation: PyTree) -> Int[Array, ""]:
        """The state after an episode's first observation."""
        return self.first[self._letter(observation)]

    def step(self, state: Int[Array, ""], observation: PyTree) -> Int[Array, ""]:
        """The state after one more observation."""
        return self._after(state, self._letter(observation))

    def run(self, episode: Rollouts) -> Int[Array, " T+1"]:
        """The state after each observation of one episode of `Rollouts`."""
        letters = jax.vmap(self._letter)(episode.observations)

        def read(state: Array, inputs: tuple) -> tuple[Array, Array]:
            state = jnp.where(inputs[1], self._after(state, inputs[0]), state)
            return state, state

        first = self.first[letters[0]]
        return jnp.append(first, jax.lax.scan(read, first, (letters[1:], episode.mask))[1])

    def __call__(self, episode: Rollouts) -> Float[Array, " K"]:
        return self.holds[self.run(episode)[-1]].astype(episode.log_probs.dtype)

    def progress(self, episode: Rollouts) -> Float[Array, " K"]:
        """How near an episode came to a goal: by fewest letters left, then by how long it was possible."""
        remaining = self.remaining[self.run(episode)].astype(episode.log_probs.dtype)
        possible = remaining < self.n_states
        worst = jnp.where(self.remaining < self.n_states, self.remaining, 0).max(0) + 1
        return self(episode) + possible.mean(0, remaining.dtype) / 2 - jnp.minimum(remaining.min(0), worst)

    def product(self, env: Environment) -> Environment:
        """The environment whose state `q × S + s` joins the automaton's `q` and the environment's `s`."""
        self.require_fits(env)
        size = self.n_states
        successors = self.step(jnp.arange(size)[:, None, None, None], env.successors[None]) * env.n_states
        begins = jnp.arange(size)[:, None] == self.start(jnp.arange(env.n_states))[None]
        probs, done, legal = (jnp.tile(x, (size, 1, 1)[: x.ndim]) for x in (env.probs, env.done, env.legal))
        successors = (successors + env.successors[None]).reshape(probs.shape)
        return Environment(successors, probs, (begins * env.initial[None]).ravel(), done=done, legal=legal)

    def require_fits(self, env: Environment) -> None:
        """Raise unless the automaton was compiled for this many states, and their product fits."""
        if self.labels is None or self.labels.shape != (env.n_states,):
            raise ValueError("the automaton was compiled for another environment")
        if (size := self.n_states * env.probs.size) > MAX_PRODUCT_OUTCOMES:
            raise ValueError(
                f"the goal's {self.n_states:,} automaton states make {size:,} outcomes in this environment; "
                f"the limit is {MAX_PRODUCT_OUTCOMES:,}. SampledExperiences has no such limit"
            )

    def valid(self) -> Valid:
        """Whether traced places pass the check that concrete ones passed on construction."""
        return True if self.labels is None else require(lambda _, x: x >= 0, self.labels, message="bad place")

    def _after(self, state: Int[Array, ""], letter: Int[Array, ""]) -> Int[Array, ""]:
        return entry(self.table, state * self.table.shape[-1] + letter)

    def _letter(self, observation: PyTree) -> Int[Array, ""]:
        if self.labels is not None:
            return entry(self.labels, observation)
        bits = (tables.is_in(place, observation) << bit for bit, place in enumerate(self.tests))
        return sum(bits, jnp.int32(0))


def is_goals(value: object) -> bool:
    """Whether this is a temporal goal or a list of them."""
    goals = value if isinstance(value, Sequence) and len(value) else [value]
    return all(isinstance(goal, TemporalGoal) for goal in goals)


def as_automaton(goals: "Goals | Automaton", env: Environment | Simulator) -> Automaton:
    """Compile goals, unless that has been done."""
    return goals if isinstance(goals, Automaton) else Automaton(goals, env)
