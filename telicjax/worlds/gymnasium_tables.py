"""Gymnasium's transition tables as padded arrays. Gymnasium itself is never imported."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int


class GymnasiumTable(NamedTuple):
    """Every listed outcome keeps its own slot, so two that share a successor keep their own rewards."""

    probs: Float[np.ndarray, "S A M"]
    successors: Int[np.ndarray, "S A M"]
    rewards: Float[np.ndarray, "S A M"]
    done: Bool[np.ndarray, "S A M"]
    initial: Float[np.ndarray, " S"]


def gymnasium_table(gym_env: Any) -> GymnasiumTable:
    """Read `P[state][action] = [(probability, successor, reward, done), ...]`.

    The start is the environment's `initial_state_distrib`, or uniform if it has none.
    """
    inner = getattr(gym_env, "unwrapped", gym_env)
    table = getattr(inner, "P", None)
    if not table:
        raise ValueError(f"gym_env has no transition table P: {type(inner).__name__} is not tabular")
    outcomes = [[table[s][a] for a in range(len(table[s]))] for s in range(len(table))]
    width = max(len(listed) for actions in outcomes for listed in actions)
    padded = np.zeros((4, len(outcomes), max(map(len, outcomes)), width))
    for state, actions in enumerate(outcomes):
        padded[1, state] = state
        for action, listed in enumerate(actions):
            padded[:, state, action, : len(listed)] = np.array(listed, float).reshape(-1, 4).T
    initial = np.asarray(getattr(inner, "initial_state_distrib", np.full(len(table), 1 / len(table))), float)
    return GymnasiumTable(padded[0], padded[1].astype(np.int32), padded[2], padded[3] != 0, initial)
