"""A cohort's steps as counts for each subject, condition and period, and batches of fits to them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from telicjax.behavior.cohorts.design import Design
from telicjax.behavior.goals.tally import Tally
from telicjax.worlds.observed import Steps

type Measures = tuple[dict[str, np.ndarray], list[str]]
"""Values by subject, condition and period, and notes on them."""

# A batch of fits holds about this many counts.
_BATCH = 2**22


class Parts(NamedTuple):
    """The cells of a design that have steps, and each step's episode and flat index into a tally."""

    cells: tuple[np.ndarray, ...]
    episodes: list[np.ndarray]
    keys: list[np.ndarray]


def split_steps(design: Design, seen: Tally, steps: Steps) -> Parts:
    """The steps of each cell, in order."""
    indices, cells = np.flatnonzero(design.mask), design.cells[design.mask]
    order = np.argsort(cells, stable=True)
    found, starts = np.unique(cells[order], return_index=True)
    keys = np.ravel_multi_index((np.ravel(steps.outcomes), np.ravel(steps.places)), seen.counts.shape)
    pieces = np.split(indices[order], starts[1:])
    episodes = [piece // design.mask.shape[1] for piece in pieces]
    return Parts(np.unravel_index(found, design.shape), episodes, [keys[piece] for piece in pieces])


def count_steps(keys: np.ndarray, seen: Tally) -> Int[np.ndarray, "J N"]:
    """The counts of some steps, shaped like those of all."""
    return np.bincount(keys, minlength=seen.counts.size).reshape(seen.counts.shape).astype(np.int32)


def in_batches(fit: Callable, lane: Callable[[int], tuple], count: int, width: int) -> PyTree:
    """`fit` of `count` lanes' arguments. All batches have one width, so that it is compiled once."""
    results = []
    for start in range(0, count, width):
        lanes = [lane(min(i, count - 1)) for i in range(start, start + width)]
        results.append(jax.device_get(fit(*map(np.stack, zip(*lanes, strict=True)))))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count].astype(float), *results)


def batch_width(count: int, seen: Tally) -> int:
    """The width that shares so many fits evenly among the fewest batches."""
    batches = -(-count * seen.counts.size // _BATCH)
    return -(-count // batches)


def unsolved_notes(failed: int, total: int, things: str) -> list[str]:
    """A note if any fit failed."""
    advice = "Raise max_steps, or use float64 (JAX_ENABLE_X64=1)."
    return [f"{failed} of {total} {things} did not converge, and are left out. {advice}"] * bool(failed)
