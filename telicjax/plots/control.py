"""Chains of policies, complexity curves and Gaussian walks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

REGION_COLOURS = ("tab:red", "tab:green", "tab:orange", "tab:purple", "tab:cyan")


def plot_chain(ax: Axes, moments: Float[ArrayLike, " N"], *, epsilon: float = 0.0, **options: Any) -> None:
    """One expected feature along a chain of policies; bars show the states, `± epsilon`, on the way."""
    moments = np.asarray(moments)
    steps = np.arange(len(moments))
    (line,) = ax.plot(steps, moments, **{"marker": "o", "markersize": 4} | options)
    ax.bar(steps[1:-1], 2 * epsilon, 0.6, moments[1:-1] - epsilon, color=line.get_color(), alpha=0.25)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.use_sticky_edges = False
    ax.set_xlabel("step")


def plot_solved_curve(
    ax: Axes, x: Float[ArrayLike, " N"], y: Float[ArrayLike, " N"], solved: ArrayLike, **options: Any
) -> None:
    """A curve whose unsolved points are crosses off the line. Infinite points are left out."""
    x, y, solved = np.asarray(x), np.asarray(y), np.asarray(solved, bool)
    (line,) = ax.plot(x, np.where(solved, y, np.nan), **options)
    ax.plot(x[~solved], y[~solved], "x", color=line.get_color())


def plot_walks(ax: Axes, positions: Float[ArrayLike, "N T"], regions: Float[ArrayLike, "K 2"]) -> None:
    """Walks with time upward (Amir et al., Fig. 3), each in the colour of the region that it ends in."""
    positions = np.asarray(positions)
    times, ends = np.arange(positions.shape[1]), positions[:, -1]
    ax.plot(positions.T, times, color="0.7", linewidth=0.3)
    for colour, (low, high) in zip(REGION_COLOURS, np.asarray(regions), strict=False):
        ax.plot(positions[(low <= ends) & (ends <= high)].T, times, color=colour, linewidth=0.4)
        ax.plot([low, high], times[[-1, -1]], color=colour, linewidth=4, solid_capstyle="butt")


def plot_policy_plane(
    ax: Axes,
    means: Float[ArrayLike, " X"],
    scales: Float[ArrayLike, " Y"],
    margins: Float[ArrayLike, "K Y X"],
    complexity: Float[ArrayLike, "Y X"],
    *,
    epsilon: float,
    delta: float,
    colours: Sequence[str] = REGION_COLOURS,
) -> None:
    """Gaussian policies (Amir et al., Fig. 4): where each margin exceeds `epsilon`, and the budget's edge."""
    for colour, margin in zip(colours, np.asarray(margins), strict=False):
        if margin.max() > epsilon:
            ax.contourf(means, scales, margin, [epsilon, np.inf], colors=colour, alpha=0.35)
    levels = [delta / 4, delta / 2, delta]
    ax.contour(means, scales, complexity, levels, colors="k", linewidths=[0.3, 0.3, 1.2])
    ax.set(xlabel="mean of a step", ylabel="standard deviation of a step")
