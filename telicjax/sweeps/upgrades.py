"""Telling whether a folder from another version holds this sweep, which no hash can.

Any change to a solver, or to how JAX traces it, changes the hash of a function that calls it.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

_CHECKED_POINTS = 16
# Parts of a solver's result that may differ where the answers agree, as multipliers do on an edge.
_INCIDENTAL = ("steps", "residual", "multipliers")

Outputs = dict[str, np.ndarray]


class ChangedResultsError(ValueError):
    """A folder from another version holds values that this function does not give."""


@functools.cache
def library_hash() -> str:
    """A hash of telicjax's source and of the versions that decide how it is traced."""
    digest = hashlib.sha256(f"{jax.__version__} {eqx.__version__}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def points_to_check(finished: np.ndarray) -> np.ndarray:
    """The first and last finished points, and some between them that no axis lines up with."""
    points = np.flatnonzero(finished).astype(np.int32)
    between = np.random.default_rng(0).permutation(points[1:-1])[: _CHECKED_POINTS - 2]
    return np.unique(np.concatenate([points[:1], between, points[-1:]]))


def require_same_values(
    folder: Path, points: np.ndarray, stored: Outputs, compute: Callable[[np.ndarray], Outputs]
) -> None:
    """Raise unless computing these points again gives what is stored, to the accuracy of a solver."""
    for name, new in compute(points).items():
        old, inexact = stored[name][points], np.issubdtype(new.dtype, np.inexact)
        tolerance = max(float(np.finfo(new.dtype).eps) ** 0.5, 1e-6) if inexact else 0
        size = np.abs(old[np.isfinite(old)]).max(initial=0) if inexact else 0
        same = np.allclose(new, old, rtol=tolerance, atol=tolerance * size / 100, equal_nan=True)
        result, joint, field = name.rpartition("_")
        if not same and not (field in _INCIDENTAL and f"{result}{joint}status" in stored):
            raise ChangedResultsError(
                f"{folder} was written with another version of telicjax or JAX, and its {name!r} is not what "
                "this function gives. If the function is the same, trust_folder=True keeps the stored "
                "points; if it is a different function, choose another folder"
            )
