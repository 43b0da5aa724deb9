"""Which files in a results folder a run wrote. Those are the only ones that are ever replaced or removed."""

import base64
import contextlib
import hashlib
import html
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from telicjax.io.results import load_results
from telicjax.io.swap import replace_together
from telicjax.sweeps.store import STORED

_RECORD = ".telicjax-files.json"
_OUTPUT = re.compile(r"results\.nc|report\.html|(figures|tables|policies)/[^/\\]+\.(png|csv|npz)")
_UNFINISHED = re.compile(rf"(?P<run>[0-9a-f]{{16}})/[^/]+/({STORED}|policies/([\w-]+\.npz|\.\w+\.partial))")
# The policies that were saved before folders had a record.
_UNRECORDED_POLICIES = {"tour": ["policies/learned.npz"], "curriculum": ["policies/last.npz"]}


def digest_of(path: Path) -> str:
    """A hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def written_files(folder: Path, inputs: Collection[Path] = ()) -> dict[str, str]:
    """The hashes of the files that a run wrote. One that was since edited, or is an input, is the user's."""
    try:
        listed = dict(json.loads((folder / _RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        listed = _reported_files(folder)
    found = {
        name: digest_of(path)
        for name in filter(_OUTPUT.fullmatch, listed)
        if (path := folder / name).is_file() and not path.is_symlink() and not any(map(path.samefile, inputs))
    }
    return {name: digest for name, digest in found.items() if listed[name] in (digest, None)}


def _reported_files(folder: Path) -> dict[str, str | None]:
    """Without a record, as from 0.2.0, the report names the tables and holds a copy of each figure."""
    try:
        attributes = load_results(folder).attrs
    except (FileNotFoundError, ValueError):
        return {}
    if "run_hash" not in attributes:
        return {}
    files = dict.fromkeys(["results.nc", *_UNRECORDED_POLICIES.get(attributes["study"], ())])
    report = folder / "report.html"
    page = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    if f"<h1>telicjax: {attributes['study']}</h1>" in page:
        tables = map(html.unescape, re.findall("<h2>(tables/.*?)</h2>", page))
        files |= dict.fromkeys(["report.html", *tables])
        for title, image in re.findall('<img alt="(.*?)" src="data:image/png;base64,(.*?)">', page):
            files[f"figures/{html.unescape(title)}.png"] = hashlib.sha256(base64.b64decode(image)).hexdigest()
    return files


def require_free(folder: Path, names: Iterable[str], written: Collection[str]) -> None:
    """Raise if writing these files would replace any but those `written`."""
    taken = set()
    for name in names:
        if name not in written and os.path.lexists(folder / name):
            taken.add(name)
        if os.path.lexists(parent := (folder / name).parent) and not parent.is_dir():
            taken.add(parent.name)
    if taken:
        raise FileExistsError(
            f"the folder {folder} already holds {', '.join(sorted(taken))}, and a file that is an input, was "
            "edited or was not written by a run is never replaced; move it, or choose another folder"
        )


def publish(
    folder: Path, files: Mapping[str, bytes], written: Mapping[str, str], kept: Collection[str] = ()
) -> None:
    """Exchange the files `written`, but not those `kept`, for `files`, at once and with their record."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    # A file that already has the right content is in nobody's way, and stays whoever's it is.
    others = [name for name in files if name not in written and (folder / name).is_file()]
    present = {name for name in others if digest_of(folder / name) == digests[name]}
    new = {name: content for name, content in files.items() if name not in present}
    require_free(folder, new, written)
    record = {name: written[name] for name in kept} | {name: digests[name] for name in new}
    old = [name for name in [*written, _RECORD] if name not in kept and (folder / name).exists()]
    replace_together(folder, old, new | {_RECORD: json.dumps(record, indent=1, sort_keys=True).encode()})


def unfinished_files(folder: Path) -> dict[Path, str]:
    """What runs have stored in `unfinished/`, each with the name of its run."""
    root = folder / "unfinished"
    return {
        path: found["run"]
        for path in root.rglob("*")
        if (found := _UNFINISHED.fullmatch(path.relative_to(root).as_posix())) and path.is_file()
    }


def clear_unfinished(folder: Path) -> None:
    """Remove those files, and the folders that this leaves empty."""
    # Manifests go last, so that a kill here leaves sweeps that can still be resumed.
    files = unfinished_files(folder)
    for path in sorted(files, key=lambda path: (path.name == "manifest.json", path.suffix != ".nc")):
        path.unlink()
    parents = {parent for path in files for parent in path.relative_to(folder).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()
