"""Trade-offs between information and utility. Information is given in nats and drawn in bits."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from telicjax.core.information import bits


def plot_frontier(
    ax: Axes,
    information: Float[ArrayLike, " B"],
    utility: Float[ArrayLike, " B"],
    converged: Bool[ArrayLike, " B"] | None = None,
    **options: Any,
) -> Line2D:
    """Utility against information, with a cross on each point that did not converge; options go to `plot`."""
    x, y = bits(np.asarray(information)), np.asarray(utility)
    order = np.lexsort((y, x))
    (line,) = ax.plot(x[order], y[order], **{"marker": "o", "markersize": 3} | options)
    if converged is not None and not np.all(converged):
        failed = ~np.asarray(converged)
        label = None if "not converged" in ax.get_legend_handles_labels()[1] else "not converged"
        ax.plot(x[failed], y[failed], "x", color="black", markersize=6, label=label)
    ax.set(xlabel="information (bits)", ylabel="utility")
    return line


def plot_equal_utility(
    ax: Axes,
    state_information: Float[ArrayLike, "alphas B"],
    goal_information: Float[ArrayLike, "alphas B"],
    utility: Float[ArrayLike, "alphas B"],
    levels: Float[ArrayLike, " N"],
    **options: Any,
) -> list[Line2D]:
    """Lines of equal utility across the frontiers of rising alphas; the first and last are dashed.

    Each line is interpolated along every frontier that spans its level; options go to `plot`.
    """
    order = np.argsort(np.asarray(utility), 1)
    tables = np.array([state_information, goal_information, utility])
    state, goal, utility = np.take_along_axis(tables, order[None], 2)
    interpolate = np.vectorize(np.interp, signature="(),(B),(B),(),()->()")
    lines = []
    for level in np.asarray(levels):
        x, y = bits(interpolate(level, utility, np.array([state, goal]), np.nan, np.nan))
        lines += ax.plot(x, y, **{"color": "C0", "marker": "o", "markersize": 3} | options)
        options = options | {"label": None}
        for end in np.flatnonzero(np.isfinite(x))[:1]:
            style = {"color": lines[-1].get_color(), "fontsize": 8, "textcoords": "offset points"}
            ax.annotate(f"{level:.3g}", (x[end], y[end]), (4, -3), **style)
    for edge in (0, -1):
        ax.plot(bits(state[edge]), bits(goal[edge]), "--", color=options.get("color", "C0"), alpha=0.35)
    ax.set(xlabel="state information I(S;A|G) (bits)", ylabel="goal information I(G;A|S) (bits)")
    return lines
