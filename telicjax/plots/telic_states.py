"""Values over two settings, and the descent of a telic distance."""

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from telicjax.core.information import bits

_MOST_LABELS = 200


def plot_setting_grid(ax: Axes, values: xr.DataArray, *, text: str = "{:.2g}") -> None:
    """A two-dimensional variable of a sweep, its first axis upward, with each value written in its cell."""
    shown = np.ma.masked_invalid(values.values)
    image = ax.imshow(shown, cmap="Blues", origin="lower", aspect="auto", vmin=min(0, shown.min()))
    for axis, name in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
        ticks = np.arange(0, values.sizes[name], -(-values.sizes[name] // 16))
        axis.set_ticks(ticks, [f"{value:.3g}" for value in values[name].values[ticks]], fontsize=8)
        axis.set_label_text(str(name))
    ax.tick_params("x", labelrotation=45)
    if values.size > _MOST_LABELS:
        ax.figure.colorbar(image, ax=ax)
        return
    for (row, column), value in np.ndenumerate(values.values):
        colour = "white" if value > 0.6 * shown.max() else "black"
        ax.text(column, row, text.format(value), ha="center", va="center", fontsize=7, color=colour)


def plot_descent(ax: Axes, distances: Float[ArrayLike, " updates"]) -> None:
    """The `distances` of `learn_policy` (Amir et al., Eq. 7) after each update, in bits."""
    ax.plot(bits(np.asarray(distances)))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="update", ylabel="telic distance (bits)", ylim=(0, None))
