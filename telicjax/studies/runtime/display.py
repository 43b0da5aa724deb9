"""Pieces that studies share in their tables, figures and summaries."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from telicjax.core.status import Status


def status_names(status: ArrayLike) -> list[str]:
    """Status codes as words, for a table."""
    return [Status(code).name.lower() for code in np.ravel(status)]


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


def map_panels(results: xr.Dataset, rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    """A figure with a grid of axes in the map's proportions."""
    aspect = float(np.clip(results.sizes["row"] / results.sizes["column"], 0.3, 2))
    figure = Figure(figsize=(3.2 * columns, rows * (3.2 * aspect + 0.35)), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.set_axis_off()
    return figure, axes
