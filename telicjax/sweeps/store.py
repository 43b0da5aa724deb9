"""The folder of a resumable sweep: a manifest that says which sweep it is, and a file per finished chunk."""

import contextlib
import hashlib
import io
import json
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from telicjax.io.atomic import write_atomically
from telicjax.io.results import load_results, require_known_format, save_results
from telicjax.sweeps.upgrades import library_hash

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1


class Store:
    """No file is ever changed in place, so two runs can share a folder and a killed one leaves it whole."""

    def __init__(self, folder: str | Path, identity: dict[str, str]) -> None:
        """`identity` holds a hash of each thing that must not differ between runs."""
        self.folder, self.identity = Path(folder), identity
        self.chunks, self.results = self.folder / "chunks", self.folder / "results.nc"

    def open(self) -> bool:
        """Claim the folder, or check that it holds this sweep; `False` if only its values can tell."""
        if self.folder.is_file():
            raise NotADirectoryError(f"out must be a folder, but {self.folder} is a file")
        if not self.chunks.exists():
            if self.results.exists():
                self._require_ours(load_results(self.results).attrs, "; load_results opens what is there")
            self._claim()
        manifest = self.chunks / "manifest.json"
        try:
            found = dict(json.loads(manifest.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise ValueError(
                f"{self.chunks} is not a sweep's folder: it has no readable manifest.json"
            ) from None
        require_known_format(manifest, found.get("format_version"), FORMAT_VERSION)
        functions = self._adopted("*") | {found.get("function_hash")}
        if self.results.exists():
            owner = load_results(self.results).attrs
            self._require_ours(owner, any_function=owner.get("function_hash") in functions)
        # Under one version a folder has one function: that of its manifest, or the first that it adopted.
        upgraded = found.get("library_hash") != library_hash() and not self._adopted(library_hash())
        known = self.identity["function_hash"] in functions
        self._require_ours(found, any_function=known or upgraded)
        if known and upgraded:
            with contextlib.suppress(OSError):  # a finished folder may be read-only
                self.adopt()
        return known

    def adopt(self) -> None:
        """Record that this version's trace of the function belongs to the folder too."""
        write_atomically(self.chunks / f"{library_hash()}-{self.identity['function_hash']}.adopted", b"")

    def read(self) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Each finished chunk's points and values."""
        for path in sorted(self.chunks.glob("*.npz")):
            try:
                with path.open("rb") as file:
                    values = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            except (zipfile.BadZipFile, EOFError, ValueError):
                continue  # cut short by a copy or a failing disk; its points are computed again
            yield (
                values.pop("points"),
                {name.removeprefix("output."): value for name, value in values.items()},
            )

    def add(self, points: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Keep a finished chunk."""
        content = io.BytesIO()
        arrays: dict[str, Any] = {f"output.{name}": value for name, value in values.items()}
        np.savez(content, points=points, **arrays)
        name = f"{points[0]:010}-{hashlib.sha256(points.tobytes()).hexdigest()[:12]}.npz"
        write_atomically(self.chunks / name, content.getbuffer())

    def finish(self, results: "xr.Dataset") -> None:
        """Write the whole result, unless an earlier run has."""
        if not self.results.exists():
            save_results(results, self.results, overwrite=True)

    def _claim(self) -> None:
        # Renaming a folder fails if another run has got there first, which renaming a file would not.
        draft = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            manifest = {"format_version": FORMAT_VERSION, "library_hash": library_hash()} | self.identity
            write_atomically(draft / "manifest.json", json.dumps(manifest, indent=1).encode())
            draft.rename(self.chunks)
        except OSError:
            if not self.chunks.is_dir():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _adopted(self, library: str) -> set[str]:
        return {path.stem.partition("-")[2] for path in self.chunks.glob(f"{library}-*.adopted")}

    def _require_ours(self, found: dict[Any, Any], hint: str = "", *, any_function: bool = False) -> None:
        for part, digest in self.identity.items():
            if found.get(part) != digest and not (any_function and part == "function_hash"):
                what = part.removesuffix("_hash")
                raise ValueError(
                    f"{self.folder} holds results for a different {what}; choose another folder{hint}"
                )
