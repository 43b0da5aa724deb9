"""Labelled results as NetCDF files."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from telicjax.io.atomic import write_atomically

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
# Names that NetCDF refuses, or that it stores and reads back as others.
_UNSTORABLE = re.compile(r"[/\0\ud800-\udfff]|_nc4_non_coord_|\A(\.?|__values__)\Z")


def require_known_format(path: str | Path, version: object, newest: int) -> None:
    """Raise unless the version found in a file is one that this release reads."""
    if not isinstance(version, int | np.integer):
        raise ValueError(f"{path} was not written by telicjax: it has no format version")
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}; this release reads up to {newest}, so upgrade telicjax"
        )


def provenance() -> dict[str, str]:
    """The versions and the device in use."""
    versions = {"python": platform.python_version(), "jax": jax.__version__, "numpy": np.__version__}
    for found in importlib.metadata.distributions(name="telicjax"):
        versions["telicjax"] = found.version
    return {
        "versions": ", ".join(f"{name} {version}" for name, version in sorted(versions.items())),
        "device": f"{jax.device_count()} × {jax.local_devices()[0].device_kind}",
    }


def storable_type(dtype: np.dtype) -> np.dtype:
    """The type itself or, for one of JAX's own such as bfloat16, a NumPy type that holds its every value."""
    if dtype.type.__module__ != "ml_dtypes":
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int8)


def require_storable_names(results: "xr.Dataset") -> None:
    """Raise unless NetCDF can hold the name of every variable and dimension."""
    for name in (*results.variables, *results.sizes):
        if not isinstance(name, str) or _UNSTORABLE.search(name):
            raise ValueError(f"{name!r} cannot be a name in a NetCDF file; use plain text without a slash")


def save_results(results: "xr.Dataset", path: str | Path, *, overwrite: bool = False) -> None:
    """Write a Dataset as NetCDF, adding the format version, package versions and device to its attributes.

    Examples:
        >>> import xarray as xr
        >>> tx.save_results(xr.Dataset({"distance": 0.5}), "mine.nc")
        >>> tx.load_results("mine.nc").format_version.item()
        1
    """
    require_storable_names(results)
    for name, variable in results.variables.items():
        if isinstance(variable.dtype, np.dtype) and (wide := storable_type(variable.dtype)) != variable.dtype:
            results = results.assign({name: variable.astype(wide)})
    stamped = results.assign_attrs(provenance() | results.attrs | {"format_version": FORMAT_VERSION})
    write_atomically(path, stamped.to_netcdf(engine="h5netcdf"), overwrite=overwrite)


def load_results(path: str | Path) -> "xr.Dataset":
    """Read a results file, or the `results.nc` of a results folder, into memory.

    Examples:
        >>> _ = tx.sweep(lambda x: x * x, {"x": [1, 2, 3]}, out="squares")
        >>> tx.load_results("squares").value.values.tolist()
        [1, 4, 9]
    """
    import xarray as xr

    path = Path(path) / "results.nc" if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there are no results at {path}")
    try:
        results = xr.load_dataset(path, engine="h5netcdf", decode_times=False, decode_timedelta=False)
    except OSError as error:
        raise ValueError(f"{path} is damaged or is not a NetCDF-4 file: {error}") from None
    require_known_format(path, results.attrs.get("format_version"), FORMAT_VERSION)
    return results
