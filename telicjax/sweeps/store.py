"""The folder of a resumable sweep: a manifest that says which sweep it is, and a file per finished chunk."""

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
from telicjax.sweeps.identity import library_hash

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
_CHUNK = r"\d{10}-[0-9a-f]{12}\.npz"
# Empty files that release 0.2.0 wrote. They are not read, but are cleared away with their folder.
_OLD = r"[0-9a-f]{16}-[0-9a-f]{64}\.adopted"
_PARTIAL = r"\.[0-9a-f]{32}\.partial"
STORED = rf"results\.nc|(chunks/|{_PARTIAL}/)?{_PARTIAL}|(chunks|{_PARTIAL})/(manifest\.json|{_CHUNK}|{_OLD})"
"""The pattern of every file that a sweep writes in its folder, or that a kill leaves there."""


class OtherSweepError(ValueError):
    """A folder holds points that cannot be shown to be this sweep's."""


class Store:
    """No file is ever changed in place, so two runs can share a folder and a killed one leaves it whole."""

    def __init__(self, folder: str | Path, identity: dict[str, str], opaque: str | None, trust: bool) -> None:
        """`identity` holds a hash of the grid and of the function, which misses what is behind `opaque`."""
        self.folder, self.opaque, self.trust = Path(folder), opaque, trust
        self.identity = identity | {"library_hash": library_hash()}
        self.chunks, self.results = self.folder / "chunks", self.folder / "results.nc"
        self._joined = False

    def read(self, layout: dict[str, np.ndarray]) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Each finished chunk's points and values. Raises unless they are this sweep's, like `layout`."""
        if self.folder.is_file():
            raise NotADirectoryError(f"out must be a folder, but {self.folder} is a file")
        self._joined = self.chunks.exists()
        self._require_ours()
        if not (self._joined and self.results.exists()):
            require_writable(self.folder)
        for path in sorted(path for path in self.chunks.glob("*") if re.fullmatch(_CHUNK, path.name)):
            try:
                with path.open("rb") as file:
                    arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            except (zipfile.BadZipFile, EOFError, ValueError):
                continue  # cut short by a copy or a failing disk; its points are computed again
            points = arrays.pop("points")
            values = {name.removeprefix("output."): value for name, value in arrays.items()}
            if _layout(values) != _layout(layout):
                raise self._refusal("holds results for a different function")
            yield points, values

    def add(self, points: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Keep a finished chunk. The first claims the folder, so a function that fails leaves it free."""
        if not self._joined and not self._claim():
            self._require_ours()
        self._joined = True
        content = io.BytesIO()
        arrays: dict[str, Any] = {f"output.{name}": value for name, value in values.items()}
        np.savez(content, points=points, **arrays)
        name = f"{points[0]:010}-{hashlib.sha256(points.tobytes()).hexdigest()[:12]}.npz"
        write_atomically(self.chunks / name, content.getbuffer())

    def finish(self, results: "xr.Dataset") -> None:
        """Write the whole result, unless an earlier run has."""
        if self.results.exists():
            self._require_ours()
        else:
            save_results(results, self.results, overwrite=True)

    def _claim(self) -> bool:
        # Renaming a folder fails if another run has got there first, which renaming a file would not.
        draft = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            manifest = {"format_version": FORMAT_VERSION} | self.identity
            write_atomically(draft / "manifest.json", json.dumps(manifest, indent=1).encode())
            draft.rename(self.chunks)
        except OSError:
            if not self.chunks.is_dir():
                raise
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True

    def _require_ours(self) -> None:
        """Raise unless the results and the manifest, where there are any, are this sweep's."""
        function = self.identity["function_hash"]
        records = [load_results(self.results).attrs] if self.results.exists() else []
        # Results that this very function finished vouch for their chunks.
        trusted = self.trust or any(record.get("function_hash") == function for record in records)
        for record in records + ([self._manifest()] if self.chunks.exists() else []):
            if record.get("grid_hash") != self.identity["grid_hash"]:
                raise self._refusal("holds results for a different grid")
            if record.get("function_hash") == function:
                if self.opaque and not self.trust:
                    hidden = f"this one calls {self.opaque}, whose code and data a trace does not show"
                    raise self._refusal(f"may hold a different function: {hidden}", trustable=True)
            elif record.get("library_hash") == library_hash() or not self.chunks.exists():
                raise self._refusal("holds results for a different function")
            elif not trusted:
                reason = "was written with another version of telicjax or JAX"
                raise self._refusal(f"{reason}, and may hold a different function", trustable=True)

    def _manifest(self) -> dict:
        path = self.chunks / "manifest.json"
        try:
            found = dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            message = f"{self.chunks} is not a sweep's folder: it has no readable manifest.json"
            raise ValueError(message) from None
        require_known_format(path, found.get("format_version"), FORMAT_VERSION)
        return found

    def _refusal(self, reason: str, *, trustable: bool = False) -> OtherSweepError:
        advice = [
            "choose another folder",
            "if nothing has changed, trust_folder=True keeps the stored points" * trustable,
            "load_results opens what is there" * self.results.exists(),
        ]
        return OtherSweepError("; ".join([f"{self.folder} {reason}", *filter(None, advice)]))


def _layout(outputs: dict[str, np.ndarray]) -> dict[str, tuple]:
    return {name: (value.shape[1:], value.dtype) for name, value in outputs.items()}
