"""The table, figures and summary of a plain sweep, whose outputs nothing is known of."""

import math

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from telicjax.core.status import Status
from telicjax.plots.telic_states import plot_setting_grid
from telicjax.studies.runtime.display import Figures, Tables, panels, seed_margin, with_status_names

_MOST_ROWS = 2**20 - 1  # what a spreadsheet opens
_MOST_FIGURES = 12
_MOST_LINES = 8
_BOOKKEEPING = ("status", "converged", "residual", "steps")


def _axes(results: xr.Dataset) -> list[str]:
    return [str(name) for name in results.sizes if {name, f"{name}_values"} & set(results.coords)]


def _numbers(results: xr.Dataset) -> xr.Dataset:
    """The outputs that are one real number at each point."""
    axes = set(_axes(results))
    return results[[name for name, x in results.items() if axes >= set(x.dims) and x.dtype.kind in "biuf"]]


def _drawn(results: xr.Dataset) -> list[str]:
    names = list(map(str, _numbers(results)))
    if "status" not in names:
        return names
    # Of a solver's many fields, those that never change say nothing.
    names = [name for name in names if name.rpartition("_")[2] not in _BOOKKEEPING]
    return [name for name in names if np.unique(results[name]).size > 1] or names


def tables(results: xr.Dataset) -> Tables:
    """A row for each point."""
    numbers = _tabled(results)
    if not numbers:
        return {}
    table = numbers.to_dataframe()
    return {"points": with_status_names(table) if _has_statuses(numbers) else table}


def _tabled(results: xr.Dataset) -> xr.Dataset:
    numbers = _numbers(results)
    return numbers if numbers.sizes and math.prod(numbers.sizes.values()) <= _MOST_ROWS else xr.Dataset()


def _has_statuses(results: xr.Dataset) -> bool:
    return "status" in results and bool(np.isin(results["status"], list(Status)).all())


def figures(results: xr.Dataset) -> Figures:
    """Each output over the two longest axes, at the first value of any others, and as a mean over seeds."""
    drawn = {}
    for place, name in enumerate(_drawn(results)[:_MOST_FIGURES], 1):
        values = results[name].astype(float)
        values = values.where(np.isfinite(values))
        axes = sorted((str(axis) for axis in values.dims if axis != "seed"), key=lambda a: -values.sizes[a])
        axes = axes or [str(axis) for axis in values.dims]
        if not axes or values.isnull().all():
            continue
        fixed = [f"{axis} = {values[axis].values[0]:g}" for axis in axes[2:]]
        values = values.assign_coords({axis: values[axis] for axis in axes}).isel(dict.fromkeys(axes[2:], 0))
        values, margin = values.sortby(axes[:2]), None
        if "seed" in values.dims and axes != ["seed"]:
            if values.sizes["seed"] > 1:
                margin = seed_margin(values).where(values.notnull().all("seed"))
                fixed.append(f"mean of {values.sizes['seed']} seeds")
            values = values.mean("seed", skipna=False)
        figure, ax = panels((7, 4.4))
        _draw(ax, values.transpose(*axes[1::-1]), margin, name)
        ax.set_title(", ".join([name, *fixed]), parse_math=False)
        drawn[name if name.isascii() and name.isidentifier() else f"output-{place}"] = figure
    return drawn


def _draw(ax: Axes, values: xr.DataArray, margin: xr.DataArray | None, name: str) -> None:
    *other, along = map(str, values.dims)
    if other and len(values) > _MOST_LINES:
        plot_setting_grid(ax, values)
        return
    x = values[along].values.astype(float)
    if not np.isfinite(x).all():
        ticks = np.arange(len(x))[:: -(len(x) // 12 + 1)]
        ax.set_xticks(ticks, [f"{value:.3g}" for value in x[ticks]])
        x = np.arange(len(x))
    elif x.min() > 0 and np.median(x) < x.min() + 0.2 * np.ptp(x):
        ax.set_xscale("log")
    for at in [{other[0]: row} for row in range(len(values))] if other else [{}]:
        line = values.isel(at)
        label = f"{other[0]} = {line[other[0]].item():g}" if other else None
        (drawn,) = ax.plot(x, line, marker="o" if len(x) <= 50 else "", markersize=3, label=label)
        if margin is not None:
            band = line - margin.isel(at), line + margin.isel(at)
            ax.fill_between(x, *band, color=drawn.get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel(along, parse_math=False)
    ax.set_ylabel(name if margin is None else f"{name}, with 95% intervals", parse_math=False)
    if other:
        ax.legend()


def summary(results: xr.Dataset) -> list[str]:
    """The grid, its failures and each output's range."""
    sizes = {axis: results.sizes[axis] for axis in _axes(results)}
    grid = " × ".join(f"{size:,} of {axis}" for axis, size in sizes.items())
    lines = [f"{math.prod(sizes.values()):,} points: {grid}."]
    if _has_statuses(results):
        codes, counts = np.unique(results["status"], return_counts=True)
        words = (Status(code).name.lower().replace("_", " ") for code in codes)
        lines.append(f"Status: {', '.join(f'{n:,} {word}' for n, word in zip(counts, words, strict=True))}.")
    for name in _drawn(results)[:_MOST_FIGURES]:
        values = results[name].values.astype(float)
        known = values[~np.isnan(values)]
        span = f"from {known.min():.4g} to {known.max():.4g}" if known.size else "no value"
        lines.append(
            f"{name}: {span}{f', and NaN at {values.size - known.size:,}' * (known.size < values.size)}."
        )
    tabled = _tabled(results)
    if rest := [str(name) for name in results if name not in tabled]:
        lines.append(f"Only in results.nc: {', '.join(rest)}.")
    return lines
