"""Replacing a set of files in one step, under a lock on their folder."""

import contextlib
import errno
import filecmp
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from telicjax.io.atomic import require_writable, write_atomically

_LOCK, _SWAP = ".telicjax-lock", ".telicjax-swap"
# What FAT, some network mounts and Windows outside developer mode answer to a symbolic link.
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer, or raise at once. The lock is the system's, so it ends with the process.

    A replacement that a kill cut short is settled first. A folder made here is removed if it stays empty.
    """
    require_writable(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("ab") as file:
        if not _acquire(file):
            raise BlockingIOError(
                f"another run is writing to {folder}; wait for it, or choose another folder"
            )
        try:
            _settle(folder)
            yield
        finally:
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
                for path in made:
                    path.rmdir()


def _acquire(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file since it was opened here.
        return os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False


def is_settled(folder: Path) -> bool:
    """Whether no replacement is under way or was cut short."""
    return not (folder / _SWAP).exists()


def replace_together(folder: Path, old: Collection[str], new: Mapping[str, bytes]) -> None:
    """Exchange the files `old` for `new` in one step, in a `locked` folder that may hold other files too.

    No call renames several files at once. So each name first becomes a link through `current`, which leads to
    the old files; one rename then points `current` at the new ones, and the links become plain files again.
    Whenever this stops, any program reads one whole set. On a file system without links the files are moved
    in turn, and the next lock completes what a kill has left.
    """
    swap = folder / _SWAP
    try:
        for name, content in new.items():
            write_atomically(swap / "new" / name, content)
        for part in ("old", "new"):
            (swap / part).mkdir(parents=True, exist_ok=True)
        for name in old:
            _duplicate(folder / name, swap / "old" / name)
        try:
            (swap / "current").symlink_to("old", target_is_directory=True)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            (swap / "new").rename(swap / "current")
            return
        for name in sorted({*old, *new}):
            (folder / name).parent.mkdir(exist_ok=True)
            _beside(folder / name).symlink_to(_link(folder, name))
            _beside(folder / name).replace(folder / name)
        (swap / "next").symlink_to("new", target_is_directory=True)
        (swap / "next").replace(swap / "current")
    finally:
        _settle(folder)


def _settle(folder: Path) -> None:
    """Put the set that `current` leads to in place as plain files. It is safe to stop and start again."""
    swap = folder / _SWAP
    if (swap / "current").exists():
        sets = [swap / "old", swap / "new", swap / "current"]
        names = {path.relative_to(root) for root in sets for path in root.rglob("*") if path.is_file()}
        for name in sorted(names):
            path, wanted = folder / name, swap / "current" / name
            _beside(path).unlink(missing_ok=True)
            if not _is_unsettled(folder, name):
                continue
            if wanted.exists():
                _duplicate(wanted, _beside(path))
                _beside(path).replace(path)
                _beside(path).unlink(missing_ok=True)  # renaming leaves both if they are one file already
            else:
                path.unlink(missing_ok=True)
        (swap / "current").rename(swap / "settled")
        for parent in {name.parent for name in names if name.parent.name}:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()
    if swap.exists():
        shutil.rmtree(swap)


def _is_unsettled(folder: Path, name: Path) -> bool:
    """False for a file that is in place already, or that someone has put there since a kill."""
    path, old = folder / name, folder / _SWAP / "old" / name
    if path.is_symlink():
        return _SWAP in path.readlink().parts
    return not path.exists() or (old.exists() and filecmp.cmp(path, old, shallow=False))


def _link(folder: Path, name: str) -> str:
    return os.path.relpath(folder.resolve() / _SWAP / "current" / name, (folder / name).parent.resolve())


def _beside(path: Path) -> Path:
    """A temporary name on the path's own file system, which for a linked subfolder may be another."""
    return path.with_name(f".{path.name}{_SWAP}")


def _duplicate(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)  # needs no space, so a full disk cannot stop a set halfway
    except OSError:
        shutil.copy2(source, target)
