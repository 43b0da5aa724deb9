"""Lists of episodes of unequal length as padded arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

Lists = Sequence[ArrayLike | Sequence[float | None]]
"""One sequence for each episode."""

MAX_STEPS = 100_000_000
"""The most that episodes times the longest episode's steps may be."""


def require_size(episodes: int, steps: int) -> None:
    """Refuse episodes whose padded arrays would be too large."""
    if episodes * steps > MAX_STEPS:
        raise ValueError(
            f"{episodes:,} episodes padded to {steps:,} steps are more than the limit of {MAX_STEPS:,} steps"
        )


def pad_lists(**given: Lists | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The states, actions and rewards given, and each episode's missed trials; see `from_lists`."""
    rows = {name: _sequences(name, value) for name, value in given.items() if value is not None}
    if "states" not in rows and "actions" not in rows:
        raise ValueError("give states, actions or both")
    lengths = {name: np.array([len(row) for row in value]) for name, value in rows.items()}
    lead = "actions" if "actions" in rows else "states"
    steps = lengths[lead]
    for name, found in lengths.items():
        if len(found) != len(steps):
            raise ValueError(f"{name} has {len(found)} episodes, but {lead} has {len(steps)}")
        if np.any(odd := (found != steps) & (found != steps + (name == "states"))):
            i = np.argmax(odd)
            raise ValueError(f"episode {i} has {found[i]} {name} but {steps[i]} {lead}")
    width = max(1, *(int(found.max()) for found in lengths.values()))
    require_size(len(steps), width)
    padded = {name: np.full((len(steps), width), np.nan) for name in rows}
    for name, value in rows.items():
        padded[name][np.arange(width) < lengths[name][:, None]] = np.concatenate(value)
        if name != "rewards" and np.any(padded[name] < 0):
            raise ValueError(f"{name} holds a negative value; mark a missed trial with None or NaN")
    answered = ~np.any([np.isnan(value) for value in padded.values()], axis=0)
    for name, values in padded.items():
        known = ~np.isnan(values) if name == "states" else answered
        values[~known] = 0 if name == "rewards" else -1
    return padded, steps - answered.sum(1)


def split_rows(codes: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple, tuple]:
    """Cut each row's used entries into one piece for each code.

    Returns each piece's row and code, and where the entries are in the rows and in the pieces.
    """
    # An empty row still gives a piece, so that no subject is lost.
    rows, steps = np.nonzero(used | (~used.any(1, keepdims=True) & (np.arange(used.shape[1]) == 0)))
    keys = rows * (codes.max() + 1) + codes[rows, steps]
    order = np.argsort(keys, stable=True)
    distinct, starts, piece = np.unique(keys[order], return_index=True, return_inverse=True)
    slots = piece, np.arange(len(order)) - starts[piece]
    return *np.divmod(distinct, codes.max() + 1), (rows[order], steps[order]), slots


def _sequences(name: str, episodes: Lists) -> list[np.ndarray]:
    try:
        rows = [np.asarray(row, float) for row in episodes]
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers; Episodes.from_table reads text labels") from None
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError(f"{name} must be a list of episodes, each a list of steps, as in [[0, 1], [2]]")
    return rows
