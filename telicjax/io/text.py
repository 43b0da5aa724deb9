"""Text files of a limited size, and messages that say which file is at fault."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def read_text(path: str | Path, kind: str, max_bytes: int) -> str:
    """The text of a UTF-8 file. `kind`, such as "map", is what messages call it."""
    if Path(path).stat().st_size > max_bytes:
        raise ValueError(f"the file is larger than the {max_bytes // 2**20} MB that a {kind} may have")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"the file is not UTF-8 text; save it as a {kind} in UTF-8") from None


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Begin the message of any `ValueError` with the source, if that is a path or a name."""
    try:
        yield
    except ValueError as error:
        if not isinstance(source, str | Path):
            raise
        raise ValueError(f"{source}: {error}") from None
