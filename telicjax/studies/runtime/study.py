"""What a study is.

The study `some-name` is `configs/some-name.toml`, which holds its defaults, and a module `some_name` in
one of the folders of `telicjax.studies`, which follows `Study`.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import jax
import msgspec
import xarray as xr
from jaxtyping import PRNGKeyArray, PyTree

from telicjax.studies.runtime.display import Figures, Tables
from telicjax.sweeps.grid import Axes
from telicjax.sweeps.hosts import is_leader
from telicjax.sweeps.records import OtherSweepError
from telicjax.sweeps.run import sweep

File = Annotated[str, msgspec.Meta(extra={"file": True})]
"""A setting that names an input file, or none if empty. Its content is part of the run's identity."""
Source = Annotated[str, msgspec.Meta(extra={"source": True})]
"""A setting that holds a name, or `FILE.py:FUNCTION`, whose file is then an input file."""
Count = Annotated[int, msgspec.Meta(ge=1)]
AtLeastTwo = Annotated[int, msgspec.Meta(ge=2)]
Whole = Annotated[int, msgspec.Meta(ge=0)]
Steps = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
BudgetBits = Annotated[float, msgspec.Meta(gt=0, le=100)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
Fraction = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Item = TypeVar("Item")
Several = Annotated[list[Item], msgspec.Meta(min_length=1)]
"""A list that is not empty."""


class StudyConfig(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The settings that every study has. A subclass may check combinations in `__post_init__`."""

    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0

    def pick(self, *names: str) -> dict[str, Any]:
        """Some settings, to pass on by keyword."""
        return {name: getattr(self, name) for name in names}


class Run:
    """What a study uses as it computes.

    Attributes:
        key: the random key of the config's seed.
        policies: trained policies to save with the results, by name.
    """

    def __init__(self, seed: int, folder: Path | None = None, *, quiet: bool = False) -> None:
        self.key: PRNGKeyArray = jax.random.key(seed)
        self.policies: dict[str, PyTree] = {}
        self._folder, self._quiet, self._start = folder, quiet, time.monotonic()

    def say(self, message: str) -> None:
        """Show progress."""
        if not self._quiet and is_leader():
            print(f"[{time.monotonic() - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)

    def sweep(self, name: str, function: Callable[..., PyTree], axes: Axes, **options: Any) -> xr.Dataset:
        """`sweep`, resumed if the run was interrupted. `name` is unique within the study."""
        folder, progress, attempt = name, not self._quiet and name, 1
        # Points from another version stay where they are, and this one's go beside them.
        while True:
            out = None if self._folder is None else self._folder / folder
            try:
                return sweep(function, axes, out=out, progress=progress, **options).drop_attrs()
            except OtherSweepError:
                self.say(f"the points stored in {folder} were computed in another way, so they are not used")
                attempt += 1
                folder = f"{name}-{attempt}"


class Reporter(Protocol):
    """A module that presents results. It sees only what was stored, so a report can be redrawn."""

    def tables(self, results: xr.Dataset) -> Tables:
        """Tables by file name. A named index is written too."""
        ...

    def figures(self, results: xr.Dataset) -> Figures:
        """Figures by file name, made with `panels` and not through pyplot."""
        ...

    def summary(self, results: xr.Dataset) -> list[str]:
        """A few sentences with the main findings."""
        ...


class Study(Reporter, Protocol):
    """A study's module."""

    Config: type[StudyConfig]

    def compute(self, config: StudyConfig, run: Run) -> xr.Dataset:
        """The results; bad input raises `ValueError`."""
        ...
