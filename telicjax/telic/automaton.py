"""Temporal goals compiled to tables, which read an episode one observation at a time."""

import collections
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from telicjax.core.checks import Valid, is_traced, require
from telicjax.policies.distributions import entry
from telicjax.telic.temporal import Letter, TemporalGoal, Verdict
from telicjax.worlds.environment import Environment

MAX_AUTOMATON_STATES = 20_000
MAX_AUTOMATON_TRANSITIONS = 300_000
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

    def __init__(self, goals: Goals, env: Any) -> None:
        goals = [goals] if isinstance(goals, TemporalGoal) else goals
        if not is_goals(goals):
            raise ValueError("goals must be a temporal goal, made with reach or avoid, or a list of them")
        places = list({id(place): place for goal in goals for place in goal.places()}.values())
        if isinstance(env, Environment):
            (letters, labels), self.tests = _finite_alphabet(places, env.n_states), ()
        elif all(map(callable, places)):
            letters, labels, self.tests = _extended([frozenset()], places), None, tuple(places)
        else:
            raise ValueError("outside a finite environment each place must be a function of the observation")
        table, first, holds, self.n_open = _explore(goals, letters)
        remaining = np.stack([_fewest_letters(table, column) for column in holds.T], 1)
        self.merges = 0 if labels is None else _merges(table, labels, max(self.n_open, 1))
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
        return entry(self.table, state * self.table.shape[-1] + self._letter(observation))

    def run(self, episode: Any) -> Int[Array, " T+1"]:
        """The state after each observation of one episode of `Rollouts`."""
        first, later = (
            jax.tree.map(lambda leaf, i=i: leaf[i], episode.observations) for i in (0, slice(1, None))
        )

        def read(state: Array, inputs: tuple) -> tuple[Array, Array]:
            state = jnp.where(inputs[1], self.step(state, inputs[0]), state)
            return state, state

        return jnp.append(self.start(first), jax.lax.scan(read, self.start(first), (later, episode.mask))[1])

    def __call__(self, episode: Any) -> Float[Array, " K"]:
        return self.holds[self.run(episode)[-1]].astype(episode.log_probs.dtype)

    def progress(self, episode: Any) -> Float[Array, " K"]:
        """How near one episode came to each goal: by fewest letters left, then by how long it had hope."""
        remaining = self.remaining[self.run(episode)].astype(episode.log_probs.dtype)
        hopeful = remaining < self.n_states
        worst = jnp.where(self.remaining < self.n_states, self.remaining, 0).max(0) + 1
        return self(episode) + hopeful.mean(0, remaining.dtype) / 2 - jnp.minimum(remaining.min(0), worst)

    def product(self, env: Environment) -> Environment:
        """The environment whose state `q × S + s` joins the automaton's `q` and the environment's `s`."""
        self.require_fits(env)
        size = self.n_states
        successors = self.step(jnp.arange(size)[:, None, None, None], env.successors[None]) * env.n_states
        begins = jnp.arange(size)[:, None] == self.start(jnp.arange(env.n_states))[None]
        probs, done, legal = (
            jnp.tile(x, (size, *[1] * (x.ndim - 1))) for x in (env.probs, env.done, env.legal)
        )
        successors = (successors + env.successors[None]).reshape(probs.shape)
        return Environment(
            successors, probs, (begins * env.initial[None]).reshape(-1), done=done, legal=legal
        )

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

    def _letter(self, observation: PyTree) -> Int[Array, ""]:
        if self.labels is not None:
            return entry(self.labels, observation)
        return sum((_test(place, observation) << bit for bit, place in enumerate(self.tests)), jnp.int32(0))


def is_goals(value: Any) -> bool:
    """Whether this is a temporal goal or a list of them."""
    goals = value if isinstance(value, Sequence) and len(value) else [value]
    return all(isinstance(goal, TemporalGoal) for goal in goals)


def as_automaton(goals: "Goals | Automaton", env: Any) -> Automaton:
    """Compile goals, unless that has been done."""
    return goals if isinstance(goals, Automaton) else Automaton(goals, env)


def _test(place: Any, observation: PyTree) -> Array:
    inside = jnp.asarray(place(observation))
    if inside.dtype != bool or inside.size != 1:
        raise ValueError(
            f"a place's function must return one boolean, not {inside.dtype}{list(inside.shape)}"
        )
    return inside.reshape(()).astype(jnp.int32)


