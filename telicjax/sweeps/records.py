"""What a sweep's folder says of the points in it, and whether they are those of the sweep in hand."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from telicjax.sweeps.grid import Grid
from telicjax.sweeps.identity import identify, library_hash

RESULTS, CHUNKS = "results.nc", "chunks"
Records = dict[str, dict[str, Any]]
"""By path in the folder: hashes of the grid, function and library, and the axes where they are known."""


class OtherSweepError(ValueError):
    """A folder holds points that cannot be shown to be this sweep's."""


def described(grid: Grid) -> dict[str, Any]:
    """The axes as a record holds them."""
    axes = [[name, values.dtype.name, values.tolist()] for name, values in grid.axes.items()]
    return {"axes": axes, "whole": grid.whole}


def keyed_by_number(records: Records, grid: Grid) -> bool:
    """Whether this very grid was begun by a release up to 0.2.0, whose keys went by the points' numbers."""
    first = records.get(CHUNKS, {})
    return "axes" not in first and first.get("grid_hash") == grid.fingerprint()


class Judge:
    """Stored points are the function's if, traced on their grid, it has the hash stored with them."""

    def __init__(self, folder: Path, grid: Grid, trace: Callable[[Grid, bool], Jaxpr], trust: bool) -> None:
        """`trace` takes a grid, and whether keys go by the points' numbers."""
        self.folder, self.grid, self.trust = folder, grid, trust
        self._trace, self._hashes = trace, {}

    def identify(self, grid: Grid, by_number: bool) -> tuple[str, str | None]:
        """The function's hash on a grid, and the name of an operation that the hash cannot see into."""
        case = grid.fingerprint(), tuple(axis.dtype for axis in grid.axes.values()), by_number
        if case not in self._hashes:
            self._hashes[case] = identify(self._trace(grid, by_number))
        return self._hashes[case]

    def admit(self, records: Records) -> dict[str, Grid]:
        """The grid of each record that holds points. Raises unless all of them are this sweep's."""
        admitted, vouched = {}, False
        for path, record in records.items():
            grids = self._grids(record.get("grid_hash"), records)
            if not grids and vouched:
                continue
            places = self.grid.places_of(grids[0]) if grids else None
            if places is None:
                raise self.refusal("holds results for a different grid")
            if path in (RESULTS, CHUNKS):
                self._require_kept(grids[0], places)
            found = (self.identify(grid, by_number) for grid in grids for by_number in (False, True))
            same = next((pair for pair in found if pair[0] == record.get("function_hash")), None)
            if same and same[1] and not self.trust:
                hidden = f"this one calls {same[1]}, whose code and data a trace does not show"
                raise self.refusal(f"may hold a different function: {hidden}", trustable=True)
            if not same and (record.get("library_hash") == library_hash() or CHUNKS not in records):
                raise self.refusal("holds results for a different function")
            if not same and not (self.trust or vouched):
                reason = "was written with another version of telicjax or JAX"
                raise self.refusal(f"{reason}, and may hold a different function", trustable=True)
            # Results that this very function finished vouch for their chunks.
            vouched |= path == RESULTS and bool(same)
            admitted[path] = grids[0]
        return admitted

    def _grids(self, grid_hash: object, records: Records) -> list[Grid]:
        """Every known grid with this hash. They can differ in the axes' types."""
        known = [self.grid] * (grid_hash == self.grid.fingerprint())
        for record in records.values():
            if "axes" in record and record.get("grid_hash") == grid_hash:
                axes = {name: np.array(values, jnp.dtype(kind)) for name, kind, values in record["axes"]}
                known.append(Grid(axes, record["whole"]))
        return known

    def _require_kept(self, stored: Grid, places: dict[str, np.ndarray]) -> None:
        for name, place in places.items():
            if place.min() < 0:
                value = stored.axes[name][place.argmin()].tolist()
                raise self.refusal(
                    f"holds results for a different grid, with {name} = {value!r:.60}, and values can be "
                    "added to an axis but not removed"
                )

    def refusal(self, reason: str, *, trustable: bool = False) -> OtherSweepError:
        """The error for a folder, with what can be done."""
        advice = [
            "choose another folder",
            "if nothing has changed, trust_folder=True keeps the stored points" * trustable,
            "load_results opens what is there" * (self.folder / RESULTS).exists(),
        ]
        return OtherSweepError("; ".join([f"{self.folder} {reason}", *filter(None, advice)]))
