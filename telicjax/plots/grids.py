"""Values and labels drawn on a map."""

from typing import Any

import matplotlib as mpl
import numpy as np
from jaxtyping import ArrayLike, Float, Int
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.image import AxesImage

from telicjax.io.maps import Cell
from telicjax.worlds.grid import MOVES

# On a wider map a lone cell is too small to see, so scattered ones get a dot.
_WIDEST_LEGIBLE = 60
# Free cells, walls and holes.
_SHADES = ListedColormap(["#f4f4f4", "#3a3a3a", "#9db4c8"])
_CELL_UNITS = {"angles": "xy", "scale_units": "xy", "units": "xy"}


def state_cells(grid: Int[ArrayLike, "rows columns"]) -> Int[np.ndarray, "S 2"]:
    """Each state's (row, column)."""
    return np.argwhere(np.asarray(grid) != Cell.WALL)


def plot_map(ax: Axes, grid: Int[ArrayLike, "rows columns"]) -> None:
    """The walls and holes of `world.grid`. Cell (row, column) is centred at y = row, x = column."""
    grid = np.asarray(grid)
    shades = np.select([grid == Cell.WALL, grid == Cell.HOLE], [1, 2])
    ax.imshow(shades, cmap=_SHADES, vmin=0, vmax=2, interpolation="nearest")
    ax.set_axis_off()


def plot_cell_values(
    ax: Axes,
    grid: Int[ArrayLike, "rows columns"],
    values: Float[ArrayLike, " N"],
    states: Int[ArrayLike, " N"] | None = None,
    *,
    label: str | None = None,
    **options: Any,
) -> AxesImage:
    """Colour every state, or the given ones, by value. `label` adds a colour bar; options go to `imshow`."""
    plot_map(ax, grid)
    cells = state_cells(grid)[slice(None) if states is None else np.asarray(states)]
    image = np.full(np.shape(grid), np.nan)
    image[cells[:, 0], cells[:, 1]] = values
    options = {"cmap": "YlOrRd", "interpolation": "nearest"} | options
    drawn = ax.imshow(image, **options)
    if label is not None:
        ax.figure.colorbar(drawn, ax=ax, label=label, shrink=0.8)
    return drawn


def plot_cell_labels(
    ax: Axes,
    grid: Int[ArrayLike, "rows columns"],
    labels: Int[ArrayLike, " N"],
    states: Int[ArrayLike, " N"] | None = None,
) -> AxesImage:
    """Colour every state, or the given ones, by its cluster."""
    count = int(np.max(np.asarray(labels))) + 1
    palette = mpl.colormaps["tab10" if count <= 10 else "tab20" if count <= 20 else "turbo"]
    colours = palette(np.arange(count) if count <= 20 else np.linspace(0.05, 0.95, count))
    shades = ListedColormap(colours)
    image = plot_cell_values(ax, grid, labels, states, cmap=shades, vmin=-0.5, vmax=count - 0.5)
    if states is not None and max(np.shape(grid)) > _WIDEST_LEGIBLE and np.size(states) < np.size(grid) / 50:
        rows, columns = state_cells(grid)[np.asarray(states)].T
        ax.scatter(columns, rows, 25, colours[np.asarray(labels)], edgecolors="white", linewidths=0.5)
    return image


def plot_policy(
    ax: Axes, grid: Int[ArrayLike, "rows columns"], probs: Float[ArrayLike, "S A"], *, goal: int | None = None
) -> None:
    """An arrow in each cell for the policy's mean move, and a star on the goal state."""
    plot_map(ax, grid)
    cells, probs = state_cells(grid), np.asarray(probs)
    shown = np.arange(len(cells)) != goal
    down, right = (probs @ MOVES[: probs.shape[1]])[shown].T
    style: dict = {"scale": 1.2, "width": 0.1, "pivot": "middle", "color": "tab:blue"} | _CELL_UNITS
    ax.quiver(cells[shown, 1], cells[shown, 0], right, down, **style)
    if goal is not None:
        ax.plot(cells[goal, 1], cells[goal, 0], "*", color="tab:red", markersize=12)