def _mask(place: Any, size: int) -> tuple[Any, Any]:
    """The states in a place, and whether it names only states that exist."""
    if callable(place):
        with jax.ensure_compile_time_eval():
            return jax.vmap(lambda state: _test(place, state))(jnp.arange(size, dtype=jnp.int32)) == 1, True
    xp: Any = jnp if is_traced(place) else np
    states = xp.asarray(place)
    if states.dtype == bool and states.shape == (size,):
        return states, True
    message = f"a place must be a list of states from 0 to {size - 1}, or a mask; for a cell use state_at"
    if states.ndim > 1 or isinstance(place, tuple) or (states.dtype.kind not in "iu" and states.size):
        raise ValueError(message)
    valid = require(lambda _, s: (s >= 0) & (s < size), states, message=message)
    return xp.isin(xp.arange(size), states), valid


def _finite_alphabet(places: list, size: int) -> tuple[list[Letter], Any]:
    """Only the combinations of known places that some state is in; traced places may combine in any way."""
    masks = [(place, *_mask(place, size)) for place in places]
    known = [(place, np.asarray(mask)) for place, mask, _ in masks if not is_traced(mask)]
    labels, letters = np.zeros(size, np.int32), [frozenset()]
    for place, mask in known:
        kinds, labels = np.unique(2 * labels + mask, return_inverse=True)
        letters = [letters[kind // 2] | ({id(place)} if kind % 2 else set()) for kind in kinds.tolist()]
    for place, mask, valid in masks:
        if is_traced(mask):
            labels = jnp.where(valid & (labels >= 0), labels + len(letters) * mask, -1)
            letters = _extended(letters, [place])
    return letters, labels.astype(np.int32)


def _extended(letters: list[Letter], places: list) -> list[Letter]:
    for place in places:
        _require_size(1, 2 * len(letters))
        letters = letters + [letter | {id(place)} for letter in letters]
    return letters


def _require_size(states: int, letters: int) -> None:
    if states > MAX_AUTOMATON_STATES or states * letters > MAX_AUTOMATON_TRANSITIONS:
        raise ValueError(
            f"the goal needs an automaton of more than {MAX_AUTOMATON_STATES:,} states or "
            f"{MAX_AUTOMATON_TRANSITIONS:,} transitions, which is the limit; & and | multiply sizes"
        )


def _explore(
    goals: Sequence[TemporalGoal], letters: list[Letter]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Number the monitors' joint states as they are found, and then move the final ones to the end."""
    numbers: dict[tuple, int] = {}
    states: list[tuple] = []

    def row(state: tuple) -> list[int]:
        found = []
        for letter in letters:
            after = tuple([goal.advance(own, letter) for goal, own in zip(goals, state, strict=True)])
            found.append(numbers.setdefault(after, len(states)))
            if len(numbers) > len(states):
                states.append(after)
                _require_size(len(states), len(letters))
        return found

    first = row(tuple(goal.start(True) for goal in goals))
    table = np.array([row(state) for state in states])
    holds = np.array([[goal.holds(own) for goal, own in zip(goals, state, strict=True)] for state in states])
    final = np.array([all(type(own) is Verdict for own in state) for state in states])
    order = np.argsort(final, kind="stable")
    number = np.argsort(order).astype(np.int32)
    return number[table[order]], number[first], holds[order], int(np.sum(~final))


def _fewest_letters(table: np.ndarray, holds: np.ndarray) -> np.ndarray:
    sources = [set() for _ in table]
    for state, row in enumerate(table.tolist()):
        for successor in set(row):
            sources[successor].add(state)
    fewest = np.where(holds, 0, len(table)).tolist()
    queue = collections.deque(np.flatnonzero(holds).tolist())
    while queue:
        state = queue.popleft()
        for source in sources[state]:
            if fewest[source] > fewest[state] + 1:
                fewest[source] = fewest[state] + 1
                queue.append(source)
    return np.array(fewest, np.int32)


def _merges(table: np.ndarray, labels: Any, size: int) -> int:
    """Rounded up to a power of 2, so that moving a place seldom recompiles."""
    ordered = np.sort(table[:size], axis=0)
    repeats = np.sum((ordered[1:] == ordered[:-1]) & (ordered[1:] < size), axis=0)
    return 1 << int(repeats.max() * len(labels) if is_traced(labels) else repeats[labels].sum()).bit_length()
