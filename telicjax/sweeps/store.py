"""The folder of a resumable sweep: a manifest that says which sweep it is, and a file per finished chunk."""

import contextlib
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
_ADOPTED = r"[0-9a-f]{16}-[0-9a-f]{64}\.adopted"
_PARTIAL = r"\.[0-9a-f]{32}\.partial"
STORED = (
    rf"results\.nc|(chunks/|{_PARTIAL}/)?{_PARTIAL}|(chunks|{_PARTIAL})/(manifest\.json|{_CHUNK}|{_ADOPTED})"
)
"""The pattern of every file that a sweep writes in its folder, or that a kill leaves there."""


class OtherSweepError(ValueError):
    """A folder holds points that cannot be shown to be this sweep's."""


class Store:
    """No file is ever changed in place, so two runs can share a folder and a killed one leaves it whole."""

    def __init__(self, folder: str | Path, identity: dict[str, str], opaque: str | None, trust: bool) -> None:
        """`identity` holds a hash of the grid and of the function, which misses what is behind `opaque`."""
        self.folder, self.identity, self.opaque, self.trust = Path(folder), identity, opaque, trust
        self.chunks, self.results = self.folder / "chunks", self.folder / "results.nc"
        self._joined = False
        self._functions = {identity["function_hash"]}

    def read(self, layout: dict[str, np.ndarray]) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Each finished chunk's points and values. Raises unless they are this sweep's, like `layout`."""
        if self.folder.is_file():
            raise NotADirectoryError(f"out must be a folder, but {self.folder} is a file")
        if not self.chunks.exists():
            if self.results.exists():
                self._require_our_results()
                self._require_transparent()
            require_writable(self.folder)
            return
        upgraded = self._join()
        if not self.results.exists():
            require_writable(self.folder)
        for path in sorted(path for path in self.chunks.iterdir() if re.fullmatch(_CHUNK, path.name)):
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
        if upgraded:
            with contextlib.suppress(OSError):  # a finished folder may be read-only
                write_atomically(
                    self.chunks / f"{library_hash()}-{self.identity['function_hash']}.adopted", b""
                )

    def add(self, points: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Keep a finished chunk. The first claims the folder, so a function that fails leaves it free."""
        if not self._joined and not self._claim():
            self._join()
        self._joined = True
        content = io.BytesIO()
        arrays: dict[str, Any] = {f"output.{name}": value for name, value in values.items()}
        np.savez(content, points=points, **arrays)
        name = f"{points[0]:010}-{hashlib.sha256(points.tobytes()).hexdigest()[:12]}.npz"
        write_atomically(self.chunks / name, content.getbuffer())

    def finish(self, results: "xr.Dataset") -> None:
        """Write the whole result, unless an earlier run has."""
        if self.results.exists():
            self._require_our_results()
        else:
            save_results(results, self.results, overwrite=True)

    def _claim(self) -> bool:
        # Renaming a folder fails if another run has got there first, which renaming a file would not.
        draft = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            manifest = {"format_version": FORMAT_VERSION, "library_hash": library_hash()} | self.identity
            write_atomically(draft / "manifest.json", json.dumps(manifest, indent=1).encode())
            draft.rename(self.chunks)
        except OSError:
            if not self.chunks.is_dir():
                raise
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True

    def _join(self) -> bool:
        """Check that another run's folder holds this sweep; `True` if it is new to this version."""
        manifest = self.chunks / "manifest.json"
        try:
            found = dict(json.loads(manifest.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise ValueError(
                f"{self.chunks} is not a sweep's folder: it has no readable manifest.json"
            ) from None
        require_known_format(manifest, found.get("format_version"), FORMAT_VERSION)
        if found.get("grid_hash") != self.identity["grid_hash"]:
            raise self._refusal("holds results for a different grid")
        # Under one version a folder has one function: that of its manifest, or the first that was trusted.
        adopted = [path.stem.partition("-") for path in self.chunks.glob("*.adopted")]
        versions = {found.get("library_hash"), *(version for version, _, _ in adopted)}
        self._functions = {found.get("function_hash"), *(function for _, _, function in adopted)}
        upgraded = library_hash() not in versions
        if self.identity["function_hash"] in self._functions:
            self._require_transparent()
        elif not upgraded:
            raise self._refusal("holds results for a different function")
        elif not self.trust:
            raise self._refusal(
                "was written with another version of telicjax or JAX, and may hold a different function",
                trustable=True,
            )
        self._functions.add(self.identity["function_hash"])
        if self.results.exists():
            self._require_our_results()
        self._joined = True
        return upgraded

    def _require_transparent(self) -> None:
        if self.opaque and not self.trust:
            raise self._refusal(
                f"may hold a different function: this one calls {self.opaque}, whose code and data a trace "
                "does not show",
                trustable=True,
            )

    def _require_our_results(self) -> None:
        owner = load_results(self.results).attrs
        if owner.get("grid_hash") != self.identity["grid_hash"]:
            raise self._refusal("holds results for a different grid")
        if owner.get("function_hash") not in self._functions:
            raise self._refusal("holds results for a different function")

    def _refusal(self, reason: str, *, trustable: bool = False) -> OtherSweepError:
        advice = [
            "choose another folder",
            "if nothing has changed, trust_folder=True keeps the stored points" * trustable,
            "load_results opens what is there" * self.results.exists(),
        ]
        return OtherSweepError("; ".join([f"{self.folder} {reason}", *filter(None, advice)]))


def _layout(outputs: dict[str, np.ndarray]) -> dict[str, tuple]:
    return {name: (value.shape[1:], value.dtype) for name, value in outputs.items()}
