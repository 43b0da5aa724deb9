"""Pieces that studies share in their tables, figures and summaries."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from telicjax.core.information import bits
from telicjax.core.status import Status

Tables = dict[str, pd.DataFrame]
Figures = dict[str, Figure]


def along(dims: str, result: object, *fields: str) -> dict:
    """Fields of a result as variables of a Dataset, each on as many of the words in `dims` as it has axes."""
    arrays = {name: np.asarray(getattr(result, name)) for name in fields}
    return {name: (dims.split()[: x.ndim], x) for name, x in arrays.items()}


def status_names(status: ArrayLike) -> list[str]:
    """Status codes as words, for a table."""
    return [Status(code).name.lower() for code in np.ravel(status)]


def table_of(results: xr.Dataset, *columns: str, order: list[str] | None = None) -> pd.DataFrame:
    """Variables as columns. `NAME_bits` converts the variable `NAME`, and `status` is spelled out."""

    def column(name: str) -> xr.DataArray:
        return results[name] if name in results else bits(results[name.removesuffix("_bits")])

    table = xr.Dataset({name: column(name) for name in columns}).to_dataframe(order)
    return with_status_names(table) if "status" in columns else table


def with_status_names(table: pd.DataFrame) -> pd.DataFrame:
    """The table with the codes of its `status` column as words."""
    return table.assign(status=status_names(table["status"]))


def tally(status: xr.DataArray, things: str) -> str:
    """How many converged, as a sentence."""
    return f"{int((status == Status.CONVERGED).sum())} of {status.size} {things} converged."


def seed_margin(values: xr.DataArray) -> xr.DataArray:
    """Half the width of the 95% Student interval of the mean over `seed`."""
    seeds = values.sizes["seed"]
    return values.std("seed", ddof=1) * float(stdtrit(seeds - 1, 0.975) / np.sqrt(seeds))


def panels(size: tuple[float, float], rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure of this size in inches, and its axes as `Figure.subplots` gives them with the options."""
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def map_panels(results: xr.Dataset, rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    """A figure with a grid of axes in the map's proportions."""
    aspect = float(np.clip(results.sizes["row"] / results.sizes["column"], 0.3, 2))
    figure, axes = panels((3.2 * columns, rows * (3.2 * aspect + 0.35)), rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.set_axis_off()
    return figure, axes
