"""A function or class of the user's, named as `FILE.py:NAME`."""

import runpy
from collections.abc import Callable
from typing import Any


def names_code(source: str) -> bool:
    """Whether a setting has the form `FILE.py:NAME`."""
    return ".py:" in source


def load_code(source: str, kind: str = "function") -> Callable[..., Any]:
    """Run the file, and return what it defines under the name."""
    if not names_code(source):
        raise ValueError(f"name a file and a {kind} in it, as in FILE.py:NAME, not {source!r}")
    path, _, name = source.rpartition(":")
    found = runpy.run_path(path).get(name)
    if not callable(found):
        raise ValueError(f"{path} has no {kind} named {name!r}")
    return found
