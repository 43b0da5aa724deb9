"""Compiling temporal goals on the host: the letters that they read, and their table of transitions."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, PyTree

from telicjax.core.checks import Valid, is_traced, require
from telicjax.telic.temporal.goals import Letter, Place, TemporalGoal, Verdict

MAX_AUTOMATON_STATES = 20_000
MAX_AUTOMATON_TRANSITIONS = 300_000


def is_in(place: Callable, observation: PyTree) -> Array:
    """1 if the observation is in a place that is given as a function, else 0."""
    inside = jnp.asarray(place(observation))
    if inside.dtype != bool or inside.size != 1:
        raise ValueError(f"a place's function must return one boolean, not {jax.typeof(inside).str_short()}")
    return inside.reshape(()).astype(jnp.int32)


def _mask(place: Place, size: int) -> tuple[Array | np.ndarray, Valid]:
    """The states in a place, and whether it names only states that exist."""
    if callable(place):
        with jax.ensure_compile_time_eval():
            return jax.vmap(lambda state: is_in(place, state))(jnp.arange(size, dtype=jnp.int32)) == 1, True
    states = jnp.asarray(place) if is_traced(place) else np.asarray(place)
    if states.dtype == bool and states.shape == (size,):
        return states, True
    message = f"a place must be a list of states from 0 to {size - 1}, or a mask; for a cell use state_at"
    if states.ndim > 1 or isinstance(place, tuple) or (states.dtype.kind not in "iu" and states.size):
        raise ValueError(message)
    valid = require(lambda _, s: (s >= 0) & (s < size), states, message=message)
    return (jnp.isin if is_traced(place) else np.isin)(np.arange(size), states), valid


def finite_alphabet(places: list, size: int) -> tuple[list[Letter], Array | np.ndarray]:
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
            letters = extended(letters, [place])
    return letters, labels.astype(np.int32)


def extended(letters: list[Letter], places: list) -> list[Letter]:
    """The letters, each with and without each of the places."""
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


def transition_table(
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


def fewest_letters(table: np.ndarray, holds: np.ndarray) -> np.ndarray:
    """From each state to one that `holds`, or the number of states if there is no way."""
    size = len(table)
    edges = scipy.sparse.csr_array(
        (np.ones(table.size), table.ravel(), np.arange(size + 1) * table.shape[1]), (size, size)
    )
    fewest = scipy.sparse.csgraph.dijkstra(
        edges.T, indices=np.flatnonzero(holds), unweighted=True, min_only=True
    )
    return np.minimum(fewest, size).astype(np.int32)


def count_merges(table: np.ndarray, labels: Array | np.ndarray, size: int) -> int:
    """`Automaton.merges`, rounded up to a power of 2 so that moving a place seldom recompiles."""
    ordered = np.sort(table[:size], axis=0)
    repeats = np.sum((ordered[1:] == ordered[:-1]) & (ordered[1:] < size), axis=0)
    return 1 << int(repeats.max() * len(labels) if is_traced(labels) else repeats[labels].sum()).bit_length()
