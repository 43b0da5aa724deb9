"""The folder of a resumable sweep: for each grid, a manifest that names the sweep and a file per chunk."""

import hashlib
import io
import json
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from telicjax.io.atomic import require_writable, write_atomically
from telicjax.io.results import load_results, require_known_format, save_results
from telicjax.sweeps.grid import Dims, Grid
from telicjax.sweeps.identity import library_hash
from telicjax.sweeps.records import CHUNKS, RESULTS, Judge, Records, described

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
Values = dict[str, np.ndarray]
_CHUNK = r"\d{10}-[0-9a-f]{12}\.npz"
_LATER_GRID = r"grid-[0-9a-f]{16}"
# Empty files that release 0.2.0 wrote. They are not read, but are cleared away with their folder.
_OLD = r"[0-9a-f]{16}-[0-9a-f]{64}\.adopted"
_PARTIAL = r"\.[0-9a-f]{32}\.partial"
_FOLDER = rf"(chunks|chunks/{_LATER_GRID}|{_PARTIAL})"
STORED = rf"results\.nc|({_FOLDER}/)?{_PARTIAL}|{_FOLDER}/(manifest\.json|{_CHUNK}|{_OLD})"
"""The pattern of every file that a sweep writes in its folder, or that a kill leaves there."""


def read_records(folder: Path, grid: Grid) -> Records:
    """What the results say, then each manifest. `grid` names the axes to look for in the results."""
    if folder.is_file():
        raise NotADirectoryError(f"out must be a folder, but {folder} is a file")
    records = {}
    if (folder / RESULTS).exists():
        results = load_results(folder)
        record = {name: value for name, value in results.attrs.items() if name.endswith("_hash")}
        stored = grid.stored_in(results)
        fits = stored is not None and stored.fingerprint() == record.get("grid_hash")
        records[RESULTS] = record | (described(stored) if stored and fits else {})
    if (folder / CHUNKS).exists():
        later = sorted(path.name for path in (folder / CHUNKS).glob("grid-*"))
        paths = [CHUNKS, *(f"{CHUNKS}/{name}" for name in later if re.fullmatch(_LATER_GRID, name))]
        records |= {path: _manifest(folder / path) for path in paths}
    return records


def _manifest(chunks: Path) -> dict[str, Any]:
    path = chunks / "manifest.json"
    try:
        found = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise ValueError(f"{chunks} is not a sweep's folder: it has no readable manifest.json") from None
    require_known_format(path, found.get("format_version"), FORMAT_VERSION)
    return found


class Store:
    """No file is ever changed in place, so two runs can share a folder and a killed one leaves it whole."""

    def __init__(self, judge: Judge, records: Records, identity: dict[str, str]) -> None:
        """Raises unless the records are this sweep's. `identity` holds its grid's and function's hashes."""
        self.judge, self.folder, self.grid = judge, judge.folder, judge.grid
        self.identity = identity | {"library_hash": library_hash()}
        self._admitted = judge.admit(records)
        self._own: Path | None = None

    def fill(self, values: Values, finished: np.ndarray, dims: Dims) -> None:
        """Copy each stored point into `values`, and mark it as finished."""

        def keep(places: dict[str, np.ndarray], points: np.ndarray, stored: Values) -> None:
            here = self.grid.renumber(places, points)
            wanted = (here >= 0) & ~finished[here]
            finished[here[wanted]] = True
            for name, value in stored.items():
                values[name][here[wanted]] = value[wanted]

        for path, grid in self._admitted.items():
            if path != RESULTS:
                places = self.grid.places_of(grid) or {}
                for points, stored in self._chunks(self.folder / path, values):
                    keep(places, points, stored)
        last = self._admitted.get(RESULTS)
        replaced = last is not None and last.fingerprint() != self.identity["grid_hash"]
        if last is not None and (replaced or not finished.all()):
            stored = last.unlabel(load_results(self.folder), values, dims)
            if stored is not None:
                keep(self.grid.places_of(last) or {}, np.arange(last.size), stored)
            elif replaced:
                raise self.judge.refusal("holds results with other variables or dims, which would be lost")
        if last is None or replaced or not finished.all():
            require_writable(self.folder)

    def _chunks(self, folder: Path, layout: Values) -> Iterator[tuple[np.ndarray, Values]]:
        for path in sorted(path for path in folder.glob("*") if re.fullmatch(_CHUNK, path.name)):
            try:
                with path.open("rb") as file:
                    arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            except (zipfile.BadZipFile, EOFError, ValueError):
                continue  # cut short by a copy or a failing disk; its points are computed again
            points = arrays.pop("points")
            values = {name.removeprefix("output."): value for name, value in arrays.items()}
            if _layout(values) != _layout(layout):
                raise self.judge.refusal("holds results for a different function")
            yield points, values

    def add(self, points: np.ndarray, values: Values) -> None:
        """Keep a finished chunk. The first claims the folder, so a function that fails leaves it free."""
        self._own = self._own or self._join()
        content = io.BytesIO()
        arrays: dict[str, Any] = {f"output.{name}": value for name, value in values.items()}
        np.savez(content, points=points, **arrays)
        name = f"{points[0]:010}-{hashlib.sha256(points.tobytes()).hexdigest()[:12]}.npz"
        write_atomically(self._own / name, content.getbuffer())

    def finish(self, results: "xr.Dataset") -> None:
        """Write the whole result, unless an earlier run has."""
        records = read_records(self.folder, self.grid)
        if RESULTS in records:
            self.judge.admit(records)
        if records.get(RESULTS, {}).get("grid_hash") != self.identity["grid_hash"]:
            save_results(results, self.folder / RESULTS, overwrite=True)

    def _join(self) -> Path:
        """The folder for this grid's chunks."""
        first, grid_hash = self.folder / CHUNKS, self.identity["grid_hash"]
        if self._claim(first):
            return first
        records = read_records(self.folder, self.grid)
        self.judge.admit(records)
        own = first if records[CHUNKS].get("grid_hash") == grid_hash else first / f"grid-{grid_hash[:16]}"
        self._claim(own)
        return own

    def _claim(self, chunks: Path) -> bool:
        if chunks.exists():
            return False
        # Renaming a folder fails if another run has got there first, which renaming a file would not.
        draft = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            manifest = {"format_version": FORMAT_VERSION} | self.identity | described(self.grid)
            write_atomically(draft / "manifest.json", json.dumps(manifest).encode())
            draft.rename(chunks)
        except OSError:
            if not chunks.is_dir():
                raise
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True


def _layout(outputs: Values) -> dict[str, tuple]:
    return {name: (value.shape[1:], value.dtype) for name, value in outputs.items()}
