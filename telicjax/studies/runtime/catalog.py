"""The built-in studies."""

import functools
import tomllib
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[2]
# A wheel has the configs inside the package; a checkout has them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@functools.cache
def builtin_studies() -> dict[str, dict[str, Any]]:
    """Each built-in config, by name."""
    return {path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(CONFIGS.glob("*.toml"))}
