"""`telicjax sweep`: a function of the user's over axes given on the command line or in a TOML file."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import jax
import msgspec
import numpy as np
import xarray as xr
from jaxtyping import PyTree

from telicjax.studies.runtime.config import read_toml
from telicjax.studies.runtime.report import write_report
from telicjax.studies.runtime.study import Count, StudyConfig
from telicjax.studies.runtime.user_code import load_code
from telicjax.sweeps import hosts
from telicjax.sweeps.grid import MAX_POINTS
from telicjax.sweeps.records import OtherSweepError
from telicjax.sweeps.run import sweep

_FORMS = "a list such as 0.1,1,inf, or FIRST:LAST:COUNT with :log for equal ratios"
_MOST_VALUES = MAX_POINTS // 64


class SweepConfig(StudyConfig, frozen=True, kw_only=True):
    """The keys of a sweep's TOML file."""

    function: str
    axes: dict[str, str | float | int | list[Any]] = msgspec.field(default_factory=dict)
    seeds: Annotated[Count, msgspec.Meta(le=_MOST_VALUES)] | None = None
    whole: str | None = None


def load_sweep(source: str, axes: Iterable[str], **settings: object) -> SweepConfig:
    """From `FILE.py:FUNCTION` or a TOML file, whose axes and settings those given replace."""
    path = Path(source)
    from_file = path.suffix.lower() == ".toml"
    values = read_toml(path) if from_file else {"function": source}
    if from_file and isinstance(values.get("function"), str):
        values["function"] = str(path.parent / values["function"])
    given = [text.partition("=") for text in axes]
    for place, (name, equals, _) in enumerate(given):
        if not equals or name in [earlier for earlier, _, _ in given[:place]]:
            raise ValueError(f"give each axis once, as NAME=VALUES, unlike {name!r}")
    values |= {name: value for name, value in settings.items() if value is not None}
    try:
        config = msgspec.convert(values, SweepConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"{source}: {error}") from None
    return msgspec.structs.replace(config, axes=config.axes | {name: text for name, _, text in given})


def run_sweep(config: SweepConfig, folder: Path, *, trust_folder: bool = False) -> xr.Dataset | None:
    """Compute what the folder lacks, and draw its report. Of several hosts, the first returns the results."""
    function = load_code(config.function)
    axes = {name: _values(name, given) for name, given in config.axes.items()}
    takes = inspect.signature(function).parameters
    own_seeds = "seed" in axes
    if config.seeds and (own_seeds or not {"key", "seed"} & set(takes)):
        raise ValueError("seeds needs a function that takes `key` or `seed`, and no other axis named seed")
    # Even one seed is an axis, so that more can be added later.
    if not own_seeds and (config.seeds or "key" in takes):
        axes["seed"] = np.arange(config.seeds or 1)
    unused = {"seed"} if "key" in takes and "seed" not in takes else set()
    key = jax.random.key(config.seed) if "key" in takes else None
    _require_arguments(config.function, function, [*axes.keys() - unused, *{"key"} & set(takes)])

    def at(**arguments: jax.Array) -> PyTree:
        try:
            return function(**{name: value for name, value in arguments.items() if name not in unused})
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                f"{config.function} is traced, as under jax.jit, so an axis cannot decide an `if`, set a "
                f"shape or pass through NumPy: {str(error).splitlines()[0]}"
            ) from error

    try:
        sweep(at, axes, key=key, out=folder, whole=config.whole, trust_folder=trust_folder)
    except OtherSweepError as error:
        raise OtherSweepError(str(error).replace("trust_folder=True", "--trust-folder")) from None
    return hosts.on_leader(lambda: write_report(folder))


def _require_arguments(source: str, function: Callable[..., PyTree], names: list[str]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**dict.fromkeys(names))
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(
            f"the axes do not fit {source}({', '.join(signature.parameters)}): {error}"
        ) from None


def _values(name: str, given: str | float | list[Any]) -> np.ndarray:
    try:
        values = np.atleast_1d(_parse(given) if isinstance(given, str) else given)
    except ValueError:
        raise ValueError(f"axis {name} must be {_FORMS}, not {given!r:.60}") from None
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise ValueError(f"axis {name} holds NaN")
    return values


def _parse(text: str) -> list[float]:
    match text.strip().strip("[]").split(":"):
        case [listed]:
            return [int(x) if x.strip().lstrip("+-").isdigit() else float(x) for x in listed.split(",")]
        case [first, last, count, *scale] if scale in ([], ["log"]) and 1 <= int(count) <= _MOST_VALUES:
            ends = float(first), float(last)
            if not np.isfinite(ends).all() or (scale and min(ends) <= 0):
                raise ValueError
            values = (np.geomspace if scale else np.linspace)(*ends, int(count))
            # Rounded, so that a finer range holds a coarser one's very values.
            values = values if scale else np.where(abs(values) < 1e-14 * abs(values).max(), 0, values)
            return [float(f"{value:.12g}") for value in values]
    raise ValueError
