"""Files that appear whole or not at all."""

import os
import uuid
from pathlib import Path


def write_atomically(path: str | Path, content: bytes | memoryview, *, overwrite: bool = True) -> None:
    """Write through a temporary file, so that a kill or a full disk leaves what was there before."""
    path = Path(path)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} already exists; pass overwrite=True to replace it")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
