"""Goal information transitions on a map."""

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from telicjax.core.information import bits
from telicjax.plots.grids import plot_cell_values, state_cells


def plot_transitions(
    ax: Axes,
    grid: Int[ArrayLike, "rows columns"],
    information: Float[ArrayLike, " S"],
    subgoals: Int[ArrayLike, " N"] | None = None,
) -> AxesImage:
    """New or old information, given in nats and drawn in bits, with a cross on each subgoal."""
    image = plot_cell_values(ax, grid, bits(np.asarray(information)), label="bits", vmin=0)
    if subgoals is not None:
        rows, columns = state_cells(grid)[np.asarray(subgoals)].T
        ax.plot(columns, rows, "x", color="deepskyblue", markeredgewidth=2)
    return image
